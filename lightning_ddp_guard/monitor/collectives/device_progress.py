"""Tells a device that waits in a collective from one that has not come to it yet.

On NCCL the hosts run ahead, so every rank has enqueued the same calls whichever GPU is stuck. An event in front of each
collective shows which: a device that has not passed the event is still at its own work.
"""

import collections
import functools
from collections.abc import Callable

import torch

from lightning_ddp_guard._deadlines import NoThread, Task
from lightning_ddp_guard._errors import tolerating
from lightning_ddp_guard.compat.torch import ddp, streams
from lightning_ddp_guard.compat.torch.execution import breaks_graph

_MOST_EVENTS = 256

_Event = tuple[streams.Event, int]  # with the number of collectives before it


class DeviceProgress:
    """The rank's own calls record the events. The watchdog calls ``unreached``, which makes no CUDA call itself."""

    def __init__(self) -> None:
        self._device: torch.device | None = None  # the first accelerator that a call has used
        self._events: collections.deque[_Event] = collections.deque(maxlen=_MOST_EVENTS)
        self._enqueued = 0  # collectives that have an event in front of them
        self._follower: Task[None] | None = None
        self._followed = 0  # `_enqueued`, as the follower began
        self._reached: int | None = None  # by the device, while the follower waits for it

    def before_collective(self, device: torch.device | None) -> None:
        """``device`` is that of the call's tensors, if it has any."""
        if device and (self._device is None or self._device.type == "cpu"):
            self._device = device
        if device in (None, self._device):
            self._record(1)

    def before_backward(self, loss: torch.Tensor, reductions: Callable[[], int]) -> None:
        """DDP's calls from C++ share one event, after the last gradient. ``reductions`` counts them at that moment."""
        if self._events and loss.requires_grad:
            _after_gradients(loss, lambda: self._record(reductions()))

    def unreached(self) -> int:
        """How many of the rank's latest collectives its device has not come to. It is 0 until that is known.

        Ask only while the rank stands still with a collective in flight: waiting for an event would spoil the capture
        of a CUDA graph.
        """
        if (reached := self._reached) is not None:
            return self._enqueued - reached
        if self._followed != self._enqueued and (self._follower is None or self._follower.finished()):
            events, self._followed = list(self._events), self._enqueued
            with tolerating(NoThread, when="following the device"):
                self._follower = Task(lambda: self._follow(events), "device")
        return 0

    def clear(self) -> None:
        """Free the events now. Left to the garbage collector, they might be freed in a forked child, which aborts."""
        self._events.clear()

    def _record(self, collectives: int) -> None:
        if self._device is not None and collectives > 0 and (event := streams.record_event(self._device)):
            self._events.append((event, self._enqueued))
            self._enqueued += collectives

    def _follow(self, events: list[_Event]) -> None:
        """It waits, since ``Event.query`` would hold the GIL while another thread has the driver's lock."""
        assert self._device is not None
        try:
            streams.use_in_thread(self._device)
            for event, before in events:
                self._reached = before
                event.synchronize()
        finally:
            self._reached = None
            events.clear()


@breaks_graph
def _after_gradients(loss: torch.Tensor, callback: Callable[[], None]) -> None:
    loss.register_hook(functools.partial(_queue, callback))


@breaks_graph
def _queue(callback: Callable[[], None], _: torch.Tensor) -> None:
    with tolerating(RuntimeError, when="following a backward that is compiled"):
        ddp.after_own_backward(callback)
