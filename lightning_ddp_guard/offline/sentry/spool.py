"""Write the spool: a folder with one file for each envelope. Its format, in docs/incident-format.md, is fixed.

Any number of processes on any number of machines write to it, and take no lock: a frozen rank would hold it for ever.
So each keeps to the cap by measuring the folder now and then. What a process has to drop, it counts in a tally file.
Envelopes that have been sent count against the cap too, and are the first to go.
"""

import atexit
import contextlib
import json
import os
import secrets
import time
from collections import Counter
from collections.abc import Iterator, Mapping
from pathlib import Path

from sentry_sdk.envelope import Envelope

from lightning_ddp_guard._errors import log, tolerating
from lightning_ddp_guard.offline.sentry.envelopes import kind_of
from lightning_ddp_guard.offline.summary import notify
from lightning_ddp_guard.reporting.folder import replacing

SUFFIX = ".envelope"
SENT = "sent"  # the folder, inside the spool, for what a server has accepted
TALLY_FILE = "dropped-{}.json"
_BLOCK = 4096  # what the smallest file takes on disk
_RECOUNTS = 100  # per cap's worth of writing; between two, a process does not see what the others write
_RECOUNT_S = 10.0  # of a full spool, which `telemetry send` may have emptied

Dropped = Counter[tuple[str, str]]  # by reason and type of item


class SpoolWriter:
    """One process's writes to one spool. Any thread may call ``write``; at worst a race makes a count inexact."""

    def __init__(self, folder: str, cap: int) -> None:
        self._folder, self._cap = Path(folder), cap
        self._start()
        os.register_at_fork(after_in_child=self._start)  # a forked child keeps a tally of its own
        atexit.register(self._say_total)

    def _start(self) -> None:
        self._tally = self._folder / TALLY_FILE.format(secrets.token_hex(6))
        self._dropped: Dropped = Counter()
        self._tally_is_stale = False
        self._measured, self._measured_at = 0, 0.0
        self._sent: list[tuple[Path, int]] = []  # at that time, newest first, with their sizes
        self._unseen = self._cap  # bytes written since the folder was measured: this much forces a first look

    def write(self, envelope: Envelope) -> None:
        """Store the envelope, or count it as dropped."""
        data = envelope.serialize()
        size = _on_disk(len(data))
        try:
            if self._has_room(size, self._cap * _share(envelope)):
                _write_private(self._folder / f"{time.time_ns()}-{secrets.token_hex(6)}{SUFFIX}", data)
                self._unseen += size
            else:
                self._drop(kind_of(envelope), f"the spool reached its cap of {self._cap / 1e6:g} MB")
        except OSError as error:
            log.debug("The spool could not be written", exc_info=True)
            self._drop(kind_of(envelope), f"the spool could not be written: {error.strerror or error}")
        self._update_tally()

    def _has_room(self, size: int, limit: float) -> bool:
        looks_full = self._measured + self._unseen + size > limit
        if self._unseen * _RECOUNTS >= self._cap or (looks_full and time.monotonic() - self._measured_at > _RECOUNT_S):
            self._sent = sorted(_sizes(self._folder / SENT), reverse=True)
            self._measured = sum(size for _, size in (*_sizes(self._folder), *self._sent))
            self._unseen, self._measured_at = 0, time.monotonic()
        while self._sent and self._measured + self._unseen + size > limit:
            with tolerating(OSError, IndexError, when="removing an envelope that has been sent"):
                path, freed = self._sent.pop()
                path.unlink(missing_ok=True)
                self._measured -= freed
        return self._measured + self._unseen + size <= limit

    def _drop(self, kind: str, reason: str) -> None:
        if all(reason != known for known, _ in self._dropped):
            notify(f"warning: dropped a Sentry {kind}, and may drop more, because {reason} ({self._folder}).")
        self._dropped[reason, kind] += 1
        self._tally_is_stale = True

    def _update_tally(self) -> None:
        """A full disk refuses the tally too. It then stays stale, and the next write or the exit tries again."""
        if self._tally_is_stale:
            rows = [{"reason": reason, "type": kind, "count": n} for (reason, kind), n in list(self._dropped.items())]
            with tolerating(OSError, when="writing the tally of dropped envelopes"):
                _write_private(self._tally, json.dumps({"format": 1, "dropped": rows}).encode())
                self._tally_is_stale = False

    def _say_total(self) -> None:
        self._update_tally()
        for line in describe_dropped(self._dropped):
            notify(f"warning: {line}")


def describe_dropped(dropped: Dropped) -> Iterator[str]:
    """For each reason, a phrase such as ``dropped 3 events because the spool reached its cap of 100 MB``."""
    for reason in sorted({reason for reason, _ in dropped}):
        counts = {kind: count for (why, kind), count in dropped.items() if why == reason}
        yield f"dropped {count_kinds(counts)} because {reason}"


def count_kinds(counts: Mapping[str, int]) -> str:
    """Return ``3 events, 1 session``."""
    return ", ".join(f"{n} {kind}{'' if n == 1 or kind.endswith('s') else 's'}" for kind, n in sorted(counts.items()))


def _share(envelope: Envelope) -> float:
    """How much of the cap this may fill: a flood of traces or logged errors must leave room for the job's crash."""
    if (event := envelope.get_event()) is None:
        return 0.8
    exception = event.get("exception")
    errors = exception.get("values") if isinstance(exception, dict) else None
    unhandled = any((error.get("mechanism") or {}).get("handled") is False for error in errors or ())
    return 1.0 if unhandled or event.get("level") == "fatal" else 0.9


def _on_disk(size: int) -> int:
    return (size + _BLOCK - 1) // _BLOCK * _BLOCK


def _sizes(folder: Path) -> Iterator[tuple[Path, int]]:
    for path in folder.glob(f"*{SUFFIX}"):
        with contextlib.suppress(FileNotFoundError):  # no error: `telemetry send` moves files as it goes
            yield path, _on_disk(path.stat().st_size)


def _write_private(path: Path, data: bytes) -> None:
    """Write atomically, for the owner's eyes only, since events hold local variables."""
    with replacing(str(path)) as scratch, open(os.open(scratch, os.O_WRONLY | os.O_CREAT, 0o600), "wb") as file:
        file.write(data)
