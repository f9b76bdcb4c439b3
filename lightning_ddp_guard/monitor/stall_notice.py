"""The warning that explains a long stall, and the line that says it has cleared."""

from collections.abc import Sequence

from lightning_ddp_guard._durations import format_duration
from lightning_ddp_guard.diagnosis.rules.stall import worth_a_warning
from lightning_ddp_guard.monitor import journal as j
from lightning_ddp_guard.monitor.observer import Observer
from lightning_ddp_guard.monitor.team import Team
from lightning_ddp_guard.records.incident import Incident
from lightning_ddp_guard.records.state import RankState
from lightning_ddp_guard.records.wording import name_ranks
from lightning_ddp_guard.reporting.message import render
from lightning_ddp_guard.reporting.publishing import with_source
from lightning_ddp_guard.reporting.terminal import say


class StallNotice:
    def __init__(self, team: Team, observer: Observer, warn_after: float) -> None:
        self._team, self._observer, self._warn_after = team, observer, warn_after
        self._given: tuple[RankState, list[int], float] | None = None  # a late rank, all of them, and when
        self._usual: dict[tuple[str, str], float] = {}  # stalls that cleared: a slow step is worth one warning

    def is_due(self, states: Sequence[RankState]) -> bool:
        return self._new_stall(states) is not None

    def consider(self, states: Sequence[RankState]) -> None:
        if new := self._new_stall(states):
            stall, late = new
            self._given = late, stall.culprits, self._observer.clock.now
            say("\n" + render(with_source(stall), "warning: nothing has been stopped"))

    def _new_stall(self, states: Sequence[RankState]) -> tuple[Incident, RankState] | None:
        stall = None if self._given else worth_a_warning(states, self._warn_after)
        if stall is None:
            return None
        late = next(state for state in states if state.rank in stall.culprits)
        return (stall, late) if late.stalled_for > 2 * self._usual.get((late.stage, late.hook), 0.0) else None

    def check_cleared(self, finished: bool = False) -> None:
        if self._given is None:
            return
        late, ranks, given_at = self._given
        since = self._observer.clock.now - given_at
        members = [each for each in self._team.members if each.journal.words[j.STATE] == j.OPEN]
        if finished or all(self._observer.stalled_for(member) < since for member in members):
            self._given, self._usual[late.stage, late.hook] = None, late.stalled_for + since
            time = format_duration(late.stalled_for + since)
            say(f"ddp-guard: the stall has cleared: {name_ranks(ranks)} went on after {time}")
