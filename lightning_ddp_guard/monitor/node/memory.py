"""One rank's file in shared memory, which the other ranks of its node map too.

It outlives the rank that writes it, and is read without that rank's help. So it tells where a rank was even if that
rank has been killed, is frozen, or holds the GIL. It holds the status, the notices, the journal and any stack dump.

Ranks read each other's memory with no lock, since a rank may die or freeze at any instruction. The hardware promises
little: an aligned word is never torn, and a store is seen in the end. ARM may show two stores in either order, and even
x86 lets a load overtake a store. Everything beyond that comes from two rules.

1. **Whatever is longer than a word is sealed** with its length and checksum. A reader gets a whole record or none, in
   whatever order the bytes arrive.
2. **A word that vouches for a record is fenced from it on both sides.** ``write_sealed`` ends with a fence and
   ``read_sealed`` begins with one. So whoever has seen a word that was stored after a record also sees that record:
   ``claimed`` vouches for a journal entry, ``state`` for the failure, and ``halting`` for the stop notice.

Nothing relies on the order of two words of the status, unless ``fence`` stands between them. A diagnosis may thus see a
mix of two moments, which is why a verdict on living ranks needs two looks in a row.
"""

import mmap
import os
import struct
import tempfile
import threading
import weakref
import zlib
from typing import TypeVar

from lightning_ddp_guard._errors import tolerating
from lightning_ddp_guard.monitor.node import status
from lightning_ddp_guard.monitor.node.status import Place, view_of
from lightning_ddp_guard.records import Name, decode, encode

T = TypeVar("T")

_SEAL = struct.Struct("II")  # length, checksum
SEAL_BYTES = _SEAL.size


def fence() -> None:
    """A full memory barrier, for which Python has no call of its own.

    Releasing a lock is a store-release, and taking it again a load-acquire. ARMv8 keeps that pair in order, all earlier
    accesses before it and all later ones after it. On x86 each is a locked instruction, which is a barrier by itself.
    """
    lock = threading.Lock()
    lock.acquire()
    lock.release()
    lock.acquire()


def seal(payload: bytes) -> bytes:
    return _SEAL.pack(len(payload), zlib.crc32(payload)) + payload


def write_sealed(memory: memoryview, payload: bytes) -> None:
    """Raises ValueError if the payload does not fit."""
    memory[: SEAL_BYTES + len(payload)] = seal(payload)
    fence()


def read_sealed(memory: memoryview) -> bytes:
    """The payload; or nothing, if none was written or it was caught in mid-write."""
    fence()
    length, checksum = _SEAL.unpack_from(memory)
    payload = bytes(memory[SEAL_BYTES : SEAL_BYTES + length])
    return payload if zlib.crc32(payload) == checksum else b""


class Topic(Name):
    """What a rank can leave for its node to read. The main thread writes the first two, and the watchdog the rest."""

    FACTS = "facts"
    FAILURE = "failure"
    STACK = "stack"
    STOP = "stop"
    PRINTED = "printed"
    WRITTEN = "written"
    RESCUED = "rescued"
    END = "end"
    OVER = "over"


JOURNAL_BYTES = 288 * 768
_VIEW_BYTES = 128  # a cache line or two for each view, so that one writer does not slow the readers of another
_FLAGS = (Topic.PRINTED, Topic.WRITTEN, Topic.OVER)
_NOTICE_BYTES = dict.fromkeys(Topic, 32768) | {Topic.STOP: 262144} | dict.fromkeys(_FLAGS, 64)
_DUMP_BYTES = 32768
_SIZE = 8 * _VIEW_BYTES + JOURNAL_BYTES + sum(_NOTICE_BYTES.values()) + _DUMP_BYTES


class SharedMemory:
    """One rank's status, journal and notices, in a file that its peers map.

    Any thread of any rank may read. ``status`` says which thread of the rank itself may write what.
    """

    def __init__(self, descriptor: int, *, writable: bool) -> None:
        self.descriptor = descriptor  # -1 for memory that has no file
        if descriptor >= 0:
            weakref.finalize(self, os.close, descriptor).atexit = False
        self._rest = memoryview(mmap.mmap(descriptor, _SIZE))
        self.main = view_of(status.MainFields, self._take(_VIEW_BYTES), writable=writable)
        self.counts = view_of(status.CountFields, self._take(_VIEW_BYTES), writable=writable)
        self.calls = view_of(status.CallFields, self._take(_VIEW_BYTES), writable=writable)
        self.watchdog = view_of(status.WatchdogFields, self._take(_VIEW_BYTES), writable=writable)
        self.relay = view_of(status.RelayFields, self._take(_VIEW_BYTES), writable=writable)
        if not writable:
            self._rest = self._rest.toreadonly()
        self.sealed_place = self._take(3 * _VIEW_BYTES)[: SEAL_BYTES + status.PLACE_BYTES]
        self.journal = self._take(JOURNAL_BYTES)
        self._notices = {topic: self._take(size) for topic, size in _NOTICE_BYTES.items()}
        self._dump = self._take(_DUMP_BYTES)
        self._last_place = Place()

    def _take(self, size: int) -> memoryview:
        part, self._rest = self._rest[:size], self._rest[size:]
        return part

    @classmethod
    def create(cls, path: str) -> "SharedMemory":
        """Raises OSError."""
        return cls._filled(os.open(path, os.O_RDWR | os.O_CREAT | os.O_EXCL, 0o600))

    @classmethod
    def private(cls) -> "SharedMemory":
        """For a rank with no peers. It has a file if it can, since faulthandler can write nowhere else."""
        with tolerating(OSError, when="making a file for stack dumps"), tempfile.TemporaryFile() as file:
            return cls._filled(os.dup(file.fileno()))
        return cls(-1, writable=True)

    @classmethod
    def attach(cls, path: str) -> "SharedMemory":
        """A peer's. Raises OSError."""
        return cls(os.open(path, os.O_RDWR), writable=False)

    @classmethod
    def _filled(cls, descriptor: int) -> "SharedMemory":
        try:
            # Written out, not sparse: on a full disk the first store to a hole would be a SIGBUS.
            if os.write(descriptor, bytes(_SIZE)) < _SIZE:
                raise OSError("no space left")
            os.lseek(descriptor, _SIZE - _DUMP_BYTES, os.SEEK_SET)  # where faulthandler will write
        except OSError:
            os.close(descriptor)
            raise
        return cls(descriptor, writable=True)

    def reached(self, generation: int) -> int:
        """The seq after the last collective that the rank has entered in ``generation``."""
        seq = max(self.calls.claimed, self.watchdog.enqueued)
        if seq >> status.GENERATION_SHIFT <= generation:
            return seq
        fence()  # the new generation's seq vouches for `left_at`
        return self.main.left_at

    def place(self) -> Place:
        """The rank's place or, if it is moving just now, the last one seen."""
        if packed := read_sealed(self.sealed_place):
            self._last_place = Place.unpack(packed)
        return self._last_place

    def write_notice(self, topic: Topic, record: object) -> None:
        with tolerating(ValueError, when=f"leaving a {topic} notice that is too long"):
            write_sealed(self._notices[topic], encode(record).encode())

    def notice(self, topic: Topic, kind: type[T]) -> T | None:
        text = read_sealed(self._notices[topic])
        return decode(kind, text) if text else None

    def dump(self) -> str:
        """What faulthandler wrote at a crash or on request."""
        if not self._dump[0]:
            return ""
        return bytes(self._dump).rstrip(b"\0").decode(errors="replace")
