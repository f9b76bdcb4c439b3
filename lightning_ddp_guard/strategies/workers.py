"""Raises GuardError in the process that has forked or spawned a stopped job's ranks, such as a notebook's kernel.

torch gives that process only the text of a rank's error, or the status of a rank that was ended. So the incident is
read from the report.
"""

import contextlib
import socket
import time
from collections.abc import Iterator
from datetime import datetime
from pathlib import Path
from typing import Any

from torch.multiprocessing.spawn import ProcessExitedException, ProcessRaisedException

from lightning_ddp_guard._errors import GuardError, tolerating
from lightning_ddp_guard.records import Incident, decode
from lightning_ddp_guard.reporting.folder import INCIDENT_FILE


@contextlib.contextmanager
def raising_their_incident(launcher: Any, report_dir: str) -> Iterator[None]:
    """Around the launch. With no report, as when every rank has raised alike, the launcher's own error stands."""
    started = time.time()
    try:
        yield
    except (ProcessExitedException, ProcessRaisedException) as error:
        workers = {process.pid for process in getattr(launcher, "procs", ())}
        if incident := _incident_of(workers, report_dir, started):
            raise GuardError(incident) from error
        raise


def _incident_of(workers: set[int], report_dir: str, started: float) -> Incident | None:
    """Other jobs may share the folder, and in a container each gets the same pids."""
    for path in Path(report_dir).glob(f"*/{INCIDENT_FILE}"):
        with tolerating(OSError, ValueError, when="reading a report"):
            incident = decode(Incident, path.read_bytes())
            is_theirs = any(state.pid in workers and state.host == socket.gethostname() for state in incident.ranks)
            if is_theirs and datetime.fromisoformat(incident.time).timestamp() >= int(started):
                return incident
    return None
