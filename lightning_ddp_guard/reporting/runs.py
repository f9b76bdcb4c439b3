"""From the path that a user names to one run: which run is meant, its records, and whether its processes exist."""

import os
import re
import shlex
import socket
import time
from pathlib import Path
from typing import Any

import psutil
from msgspec import Struct, field, structs

from lightning_ddp_guard._errors import tolerating
from lightning_ddp_guard.records import Incident, Snapshot, reading
from lightning_ddp_guard.records.opening import Source, Unreadable, opened
from lightning_ddp_guard.reporting.folder import DEFAULT_REPORT_DIR, EVENTS_FILE, INCIDENT_FILE, STATUS_FILE
from lightning_ddp_guard.reporting.overview import Overview, RunState, summarize

_MOST_LOOKED_AT = 20  # older runs that are opened in search of a running one
_SNAPSHOTS = STATUS_FILE.format(node="*")


class Run(Struct, frozen=True):
    """What one run left: an incident, or else its snapshots."""

    path: str
    incident: Incident | None = None
    written: dict[str, Any] = field(default_factory=dict)  # the incident's JSON, with fields unknown to this version
    snapshots: tuple[Snapshot, ...] = ()


def open_named(named: str, local: str, prefer_running: bool = False) -> tuple[Run, str]:
    """``open_run`` for the ``local`` copy of what the user has ``named``, which is how the result names it."""
    run, note = open_run(Path(local), prefer_running)
    if named == local:
        return run, note
    url = named.rstrip("/")
    return structs.replace(run, path=run.path.replace(local, url)), note.replace(local, url)


def open_run(path: Path, prefer_running: bool = False) -> tuple[Run, str]:
    """The run at ``path``, or the newest in it, and a line on the choice where there was one."""
    if not os.path.isdir(path):
        with opened(str(path)) as source:
            if not reading.is_record(source):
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


def find_runs(folder: Path) -> list[Path]:
    """The run that ``folder`` is, or the runs in it or in its default report_dir, newest first. Never empty."""
    if runs := _folders_with(folder, (INCIDENT_FILE, _SNAPSHOTS)):
        return runs[::-1]
    if attempts := find_attempts(folder):
        newest = attempts[-1] / EVENTS_FILE
        raise Unreadable(f"{folder} holds no incident and no running job. The last run's events are in {newest}.")
    nothing = f"{folder} holds no incident and no running job; a healthy run leaves nothing behind."
    for logs in ("*.log", "*.out", "*.err"):
        if any(folder.glob(logs)):
            raise Unreadable(f"{nothing} For logs, name the files: ddp-guard explain {shlex.quote(str(folder))}/{logs}")
    raise Unreadable(nothing)


def find_incidents(folder: Path) -> list[Path]:
    """Like ``find_attempts``, for those with an incident."""
    return _folders_with(folder, (INCIDENT_FILE,))


def find_attempts(folder: Path) -> list[Path]:
    """Like ``find_runs``, with the runs that left only events. Oldest first, and empty if there are none."""
    return _folders_with(folder, (INCIDENT_FILE, _SNAPSHOTS, EVENTS_FILE))


def _folders_with(folder: Path, files: tuple[str, ...]) -> list[Path]:
    try:
        if _has_any(folder, files):
            return [folder]
        for parent in (folder, folder / DEFAULT_REPORT_DIR):
            if parent.is_dir() and (runs := [child for child in parent.iterdir() if _has_any(child, files)]):
                return sorted(runs, key=_started)
    except OSError as error:
        raise Unreadable(f"{error.filename or folder} cannot be read: {error.strerror}.") from None
    return []


def has_incident(folder: Path) -> bool:
    return (folder / INCIDENT_FILE).exists()


def load_run(folder: Path) -> Run:
    """Read the run's incident or, if it has none, its snapshots."""
    if has_incident(folder):
        with opened(str(folder / INCIDENT_FILE)) as source:
            return load_file(source, str(folder))
    snapshots: list[Snapshot] = []
    for path in sorted(folder.glob(_SNAPSHOTS)):
        try:
            with opened(str(path)) as source:
                snapshots += load_file(source).snapshots
        except Unreadable:
            if path.exists():  # a node that ends well removes its file, perhaps just now
                raise
    if not snapshots:
        raise Unreadable(f"{folder} holds no snapshot any more: the job has ended.")
    return Run(str(folder), snapshots=tuple(snapshots))


def load_file(source: Source, path: str = "") -> Run:
    """Read one incident or snapshot. ``path`` names the run, if the file's own name should not."""
    record, written = reading.read_record(source)
    if isinstance(record, Snapshot):
        return Run(path or source.name, snapshots=(record,))
    return Run(path or source.name, record, written)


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


def _has_any(folder: Path, files: tuple[str, ...]) -> bool:
    with tolerating(PermissionError, when="looking into a folder, perhaps somebody else's"):
        return folder.is_dir() and any(any(folder.glob(pattern)) for pattern in files)
    return False


def _started(run: Path) -> tuple[str, float]:
    """The time in the run's name comes first: copying a folder resets the times of its files."""
    changed = run.stat().st_mtime
    if named := re.match(r"\d{8}-\d{6}", run.name):
        return named[0], changed
    return time.strftime("%Y%m%d-%H%M%S", time.localtime(changed)), changed
