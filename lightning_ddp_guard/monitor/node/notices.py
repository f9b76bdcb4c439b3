"""What a rank leaves in shared memory about its own main thread: where it is, and what it raised."""

import traceback

import msgspec

from lightning_ddp_guard.diagnosis.failures import recognise
from lightning_ddp_guard.monitor.node.memory import SharedMemory, Topic
from lightning_ddp_guard.records import Frame
from lightning_ddp_guard.records.redaction import redact
from lightning_ddp_guard.records.wording import printable

_MOST_REDACTED = 20_000  # characters: enough that a secret which the summary cuts short is still seen whole


class Stack(msgspec.Struct, frozen=True):
    progress: int  # the rank's, when the stack was taken
    frames: tuple[Frame, ...]
    groups: tuple[tuple[str, int], ...] = ()  # as in `RankState`


class Failure(msgspec.Struct, frozen=True):
    """An exception of one rank, as its peers read it."""

    generation: int
    error: str
    from_backend: bool  # it reports a lost peer or follows its death, so it is a symptom and not a cause
    frames: tuple[Frame, ...]
    kind: str = ""  # from the table of failures, by the whole message

    @classmethod
    def of(cls, error: BaseException, generation: int, from_backend: bool, frames: tuple[Frame, ...]) -> "Failure":
        lines = traceback.format_exception_only(type(error), error)
        text = lines[-1] if isinstance(error, SyntaxError) else lines[0]
        summary = printable(redact(text.strip().splitlines()[0][:_MOST_REDACTED])[:300])
        kind = recognise(error)
        return cls(generation, summary, from_backend, frames, kind.name if kind else "")


def current_stack(memory: SharedMemory) -> Stack:
    """The stack that the rank's watchdog has published, unless the rank has moved on since."""
    stack = memory.notice(Topic.STACK, Stack)
    if stack is None or stack.progress != memory.main.progress:
        return Stack(memory.main.progress, ())
    return stack
