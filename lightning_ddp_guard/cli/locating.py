"""Which run the user means, and whether its processes still exist."""

import os
import shlex
import socket
import time
from pathlib import Path

import psutil

from lightning_ddp_guard._errors import tolerating
from lightning_ddp_guard.records.opening import Unreadable, opened
from lightning_ddp_guard.records.reading import is_record
from lightning_ddp_guard.reporting.overview import Overview, RunState, summarize
from lightning_ddp_guard.reporting.runs import Run, find_runs, has_incident, load_file, load_run

_MOST_LOOKED_AT = 20  # older runs that are opened in search of a running one


def open_run(path: Path, prefer_running: bool = False) -> tuple[Run, str]:
    """The run at ``path``, or the newest in it, and a line on the choice where there was one."""
    if not os.path.isdir(path):
        with opened(str(path)) as source:
            if not is_record(source):
                raise Unreadable(f"{path} is not a run's folder or a snapshot. For a log, use `ddp-guard explain`.")
            return load_file(source), ""
    folders = find_runs(path)
    running = _newest_running(folders) if prefer_running else None
    run = running or load_run(folders[0])
    if len(folders) == 1:
        return run, ""
    note = f"This is {run.path}, the newest {'that is running ' if running else ''}of {len(folders)} runs."
    if not run.incident and (failed := next(filter(has_incident, folders), None)):
        note += f" The last incident: ddp-guard explain {shlex.quote(str(failed))}"
    return run, note


def look_at(run: Run) -> Overview:
    """The snapshots as of now. On the job's own host a kill shows at once, before the snapshot has aged."""
    here = socket.gethostname()
    states = [state for snapshot in run.snapshots for state in snapshot.ranks]
    gone = {state.rank for state in states if state.host == here and state.pid > 0 and not _is_alive(state.pid)}
    return summarize(run.snapshots, time.time(), gone)


def _newest_running(folders: list[Path]) -> Run | None:
    for folder in folders[:_MOST_LOOKED_AT]:
        # An old run's damage is no reason not to show this one.
        with tolerating(Unreadable, when="looking for a running job"):
            if has_incident(folder):
                continue
            run = load_run(folder)
            if run.snapshots and look_at(run).state == RunState.RUNNING:
                return run
    return None


def _is_alive(pid: int) -> bool:
    try:
        # Where /proc hides other users' processes, only the signal behind pid_exists() finds them.
        return psutil.pid_exists(pid) and psutil.Process(pid).status() != psutil.STATUS_ZOMBIE
    except psutil.Error:
        return psutil.pid_exists(pid)
    except OverflowError:  # no process has such a number
        return False
