"""From the folder that a user names to one run's records."""

import re
import shlex
import time
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from lightning_ddp_guard.records.incident import Incident, Snapshot
from lightning_ddp_guard.records.reading import Source, Unreadable, opened, read_record
from lightning_ddp_guard.reporting.folder import INCIDENT_FILE, STATUS_FILE

_SNAPSHOTS = STATUS_FILE.format(node="*")


@dataclass(frozen=True)
class Run:
    """What one run left: an incident, or else its snapshots."""

    path: str
    incident: Incident | None = None
    written: dict[str, Any] = field(default_factory=dict)  # the incident's JSON, with fields unknown to this version
    snapshots: tuple[Snapshot, ...] = ()


def find_runs(folder: Path) -> list[Path]:
    """The run that ``folder`` is, or the runs in it or in its ``ddp_guard``, newest first. Never empty."""
    try:
        if _is_run(folder):
            return [folder]
        for parent in (folder, folder / "ddp_guard"):
            if parent.is_dir() and (runs := [child for child in parent.iterdir() if _is_run(child)]):
                return sorted(runs, key=_started, reverse=True)
    except OSError as error:
        raise Unreadable(f"{error.filename or folder} cannot be read: {error.strerror}.") from None
    log = next((path for kind in ("log", "out", "err") for path in folder.glob(f"*.{kind}")), None)
    hint = f" For logs, name the files: ddp-guard explain {shlex.quote(str(folder))}/*{log.suffix}" if log else ""
    raise Unreadable(f"{folder} holds no incident and no running job; a healthy run leaves nothing behind.{hint}")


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
    """Read one incident or snapshot."""
    record, written = read_record(source)
    if isinstance(record, Snapshot):
        return Run(path or source.name, snapshots=(record,))
    return Run(path or source.name, record, written)


def _is_run(folder: Path) -> bool:
    try:
        return folder.is_dir() and (has_incident(folder) or any(folder.glob(_SNAPSHOTS)))
    except PermissionError:  # somebody else's folder, beside the runs
        return False


def _started(run: Path) -> tuple[str, float]:
    """The time in the run's name comes first: copying a folder resets the times of its files."""
    changed = run.stat().st_mtime
    named = re.match(r"\d{8}-\d{6}", run.name)
    return named[0] if named else time.strftime("%Y%m%d-%H%M%S", time.localtime(changed)), changed
