"""Decides when the ranks are worth a look, and what follows from it. Only a node's speaker does this."""

import dataclasses
import math
from collections.abc import Sequence

from lightning_ddp_guard._settings import Settings
from lightning_ddp_guard.diagnosis.rules import diagnose
from lightning_ddp_guard.diagnosis.rules.evidence import is_held_up
from lightning_ddp_guard.diagnosis.rules.release import release
from lightning_ddp_guard.monitor import journal as j
from lightning_ddp_guard.monitor.link import Link
from lightning_ddp_guard.monitor.observer import Observer
from lightning_ddp_guard.monitor.stall_notice import StallNotice
from lightning_ddp_guard.monitor.team import Team
from lightning_ddp_guard.records.incident import Incident
from lightning_ddp_guard.records.state import RankState

_FIRST_LOOK_S = 0.4
_ALERT_S = 6.0
_IDLE_LOOK_S = 5.0


class Judge:
    def __init__(self, team: Team, observer: Observer, settings: Settings) -> None:
        self.notice = StallNotice(team, observer, settings.warn_after)
        self.all_ended = False  # by the last survey, every rank has raised or returned
        self._team, self._observer, self._clock = team, observer, observer.clock
        self._set_limits = [] if settings.stage_timeouts == "auto" else list(settings.stage_timeouts.values())
        # A job whose steps are simply slow is looked at less and less often, the more so the more a look costs.
        self._patience = _FIRST_LOOK_S + team.nodes / 64
        self._most_patience = min(0.75 + team.nodes / 4, 4 + team.nodes / 32)
        self._looked_at = self._alert_until = 0.0
        self._wants_detail = False
        self._alarms = self._read_alarms()
        self._unconfirmed: tuple[str, list[int]] | None = None

    def consider(self, link: Link | None) -> Incident | None:
        """Called on every tick. Returns an incident once two looks in a row have given the same verdict."""
        if link is not None:
            words, no_store = self._team.me.journal.words, link.lost and not link.rank_zero_is_dead
            if words[j.NO_STORE] != no_store:
                words[j.NO_STORE] = no_store
                self._team.ring_gates()
            if "release" in link.notes:
                self._open_gates(*link.notes["release"])
            if not link.surveys.empty():
                sightings, in_full = link.surveys.get()
                return self._judge(*self._observer.align(sightings), link, in_full)
        if not self._is_due(link):
            return None
        if link is not None and not link.lost:
            link.ask(in_full=bool(self._unconfirmed) or self._wants_detail or self._clock.now < self._alert_until)
            return None
        session, states = self._observer.align(self._observer.sightings())
        return self._judge(session, states if link is None else self._with_the_unreachable(states, link), link, True)

    def _read_alarms(self) -> list[tuple[int, ...]]:
        return [
            (
                words[j.STATE] == j.FAILED and words[j.SESSION] == self._team.sessions,
                words[j.STATE] == j.OPEN and self._observer.is_gone(member),
                words[j.EXITING],
                words[j.SUSPECT],
                words[j.DISPUTED],
            )
            for member in self._team.members
            for words in (member.journal.words,)
        ]

    def _is_due(self, link: Link | None) -> bool:
        now, alarms = self._clock.now, self._read_alarms()
        if alarms != self._alarms:
            self._alarms, self._alert_until = alarms, now + _ALERT_S
        if self._unconfirmed or self._wants_detail or now < self._alert_until:
            return True
        open_members = (each for each in self._team.members if each.journal.words[j.STATE] != j.CLOSED)
        stalled = max(map(self._observer.stalled_for, open_members), default=0.0)
        patience = max(self._patience, _IDLE_LOOK_S * self._observer.is_idle())
        return min(stalled, now - max(self._looked_at, link.surveyed_at if link else 0.0)) >= patience

    def _judge(self, session: int, states: Sequence[RankState], link: Link | None, in_full: bool) -> Incident | None:
        self._looked_at, self._patience = self._clock.now, min(2 * self._patience, self._most_patience)
        self.all_ended = all(s.status in ("failed", "left", "interrupted") and not s.link_error for s in states)
        incident = diagnose(states)
        suspected, self._unconfirmed = self._unconfirmed, (incident.kind, incident.culprits) if incident else None
        if incident is not None:
            # A second look costs seconds between many nodes, and cannot change what the dead or the gated have done.
            all_gated = link is not None and incident.kind == "mismatch" and all(s.at_gate and s.stack for s in states)
            is_final = all_gated or any(state.status == "dead" for state in states)
            return incident if in_full and (is_final or suspected == self._unconfirmed) else None
        if opening := release(states):
            note = (session << j.SESSION_SHIFT) + opening.below, opening.for_good
            self._open_gates(*note)
            self._alert_until = 0.0
            if link is not None:
                link.post("release", note)
        self._wants_detail = self.notice.is_due(states) and not in_full
        if not self._wants_detail:
            self.notice.consider(states)
        return None

    def _open_gates(self, below: int, for_good: bool) -> None:
        words, word = self._team.me.journal.words, j.RELEASED_FOR_GOOD if for_good else j.RELEASED
        if below > words[word]:
            words[word] = below
            self._team.ring_gates()

    def _with_the_unreachable(self, local: list[RankState], link: Link) -> list[RankState]:
        """With no store, all that is known of the other nodes is that they are out of reach."""
        here = {state.rank for state in local}
        others = {rank: RankState(rank, status="absent") for rank in range(self._team.world_size) if rank not in here}
        waiter = next((state for state in local if is_held_up(state) or state.stage == "train"), None)
        stalled = min(state.stalled_for for state in local)
        fit = all(state.status in ("running", "waiting") or state.link_error for state in local)
        if waiter is not None and fit and link.rank_zero_is_dead and 0 in others:
            if is_held_up(waiter) or stalled > _ALERT_S:  # otherwise rank 0 may simply have finished
                others[0] = RankState(0, status="dead", stage=waiter.stage, epoch=waiter.epoch)
        elif waiter is not None and fit:
            limit = max([waiter.limit or math.inf, *self._set_limits])  # their stage is unknown
            for rank in [0] if 0 in others and link.rank_zero_hosts else list(others):
                others[rank] = dataclasses.replace(
                    others[rank],
                    status="silent",
                    stage=waiter.stage,
                    reached=max(0, waiter.reached - 1),
                    stalled_for=min(link.silent_for, stalled),
                    arrived_ago=link.silent_for,
                    limit=None if math.isinf(limit) else limit,
                )
        return sorted([*local, *others.values()], key=lambda state: state.rank)
