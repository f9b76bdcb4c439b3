"""A rank's journal: a ring of its latest collectives, by number, in shared memory for its peers and the watchdogs.

Calls outside the world group's order (``send``, ``recv``, and calls on subgroups or a second backend) are *asides*.
They have a small ring of their own, and pass no gate.
"""

import struct
import threading
from collections.abc import Callable, Iterable
from typing import TypeVar

from lightning_ddp_guard.diagnosis.pairing import difference
from lightning_ddp_guard.monitor.collectives.descriptions import Description, read_call
from lightning_ddp_guard.monitor.node import GENERATION_SHIFT, UNSET, index_of, optional
from lightning_ddp_guard.monitor.node.memory import (
    JOURNAL_BYTES,
    SEAL_BYTES,
    SharedMemory,
    fence,
    read_sealed,
    write_sealed,
)
from lightning_ddp_guard.records import Call

T = TypeVar("T")

RING = 256
_ASIDE_RING = 32
_SLOT_BYTES = JOURNAL_BYTES // (RING + _ASIDE_RING)
_HEAD = struct.Struct("qqqq")  # seq, signature (for an aside, its number), epoch, batch; then the description's text


class Numbering:
    """Sequence numbers for the collectives of the world group's main backend.

    DDP makes some collectives from C++, where nothing can intercept them, but the backend counts them all. So a
    sequence number is the backend's count plus an offset, which takes out the calls that ranks need not make equally
    often. Any thread may use it: the lock is never held across a call that waits for another rank.
    """

    def __init__(self, counter: Callable[[], int], first: int) -> None:
        self._counter, self._offset = counter, first - counter()
        self.paused_at: int | None = None
        self._lock = threading.RLock()  # a signal handler may make a collective of its own

    def next(self) -> int:
        with self._lock:
            return self._counter() + self._offset

    def settled(self) -> int | None:
        """``next`` for the watchdog, which may not wait: None while the number is about to be corrected."""
        if not self._lock.acquire(blocking=False):
            return None
        try:
            return self.next() if self.paused_at is None else None
        finally:
            self._lock.release()

    def use_up(self, seq: int) -> None:
        """The peers have seen a call at ``seq``, so it keeps that number even if the backend rejected it."""
        with self._lock:
            if self._counter() + self._offset == seq:
                self._offset += 1

    def skip_one(self, start: Callable[[], T]) -> T:
        """Make a call that returns at once and counts as one operation, whatever other threads do meanwhile."""
        with self._lock:
            before = self._counter()
            try:
                return start()
            finally:
                self._offset -= min(self._counter() - before, 1)

    def pause(self) -> None:
        """Leave out all that the backend counts until ``resume``. Only for the thread that makes the collectives."""
        with self._lock:
            if self.paused_at is None:
                self.paused_at = self.next()

    def resume(self) -> None:
        with self._lock:
            if self.paused_at is not None:
                self._offset -= self.next() - self.paused_at
                self.paused_at = None

    def retire(self) -> None:
        """Let go of the process group: the user may destroy it, and expect its port back."""
        with self._lock:
            self._counter, self._offset = int, self.next()


class Journal:
    """The rank's own calls write their entries. Any thread of any rank may read."""

    def __init__(self, memory: SharedMemory) -> None:
        self.memory = memory
        self._slots = [memory.journal[at : at + _SLOT_BYTES] for at in range(0, JOURNAL_BYTES, _SLOT_BYTES)]

    def write(self, seq: int, description: Description) -> None:
        counts = self.memory.counts
        head = _HEAD.pack(seq, description.signature, counts.epoch, counts.batch)
        write_sealed(self._slots[seq % RING], head + description.text)

    def write_aside(self, description: Description, number: int = UNSET) -> None:
        calls, counts = self.memory.calls, self.memory.counts
        head = _HEAD.pack(calls.claimed, number, counts.epoch, counts.batch)
        write_sealed(self._slots[RING + calls.asides % _ASIDE_RING], head + description.text)
        calls.asides += 1

    def erase(self, seq: int) -> None:
        write_sealed(self._slots[seq % RING], b"")

    def signature(self, seq: int) -> int | None:
        """None if the rank made this call from C++, or too long ago."""
        entry = self._read(seq)
        return _HEAD.unpack_from(entry)[1] if entry else None

    def has_entered(self, seq: int, signature: int) -> bool:
        """The usual case, at a glance. Only once the rank has been seen past ``seq``, which vouches for the entry."""
        fence()
        return _HEAD.unpack_from(self.memory.journal, seq % RING * _SLOT_BYTES + SEAL_BYTES)[:2] == (seq, signature)

    def call(self, seq: int) -> Call | None:
        entry = self._read(seq)
        return _call(entry, index_of(seq)) if entry else None

    def conflicts(self, other: "Journal", seq: int) -> bool:
        """Whether two ranks that have both entered this collective made calls that cannot pair."""
        if other.signature(seq) in (None, self.signature(seq)):
            return False
        mine, theirs = self.call(seq), other.call(seq)
        return mine is not None and theirs is not None and difference(mine, theirs) is not None

    def latest(self, generation: int, below: int, most: int, also: Iterable[int] = ()) -> tuple[Call, ...]:
        """The generation's last calls before the seq ``below``, asides included, oldest first.

        ``also`` has earlier seqs that matter: on NCCL a host may run far beyond the call in which the job is stuck.
        """
        start = generation << GENERATION_SHIFT
        made: list[tuple[float, Call]] = []
        for seq in reversed(range(max(start, below - RING), below)):
            if len(made) < most and (call := self.call(seq)):
                made.append((seq, call))
        count = self.memory.calls.asides
        for number in range(max(0, count - _ASIDE_RING), count):
            entry = read_sealed(self._slots[RING + number % _ASIDE_RING])
            if entry and (next_seq := _HEAD.unpack_from(entry)[0]) >= start:
                made.append((next_seq - 0.5, _call(entry, None)))
        made.sort(key=lambda pair: pair[0])
        made = made[-most:]
        earlier = [self.call(seq) for seq in sorted(set(also)) if made and start <= seq < made[0][0]]
        return (*filter(None, earlier), *(call for _, call in made))

    def _read(self, seq: int) -> bytes:
        entry = read_sealed(self._slots[seq % RING])
        return entry if entry and _HEAD.unpack_from(entry)[0] == seq else b""


def _call(entry: bytes, seq: int | None) -> Call:
    _, key, epoch, batch = _HEAD.unpack_from(entry)
    return read_call(entry[_HEAD.size :], seq, epoch, batch, optional(key) if seq is None else None)
