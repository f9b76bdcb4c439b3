"""Publishes what the main thread cannot: that the rank lives, how far its backend is, and where it is stuck."""

import sys
import traceback
from types import FrameType

from lightning_ddp_guard._deadlines import TIMING
from lightning_ddp_guard.compat.processes import is_in_debugger
from lightning_ddp_guard.compat.torch import devices, groups
from lightning_ddp_guard.compat.torch.c10d import is_waiting
from lightning_ddp_guard.compat.torch.execution import Line, with_autograd
from lightning_ddp_guard.monitor.collectives.callsites import Callsites
from lightning_ddp_guard.monitor.collectives.intercept import is_in_call
from lightning_ddp_guard.monitor.collectives.recorder import Recorder
from lightning_ddp_guard.monitor.node import UNSET, Liveness, Node, Topic
from lightning_ddp_guard.monitor.node.notices import Stack

_MOST_GROUPS = 64


class Heartbeat:
    """Shows that this rank is alive, and publishes where it is when it stands still.

    Only the watchdog uses it. It reads counters and frames, and makes no call to a device.
    """

    def __init__(self, node: Node, liveness: Liveness, recorder: Recorder, callsites: Callsites) -> None:
        self._node, self._liveness, self._recorder, self._callsites = node, liveness, recorder, callsites
        self._memory = node.me.memory
        self._seen = (UNSET, UNSET, UNSET)  # how far the rank was at the last beat
        self._published: object = None  # where the main thread was at the last stack
        self._memory.watchdog.in_flight = 0 if devices.uses_nccl() else UNSET
        self._read_device_queue()

    def beat(self) -> None:
        memory, fields = self._memory, self._memory.watchdog
        fields.heartbeat += 1
        if (enqueued := self._recorder.numbering.settled()) is not None:
            fields.enqueued = enqueued
        progress = memory.main.progress
        before, self._seen = self._seen, (progress, memory.calls.claimed, memory.calls.asides)
        if self._seen == before or memory.main.at_gate or self._node.is_halted():
            self._read_device_queue()
            self._read_stack(progress)
        else:  # a rank that moves is spared both
            fields.blocked = fields.debugged = False
        self._liveness.look()
        waits = fields.in_flight > 0 and self._liveness.stalled_for(self._node.me) > TIMING.on_device / 2
        fields.unreached = self._recorder.device.unreached() if waits else 0

    def _read_device_queue(self) -> None:
        if queue := devices.queue():
            self._memory.watchdog.in_flight, self._memory.watchdog.completed = queue

    def _read_stack(self, progress: int) -> None:
        memory, frames = self._memory, sys._current_frames()
        main = _lines(frames.pop(memory.main.thread, None))
        stack = with_autograd(main, map(_lines, frames.values()))
        frames.clear()  # it holds this very frame, and the cycle would keep the user's tensors alive
        memory.watchdog.blocked = is_waiting(stack) or is_in_call(stack)
        memory.watchdog.debugged = is_in_debugger(stack)
        # Within the gate the line is chance.
        place = self._seen, None if memory.main.at_gate else stack
        if stack and place != self._published:
            self._published = place
            made = tuple((dict.fromkeys(groups.subgroup_labels(), 0) | self._recorder.made_in).items())
            memory.write_notice(Topic.STACK, Stack(progress, self._callsites.frames(stack), made[:_MOST_GROUPS]))


def _lines(innermost: FrameType | None) -> list[Line]:
    walk = traceback.walk_stack(innermost) if innermost else ()
    return [(frame.f_code.co_filename, line or 0, frame.f_code.co_name) for frame, line in walk][::-1]
