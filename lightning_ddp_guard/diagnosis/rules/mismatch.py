"""Ranks that disagree on a collective, or left before one."""

from dataclasses import replace

from lightning_ddp_guard._deadlines import TIMING
from lightning_ddp_guard.diagnosis.pairing import (
    Divergence,
    Field,
    Side,
    first_divergence,
    first_slip,
    states_of,
    was_aborted_by_gloo,
)
from lightning_ddp_guard.diagnosis.rules import causes, loops, plain
from lightning_ddp_guard.diagnosis.rules.evidence import (
    Cause,
    States,
    blame,
    call_cells,
    has_busy_device,
    is_held_up,
    locate,
    rows_of,
    who,
)
from lightning_ddp_guard.records import (
    Call,
    Caller,
    Frame,
    Incident,
    Kind,
    PlainStep,
    RankState,
    Row,
    Stage,
    Status,
    wording,
)

_DETAILS = {
    Field.COUNT: "of {0.count} elements",
    Field.HAS_BACKEND: "on {0.device}",
    Field.DTYPE: "of {0.dtype}",
    Field.ROOT: "with root {0.root}",
    Field.REDUCTION: "{0.reduction}",
}


def calls_differ(states: States) -> Incident | None:
    """The journals hold calls that cannot pair."""
    divergence = first_divergence(states, _unfinished_reductions(states))
    if divergence is None or _latecomers_could_decide(divergence, states):
        return None
    cause = loops.ran_out(divergence)
    if cause is None:
        slip = first_slip(divergence)
        if slip and _makers(slip) != _makers(divergence):
            divergence = slip
        cause = causes.explain(divergence, minority(divergence))
    return incident_of(cause, divergence, states)


def _unfinished_reductions(states: States) -> set[int]:
    """Where DDP's all_reduce has met one from Python, and the job has come to a stand in it.

    The size of DDP's is unknown, and a script may mean to shadow it. So it takes the stand to show that they differ.
    """
    if any(state.arrived_ago < TIMING.gate_deadlock or has_busy_device(state) for state in states):
        return set()
    entered = min(state.reached for state in states)
    pending = {seq for state in states for seq in _pending(state) if seq < entered}
    callers = {seq: {call.via for state in states if (call := state.call_at(seq))} for seq in pending}
    return {seq for seq in pending if Caller.BACKWARD in callers[seq] and len(callers[seq]) > 1}


def _pending(state: RankState) -> list[int]:
    """The seqs of the journalled calls that the rank waits for."""
    last = state.last_call
    if last is None or last.seq is None or not (is_held_up(state) or state.hook == PlainStep.BACKWARD):
        return []
    oldest = min(last.seq, state.reached - (state.in_flight or 0))
    return [call.seq for call in state.collectives if call.seq is not None and call.seq >= oldest]


def incident_of(cause: Cause, divergence: Divergence, states: States) -> Incident:
    blamed = {state.rank for state in cause.culprits}
    calls = [side.call for side in divergence.sides if blamed.intersection(side.ranks)]
    call = next((call for call in calls if call.site), calls[0])
    arrived = {rank for side in divergence.sides for rank in side.ranks}
    sides = sorted(divergence.sides, key=lambda side: not blamed.intersection(side.ranks))
    rows = tuple(Row(side.ranks, call_cells(side.call, _detail(side.call, divergence))) for side in sides)
    rows += rows_of([state for state in states if state.rank not in arrived])
    advice = cause.advice_for(states)
    if dead := list(filter(was_aborted_by_gloo, states)):
        advice += f"\nThe backend aborted {who(dead)} on this call."
    incident = blame(Kind.MISMATCH, cause.culprits, states, cause.summary, advice)
    return replace(placed(incident, cause.at or call, call.site), rows=rows, divergence=divergence.seq)


def placed(incident: Incident, at: Call | RankState, site: Frame | None) -> Incident:
    """A mismatch lies where the call was made, which need not be where the culprits are now."""
    return replace(incident, stage=at.stage, where=wording.name_position(at), location=locate(site))


def _makers(divergence: Divergence) -> list[tuple[object, ...]]:
    """One library call is often several collectives, of which the one that did not pair tells most."""
    return [(side.ranks, side.call.via, side.call.site, side.call.batch) for side in divergence.sides]


def _latecomers_could_decide(divergence: Divergence, states: States) -> bool:
    """The fault is proved by two ranks, but it takes the others to tell which is the odd one."""
    arrived = states_of(divergence.sides)
    behind = [state for state in states if state.reached <= divergence.seq]
    coming = any(state.status in (Status.RUNNING, Status.WAITING) for state in behind)
    intact = all(state.status != Status.DEAD for state in states)
    return coming and intact and max(state.arrived_ago for state in arrived) < TIMING.latecomer


def minority(divergence: Divergence) -> list[Side]:
    """Every side but the largest; or all, if no side is the largest."""
    largest, runner_up, *_ = sorted((len(side.states) for side in divergence.sides), reverse=True)
    return [side for side in divergence.sides if largest == runner_up or len(side.states) < largest]


def _detail(call: Call, divergence: Divergence) -> str:
    """What sets this side's call apart, where the operation's name does not show it."""
    if divergence.field == Field.OP and len({each.batch for each in divergence.calls}) > 1:
        return wording.if_known("in batch {}", call.batch)
    if divergence.field == Field.COUNT and call.shape is not None:
        return f"of shape {call.shape}"
    return _DETAILS.get(divergence.field, "").format(call)


def left_early(states: States) -> Incident | None:
    """Some ranks have returned from the guarded call, and another waits for them in a collective."""
    gone = [state for state in states if state.status == Status.LEFT]
    if not gone:
        return None
    least = min(state.reached for state in gone)
    waiters = [state for state in states if state.reached > least and state.status != Status.LEFT]
    waiter = next(filter(_needs_the_others, waiters), None)
    if waiter is None:
        return None
    gone = [state for state in gone if state.reached < waiter.reached]
    coming = any(state.reached <= least and state.status == Status.RUNNING for state in states)
    if coming and waiter.arrived_ago < TIMING.latecomer:
        return None
    call = waiter.last_call
    cause = causes.explain_absence(gone, waiters, waiter)
    incident = blame(Kind.MISMATCH, cause.culprits, states, cause.summary, cause.advice_for(states))
    site = call.site if call and waiter in cause.culprits else None
    if cause.at and plain.is_step(cause.at):  # the step that some ranks lack is the only line there is
        call, site = cause.at, cause.at.site
    return replace(placed(incident, call or waiter, site), divergence=least)


def _needs_the_others(state: RankState) -> bool:
    """Whether the rank is waiting, in a call or unseen in backward."""
    if state.stage == Stage.TEARDOWN and not state.link_error:
        # Its call may pair with one that the others make after the Trainer has returned.
        return state.status == Status.WAITING and state.stalled_for > TIMING.after_return
    in_step = state.stage == Stage.TRAIN or state.hook in tuple(PlainStep)
    return is_held_up(state) or (in_step and state.status == Status.RUNNING and state.stalled_for > 1)
