"""Puts the recorder in front of the ProcessGroup methods: the one place that every call from Python goes through."""

import functools
import sys
from collections.abc import Callable, Sequence
from types import FrameType
from typing import Any

import torch.distributed as dist

from lightning_ddp_guard._errors import log
from lightning_ddp_guard._patching import Patches, Proceed, Wrapper
from lightning_ddp_guard.compat.torch import c10d, devices, functional, groups
from lightning_ddp_guard.compat.torch.c10d import Arguments
from lightning_ddp_guard.compat.torch.execution import Line, uncompiled
from lightning_ddp_guard.monitor.collectives.recorder import Recorder
from lightning_ddp_guard.records import SECOND_BACKEND


class Interceptor:
    """Wraps torch's collectives, and tells the recorder of each call.

    The wrappers run on any thread. Once the patches are undone they do nothing, in case somebody has kept one.
    """

    def __init__(self, recorder: Recorder, backend: groups.MainBackend) -> None:
        self._recorder, self._numbering = recorder, recorder.numbering
        self._counts_messages, self._main_devices = backend.counts_messages, backend.devices
        self._world: dist.ProcessGroup | None = None

    def install(self, patches: Patches) -> None:
        patches.set(self, "_world", dist.group.WORLD)
        self._recorder.served = groups.device_types(self._world)
        self._recorder.follows_device = devices.uses_nccl() or devices.queue() is not None
        for name, method in c10d.methods().items():
            patches.wrap(dist.ProcessGroup, name, uncompiled(self._wrapper_of(method)))
        c10d.wrap_buffer_broadcast(patches, uncompiled(self._broadcast_buffers))
        c10d.wrap_coalescing(patches, self._start_coalescing, self._end_coalescing)
        if functional.FUNCTIONAL.is_available(warn=dist.get_rank() == 0):
            patches.callback(functional.intercept(self._functional))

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
            frame = caller()
            if group is not self._world:
                label = groups.label_of(group) if method.ordered else ""
                self._recorder.aside(f"{method.op} in a subgroup", arguments, frame, label)
                return run()
            if self._main_devices and (device := self._other_device(args, kwargs)):
                self._recorder.aside(method.op, arguments, frame, SECOND_BACKEND + device if method.ordered else "")
                return run()
            if not method.ordered:
                self._recorder.aside(method.op, arguments, frame)
                return self._run_uncounted(method, run)
            blocks = self._recorder.position.gated and c10d.blocks(frame)  # in a hot loop, finding out would be wasted
            return self._recorder.collective(method.op, arguments, frame, blocks, run)

        return record

    def _other_device(self, args: Any, kwargs: Any) -> str | None:
        """The call's type of device, if that sends it to a second backend."""
        device = c10d.device_type(args, kwargs)
        return None if self._main_devices is None or device in self._main_devices else device

    def _functional(self, group: Any, op: str, arguments: Arguments, device: str, run: Callable[[], Any]) -> Any:
        """It returns at once, and its caller waits when it first uses the result. So it passes no gate."""
        frame = caller()
        if group is not self._world:
            self._recorder.aside(f"{op} in a subgroup", arguments, frame, groups.label_of(group))
        elif self._main_devices and device not in self._main_devices:
            self._recorder.aside(op, arguments, frame, SECOND_BACKEND + device)
        else:
            return self._recorder.collective(op, arguments, frame, False, run)
        return run()

    def _run_uncounted(self, method: c10d.Method, run: Callable[[], Any]) -> Any:
        if self._counts_messages and method.op in ("send", "recv"):
            return self._numbering.skip_one(run)
        if self._numbering.paused_at is not None or not self._recorder.is_own():
            return run()
        self._numbering.pause()
        try:
            return run()
        finally:
            self._numbering.resume()

    def _broadcast_buffers(self, wrapped: Proceed, _: object, args: Any, kwargs: Any) -> Any:
        run = functools.partial(wrapped, *args, **kwargs)
        # With no tensors nothing is sent, and a rank may well make the call alone.
        if self._world is None or len(args) < 2 or args[0] is not self._world or not args[1]:
            return run()
        if self._main_devices and self._other_device(args[1:2], {}):
            return run()
        return self._recorder.collective("broadcast of module state", Arguments(), caller(), True, run)

    def _start_coalescing(self, wrapped: Proceed, group: object, args: Any, kwargs: Any) -> Any:
        """Releases of torch count a coalesced batch in different ways, so the guard does not count it at all."""
        if group is not self._world or not self._recorder.is_own():
            return wrapped(*args, **kwargs)
        self._numbering.pause()
        try:
            return wrapped(*args, **kwargs)
        except BaseException:
            self._numbering.resume()
            raise

    def _end_coalescing(self, wrapped: Proceed, group: object, args: Any, kwargs: Any) -> Any:
        try:
            return wrapped(*args, **kwargs)
        finally:
            if group is self._world and self._recorder.is_own():
                self._numbering.resume()


def is_in_call(stack: Sequence[Line]) -> bool:
    """Whether a thread with this stack is inside the backend. NCCL blocks there, at a group's first collective."""
    return any(file == __file__ for file, _, _ in stack)


def caller() -> FrameType:
    """The frame that called the wrapper which calls this."""
    frame = sys._getframe(2)
    while frame.f_back is not None and frame.f_code.co_filename.endswith(c10d.WRAPPER_FILES):
        frame = frame.f_back
    return frame
