"""Two outlets of the stream of events: the logger ``lightning_ddp_guard``, and the run's ``events.jsonl``."""

import logging
import os
import sys
from collections.abc import Iterator
from typing import TYPE_CHECKING

from lightning_ddp_guard._errors import log, tolerating
from lightning_ddp_guard.compat import sentry
from lightning_ddp_guard.records import EventKind, JobEvent, encode
from lightning_ddp_guard.records.redaction import redact_json
from lightning_ddp_guard.records.wording import name_present, printable
from lightning_ddp_guard.reporting import remote
from lightning_ddp_guard.reporting.folder import EVENTS_FILE

if TYPE_CHECKING:
    from fsspec import AbstractFileSystem

# A run has one incident at most, but may have many stalls.
_OPPOSITES = {EventKind.STALL: EventKind.STALL_CLEARED, EventKind.STALL_CLEARED: EventKind.STALL}


def to_logger(event: JobEvent) -> None:
    sentry.ignore_logger(log.name)  # Sentry has an outlet of its own
    text = printable(event.message).encode(errors="backslashreplace").decode()  # a handler may be strict about UTF-8
    log.log(_level(event), "%s", text, extra={"ddp_guard_event": event.kind.value})


def logger_prints(event: JobEvent) -> bool:
    """Whether a handler of the user's is sure to write the event where the terminal's copy would go."""
    level = _level(event)
    if not log.isEnabledFor(level) or log.filters:
        return False
    return any(each.level <= level and not each.filters and _writes_to_stderr(each) for each in _handlers())


def _level(event: JobEvent) -> int:
    return logging.ERROR if event.kind is EventKind.INCIDENT else logging.WARNING


def _handlers() -> Iterator[logging.Handler]:
    yield from log.handlers
    if log.propagate:
        yield from logging.root.handlers


def _writes_to_stderr(handler: logging.Handler) -> bool:
    stream = getattr(handler, "stream", None)
    with tolerating(OSError, ValueError, AttributeError, when="comparing the standard streams"):
        if stream is not None and stream is sys.stdout:
            return os.path.sameopenfile(sys.stdout.fileno(), sys.stderr.fileno())
    return stream is sys.stderr


def to_file(event: JobEvent) -> bool:
    """Add a line to ``events.jsonl``. Returns False if another process has announced the event. Raises OSError."""
    if not remote.is_url(event.folder):
        return _append_locally(event, event.folder)
    try:
        return remote.request(event.folder, lambda files, folder: _append_remotely(event, files, folder))
    except OSError:
        log.debug("An event did not reach %s", event.folder, exc_info=True)
        return _append_locally(event, os.path.join(remote.local_twin(event.folder), event.run))


def _append_locally(event: JobEvent, folder: str) -> bool:
    os.makedirs(folder, exist_ok=True)
    with open(os.path.join(folder, EVENTS_FILE), "a+b", buffering=0) as file:
        file.seek(0)
        # Unlike flock, this lock does not live on in a loader worker that is forked meanwhile.
        with tolerating(OSError, AttributeError, when="locking events.jsonl, which not every file system can"):
            os.lockf(file.fileno(), os.F_LOCK, 0)
        line = _next_line(event, file.read())
        file.write(line)
    return bool(line)


def _append_remotely(event: JobEvent, files: "AbstractFileSystem", folder: str) -> bool:
    """An object store cannot append, so the file is written anew."""
    path = f"{folder}/{EVENTS_FILE}"
    earlier = files.cat_file(path) if files.exists(path) else b""
    if line := _next_line(event, earlier):
        remote.make_parent(files, path)
        files.pipe_file(path, earlier + line)
    return bool(line)


def _next_line(event: JobEvent, earlier: bytes) -> bytes:
    """What to add to a file that holds ``earlier``. That is nothing for a repeat."""

    def last(kind: EventKind) -> int:
        return earlier.rfind(f'{{"event":"{kind.value}"'.encode())

    opposite = _OPPOSITES.get(event.kind)
    if event.may_repeat and last(event.kind) > (last(opposite) if opposite else -1):
        return b""
    fields = {"event": event.kind, "time": name_present(), "run": event.run, "summary": event.summary}
    line = redact_json(encode({**fields, **event.details, "message": event.message})) + "\n"
    was_cut_short = earlier and not earlier.endswith(b"\n")  # by a full disk
    return (f"\n{line}" if was_cut_short else line).encode()
