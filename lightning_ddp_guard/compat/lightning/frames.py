"""Lightning rejects missing GPUs and wrong launcher settings before it calls any hook of the strategy.

It does read two of the strategy's properties first: ``parallel_devices`` in the Trainer's constructor, and ``launcher``
as a Trainer call begins. From there these functions find the caller. If a release of Lightning moves things they find
nothing, and its own errors stand.
"""

import sys
from collections.abc import Iterator, Mapping
from types import FrameType
from typing import Any

_DEPTH = 8


def _lightning_frames(function: str, module: str) -> Iterator[FrameType]:
    frame: FrameType | None = sys._getframe(2)
    for _ in range(_DEPTH):
        if frame is None:
            return
        if frame.f_code.co_name == function and frame.f_globals.get("__name__", "").endswith(module):
            yield frame
        frame = frame.f_back


def trainer_arguments() -> Mapping[str, Any] | None:
    """The arguments of the Trainer whose constructor is running."""
    return next((dict(frame.f_locals) for frame in _lightning_frames("__init__", ".trainer.trainer")), None)


def launching_trainer() -> Any | None:
    """The Trainer whose ``fit``, ``validate``, ``test`` or ``predict`` is about to launch its processes."""
    frames = _lightning_frames("_call_and_handle_interrupt", ".trainer.call")
    return next((frame.f_locals.get("trainer") for frame in frames), None)
