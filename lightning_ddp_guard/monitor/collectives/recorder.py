"""Gives each collective of this rank its sequence number, journals it, and takes it to the gate.

A rank's *own* calls are those of its main thread, and those that autograd makes while the main thread waits in
backward. Calls of other threads, such as a background save, come at other moments on each rank. They are neither
journalled nor taken for progress, and where the backend counts them they pass like calls from C++.
"""

from collections import Counter
from collections.abc import Callable
from threading import get_ident
from types import FrameType
from typing import TypeVar

from torch import Tensor

from lightning_ddp_guard.compat.torch.c10d import Arguments
from lightning_ddp_guard.compat.torch.execution import in_backward
from lightning_ddp_guard.monitor.collectives.callsites import Callsites, Origin
from lightning_ddp_guard.monitor.collectives.descriptions import Description, describe, read_call
from lightning_ddp_guard.monitor.collectives.device_progress import DeviceProgress
from lightning_ddp_guard.monitor.collectives.gate import BlockOrder, Gate
from lightning_ddp_guard.monitor.collectives.journal import Journal, Numbering
from lightning_ddp_guard.monitor.node import GENERATION_SHIFT, UNSET, Node
from lightning_ddp_guard.monitor.position import Position
from lightning_ddp_guard.records import Call, Caller, Stage

T = TypeVar("T")

_UNKNOWN = Arguments()
# A line at which a peer keeps passing unseen, as from C++, is not gated until the next multiple of this many calls.
# One miss proves nothing: a slow store looks the same.
_MISSES, _RETRY_EVERY = 3, 1024
_FIRST_PASSES = 3  # of a line, which are gated where nothing says which loops are hot


class Recorder:
    """Numbers each collective, writes it to the journal, and takes it through the gate.

    Any thread may make a call, but only the main thread's are gated. The watchdog may read ``numbering``,
    ``made_in`` and ``device``, and the relay call ``names``.

    ``counter`` reads the backend's count. ``hold`` is called, and should raise, when the job is being stopped.
    """

    def __init__(
        self, node: Node, position: Position, callsites: Callsites, counter: Callable[[], int], hold: Callable[[], None]
    ) -> None:
        self.name = ""  # for the main thread's calls
        self.observer: Callable[[Call], None] | None = None  # is told of those that have no such name
        self.gating = True
        self.guesses_hot_loops = False  # outside any stage(), a line that keeps coming is taken to be in one
        self.served: frozenset[str] = frozenset()  # the types of device for which the world group has a backend
        self.device = DeviceProgress()
        self.follows_device = False  # only a backend such as NCCL lets the host run ahead of it
        self.made_in: dict[str, int] = {}  # how many collectives, in each group but the main one
        self.numbering = Numbering(counter, node.generation << GENERATION_SHIFT)
        self._node, self.position, self._callsites = node, position, callsites
        self._hold = hold
        self._journal, self._calls = Journal(node.me.memory), node.me.memory.calls
        self._gate = Gate(node, hold)
        self._blocks = BlockOrder()
        self._main = get_ident()
        self._misses: dict[object, int] = {}  # in a row, by line
        self._ungated_until: dict[object, int] = {}
        self._passes: Counter[object] = Counter()  # by line
        self._names = 0
        self._names_at = (UNSET, 0)
        self._backward_at = UNSET
        self._shares_world = False  # with another thread, whose call might take the number that DDP's is given

    def names(self, seq: int) -> int:
        """The digest of the named, ungated calls between the previous gate and the one at ``seq``."""
        gate, digest = self._names_at
        return digest if gate == seq else 0

    def collective(self, op: str, arguments: Arguments, frame: FrameType, blocks: bool, run: Callable[[], T]) -> T:
        """A collective of the world group's main backend. ``blocks`` says whether its caller goes on to wait for it."""
        if self.numbering.paused_at is not None or not self.is_own():
            if self.numbering.paused_at is None and not self._shares_world:
                self._shares_world = True
                self._journal.erase(self.numbering.next())
            self.aside(op, arguments, frame)
            return run()
        origin, place = self._callsites.origin(frame), self.position.place
        description, line = self._describe(op, arguments, origin), (op, origin.via, origin.site, place)
        in_gated_place = self.position.gated
        if origin.via is Caller.SHARDED_BLOCK and get_ident() == self._main:
            in_gated_place &= not self._blocks.continues_forward(place[0], origin.name)
        if self.guesses_hot_loops and place[0] == Stage.OTHER:
            self._passes[line] += 1
            in_gated_place &= self._passes[line] <= _FIRST_PASSES
        seq = self._announce(description, line, blocks, in_gated_place)
        while self._calls.claimed != seq + 1:  # a signal handler made collectives of its own meanwhile
            seq = self._announce(description, line, blocks, in_gated_place)
        if not self.name:
            self._tell_observer(description)
        if self.follows_device:
            self.device.before_collective(arguments.device)
        try:
            return run()
        finally:
            self.numbering.use_up(seq)

    def aside(self, op: str, arguments: Arguments, frame: FrameType, group: str = "") -> None:
        """Note any other call. A collective is numbered within its ``group``: a subgroup, or a second backend."""
        self.hold_if_halted()
        number = UNSET
        if group:  # a right program makes one group's calls one at a time
            number = self.made_in.get(group, 0)
            self.made_in[group] = number + 1
        if self.is_own():
            description = self._describe(op, arguments, self._callsites.origin(frame), group)
            self._journal.write_aside(description, number)
            self._tell_observer(description)
            if self.follows_device and group and arguments.device:  # without a tensor it may be gloo's
                self.device.before_collective(arguments.device)

    def is_own(self) -> bool:
        return get_ident() == self._main or in_backward()

    def hold_if_halted(self) -> None:
        if self._node.is_halted():
            self._hold()

    def start_backward(self, loss: Tensor | None, frame: FrameType | None = None) -> None:
        """DDP reduces gradients in C++. Leave an entry for that, which counts only if the backend gets there."""
        self._backward_at, site = self.numbering.next(), self._callsites.origin(frame).site if frame else None
        if not self._shares_world:
            description = describe("all_reduce", _UNKNOWN, "gradients", Caller.BACKWARD, site, self.position.place)
            self._journal.write(self._backward_at, description)
        if self.follows_device and loss is not None:
            self.device.before_backward(loss, self._count_reductions)

    def start_reordering(self, frame: FrameType) -> None:
        """The same for the broadcast of the order of DDP's buckets. It too is followed by ``end_backward``."""
        self._backward_at, site = self.numbering.next(), self._callsites.origin(frame).site
        if not self._shares_world:
            description = describe("broadcast", _UNKNOWN, "buckets", Caller.DDP, site, self.position.place)
            self._journal.write(self._backward_at, description)

    def _count_reductions(self) -> int:
        """In this backward. A communication hook makes them from Python, and those have been announced."""
        return self.numbering.next() - max(self._backward_at, self._calls.claimed)

    def end_backward(self) -> None:
        seq = self.numbering.next()
        if seq == self._backward_at:
            self._journal.erase(seq)
        else:
            self._calls.claimed = seq

    def _announce(self, description: Description, line: object, blocks: bool, in_gated_place: bool) -> int:
        """Journal the call, and pass the gate with it. Returns its seq."""
        if self._node.is_halted():
            self._hold()
        seq, on_main = self.numbering.next(), get_ident() == self._main
        gated = on_main and blocks and in_gated_place and seq >= self._ungated_until.get(line, 0)
        if gated:
            self._names_at, self._names = (seq, self._names), 0
        elif description.name_digest and not in_gated_place:
            self._names = (self._names * 31 + description.name_digest) & 0xFFFFFFFF
        self._journal.write(seq, description)
        self._calls.claimed = seq + 1
        if not on_main or not self.gating:
            return seq
        if not gated:
            self._gate.check(seq, description.signature)
            if in_gated_place:  # in a hot loop even this system call is too much
                self._gate.wake_peers(seq)
        elif self._gate.wait(seq):
            self._misses.pop(line, None)
        else:
            self._note_miss(line, seq)
        return seq

    def _note_miss(self, line: object, seq: int) -> None:
        self._misses[line] = self._misses.get(line, 0) + 1
        if self._misses[line] >= _MISSES:
            self._ungated_until[line] = (seq // _RETRY_EVERY + 1) * _RETRY_EVERY  # the same call on every rank

    def _describe(self, op: str, arguments: Arguments, origin: Origin, group: str = "") -> Description:
        via, name, site = origin
        if self.name and get_ident() == self._main:
            name = self.name
            is_metric = via is Caller.COMPUTE or (via is Caller.LOG and name.startswith("self."))
            if not is_metric and via is not Caller.GATHER_ALL:
                via = Caller.GUARD
        served = frozenset() if group else self.served
        return describe(op, arguments, name, via, site, self.position.place, group, served)

    def _tell_observer(self, description: Description) -> None:
        if self.observer is not None and not self.name and get_ident() == self._main:
            self.observer(read_call(description.text, None, UNSET, UNSET))  # with no batch, every step hits the cache
