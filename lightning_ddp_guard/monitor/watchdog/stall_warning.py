"""The warning that explains a long stall, and the line that says it has cleared."""

from collections.abc import Sequence

from lightning_ddp_guard._durations import format_duration
from lightning_ddp_guard.diagnosis.rules.stall import worth_a_warning
from lightning_ddp_guard.monitor.node import CallState, Liveness, Node
from lightning_ddp_guard.records import Incident, RankState, name_ranks
from lightning_ddp_guard.reporting.message import render
from lightning_ddp_guard.reporting.publishing import with_source
from lightning_ddp_guard.reporting.terminal import say


class StallWarning:
    """Only the watchdog uses it, and the main thread once the watchdog has ended."""

    def __init__(self, node: Node, liveness: Liveness, warn_after: float) -> None:
        self._node, self._liveness, self._warn_after = node, liveness, warn_after
        self._given: tuple[RankState, list[int], float] | None = None  # a late rank, all of them, and when
        self._usual: dict[tuple[str, str], float] = {}  # stalls that cleared: a slow step is worth one warning

    def is_due(self, states: Sequence[RankState]) -> bool:
        return self._new_stall(states) is not None

    def consider(self, states: Sequence[RankState]) -> None:
        if new := self._new_stall(states):
            stall, late = new
            self._given = late, stall.culprits, self._liveness.now
            say("\n" + render(with_source(stall), "warning: nothing has been stopped"))

    def check_cleared(self, finished: bool = False) -> None:
        if self._given is None:
            return
        late, ranks, given_at = self._given
        since = self._liveness.now - given_at
        guarded = [rank for rank in self._node.ranks if rank.memory.main.state == CallState.OPEN]
        if finished or all(self._liveness.stalled_for(rank) < since for rank in guarded):
            lasted = late.stalled_for + since
            self._given, self._usual[late.stage, late.hook] = None, lasted
            say(f"ddp-guard: the stall has cleared: {name_ranks(ranks)} went on after {format_duration(lasted)}")

    def _new_stall(self, states: Sequence[RankState]) -> tuple[Incident, RankState] | None:
        if self._given or (stall := worth_a_warning(states, self._warn_after)) is None:
            return None
        late = next(state for state in states if state.rank in stall.culprits)
        if late.stalled_for <= 2 * self._usual.get((late.stage, late.hook), 0.0):
            return None
        return stall, late
