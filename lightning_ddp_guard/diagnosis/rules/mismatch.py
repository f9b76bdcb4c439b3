"""Ranks that disagree on a collective, or left before one."""

import dataclasses
from collections.abc import Sequence

from lightning_ddp_guard.diagnosis.pairing import Divergence, Field, Side, first_divergence, first_slip, states_of
from lightning_ddp_guard.diagnosis.rules import causes
from lightning_ddp_guard.diagnosis.rules.evidence import blame, call_cells, is_held_up, locate, rows_of, who
from lightning_ddp_guard.records import Call, Incident, Kind, RankState, Row, Stage, Status
from lightning_ddp_guard.records.wording import if_known, name_position

_LATECOMER_S = 2.0  # how long a verdict waits for ranks that could tell who is the odd one
_AFTER_RETURN_S = 5.0  # how long a rank in teardown may wait for ranks that have returned
_DETAILS = {
    Field.COUNT: "of {0.count} elements",
    Field.DTYPE: "of {0.dtype}",
    Field.ROOT: "with root {0.root}",
    Field.REDUCTION: "{0.reduction}",
}


def calls_differ(states: Sequence[RankState]) -> Incident | None:
    """The journals hold calls that cannot pair."""
    divergence = first_divergence(states)
    if divergence is None or _latecomers_could_decide(divergence, states):
        return None
    cause = causes.ran_out(divergence)
    if cause is None:
        slip = first_slip(divergence)
        if slip and _makers(slip) != _makers(divergence):
            divergence = slip
        cause = causes.explain(divergence, _minority(divergence))
    blamed = {state.rank for state in cause.culprits}
    calls = [side.call for side in divergence.sides if blamed.intersection(side.ranks)]
    call = next((call for call in calls if call.site), calls[0])
    arrived = {rank for side in divergence.sides for rank in side.ranks}
    sides = sorted(divergence.sides, key=lambda side: not blamed.intersection(side.ranks))
    rows = tuple(Row(side.ranks, call_cells(side.call, _detail(side.call, divergence))) for side in sides)
    advice = cause.advice
    if dead := [state for state in states if state.status == Status.DEAD]:
        advice += f"\nThe backend aborted {who(dead)} on this call."
    return Incident(
        kind=Kind.MISMATCH,
        culprits=sorted(blamed),
        stage=cause.stage or call.stage,
        summary=cause.summary,
        advice=advice,
        location=locate(call.site),
        ranks=tuple(states),
        where=name_position(cause.at or call),
        rows=rows + rows_of([state for state in states if state.rank not in arrived]),
        divergence=divergence.seq,
    )


def _makers(divergence: Divergence) -> list[tuple[object, ...]]:
    """One library call is often several collectives, of which the one that did not pair tells most."""
    return [(side.ranks, side.call.via, side.call.site, side.call.batch) for side in divergence.sides]


def _latecomers_could_decide(divergence: Divergence, states: Sequence[RankState]) -> bool:
    """The fault is proved by two ranks, but it takes the others to tell which is the odd one."""
    arrived = states_of(divergence.sides)
    coming = any(
        state.reached <= divergence.seq and state.status in (Status.RUNNING, Status.WAITING) for state in states
    )
    intact = all(state.status != Status.DEAD for state in states)
    return coming and intact and max(state.arrived_ago for state in arrived) < _LATECOMER_S


def _minority(divergence: Divergence) -> list[Side]:
    """Every side but the largest; or all, if no side is the largest."""
    largest, runner_up, *_ = sorted((len(side.states) for side in divergence.sides), reverse=True)
    return [side for side in divergence.sides if largest == runner_up or len(side.states) < largest]


def _detail(call: Call, divergence: Divergence) -> str:
    """What sets this side's call apart, where the operation's name does not show it."""
    if divergence.field == Field.OP and len({each.batch for each in divergence.calls}) > 1:
        return if_known("in batch {}", call.batch)
    if divergence.field == Field.COUNT and call.shape is not None:
        return f"of shape {call.shape}"
    return _DETAILS.get(divergence.field, "").format(call)


def left_early(states: Sequence[RankState]) -> Incident | None:
    """Some ranks have returned from the guarded call, and another waits for them in a collective."""
    gone = [state for state in states if state.status == Status.LEFT]
    if not gone:
        return None
    least = min(state.reached for state in gone)
    waiter = next((state for state in states if state.reached > least and _needs_the_others(state)), None)
    if waiter is None:
        return None
    gone = [state for state in gone if state.reached < waiter.reached]
    waiters = [state for state in states if state.reached > least and state.status != Status.LEFT]
    coming = any(state.reached <= least and state.status == Status.RUNNING for state in states)
    if coming and waiter.arrived_ago < _LATECOMER_S:
        return None
    call = waiter.last_call
    cause = causes.explain_absence(gone, waiters, waiter)
    incident = blame(Kind.MISMATCH, cause.culprits, states, cause.summary, cause.advice)
    location = locate(call.site) if call and waiter in cause.culprits else None
    at = call or waiter
    return dataclasses.replace(incident, stage=at.stage, where=name_position(at), location=location, divergence=least)


def _needs_the_others(state: RankState) -> bool:
    """Whether the rank is waiting, in a call or unseen in backward."""
    if state.stage == Stage.TEARDOWN and not state.link_error:
        # Its call may pair with one that the others make after the Trainer has returned.
        return state.status == Status.WAITING and state.stalled_for > _AFTER_RETURN_S
    stands_in_step = state.status == Status.RUNNING and state.stage == Stage.TRAIN and state.stalled_for > 1
    return is_held_up(state) or stands_in_step
