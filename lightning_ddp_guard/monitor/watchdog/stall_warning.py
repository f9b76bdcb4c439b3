"""The warning that explains a long stall, and the line that says it has cleared."""

from collections.abc import Sequence

from lightning_ddp_guard.diagnosis.rules.stall import worth_a_warning
from lightning_ddp_guard.monitor.node import CallState, Liveness, Node
from lightning_ddp_guard.monitor.watchdog.exchange import Exchange
from lightning_ddp_guard.records import Incident, RankState, decode
from lightning_ddp_guard.reporting import events
from lightning_ddp_guard.reporting.message import render
from lightning_ddp_guard.reporting.publishing import with_source

# The topic that holds the number of the guarded call, the node whose stall is open, and the stalls that have cleared.
_STALLS = "stall"


class StallWarning:
    """Emits the events ``stall`` and ``stall-cleared``. The watchdog uses it, and the main thread once that has ended.

    Several nodes may see one stall. Each prints it, and the first announces it. That node also tells the others how
    long it lasted, or one whose look at the ranks was under way as it cleared would take it for a new one.
    """

    def __init__(self, node: Node, liveness: Liveness, warn_after: float, folder: str) -> None:
        self._node, self._liveness, self._warn_after, self._folder = node, liveness, warn_after, folder
        self._announces = self._may_repeat = False  # of the stall that was given
        self._given: tuple[RankState, list[int], float] | None = None  # a late rank, all of them, and when
        self._usual: dict[str, float] = {}  # stalls that cleared, by place: a slow step is worth one warning

    def is_due(self, states: Sequence[RankState]) -> bool:
        return self._new_stall(states) is not None

    def consider(self, states: Sequence[RankState], exchange: Exchange | None) -> None:
        announcer = None if exchange is None else self._read_notice(exchange)
        if new := self._new_stall(states):
            stall, late = new
            self._given = late, stall.culprits, self._liveness.now
            # One node looks at the ranks at a time, and reads the notices as it does, so two cannot both be first.
            self._announces = announcer in (None, self._node.index)
            self._post_notice(exchange, announcer=self._node.index)
            self._may_repeat = exchange is not None and exchange.lost
            stall = with_source(stall)
            event = events.of_stall(stall, render(stall, "warning: nothing has been stopped"))
            events.emit(event, self._folder, announce=self._announces, may_repeat=self._may_repeat)

    def check_cleared(self, exchange: Exchange | None, finished: bool = False) -> None:
        if self._given is None:
            return
        late, ranks, given_at = self._given
        since = self._liveness.now - given_at
        guarded = [rank for rank in self._node.ranks if rank.memory.main.state == CallState.OPEN]
        if finished or all(self._liveness.stalled_for(rank) < since for rank in guarded):
            lasted = late.stalled_for + since
            self._given, self._usual[_place(late)] = None, lasted
            event = events.of_cleared_stall(ranks, lasted)
            events.emit(event, self._folder, announce=self._announces, may_repeat=self._may_repeat)
            self._post_notice(exchange, announcer=None)

    def _read_notice(self, exchange: Exchange) -> int | None:
        """Learn of the stalls that have cleared, and return the node whose stall is open."""
        notice = exchange.notices.get(_STALLS, "[0,null,{}]")
        generation, announcer, usual = decode(tuple[int, int | None, dict[str, float]], notice)
        if generation != self._node.generation:
            return None
        for place, lasted in usual.items():
            self._usual[place] = max(lasted, self._usual.get(place, 0.0))
        return announcer

    def _post_notice(self, exchange: Exchange | None, announcer: int | None) -> None:
        if self._announces and exchange is not None:
            exchange.post(_STALLS, (self._node.generation, announcer, self._usual), overwrite=True)

    def _new_stall(self, states: Sequence[RankState]) -> tuple[Incident, RankState] | None:
        if self._given or (stall := worth_a_warning(states, self._warn_after)) is None:
            return None
        late = next(state for state in states if state.rank in stall.culprits)
        if late.stalled_for <= 2 * self._usual.get(_place(late), 0.0):
            return None
        return stall, late


def _place(state: RankState) -> str:
    return f"{state.stage}, {state.hook}"
