"""Files that a user hands to ``ddp-guard``. Whatever is wrong with one becomes an ``Unreadable`` of one line."""

import bz2
import contextlib
import gzip
import io
import json
import lzma
import math
import os
import re
import sys
import zlib
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from typing import IO, Any

from msgspec import convert

from lightning_ddp_guard.records.incident import FORMAT, Incident, Snapshot
from lightning_ddp_guard.records.state import RankState

STDIN = "-"
LARGEST_RECORD = 256 * 2**20  # about 10,000 ranks with full stacks
MOST_RANKS = 10**6
_BLOCK = 2**18
_UNPACKERS: dict[bytes, Callable[[Any], Any]] = {b"\x1f\x8b": gzip.open, b"BZh": bz2.open, b"\xfd7zXZ": lzma.open}
_RECORD_NAME = re.compile(r"(incident|status-.*)\.json(\.\w+)?")
_RECORD_START = re.compile(r'\s*\{(\s*"format"\s*:\s*\d|.*"culprits"\s*:|.*"written"\s*:[^,]*,\s*"period")', re.S)
_NOT_TEXT = re.compile("[\x01-\x06\x0e-\x1a\x1c-\x1f]")


class Unreadable(Exception):
    """A path that cannot be explained. The text is one line that names the path and the cause."""


@dataclass(frozen=True)
class Source:
    """An open file as text: its first block, and the others on demand."""

    name: str
    head: str
    rest: Iterator[str]
    size: int = 0  # on disk, where known

    @property
    def is_record(self) -> bool:
        """Whether this is an incident or a snapshot, and not a log."""
        return bool(_RECORD_NAME.fullmatch(os.path.basename(self.name)) or _RECORD_START.match(self.head[:2000]))

    def __iter__(self) -> Iterator[str]:
        yield self.head
        yield from self.rest


@contextlib.contextmanager
def opened(path: str, may_be_empty: bool = False) -> Iterator[Source]:
    """Open a file, or standard input for ``-``, unpacking and decoding it as it is read."""
    name = "standard input" if path == STDIN else path
    try:
        with contextlib.ExitStack() as stack:
            stream: IO[bytes] = sys.stdin.buffer if path == STDIN else stack.enter_context(open(path, "rb"))
            size = 0 if path == STDIN else os.fstat(stream.fileno()).st_size
            start, stream = _peek(stream)
            if unpack := next((use for magic, use in _UNPACKERS.items() if start.startswith(magic)), None):
                start, stream = _peek(unpack(stream))
            # A log that was rotated while in use starts with a hole of NULs, which says nothing of its encoding.
            encoding = json.detect_encoding(re.sub(rb"\0{4,}", b"", start))
            text = io.TextIOWrapper(stream, encoding, errors="replace", newline="")
            blocks = iter(lambda: text.read(_BLOCK), "")
            head = next(blocks, "")
            if not head.strip() and not may_be_empty:
                raise Unreadable(f"{name} is empty.")
            if len(_NOT_TEXT.findall(head)) > len(head) / 50:
                raise Unreadable(f"{name} is not text: give a run's folder, or a log (plain, gzip, bzip2 or xz).")
            yield Source(name, head, blocks, size)
    except EOFError:
        raise Unreadable(f"{name} is truncated: unpack what is there (zcat) and pipe it to `explain -`.") from None
    except FileNotFoundError:
        raise Unreadable(f"{name} does not exist.") from None
    except (OSError, zlib.error, lzma.LZMAError, UnicodeError) as error:
        raise Unreadable(f"{name} cannot be read: {getattr(error, 'strerror', None) or error}.") from None


def read_record(source: Source) -> tuple[Incident | Snapshot, dict[str, Any]]:
    """Return the incident or snapshot in ``source``, and the JSON as it stands."""
    data = _parse(source)
    version = data.get("format") if isinstance(data, dict) else None
    if type(version) is not int or version < 1:
        raise Unreadable(f"{source.name} is not a report of ddp-guard: it has no valid `format` field.")
    if version > FORMAT:
        raise Unreadable(
            f"{source.name} is in format {version}, newer than this version reads ({FORMAT}): "
            "upgrade lightning-ddp-guard."
        )
    try:
        fields, ranks = {**data, "ranks": []}, _ranks(data.get("ranks") or [])
        record: Incident | Snapshot = (
            replace(convert(fields, Snapshot), ranks=ranks)
            if "period" in data
            else replace(convert(fields, Incident), ranks=ranks)
        )
        if isinstance(record, Snapshot) and not (0 < record.world_size <= MOST_RANKS and 0 <= record.written < 1e11):
            raise ValueError("world_size or written is out of range")
    except (ValueError, OverflowError) as error:
        raise Unreadable(f"{source.name} is damaged: {error}.") from None
    return record, data


def _parse(source: Source) -> Any:
    blocks, size = [], 0
    for block in source:
        blocks.append(block)
        size += len(block)
        if max(size, source.size) > LARGEST_RECORD:
            raise Unreadable(f"{source.name} is too large for a report: the limit is {LARGEST_RECORD >> 20} MiB.")
    try:
        return json.loads("".join(blocks))
    except (ValueError, RecursionError) as error:
        raise Unreadable(f"{source.name} is truncated or is not JSON: {error}.") from None


def _ranks(entries: Any) -> tuple[RankState, ...]:
    """An entry with no ``rank`` is the rank of its place in the list, and a null is a field left out."""
    if not isinstance(entries, list) or not all(isinstance(entry, dict) for entry in entries):
        raise ValueError("ranks is not a list of objects")
    states: list[RankState] = []
    for n, entry in enumerate(entries):
        # Most ranks have their neighbour's stack and journal, and comparing is far faster than decoding.
        shared = [name for name in ("stack", "collectives") if n and entry.get(name) == entries[n - 1].get(name)]
        own = {name: value for name, value in entry.items() if value is not None and name not in shared}
        state = convert({"rank": n} | own, RankState)
        if not math.isfinite(state.stalled_for):
            raise ValueError(f"rank {state.rank} has no finite stalled_for")
        states.append(replace(state, **{name: getattr(states[-1], name) for name in shared}))
    return tuple(states)


def _peek(stream: IO[bytes]) -> tuple[bytes, IO[bytes]]:
    """Return the first bytes, and a stream that still has them. A pipe can neither seek nor promise a full peek."""
    start = stream.read(4096)
    return start, io.BufferedReader(_Joined(io.BytesIO(start), stream))


class _Joined(io.RawIOBase):
    def __init__(self, first: IO[bytes], second: IO[bytes]) -> None:
        self._first, self._second = first, second

    def readable(self) -> bool:
        return True

    def readinto(self, buffer: Any) -> int:
        data = self._first.read(len(buffer)) or self._second.read(len(buffer))
        buffer[: len(data)] = data
        return len(data)
