"""The warning that explains a long stall, and the line that says it has cleared."""

from collections.abc import Sequence

from lightning_ddp_guard.diagnosis.rules.stall import worth_a_warning
from lightning_ddp_guard.monitor.node import CallState, Liveness, Node
from lightning_ddp_guard.monitor.watchdog.exchange import Exchange
from lightning_ddp_guard.records import Incident, RankState, decode
from lightning_ddp_guard.reporting import events
from lightning_ddp_guard.reporting.message import render
from lightning_ddp_guard.reporting.publishing import with_source

_ANNOUNCER = "stall"  # the topic that names the node whose stall is open, with the number of the guarded call


class StallWarning:
    """Emits the events ``stall`` and ``stall-cleared``. The watchdog uses it, and the main thread once that has ended.

    Several nodes may see one stall. Each prints it, and the first announces it.
    """

    def __init__(self, node: Node, liveness: Liveness, warn_after: float, folder: str) -> None:
        self._node, self._liveness, self._warn_after, self._folder = node, liveness, warn_after, folder
        self._announces = self._may_repeat = False  # of the stall that was given
        self._given: tuple[RankState, list[int], float] | None = None  # a late rank, all of them, and when
        self._usual: dict[tuple[str, str], float] = {}  # stalls that cleared: a slow step is worth one warning

    def is_due(self, states: Sequence[RankState]) -> bool:
        return self._new_stall(states) is not None

    def consider(self, states: Sequence[RankState], exchange: Exchange | None) -> None:
        if new := self._new_stall(states):
            stall, late = new
            self._given = late, stall.culprits, self._liveness.now
            self._announces = exchange is None or self._claim(exchange)
            self._may_repeat = exchange is not None and exchange.lost
            stall = with_source(stall)
            event = events.of_stall(stall, render(stall, "warning: nothing has been stopped"))
            events.emit(event, self._folder, announce=self._announces, may_repeat=self._may_repeat)

    def _claim(self, exchange: Exchange) -> bool:
        """One node looks at the ranks at a time, and reads the notices as it does, so two cannot both be first."""
        generation, announcer = decode(tuple[int, int | None], exchange.notices.get(_ANNOUNCER, "[0,null]"))
        if generation == self._node.generation and announcer not in (None, self._node.index):
            return False
        exchange.post(_ANNOUNCER, (self._node.generation, self._node.index), overwrite=True)
        return True

    def check_cleared(self, exchange: Exchange | None, finished: bool = False) -> None:
        if self._given is None:
            return
        late, ranks, given_at = self._given
        since = self._liveness.now - given_at
        guarded = [rank for rank in self._node.ranks if rank.memory.main.state == CallState.OPEN]
        if finished or all(self._liveness.stalled_for(rank) < since for rank in guarded):
            lasted = late.stalled_for + since
            self._given, self._usual[late.stage, late.hook] = None, lasted
            event = events.of_cleared_stall(ranks, lasted)
            events.emit(event, self._folder, announce=self._announces, may_repeat=self._may_repeat)
            if self._announces and exchange is not None:
                exchange.post(_ANNOUNCER, (self._node.generation, None), overwrite=True)

    def _new_stall(self, states: Sequence[RankState]) -> tuple[Incident, RankState] | None:
        if self._given or (stall := worth_a_warning(states, self._warn_after)) is None:
            return None
        late = next(state for state in states if state.rank in stall.culprits)
        if late.stalled_for <= 2 * self._usual.get((late.stage, late.hook), 0.0):
            return None
        return stall, late
