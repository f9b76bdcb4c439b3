"""Puts the recorder in front of the ProcessGroup methods: the one place that every call from Python goes through."""

import functools
import sys
from types import FrameType
from typing import Any

import torch.distributed as dist

from lightning_ddp_guard._errors import log
from lightning_ddp_guard._patching import Patches, Proceed, Wrapper
from lightning_ddp_guard.compat.torch import c10d
from lightning_ddp_guard.compat.torch.c10d import Arguments
from lightning_ddp_guard.monitor.collectives.recorder import Recorder


class Interceptor:
    """Its wrappers run on any thread. Once the patches are undone they do nothing, in case somebody has kept one."""

    def __init__(self, recorder: Recorder) -> None:
        self._recorder = recorder
        self._world: dist.ProcessGroup | None = None

    def install(self, patches: Patches) -> None:
        patches.set(self, "_world", dist.group.WORLD)
        for name, method in c10d.methods().items():
            patches.wrap(dist.ProcessGroup, name, c10d.uncompiled(self._wrapper_of(method)))
        c10d.wrap_buffer_broadcast(patches, c10d.uncompiled(self._broadcast_buffers))
        c10d.wrap_coalescing(patches, self._start_coalescing, self._end_coalescing)

    def _wrapper_of(self, method: c10d.Method) -> Wrapper:
        def record(wrapped: Proceed, group: object, args: Any, kwargs: Any) -> Any:
            run = functools.partial(wrapped, *args, **kwargs)
            if self._world is None:
                return run()
            try:
                arguments = method.read(args)
            except Exception:  # an overload that is not known here, or bad arguments that torch will reject itself
                log.debug("The arguments of %s are not compared", method.op, exc_info=True)
                arguments = Arguments()
            frame = _caller()
            if group is not self._world:
                return self._recorder.aside(f"{method.op} in a subgroup", arguments, frame, run, counted=False)
            if not method.ordered:
                return self._recorder.aside(method.op, arguments, frame, run)
            return self._recorder.collective(method.op, arguments, frame, c10d.blocks(frame), run)

        return record

    def _broadcast_buffers(self, wrapped: Proceed, _: object, args: Any, kwargs: Any) -> Any:
        run = functools.partial(wrapped, *args, **kwargs)
        # With no tensors nothing is sent, and a rank may well make the call alone.
        if self._world is None or len(args) < 2 or args[0] is not self._world or not args[1]:
            return run()
        return self._recorder.collective("broadcast of module state", Arguments(), _caller(), True, run)

    def _start_coalescing(self, wrapped: Proceed, group: object, args: Any, kwargs: Any) -> Any:
        if group is not self._world:
            return wrapped(*args, **kwargs)
        self._recorder.start_coalescing()
        try:
            return wrapped(*args, **kwargs)
        except BaseException:
            self._recorder.end_coalescing()
            raise

    def _end_coalescing(self, wrapped: Proceed, group: object, args: Any, kwargs: Any) -> Any:
        try:
            return wrapped(*args, **kwargs)
        finally:
            if group is self._world:
                self._recorder.end_coalescing()


def _caller() -> FrameType:
    """The frame that called the wrapper which calls this."""
    frame = sys._getframe(2)
    while frame.f_back is not None and frame.f_code.co_filename.endswith(c10d.WRAPPER_FILES):
        frame = frame.f_back
    return frame
