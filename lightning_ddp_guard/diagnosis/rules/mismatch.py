"""Ranks that disagree on a collective, or left before one."""

import dataclasses
from collections.abc import Sequence

from lightning_ddp_guard.diagnosis.pairing import Divergence, Side, first_divergence, first_slip
from lightning_ddp_guard.diagnosis.rules import causes
from lightning_ddp_guard.diagnosis.rules.evidence import blame, call_cells, is_held_up, last_call, locate, rows_of, who
from lightning_ddp_guard.records.incident import Incident, Row
from lightning_ddp_guard.records.state import Call, RankState
from lightning_ddp_guard.records.wording import name_position

_LATECOMER_S = 2.0
_AFTER_RETURN_S = 5.0


def calls_differ(states: Sequence[RankState]) -> Incident | None:
    divergence = first_divergence(states)
    if divergence is None or _latecomers_could_decide(divergence, states):
        return None
    cause = causes.ran_out(divergence)
    if cause is None:
        slip = first_slip(divergence)
        divergence = slip if slip and _makers(slip) != _makers(divergence) else divergence
        cause = causes.explain(divergence, _minority(divergence))
    blamed = {state.rank for state in cause.culprits}
    calls = [side.call for side in divergence.sides if blamed.intersection(side.ranks)]
    call = next((call for call in calls if call.site), calls[0])
    arrived = {rank for side in divergence.sides for rank in side.ranks}
    sides = sorted(divergence.sides, key=lambda side: not blamed.intersection(side.ranks))
    rows = tuple(Row(side.ranks, call_cells(side.call, _detail(side.call, divergence))) for side in sides)
    advice = cause.advice
    if dead := [state for state in states if state.status == "dead"]:
        advice += f"\nThe backend aborted {who(dead)} on this call."
    return Incident(
        kind="mismatch",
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
    arrived = [state for side in divergence.sides for state in side.states]
    coming = any(state.reached <= divergence.seq and state.status in ("running", "waiting") for state in states)
    intact = all(state.status != "dead" for state in states)
    return coming and intact and max(state.arrived_ago for state in arrived) < _LATECOMER_S


def _minority(divergence: Divergence) -> list[Side]:
    """Every side but the largest; or all, if no side is the largest."""
    largest, runner_up, *_ = sorted((len(side.states) for side in divergence.sides), reverse=True)
    return [side for side in divergence.sides if largest == runner_up or len(side.states) < largest]


def _detail(call: Call, divergence: Divergence) -> str:
    field, batches = divergence.field, {side.call.batch for side in divergence.sides}
    if field == "op" and len(batches) > 1 and call.batch is not None:
        return f"in batch {call.batch}"
    if field == "count":
        return f"of shape {call.shape}" if call.shape is not None else f"of {call.count} elements"
    return {"dtype": f"of {call.dtype}", "root": f"with root {call.root}", "reduction": call.reduction}.get(field, "")


def left_early(states: Sequence[RankState]) -> Incident | None:
    gone = [state for state in states if state.status == "left"]
    if not gone:
        return None
    least = min(state.reached for state in gone)
    waiter = next((state for state in states if state.reached > least and _needs_the_others(state)), None)
    if waiter is None:
        return None
    gone = [state for state in gone if state.reached < waiter.reached]
    waiters = [state for state in states if state.reached > least and state.status != "left"]
    coming = any(state.reached <= least and state.status == "running" for state in states)
    if coming and waiter.arrived_ago < _LATECOMER_S:
        return None
    call = last_call(waiter)
    cause = causes.explain_absence(gone, waiters, waiter, call)
    incident = blame("mismatch", cause.culprits, states, cause.summary, cause.advice)
    location = locate(call.site) if call and waiter in cause.culprits else None
    at = call or waiter
    return dataclasses.replace(incident, stage=at.stage, where=name_position(at), location=location, divergence=least)


def _needs_the_others(state: RankState) -> bool:
    if state.stage == "teardown" and not state.link_error:
        # Its call may pair with one that the others make after the Trainer has returned.
        return state.status == "waiting" and state.stalled_for > _AFTER_RETURN_S
    return is_held_up(state) or (state.status == "running" and state.stage == "train" and state.stalled_for > 1)
