"""Publishes what the main thread cannot: that the rank lives, how far its backend is, and where it is stuck."""

import sys

from lightning_ddp_guard.compat.torch.c10d import C10D_FILE
from lightning_ddp_guard.monitor.collectives.callsites import Callsites
from lightning_ddp_guard.monitor.collectives.recorder import Recorder
from lightning_ddp_guard.monitor.node import Liveness, Node, Topic
from lightning_ddp_guard.monitor.node.notices import Stack


class Heartbeat:
    """Only the watchdog uses it. It reads counters and frames, and makes no call to a device."""

    def __init__(self, node: Node, liveness: Liveness, recorder: Recorder, callsites: Callsites) -> None:
        self._node, self._liveness, self._recorder, self._callsites = node, liveness, recorder, callsites
        self._published: object = None  # where the main thread was at the last stack

    def beat(self) -> None:
        memory = self._node.me.memory
        memory.watchdog.heartbeat += 1
        if (enqueued := self._recorder.enqueued()) is not None:
            memory.watchdog.enqueued = enqueued
        progress = memory.main.progress
        frame = sys._current_frames().get(memory.main.thread)
        memory.watchdog.blocked = frame is not None and frame.f_code.co_filename == C10D_FILE
        self._liveness.look()

        stalled = self._liveness.stalled_for(self._node.me)
        if frame is None or not (stalled or memory.main.at_gate or self._node.is_halted()):
            return
        # Within the gate the line is chance. Elsewhere a frame's id may be reused, so the stack is renewed at times.
        line = None if memory.main.at_gate else (id(frame), frame.f_lineno, stalled // 10)
        if (place := (progress, memory.calls.claimed, line)) != self._published:
            self._published = place
            memory.write_notice(Topic.STACK, Stack(progress, self._callsites.stack(frame)))
