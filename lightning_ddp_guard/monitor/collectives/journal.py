"""A rank's journal: a ring of its latest collectives, in shared memory, for its peers and the watchdogs to read.

Calls outside the world group's order (``send``, ``recv``, and calls on subgroups or a second backend) are *asides*.
They have a small ring of their own, and pass no gate.
"""

import struct

from lightning_ddp_guard.diagnosis.pairing import difference
from lightning_ddp_guard.monitor.collectives.descriptions import Description, read_call
from lightning_ddp_guard.monitor.node import GENERATION_SHIFT, UNSET, index_of, optional
from lightning_ddp_guard.monitor.node.memory import JOURNAL_BYTES, SharedMemory
from lightning_ddp_guard.monitor.node.ordering import SEAL_BYTES, fence, read_sealed, write_sealed
from lightning_ddp_guard.records import Call

RING = 256
_ASIDE_RING = 32
_SLOT_BYTES = JOURNAL_BYTES // (RING + _ASIDE_RING)
_HEAD = struct.Struct("qqqq")  # seq, signature (for an aside, its number), epoch, batch; then the description's text


class Journal:
    """The rank's own calls write their entries. Any thread of any rank may read."""

    def __init__(self, memory: SharedMemory) -> None:
        self.memory = memory

    def write(self, seq: int, description: Description) -> None:
        write_sealed(self._slot(seq % RING), self._entry(seq, description.signature, description))

    def write_aside(self, description: Description, number: int = UNSET) -> None:
        calls = self.memory.calls
        write_sealed(self._slot(RING + calls.asides % _ASIDE_RING), self._entry(calls.claimed, number, description))
        calls.asides += 1

    def erase(self, seq: int) -> None:
        write_sealed(self._slot(seq % RING), b"")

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

    def latest(self, generation: int, below: int, most: int) -> tuple[Call, ...]:
        """The generation's last calls before the seq ``below``, asides included, oldest first."""
        start = generation << GENERATION_SHIFT
        made: list[tuple[float, Call]] = []
        for seq in reversed(range(max(start, below - RING), below)):
            if len(made) < most and (call := self.call(seq)):
                made.append((seq, call))
        count = self.memory.calls.asides
        for number in range(max(0, count - _ASIDE_RING), count):
            entry = read_sealed(self._slot(RING + number % _ASIDE_RING))
            if entry and (next_seq := _HEAD.unpack_from(entry)[0]) >= start:
                made.append((next_seq - 0.5, _call(entry, None)))
        made.sort(key=lambda pair: pair[0])
        return tuple(call for _, call in made[-most:])

    def _slot(self, number: int) -> memoryview:
        return self.memory.journal[number * _SLOT_BYTES : (number + 1) * _SLOT_BYTES]

    def _entry(self, seq: int, key: int, description: Description) -> bytes:
        counts = self.memory.counts
        return _HEAD.pack(seq, key, counts.epoch, counts.batch) + description.text

    def _read(self, seq: int) -> bytes:
        entry = read_sealed(self._slot(seq % RING))
        return entry if entry and _HEAD.unpack_from(entry)[0] == seq else b""


def _call(entry: bytes, seq: int | None) -> Call:
    _, key, epoch, batch = _HEAD.unpack_from(entry)
    return read_call(entry[_HEAD.size :], seq, epoch, batch, optional(key) if seq is None else None)
