"""The run's folder: ``<report_dir>/<run>/`` with the incident, the events, the rescue and the status snapshots."""

import contextlib
import os
import secrets
import time
from collections.abc import Iterator
from pathlib import Path

from lightning_ddp_guard.records import Incident, Snapshot, encode
from lightning_ddp_guard.records.redaction import redact_json, remember_login
from lightning_ddp_guard.reporting.remote import is_url

END_FILE = "end.json"
EVENTS_FILE = "events.jsonl"
INCIDENT_FILE = "incident.json"
RESCUE_FILE = "rescue.ckpt"
STATUS_FILE = "status-{node}.json"
DEFAULT_REPORT_DIR = "ddp_guard"

_next_run: dict[int, str] = {}  # by process: a forked child starts runs of its own


def report_dir(chosen: str | None, root: str | os.PathLike[str] | None = None) -> str:
    """Where reports go: where the user chose, else under the Trainer's ``root``, else under the working directory."""
    folder = chosen or os.path.join(root or "", DEFAULT_REPORT_DIR)
    remember_login(folder)
    remember_login(os.fspath(root or ""))  # the checkpoints are there
    if is_url(folder):
        return folder.rstrip("/")
    return os.path.abspath(os.path.expanduser(folder))


def new_run_name() -> str:
    """Return a name such as ``20261225-103102-4f2a``."""
    return _next_run.pop(os.getpid(), "") or f"{time.strftime('%Y%m%d-%H%M%S')}-{secrets.token_hex(2)}"


def next_run_folder(report_dir: str) -> str:
    """For events that come before a run has a name, or with no guard. This process's next run takes the folder over."""
    _next_run[os.getpid()] = run = new_run_name()
    return os.path.join(report_dir, run)


@contextlib.contextmanager
def replacing(path: str) -> Iterator[str]:
    """Yield a scratch path that becomes ``path`` once the block has written it whole. Raises OSError."""
    target = Path(path)
    target.parent.mkdir(parents=True, exist_ok=True)
    scratch = target.with_name(f".{target.name}.{secrets.token_hex(4)}")
    try:
        yield str(scratch)
        os.replace(scratch, target)
    finally:
        scratch.unlink(missing_ok=True)


def write_record(path: str, record: object) -> None:
    """Write it atomically. Raises OSError."""
    text = encode(record)
    if isinstance(record, Incident | Snapshot):  # another record may hold a path that is to be opened
        text = redact_json(text)
    with replacing(path) as scratch:
        Path(scratch).write_text(text + "\n", encoding="utf-8")
