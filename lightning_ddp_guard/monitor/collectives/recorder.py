"""Gives each collective of this rank its sequence number, journals it, and takes it to the gate.

DDP makes some collectives from C++, where nothing can intercept them, but the backend counts them all. So a sequence
number is the backend's count plus an offset, which takes out the calls that ranks need not make equally often.
"""

import threading
from collections.abc import Callable
from types import FrameType
from typing import TypeVar

from lightning_ddp_guard.compat.torch.c10d import Arguments
from lightning_ddp_guard.monitor.collectives.callsites import Callsites
from lightning_ddp_guard.monitor.collectives.descriptions import Description, describe, read_call
from lightning_ddp_guard.monitor.collectives.gate import Gate
from lightning_ddp_guard.monitor.collectives.journal import Journal
from lightning_ddp_guard.monitor.node import GENERATION_SHIFT, UNSET, Node
from lightning_ddp_guard.monitor.position import Position
from lightning_ddp_guard.records import Call, Caller

T = TypeVar("T")

_UNKNOWN = Arguments()


class Recorder:
    """Any thread may make a call, but only the main thread's are gated. The watchdog may call ``enqueued``, and the
    relay ``names``.

    ``counter`` reads the backend's count. ``hold`` is called, and should raise, when the job is being stopped.
    """

    def __init__(
        self, node: Node, position: Position, callsites: Callsites, counter: Callable[[], int], hold: Callable[[], None]
    ) -> None:
        self.name = ""  # for the main thread's calls
        self.observer: Callable[[Call], None] | None = None  # is told of those that have no such name
        self.gating = True
        self._node, self._position, self._callsites = node, position, callsites
        self._counter, self._hold = counter, hold
        self._journal, self._calls = Journal(node.me.memory), node.me.memory.calls
        self._gate = Gate(node, hold)
        self._main = threading.get_ident()
        self._offset = (node.generation << GENERATION_SHIFT) - counter()
        self._uncounted = 0  # calls in progress whose operations will be taken off the count
        self._coalescing_from: int | None = None
        self._passed_unseen: set[object] = set()  # lines at which some rank makes its call from C++
        self._names = 0
        self._names_at = (UNSET, 0)
        self._backward_at = UNSET

    def next_seq(self) -> int:
        return self._counter() + self._offset

    def retire(self) -> None:
        """Let go of the process group: the user may destroy it, and expect its port back."""
        self._counter, self._offset = int, self.next_seq()

    def enqueued(self) -> int | None:
        """The next seq as the watchdog may publish it: None while it is about to be corrected."""
        offset = self._offset
        seq = self._counter() + offset
        return None if self._uncounted or offset != self._offset else seq

    def names(self, seq: int) -> int:
        """The digest of the named, ungated calls between the previous gate and the one at ``seq``."""
        gate, digest = self._names_at
        return digest if gate == seq else 0

    def collective(self, op: str, arguments: Arguments, frame: FrameType, blocks: bool, run: Callable[[], T]) -> T:
        """A collective on the world group. ``blocks`` says whether its caller goes on to wait for it."""
        if self._coalescing_from is not None:
            return self.aside(op, arguments, frame, run)
        description, line = self._describe(op, arguments, frame)
        seq = self._announce(description, line, blocks)
        while self._calls.claimed != seq + 1:  # a signal handler made collectives of its own meanwhile
            seq = self._announce(description, line, blocks)
        self._tell_observer(description)
        try:
            return run()
        finally:
            # The peers have seen it, so it keeps its number even if it was rejected or went to a second backend.
            if self.next_seq() == seq:
                self._offset += 1

    def aside(self, op: str, arguments: Arguments, frame: FrameType, run: Callable[[], T], counted: bool = True) -> T:
        """A message, or a call on a subgroup. ``counted`` says whether the world group's backend may count it."""
        if self._node.is_halted():
            self._hold()
        description, _ = self._describe(op, arguments, frame)
        self._journal.write_aside(description)
        self._tell_observer(description)
        if not counted or self._coalescing_from is not None:
            return run()
        self._uncounted += 1
        before = self._counter()
        try:
            return run()
        finally:
            self._offset -= self._counter() - before
            self._uncounted -= 1

    def start_coalescing(self) -> None:
        """Releases of torch count a coalesced batch in different ways, so the guard does not count it at all."""
        if self._coalescing_from is None:
            self._uncounted += 1
            self._coalescing_from = self._counter()

    def end_coalescing(self) -> None:
        if self._coalescing_from is not None:
            self._offset -= self._counter() - self._coalescing_from
            self._coalescing_from = None
            self._uncounted -= 1

    def start_backward(self) -> None:
        """DDP reduces gradients in C++. Leave an entry for that, which counts only if the backend gets there."""
        self._backward_at = self.next_seq()
        description = describe("all_reduce", _UNKNOWN, "gradients", Caller.BACKWARD, None, self._position.place)
        self._journal.write(self._backward_at, description)

    def end_backward(self) -> None:
        seq = self.next_seq()
        if seq == self._backward_at:
            self._journal.erase(seq)
        else:
            self._calls.claimed = seq

    def _announce(self, description: Description, line: object, blocks: bool) -> int:
        """Journal the call, and pass the gate with it. Returns its seq."""
        if self._node.is_halted():
            self._hold()
        seq, on_main, in_gated_place = self.next_seq(), self._is_main(), self._position.gated
        gated = on_main and blocks and in_gated_place and line not in self._passed_unseen
        if gated:
            self._names_at, self._names = (seq, self._names), 0
        elif description.name_digest and not in_gated_place:
            self._names = (self._names * 31 + description.name_digest) & 0xFFFFFFFF
        self._journal.write(seq, description)
        self._calls.claimed = seq + 1
        if not on_main or not self.gating:
            return seq
        if not gated:
            self._gate.check(seq)
            if in_gated_place:  # in a hot loop even this system call is too much
                self._gate.wake_peers(seq)
        elif not self._gate.wait(seq):
            self._passed_unseen.add(line)
        return seq

    def _is_main(self) -> bool:
        return threading.get_ident() == self._main

    def _describe(self, op: str, arguments: Arguments, frame: FrameType) -> tuple[Description, object]:
        """The call's description, and a key for the line that made it."""
        via, name, site = self._callsites.origin(frame)
        if self.name and self._is_main():
            name = self.name
        place = self._position.place
        return describe(op, arguments, name, via, site, place), (op, via, site, place)

    def _tell_observer(self, description: Description) -> None:
        if self.observer is not None and not self.name and self._is_main():
            counts = self._journal.memory.counts
            self.observer(read_call(description.text, None, counts.epoch, counts.batch))
