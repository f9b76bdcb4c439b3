"""What a reader of shared memory may rely on, on ARM as on x86.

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

import struct
import threading
import zlib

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
