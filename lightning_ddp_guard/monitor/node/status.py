"""A rank's status: typed views of the words that it shares with its node. Writing one is a plain store to memory.

There is one view for each writer, so every field has exactly one. Peers get views that refuse to be written.
``memory`` says what a reader may rely on.

A *generation* counts the guarded calls that a process group has seen. A *sequence number* (``seq``) counts the
collectives of the world group, with the generation in its high bits, so that it only ever grows.
"""

import ctypes
import struct
from enum import IntEnum
from typing import Any, NamedTuple, TypeVar

GENERATION_SHIFT = 40
UNSET = -1

Fields = TypeVar("Fields", bound=ctypes.Structure)


def _shared(view: type[Fields]) -> type[Fields]:
    """Lay out the annotated fields as C words."""
    words: dict[type, Any] = {int: ctypes.c_int64, bool: ctypes.c_bool}
    view._fields_ = [(name, words[kind]) for name, kind in view.__annotations__.items()]
    return view


class CallState(IntEnum):
    """How a rank's guarded call stands."""

    CLOSED = 0
    OPEN = 1
    FAILED = 2
    INTERRUPTED = 3


@_shared
class MainFields(ctypes.Structure):
    """The state of the rank's guarded call. Written by the rank's main thread: the one that opened the guard."""

    generation: int
    state: int  # a CallState
    thread: int  # as Python names it
    native_thread: int  # as the kernel does
    progress: int  # grows whenever the rank gets anywhere
    suspect: int  # the seq after a collective that did not pair with a peer's
    left_at: int  # the seq at which the last generation ended
    at_gate: bool
    watched: bool  # the watchdog has been started, and not yet stopped
    exiting: bool  # the process is on its way out with an uncaught error


@_shared
class CountFields(ctypes.Structure):
    """Where the rank is in its loops, as in ``RankState``. Written by the main thread."""

    epoch: int  # or UNSET
    batch: int  # or UNSET
    batches: int
    train_passes: int
    train_batches: int
    eval_passes: int
    eval_batches: int
    backwards: int
    can_rescue: bool


@_shared
class CallFields(ctypes.Structure):
    """How far the rank has got in its collectives.

    Written by the main thread, or by autograd's while the main thread waits for it in backward.
    """

    claimed: int  # the seq after the last collective that Python code has announced
    asides: int  # how many calls were outside the world group's order


@_shared
class WatchdogFields(ctypes.Structure):
    """The rank's heartbeat, and what its watchdog has seen and decided.

    Written by the rank's watchdog. The last five speak for the whole node, so readers ask every rank.
    """

    heartbeat: int
    enqueued: int  # the backend's own seq, which DDP's calls from C++ advance too
    in_flight: int  # as in `RankState`, or UNSET. It is kept up to date only while the rank makes no progress
    completed: int  # collectives that its device has completed, likewise
    unreached: int  # as in `RankState`, likewise
    blocked: bool  # the main thread is inside a call of torch.distributed
    debugged: bool  # the main thread is stopped in a debugger
    terminated: bool  # the rank is ending of a SIGTERM that no fault came before
    stood_down: bool  # the guard cannot work, so the job goes on without it. The main thread may set it too
    preempted: int  # the generation in which it heard of a pre-emption. The main thread may set it too
    released: int  # gates below this seq open although not all ranks met there
    passed_unseen: int  # the same, where every rank has entered the call: a line that keeps doing so is not gated
    no_store: bool  # the store is lost, so gates compare this node alone
    halting: bool  # the job is being stopped


@_shared
class RelayFields(ctypes.Structure):
    """How the gates between nodes have turned out.

    Written by the node's relay thread, which runs on the node's first rank.
    """

    opened: int  # the seq after the last gate at which all nodes agreed
    disputed: int  # the seq after the last at which they did not


def view_of(view: type[Fields], memory: memoryview, *, writable: bool) -> Fields:
    if not writable:
        view = type(view.__name__, (view,), {"__setattr__": _refuse})
    return view.from_buffer(memory)


def _refuse(view: object, name: str, value: object) -> None:
    raise AttributeError(f"{name} belongs to another rank")


class Place(NamedTuple):
    """Where in its work a rank is, and how long it may stay there. Written by the main thread, as a sealed record."""

    limit: float = 0.0  # inf: no limit
    limit_set: bool = False
    is_section: bool = False  # the stage is a name that the user gave to stage()
    stage: str = ""
    hook: str = ""

    def pack(self) -> bytes:
        stage, hook = (text.encode(errors="backslashreplace") for text in (self.stage, self.hook))
        return _PLACE.pack(self.limit, self.limit_set, self.is_section, stage, hook)

    @classmethod
    def unpack(cls, packed: bytes) -> "Place":
        limit, limit_set, is_section, stage, hook = _PLACE.unpack(packed)
        return cls(limit, limit_set, is_section, stage.decode(errors="ignore"), hook.decode(errors="ignore"))


_PLACE = struct.Struct("d??63p63p")
PLACE_BYTES = _PLACE.size


def optional(word: int) -> int | None:
    return None if word == UNSET else word


def index_of(seq: int) -> int:
    """A sequence number within its generation, as reports give it."""
    return seq & ((1 << GENERATION_SHIFT) - 1)
