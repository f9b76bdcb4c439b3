"""Puts the recorder in front of the ProcessGroup methods: the one place that every call from Python goes through."""

import functools
import sys
from collections.abc import Callable, Sequence
from typing import Any

import torch
import torch.distributed as dist

from lightning_ddp_guard._patching import Patches
from lightning_ddp_guard.compat.lightning.callers import WRAPPER_FILE
from lightning_ddp_guard.compat.torch import c10d
from lightning_ddp_guard.compat.torch.c10d import Arguments
from lightning_ddp_guard.monitor.recorder import Recorder

Method = Callable[..., Any]
Reader = Callable[[Sequence[Any]], Arguments]


class Interceptor:
    """Its wrappers do nothing once ``recorder`` is None, in case somebody has kept one or wrapped it again."""

    def __init__(self, recorder: Recorder, world: dist.ProcessGroup) -> None:
        self.recorder: Recorder | None = recorder
        self._world: dist.ProcessGroup | None = world

    def install(self, patches: Patches) -> None:
        for table, ordered in ((c10d.COLLECTIVES, True), (c10d.MESSAGES, False)):
            for name, (op, read) in table.items():
                if hasattr(dist.ProcessGroup, name):
                    patches.replace(dist.ProcessGroup, name, functools.partial(self._method, op, read, ordered))
        if hasattr(dist, c10d.BUFFER_BROADCAST):
            patches.replace(dist, c10d.BUFFER_BROADCAST, self._buffer_broadcast)
        if all(hasattr(dist.ProcessGroup, name) for name in c10d.COALESCING):
            patches.replace(dist.ProcessGroup, c10d.COALESCING[0], self._start_coalescing)
            patches.replace(dist.ProcessGroup, c10d.COALESCING[1], self._end_coalescing)

    def retire(self) -> None:
        self.recorder = self._world = None

    def _method(self, op: str, read: Reader, ordered: bool, original: Method) -> Method:
        def method(group: dist.ProcessGroup, /, *args: Any, **kwargs: Any) -> Any:
            recorder = self.recorder
            if recorder is None:
                return original(group, *args, **kwargs)
            try:
                arguments = read(args)
            except Exception:  # an overload that is not known here, or bad arguments that torch will reject itself
                arguments = Arguments()
            frame = _caller()
            run = functools.partial(original, group, *args, **kwargs)
            if group is not self._world:
                return recorder.aside(f"{op} in a subgroup", arguments, frame, run, counted=False)
            if not ordered:
                return recorder.aside(op, arguments, frame, run)
            return recorder.collective(op, arguments, frame, c10d.blocks(frame), run)

        return _uncompiled(method)

    def _buffer_broadcast(self, original: Method) -> Method:
        def broadcast(*args: Any, **kwargs: Any) -> Any:
            recorder = self.recorder
            # With no tensors nothing is sent, and a rank may well make the call alone.
            if recorder is None or len(args) < 2 or args[0] is not self._world or not args[1]:
                return original(*args, **kwargs)
            run = functools.partial(original, *args, **kwargs)
            return recorder.collective("broadcast of module state", Arguments(), _caller(), True, run)

        return _uncompiled(broadcast)

    def _start_coalescing(self, original: Method) -> Method:
        def start(group: dist.ProcessGroup, /, *args: Any, **kwargs: Any) -> Any:
            if self.recorder is None or group is not self._world:
                return original(group, *args, **kwargs)
            self.recorder.start_coalescing()
            try:
                return original(group, *args, **kwargs)
            except BaseException:
                self.recorder.end_coalescing()
                raise

        return start

    def _end_coalescing(self, original: Method) -> Method:
        def end(group: dist.ProcessGroup, /, *args: Any, **kwargs: Any) -> Any:
            try:
                return original(group, *args, **kwargs)
            finally:
                if self.recorder is not None and group is self._world:
                    self.recorder.end_coalescing()

        return end


def _caller() -> Any:
    frame = sys._getframe(2)
    while frame.f_back is not None and frame.f_code.co_filename.endswith(WRAPPER_FILE):
        frame = frame.f_back
    return frame


def _uncompiled(function: Method) -> Method:
    """After a graph break, torch.compile would go on to compile the guard's own frames."""
    return torch.compiler.disable(function) if "torch._dynamo" in sys.modules else function
