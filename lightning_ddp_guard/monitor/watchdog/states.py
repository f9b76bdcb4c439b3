"""Turns the shared memory of a node's ranks into the rank states that the diagnosis works on."""

import dataclasses
import math
import socket

from lightning_ddp_guard.monitor.collectives.journal import Journal
from lightning_ddp_guard.monitor.config import Config
from lightning_ddp_guard.monitor.node import Liveness, LocalRank, Node, RankObservation, Topic
from lightning_ddp_guard.monitor.node.dumps import read_dump
from lightning_ddp_guard.monitor.node.notices import Failure, current_stack
from lightning_ddp_guard.monitor.node.status import UNSET, CallState, index_of, optional
from lightning_ddp_guard.records import Facts, RankState, Stage, Status

_MOST_CALLS = 32
_NO_FAILURE = Failure(UNSET, "", False, ())
_ENDED = {CallState.CLOSED: Status.LEFT, CallState.FAILED: Status.FAILED, CallState.INTERRUPTED: Status.INTERRUPTED}


class States:
    """Builds the ``RankState`` of each rank of the node from shared memory. It only reads, so any thread may use it."""

    def __init__(self, node: Node, liveness: Liveness, config: Config) -> None:
        self._node, self._liveness = node, liveness
        self._default_limit, self._callsites = config.default_limit, config.callsites

    def in_full(self, calls: int = _MOST_CALLS) -> list[RankObservation]:
        return [self._sight(rank, calls, with_stack=True) for rank in self._node.ranks]

    def at_a_glance(self, calls: int = _MOST_CALLS) -> list[RankObservation]:
        """Enough to suspect a fault: no stacks, and one rank's calls, since those of a node are compared on it."""
        return [self._sight(rank, calls if rank is self._node.me else 1, with_stack=False) for rank in self._node.ranks]

    def align(self, observations: list[RankObservation]) -> tuple[int, list[RankState]]:
        """See every rank from the earliest generation that is still open, and return that generation too."""
        focus = min((each.generation for each in observations if each.is_open), default=self._node.generation)
        states = [_seen_from(focus, each, self._default_limit) for each in observations]
        return focus, sorted(states, key=lambda state: state.rank)

    def _sight(self, rank: LocalRank, calls: int, with_stack: bool) -> RankObservation:
        memory, liveness = rank.memory, self._liveness
        main, counts, place = memory.main, memory.counts, memory.place()
        generation, call_state = main.generation, main.state
        reached, status = memory.reached(generation), self._status(rank, call_state)
        failure = memory.notice(Topic.FAILURE, Failure) or _NO_FAILURE
        published = current_stack(memory)
        error, stack = failure.error, published.frames if with_stack else ()
        if status is Status.FAILED:
            stack = failure.frames
        elif status in (Status.DEAD, Status.SILENT):
            error, places = read_dump(memory)
            stack = self._callsites.frames(places) or stack
        # A dead rank could not publish that it had entered backward's all_reduce; its entry there is the best guess.
        below = reached + 1 if status is Status.DEAD else reached
        slowest = min(each.memory.reached(generation) for each in self._node.ranks)
        stuck_in = (slowest - 1, reached - max(1, memory.watchdog.in_flight))
        state = RankState(
            rank=rank.rank,
            host=socket.gethostname(),
            pid=rank.pid,
            status=status,
            stage=place.stage or Stage.STARTUP,
            section=place.stage if place.is_section else "",
            hook=place.hook,
            epoch=optional(counts.epoch),
            batch=optional(counts.batch),
            batches=counts.batches,
            train_passes=counts.train_passes,
            train_batches=counts.train_batches,
            eval_passes=counts.eval_passes,
            eval_batches=counts.eval_batches,
            reached=index_of(reached),
            at_gate=main.at_gate and status is Status.WAITING,
            stalled_for=round(liveness.stalled_for(rank), 2),
            arrived_ago=round(liveness.arrived_ago(rank), 2),
            limit=None if math.isinf(place.limit) else place.limit or self._default_limit,
            limit_set=place.limit_set,
            # A rank that has raised may catch the error and end well. It does not go before its watchdog unless killed.
            exited=main.exiting or (liveness.is_gone(rank) and (status is not Status.FAILED or main.watched)),
            can_rescue=counts.can_rescue and liveness.is_watching(rank),
            error=error,
            link_error=status is Status.FAILED and failure.from_backend,
            stack=stack,
            collectives=Journal(memory).latest(generation, below, calls, stuck_in),
            in_flight=optional(memory.watchdog.in_flight),
            groups=published.groups,
            backwards=counts.backwards,
            failure=failure.kind if status is Status.FAILED else "",
            exit_status=liveness.exit_status(rank),
            facts=memory.notice(Topic.FACTS, Facts) or Facts(),
            unreached=memory.watchdog.unreached if liveness.is_watching(rank) else 0,
        )
        return RankObservation(
            generation, call_state == CallState.OPEN, index_of(main.left_at), failure.generation, state
        )

    def _status(self, rank: LocalRank, call_state: int) -> Status:
        if call_state != CallState.OPEN:
            return _ENDED[CallState(call_state)]
        if rank.memory.watchdog.terminated and not self._liveness.is_silent(rank):
            return Status.INTERRUPTED  # if the signal was for the whole job, no rank is left to see it dead
        if self._liveness.is_gone(rank):
            return Status.DEAD
        if self._liveness.is_silent(rank):
            return Status.SILENT
        if rank.memory.main.at_gate or rank.memory.watchdog.blocked:
            return Status.WAITING
        return Status.RUNNING


def _seen_from(focus: int, observation: RankObservation, default_limit: float) -> RankState:
    state = observation.state
    # An error that passes from a Trainer call to the guard() block around it is noted once, for the Trainer call.
    ended_by_it = state.status == Status.DEAD or (state.status == Status.FAILED and observation.generation == focus)
    if state.error and observation.failed_in != focus and not ended_by_it:
        state = dataclasses.replace(state, error="", failure="")
    if observation.generation == focus:
        return state
    bare = RankState(state.rank, state.host, state.pid, stalled_for=state.stalled_for, arrived_ago=state.arrived_ago)
    if observation.generation > focus:
        status = Status.FAILED if state.error else Status.LEFT
        return dataclasses.replace(
            bare, status=status, error=state.error, failure=state.failure, reached=observation.left_at
        )
    if state.exited:
        return dataclasses.replace(bare, status=Status.LEFT, exited=True)
    return dataclasses.replace(bare, hook="between guarded calls", limit=default_limit)
