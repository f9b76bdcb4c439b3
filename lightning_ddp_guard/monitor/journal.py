"""One rank's journal: a small file in shared memory that the ranks of its node map too.

It outlives the rank that writes it, and is read without that rank's help, so it tells where a killed, frozen or
GIL-holding rank was. Writing is a store to memory: no system call. Each word has one writer, but for ``HALT``.

Positions number the world group's collectives, with the count of guarded calls (sessions) in the high bits.
"""

import contextlib
import json
import mmap
import os
import struct
import tempfile
from typing import Any, NamedTuple

SESSION_SHIFT = 40
NONE = -1

(
    # Written by the rank's main thread.
    SESSION,
    STATE,
    THREAD,
    PROGRESS,
    EPOCH,
    BATCH,
    BATCHES,
    TRAIN_PASSES,
    TRAIN_BATCHES,
    EVAL_PASSES,
    EVAL_BATCHES,
    CLAIMED,  # the position after the last collective that Python code has announced
    AT_GATE,
    SUSPECT,  # the position after a collective that did not pair
    LEFT_AT,  # the position at which the last session ended
    ASIDES,  # calls outside the world group's order so far
    CAN_RESCUE,
    EXITING,
    WATCHED,  # its watchdog is running
    # Written by its watchdog.
    HEARTBEAT,
    ENQUEUED,  # the backend's own position, which DDP's C++ calls advance too
    BLOCKED,
    RELEASED,
    RELEASED_FOR_GOOD,
    NO_STORE,
    # Written by the node's relay.
    OPENED,
    DISPUTED,
    # Written by any rank of the node.
    HALT,
) = range(28)

CLOSED, OPEN, FAILED, INTERRUPTED = range(4)

RING = 256
ASIDE_RING = 8
DESCRIPTION_BYTES = 728
PLACE = struct.Struct("d??63p63p")  # limit, whether it is set, whether the stage is the user's own, stage, hook

_ENTRY = struct.Struct("qqqq")  # signature, epoch, batch, bytes of description; after one word for the position
_SLOT = 8 + _ENTRY.size + DESCRIPTION_BYTES
_PLACE_AT = 256
_RING_AT = 512
_NOTES = {"stack": 32768, "error": 32768, "stop": 262144, "rescued": 8192, "end": 16384, "over": 64}
_NOTES_AT = _RING_AT + (RING + ASIDE_RING) * _SLOT
_NOTE_AT = {name: _NOTES_AT + sum(list(_NOTES.values())[:n]) for n, name in enumerate(_NOTES)}
_DUMP_AT = _NOTES_AT + sum(_NOTES.values())
_SIZE = _DUMP_AT + 32768


class Entry(NamedTuple):
    epoch: int
    batch: int
    description: bytes


class Journal:
    def __init__(self, descriptor: int | None) -> None:
        self.descriptor = descriptor
        self._memory = mmap.mmap(-1 if descriptor is None else descriptor, _SIZE)
        self.words = memoryview(self._memory).cast("q")

    @classmethod
    def create(cls, path: str | None) -> "Journal":
        """A new journal at ``path``, or a private one for None. Raises OSError."""
        if path is None:
            with contextlib.suppress(OSError), tempfile.TemporaryFile() as file:
                return cls._filled(os.dup(file.fileno()))
            return cls(None)
        return cls._filled(os.open(path, os.O_RDWR | os.O_CREAT | os.O_EXCL, 0o600))

    @classmethod
    def _filled(cls, descriptor: int) -> "Journal":
        try:
            # Written out, not sparse: on a full disk the first store to a hole would be a SIGBUS.
            if os.write(descriptor, bytes(_SIZE)) < _SIZE:
                raise OSError("no space left")
            os.lseek(descriptor, _DUMP_AT, os.SEEK_SET)  # where faulthandler will write
            return cls(descriptor)
        except OSError:
            os.close(descriptor)
            raise

    @classmethod
    def attach(cls, path: str) -> "Journal":
        return cls(os.open(path, os.O_RDWR))

    def __del__(self) -> None:
        if self.descriptor is not None:
            with contextlib.suppress(Exception):
                os.close(self.descriptor)

    def reached(self, session: int) -> int:
        """The position after the last collective that the rank has entered in ``session``."""
        words = self.words
        if words[SESSION] > session:
            return words[LEFT_AT]
        return max(words[CLAIMED], words[ENQUEUED])

    def write_place(self, packed: bytes) -> None:
        self._memory[_PLACE_AT : _PLACE_AT + PLACE.size] = packed

    def place(self) -> tuple[float, bool, bool, str, str]:
        limit, is_set, own, stage, hook = PLACE.unpack(self._memory[_PLACE_AT : _PLACE_AT + PLACE.size])
        return limit, is_set, own, stage.decode(errors="ignore"), hook.decode(errors="ignore")

    def write_entry(self, slot: int, position: int, signature: int, description: bytes) -> None:
        at, words = _RING_AT + slot * _SLOT, self.words
        words[at >> 3] = NONE  # so that no reader takes half of one entry and half of another
        _ENTRY.pack_into(self._memory, at + 8, signature, words[EPOCH], words[BATCH], len(description))
        at_text = at + 8 + _ENTRY.size
        self._memory[at_text : at_text + len(description)] = description
        words[at >> 3] = position

    def erase_entry(self, position: int) -> None:
        self.words[(_RING_AT + position % RING * _SLOT) >> 3] = NONE

    def signature(self, position: int) -> int | None:
        """None if the rank passed this position in C++, or too long ago."""
        word = (_RING_AT + position % RING * _SLOT) >> 3
        signature = self.words[word + 1]
        return signature if self.words[word] == position else None

    def entry(self, position: int) -> Entry | None:
        found, entry = self._slot(position % RING)
        return entry if found == position else None

    def asides(self) -> list[tuple[int, Entry]]:
        """The latest calls outside the world group's order, oldest first, with the positions they were made at."""
        count = self.words[ASIDES]
        return [self._slot(RING + number % ASIDE_RING) for number in range(max(0, count - ASIDE_RING), count)]

    def _slot(self, slot: int) -> tuple[int, Entry]:
        at = _RING_AT + slot * _SLOT
        before = self.words[at >> 3]
        raw = self._memory[at + 8 : at + _SLOT]
        _, epoch, batch, length = _ENTRY.unpack_from(raw)
        entry = Entry(epoch, batch, raw[_ENTRY.size : _ENTRY.size + length])
        return (before if self.words[at >> 3] == before else NONE), entry

    def write_note(self, name: str, text: str) -> bool:
        """Leave JSON for the other ranks of the node. Returns False if it does not fit."""
        data, at = text.encode(), _NOTE_AT[name]
        if len(data) > _NOTES[name] - 8:
            return False
        self.words[at >> 3] = 0
        self._memory[at + 8 : at + 8 + len(data)] = data
        self.words[at >> 3] = len(data)
        return True

    def note(self, name: str) -> Any:
        """The parsed note, or None."""
        at = _NOTE_AT[name]
        if length := self.words[at >> 3]:
            with contextlib.suppress(ValueError):  # caught in mid-write
                return json.loads(self._memory[at + 8 : at + 8 + length])
        return None

    def dump(self) -> str:
        """What faulthandler wrote at a crash or on request."""
        if not self._memory[_DUMP_AT]:
            return ""
        return self._memory[_DUMP_AT:].rstrip(b"\0").decode(errors="replace")
