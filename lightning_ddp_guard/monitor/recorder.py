"""Journals each collective of this rank, and takes it to the gate."""

import threading
from collections.abc import Callable
from types import FrameType
from typing import Any, TypeVar

from lightning_ddp_guard.compat.torch.c10d import Arguments
from lightning_ddp_guard.monitor import entries
from lightning_ddp_guard.monitor import journal as j
from lightning_ddp_guard.monitor.callsites import Callsites
from lightning_ddp_guard.monitor.gate import Gate
from lightning_ddp_guard.monitor.position import Position
from lightning_ddp_guard.monitor.team import Team
from lightning_ddp_guard.records.state import Call

T = TypeVar("T")

_UNKNOWN = Arguments()


class Recorder:
    """``counter`` is the backend's count of enqueued operations. A position is that count, less the messages in it."""

    def __init__(
        self,
        team: Team,
        position: Position,
        callsites: Callsites,
        counter: Callable[[], int],
        stopped: Callable[[], None],
    ) -> None:
        self.name = ""  # from named(), for the main thread's calls
        self.observer: Callable[[Call], None] | None = None
        self.gating = True
        self._journal, self._words = team.me.journal, team.me.journal.words
        self._position, self._callsites, self._counter, self._stopped = position, callsites, counter, stopped
        self._gate = Gate(team, stopped)
        self._main = threading.get_ident()
        self._offset = (team.sessions << j.SESSION_SHIFT) - counter()
        self._uncounted = 0  # calls in progress whose operations will be taken off the count
        self._coalescing_from: int | None = None
        self._passed_unseen: set[tuple[Any, ...]] = set()
        self._names = 0
        self._names_at = (j.NONE, 0)
        self._backward_at = j.NONE

    def next_position(self) -> int:
        return self._counter() + self._offset

    def retire(self) -> None:
        """Let go of the process group: the user may destroy it, and expect its port back."""
        self._counter, self._offset = int, self.next_position()

    def enqueued(self) -> int | None:
        """The next position as the watchdog may publish it: None while it is about to be corrected."""
        offset = self._offset
        position = self._counter() + offset
        return None if self._uncounted or offset != self._offset else position

    def names(self, position: int) -> int:
        """The digest of the named, ungated calls between the previous gate and the one at ``position``."""
        gate, digest = self._names_at
        return digest if gate == position else 0

    def collective(self, op: str, arguments: Arguments, frame: FrameType, blocks: bool, run: Callable[[], T]) -> T:
        """A collective on the world group."""
        if self._coalescing_from is not None:
            return self.aside(op, arguments, frame, run)
        words = self._words
        on_main = threading.get_ident() == self._main
        described, line = self._describe(op, arguments, frame, on_main)
        while True:
            if words[j.HALT]:
                self._stopped()
            position = self._counter() + self._offset
            self._journal.write_entry(position % j.RING, position, described.signature, described.description)
            gated = on_main and blocks and self._position.gated and line not in self._passed_unseen
            if gated:
                self._names_at, self._names = (position, self._names), 0
            elif described.name_digest and not self._position.gated:
                self._names = (self._names * 31 + described.name_digest) & 0xFFFFFFFF
            words[j.CLAIMED] = position + 1
            if not (on_main and self.gating):
                break
            if not gated:
                self._gate.check(position)
                if self._position.gated:  # in a hot loop even this system call is too much
                    self._gate.ring(position)
            elif not self._gate.wait(position):
                self._passed_unseen.add(line)
            if words[j.CLAIMED] == position + 1:
                break
        if self.observer is not None and on_main and not self.name:
            self._tell_observer(described)
        try:
            return run()
        finally:
            # The peers have seen it, so it keeps its position even if it was rejected or went to a second backend.
            if self._counter() + self._offset == position:
                self._offset += 1

    def aside(self, op: str, arguments: Arguments, frame: FrameType, run: Callable[[], T], counted: bool = True) -> T:
        """A message, or a call on a subgroup: evidence, but no part of the world group's order."""
        words = self._words
        if words[j.HALT]:
            self._stopped()
        on_main = threading.get_ident() == self._main
        described, _ = self._describe(op, arguments, frame, on_main)
        slot = j.RING + words[j.ASIDES] % j.ASIDE_RING
        self._journal.write_entry(slot, words[j.CLAIMED], described.signature, described.description)
        words[j.ASIDES] += 1
        if self.observer is not None and on_main and not self.name:
            self._tell_observer(described)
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
        described = entries.describe("all_reduce", _UNKNOWN, "gradients", "backward", None, self._position.place)
        self._backward_at = position = self._counter() + self._offset
        self._journal.write_entry(position % j.RING, position, described.signature, described.description)

    def end_backward(self) -> None:
        position = self._counter() + self._offset
        if position == self._backward_at:
            self._journal.erase_entry(position)
        else:
            self._words[j.CLAIMED] = position

    def _describe(
        self, op: str, arguments: Arguments, frame: FrameType, on_main: bool
    ) -> tuple[entries.Described, tuple[Any, ...]]:
        via, name, code, line = self._callsites.origin(frame)
        site = code and (code.co_filename, line, code.co_name)
        place = self._position.place
        described = entries.describe(op, arguments, (on_main and self.name) or name, via, site, place)
        return described, (op, via, site, place)

    def _tell_observer(self, described: entries.Described) -> None:
        call = entries.read(j.Entry(self._words[j.EPOCH], self._words[j.BATCH], described.description), None)
        if call is not None and self.observer is not None:
            self.observer(call)
