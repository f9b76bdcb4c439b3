"""The spool: a folder with one file for each envelope. docs/offline.md has the format, which must stay readable.

Any number of processes on any number of machines write to it, and take no lock: a frozen rank would hold it for ever.
"""

import atexit
import contextlib
import json
import os
import secrets
import time
from collections import Counter
from collections.abc import Mapping
from pathlib import Path

from lightning_ddp_guard.offline.envelopes import Envelope, serialize
from lightning_ddp_guard.offline.mode import SPOOL_NAME
from lightning_ddp_guard.offline.summary import say
from lightning_ddp_guard.reporting.folder import replacing

SUFFIX = ".envelope"
DAMAGED, REJECTED = "damaged", "rejected"
_TALLIES = "dropped-*.json"
_BLOCK = 4096  # what the smallest file takes on disk
_RECOUNTS = 100  # per cap's worth of writing; between two, a process does not see what the others write
_RECOUNT_S = 10.0  # of a full spool, which `telemetry send` may have emptied

Dropped = Counter[tuple[str, str]]  # by reason and type of item


class SpoolWriter:
    """One process's writes to one spool."""

    def __init__(self, folder: str, cap: int) -> None:
        self._folder, self._cap = folder, cap
        self._start()
        os.register_at_fork(after_in_child=self._start)
        atexit.register(self._say_total)

    def _start(self) -> None:
        self._name = secrets.token_hex(6)
        self._dropped: Dropped = Counter()
        self._tally_is_stale = False
        self._used = 0
        self._unseen = self._cap  # bytes written since the folder was measured: this much forces a first look
        self._measured_at = 0.0

    def write(self, envelope: Envelope) -> None:
        """Store the envelope, or count it as dropped."""
        data = serialize(envelope)
        size = _on_disk(len(data))
        try:
            if self._has_room(size, self._cap * _share(envelope)):
                _write_private(os.path.join(self._folder, f"{time.time_ns()}-{secrets.token_hex(6)}{SUFFIX}"), data)
                self._used += size
                self._unseen += size
            else:
                self._drop(envelope, f"the spool reached its cap of {self._cap / 1e6:g} MB")
        except OSError as error:
            self._drop(envelope, f"the spool could not be written: {error.strerror or error}")
        if self._tally_is_stale:
            self._write_tally()

    def _has_room(self, size: int, limit: float) -> bool:
        looks_full = self._used + size > limit
        if self._unseen * _RECOUNTS >= self._cap or (looks_full and time.monotonic() - self._measured_at > _RECOUNT_S):
            self._used, self._unseen, self._measured_at = _measure(self._folder), 0, time.monotonic()
        return self._used + size <= limit

    def _drop(self, envelope: Envelope, reason: str) -> None:
        if all(reason != known for known, _ in self._dropped):
            say(f"warning: dropped a Sentry {envelope.kind}, and may drop more, because {reason} ({self._folder}).")
        self._dropped[reason, envelope.kind] += 1
        self._tally_is_stale = True

    def _write_tally(self) -> None:
        rows = [{"reason": reason, "type": kind, "count": n} for (reason, kind), n in list(self._dropped.items())]
        with contextlib.suppress(OSError):
            path = os.path.join(self._folder, _TALLIES.replace("*", self._name))
            _write_private(path, json.dumps({"format": 1, "dropped": rows}).encode())
            self._tally_is_stale = False

    def _say_total(self) -> None:
        if self._tally_is_stale:
            self._write_tally()
        for line in describe_dropped(self._dropped):
            say(f"warning: {line}")


def find_spools(given: Path) -> list[Path]:
    """The folders that a user may mean by a spool, a ``report_dir`` or a ``default_root_dir``."""
    return [path for path in (given, given / SPOOL_NAME, given / "ddp_guard" / SPOOL_NAME) if path.is_dir()]


def waiting(folder: Path) -> list[Path]:
    """The envelopes in ``folder``, oldest first. A name that starts with a dot is a file still being written."""
    return sorted(path for path in folder.iterdir() if path.suffix == SUFFIX and not path.name.startswith("."))


def tallies(folder: Path) -> list[Path]:
    return sorted(folder.glob(_TALLIES))


def read_tally(path: Path) -> Dropped:
    """Raises OSError, or ValueError if the file is damaged."""
    try:
        rows = json.loads(path.read_bytes())["dropped"]
        return Counter({(str(row["reason"]), str(row["type"])): int(row["count"]) for row in rows})
    except (ValueError, LookupError, TypeError, OverflowError):
        raise ValueError("it is not a count of dropped envelopes") from None


def describe_dropped(dropped: Dropped) -> list[str]:
    return [
        f"dropped {count_kinds({kind: n for (why, kind), n in dropped.items() if why == reason})} because {reason}"
        for reason in sorted({reason for reason, _ in dropped})
    ]


def count_kinds(counts: Mapping[str, int]) -> str:
    """Return ``3 events, 1 session``."""
    return ", ".join(f"{n} {kind}{'' if n == 1 or kind.endswith('s') else 's'}" for kind, n in sorted(counts.items()))


def set_aside(path: Path, shelf: str) -> Path:
    """Move a file into a folder beside it, where later runs do not look. Raises OSError."""
    if path.parent.name == shelf:
        return path
    target = path.parent / shelf / path.name
    target.parent.mkdir(exist_ok=True)
    if target.exists():
        target = target.with_stem(f"{path.stem}-{secrets.token_hex(4)}")
    return path.rename(target)


def _share(envelope: Envelope) -> float:
    """How much of the cap this may fill: a flood of traces or logged errors must leave room for the job's crash."""
    if envelope.kind != "event":
        return 0.8
    event = envelope.event
    exception = event.get("exception")
    errors = exception.get("values") or () if isinstance(exception, dict) else ()
    unhandled = any((error.get("mechanism") or {}).get("handled") is False for error in errors)
    return 1.0 if unhandled or event.get("level") == "fatal" else 0.9


def _on_disk(size: int) -> int:
    return -(-size // _BLOCK) * _BLOCK


def _measure(folder: str) -> int:
    total = 0
    with contextlib.suppress(FileNotFoundError), os.scandir(folder) as entries:
        for entry in entries:
            with contextlib.suppress(FileNotFoundError):
                total += _on_disk(entry.stat().st_size) if entry.name.endswith(SUFFIX) else 0
    return total


def _write_private(path: str, data: bytes) -> None:
    """Events hold local variables, so only their owner may read them."""
    with (
        replacing(path) as scratch,
        open(scratch, "xb", opener=lambda name, flags: os.open(name, flags, 0o600)) as file,
    ):
        file.write(data)
