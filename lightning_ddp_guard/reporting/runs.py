"""From the folder that a user names to one run's records."""

import re
import shlex
import time
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from lightning_ddp_guard._errors import tolerating
from lightning_ddp_guard.records import Incident, Snapshot
from lightning_ddp_guard.records.opening import Source, Unreadable, opened
from lightning_ddp_guard.records.reading import read_record
from lightning_ddp_guard.reporting.folder import DEFAULT_REPORT_DIR, INCIDENT_FILE, STATUS_FILE

_SNAPSHOTS = STATUS_FILE.format(node="*")


@dataclass(frozen=True)
class Run:
    """What one run left: an incident, or else its snapshots."""

    path: str
    incident: Incident | None = None
    written: dict[str, Any] = field(default_factory=dict)  # the incident's JSON, with fields unknown to this version
    snapshots: tuple[Snapshot, ...] = ()


def find_runs(folder: Path) -> list[Path]:
    """The run that ``folder`` is, or the runs in it or in its default report_dir, newest first. Never empty."""
    try:
        if _is_run(folder):
            return [folder]
        for parent in (folder, folder / DEFAULT_REPORT_DIR):
            if parent.is_dir() and (runs := [child for child in parent.iterdir() if _is_run(child)]):
                return sorted(runs, key=_started, reverse=True)
    except OSError as error:
        raise Unreadable(f"{error.filename or folder} cannot be read: {error.strerror}.") from None
    nothing = f"{folder} holds no incident and no running job; a healthy run leaves nothing behind."
    for logs in ("*.log", "*.out", "*.err"):
        if any(folder.glob(logs)):
            raise Unreadable(f"{nothing} For logs, name the files: ddp-guard explain {shlex.quote(str(folder))}/{logs}")
    raise Unreadable(nothing)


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
    record, written = read_record(source)
    if isinstance(record, Snapshot):
        return Run(path or source.name, snapshots=(record,))
    return Run(path or source.name, record, written)


def _is_run(folder: Path) -> bool:
    with tolerating(PermissionError, when="looking into a folder, perhaps somebody else's"):
        return folder.is_dir() and (has_incident(folder) or any(folder.glob(_SNAPSHOTS)))
    return False


def _started(run: Path) -> tuple[str, float]:
    """The time in the run's name comes first: copying a folder resets the times of its files."""
    changed = run.stat().st_mtime
    if named := re.match(r"\d{8}-\d{6}", run.name):
        return named[0], changed
    return time.strftime("%Y%m%d-%H%M%S", time.localtime(changed)), changed
