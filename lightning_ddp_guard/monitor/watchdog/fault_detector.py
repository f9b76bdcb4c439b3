"""Decides when the ranks are worth a look, has them diagnosed, and acts on what falls short of an incident."""

import dataclasses
import math

from lightning_ddp_guard._deadlines import TIMING
from lightning_ddp_guard._settings import Settings
from lightning_ddp_guard.diagnosis.rules import diagnose
from lightning_ddp_guard.diagnosis.rules.evidence import is_held_up
from lightning_ddp_guard.diagnosis.rules.release import release
from lightning_ddp_guard.monitor.node import GENERATION_SHIFT, CallState, Liveness, LocalRank, Node
from lightning_ddp_guard.monitor.watchdog.exchange import Exchange
from lightning_ddp_guard.monitor.watchdog.stall_warning import StallWarning
from lightning_ddp_guard.monitor.watchdog.states import States
from lightning_ddp_guard.records import Incident, Kind, RankState, Stage, Status, decode

_RELEASE = "release"  # the mailbox's topic for gates that must open
_ENDED = (Status.FAILED, Status.LEFT, Status.INTERRUPTED)


class FaultDetector:
    """Turns the ranks' states into an incident, a stall warning or an opened gate.

    Only the watchdog of a node leader uses it. ``exchange`` is None where the job has one node.
    """

    def __init__(self, node: Node, liveness: Liveness, states: States, settings: Settings, run_folder: str) -> None:
        self.warning = StallWarning(node, liveness, settings.warn_after, run_folder)
        self.all_ended = False  # by the last look, every rank has raised or returned
        self._node, self._liveness, self._states, self._settings = node, liveness, states, settings
        # A job whose steps are simply slow is looked at less and less often, the more so the more a look costs.
        self._patience = TIMING.first_look + node.count / 64
        self._most_patience = min(0.75 + node.count / 4, 4 + node.count / 32)
        self._looked_at = self._alert_until = 0.0
        self._wants_detail = False
        self._release = ""  # the last in the mailbox
        self._alarms = list(map(self._alarms_of, node.ranks))
        self._unconfirmed: tuple[str, list[int]] | None = None

    def consider(self, exchange: Exchange | None) -> Incident | None:
        """Called on every tick. Returns an incident once two looks in a row have given the same verdict."""
        if exchange is not None:
            self._follow_store(exchange)
            if not exchange.poll_results.empty():
                observations, in_full = exchange.poll_results.get()
                return self._diagnose(*self._states.align(observations), exchange, in_full)
        if not self._is_due(exchange):
            return None
        if exchange is not None and not exchange.lost:
            exchange.ask(in_full=self._is_alert())
            return None
        generation, states = self._states.align(self._states.in_full())
        if exchange is not None:
            states = sorted([*states, *self._beyond_lost_store(states, exchange)], key=lambda state: state.rank)
        return self._diagnose(generation, states, exchange, in_full=True)

    def _follow_store(self, exchange: Exchange) -> None:
        # Where rank 0 has died with the store, a verdict follows at once, and the gates stay shut until then.
        no_store = exchange.lost and not _rank_zero_is_dead(exchange)
        if self._node.me.memory.watchdog.no_store != no_store:
            self._node.me.memory.watchdog.no_store = no_store
            self._node.wake_gates()
        if (text := exchange.notices.get(_RELEASE, "")) != self._release:
            self._release = text
            self._open_gates(*decode(tuple[int, bool], text))

    def _alarms_of(self, rank: LocalRank) -> tuple[int, ...]:
        """Signs of a fault, of which any change calls for a look at once."""
        main = rank.memory.main
        has_raised = main.state == CallState.FAILED and main.generation == self._node.generation
        has_died = main.state == CallState.OPEN and self._liveness.is_gone(rank)
        return has_raised, has_died, main.exiting, main.suspect, rank.memory.relay.disputed

    def _is_alert(self) -> bool:
        return bool(self._unconfirmed) or self._wants_detail or self._liveness.now < self._alert_until

    def _is_due(self, exchange: Exchange | None) -> bool:
        now, alarms = self._liveness.now, list(map(self._alarms_of, self._node.ranks))
        if alarms != self._alarms:
            self._alarms, self._alert_until = alarms, now + TIMING.alert
        if self._is_alert():
            return True
        guarded = [rank for rank in self._node.ranks if rank.memory.main.state != CallState.CLOSED]
        stalled = max(map(self._liveness.stalled_for, guarded), default=0.0)
        looked_at = max(self._looked_at, exchange.polled_at if exchange else 0.0)
        patience = max(self._patience, TIMING.idle_look if self._liveness.is_idle() else 0.0)
        return min(stalled, now - looked_at) >= patience

    def _diagnose(
        self, generation: int, states: list[RankState], exchange: Exchange | None, in_full: bool
    ) -> Incident | None:
        self._looked_at, self._patience = self._liveness.now, min(2 * self._patience, self._most_patience)
        self.all_ended = all(state.status in _ENDED and not state.link_error for state in states)
        incident, suspected = diagnose(states), self._unconfirmed
        if incident is not None:
            self._unconfirmed = incident.kind, incident.culprits
            confirmed = suspected == self._unconfirmed or _is_final(incident, states, exchange is not None)
            return incident if in_full and confirmed else None
        self._unconfirmed = None
        if opening := release(states):
            below = (generation << GENERATION_SHIFT) + opening.below
            self._open_gates(below, opening.unseen)
            self._alert_until = 0.0
            if exchange is not None:
                exchange.post(_RELEASE, (below, opening.unseen), overwrite=True)
        self._wants_detail = not in_full and self.warning.is_due(states)
        if not self._wants_detail:
            self.warning.consider(states, exchange)
        return None

    def _open_gates(self, below: int, unseen: bool) -> None:
        fields = self._node.me.memory.watchdog
        if unseen:
            fields.passed_unseen = max(fields.passed_unseen, below)
        else:
            fields.released = max(fields.released, below)
        self._node.wake_gates()

    def _beyond_lost_store(self, local: list[RankState], exchange: Exchange) -> list[RankState]:
        """The other nodes' ranks. All that is known of them is that they are out of reach, and who waits for them."""
        ranks = set(range(self._node.world_size)) - {state.rank for state in local}
        others = {rank: RankState(rank, status=Status.ABSENT) for rank in ranks}
        waiter = next((state for state in local if is_held_up(state) or state.stage == Stage.TRAIN), None)
        all_fit = all(state.status in (Status.RUNNING, Status.WAITING) or state.link_error for state in local)
        if waiter is None or not all_fit:
            return list(others.values())
        stalled = min(state.stalled_for for state in local)
        if _rank_zero_is_dead(exchange) and 0 in others:
            if is_held_up(waiter) or stalled > TIMING.alert:  # otherwise rank 0 may simply have finished
                others[0] = RankState(0, status=Status.DEAD, stage=waiter.stage, epoch=waiter.epoch)
            return list(others.values())
        limit = max([waiter.limit or math.inf, *self._settings.limits()])  # their stage is unknown
        silent = RankState(
            0,
            status=Status.SILENT,
            stage=waiter.stage,
            reached=max(0, waiter.reached - 1),
            stalled_for=min(exchange.silent_for, stalled),
            arrived_ago=exchange.silent_for,
            limit=None if math.isinf(limit) else limit,
        )
        if 0 in others and exchange.store.rank_zero_hosts:
            return list((others | {0: silent}).values())
        return [dataclasses.replace(silent, rank=rank) for rank in others]


def _rank_zero_is_dead(exchange: Exchange) -> bool:
    return exchange.server_gone and exchange.store.rank_zero_hosts


def _is_final(incident: Incident, states: list[RankState], between_nodes: bool) -> bool:
    """A second look costs seconds between many nodes, and cannot change what the dead or the gated have done."""
    if any(state.status == Status.DEAD for state in states):
        return True
    return between_nodes and incident.kind == Kind.MISMATCH and all(state.at_gate and state.stack for state in states)
