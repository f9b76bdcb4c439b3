"""Ranks that disagree within a subgroup, or wait for each other in different groups.

No gate stands before those calls, and one that C++ makes gets no number. So the numbers alone prove nothing: these
rules speak only once the job has come to a stand, or the backend has aborted a rank.
"""

from dataclasses import replace

from lightning_ddp_guard._deadlines import TIMING
from lightning_ddp_guard.diagnosis.pairing import divergence_in_a_group, was_aborted_by_gloo
from lightning_ddp_guard.diagnosis.rules import causes
from lightning_ddp_guard.diagnosis.rules.evidence import States, blame, is_held_up, who
from lightning_ddp_guard.diagnosis.rules.mismatch import incident_of, minority, placed
from lightning_ddp_guard.records import SECOND_BACKEND, Incident, Kind, RankState, group_by


def calls_differ(states: States) -> Incident | None:
    """The members of a subgroup have made calls that cannot pair."""
    has_aborted = any(map(was_aborted_by_gloo, states))
    if not has_aborted and not _stands(states, TIMING.gate_deadlock):
        return None
    divergence = divergence_in_a_group(list(map(_as_its_device_sees_it, states)), latest_only=not has_aborted)
    if divergence is None:
        return None
    cause = causes.explain(divergence, minority(divergence))
    return replace(incident_of(cause, divergence, states), divergence=None)


def call_left_out(states: States) -> Incident | None:
    """Some members wait in a subgroup's call, and the others have gone past it, to one that waits for them in turn."""
    if not _stands(states, TIMING.cycle):
        return None
    seen = list(map(_as_its_device_sees_it, states))
    in_groups = [state for state in seen if state.last_call and state.last_call.group]
    for present in group_by(in_groups, _call_key).values():
        call, absent = present[0].last_call, _awaited_by(present[0], seen)
        if call is None or not absent or not _lead_to(absent, present, seen):
            continue
        advice = "Every member of a group must make the same collectives in it, in the same order."
        if call.group.startswith(SECOND_BACKEND):
            culprits, summary = present, f"{who(present)} passed {call.op} a tensor on {call.device}, unlike the others"
            advice = "Each type of device has a backend of its own here, so every rank must use the same type."
        elif len(present) < len(absent):
            culprits, summary = present, f"{who(present)} called a collective that the rest of the subgroup did not"
        else:
            culprits = absent if len(absent) < len(present) else [*absent, *present]
            summary = f"{who(absent)} skipped a collective that {who(present)} called in their subgroup"
        incident = blame(Kind.MISMATCH, culprits, seen, summary, advice)
        return replace(placed(incident, call, call.site), ranks=tuple(states), divergence=None)
    return None


def call_in_prepare_data(states: States) -> Incident | None:
    """Lightning runs that hook on only some ranks, and holds the others at a barrier in a group of its own."""
    standing = [state for state in states if is_held_up(state) and state.stalled_for >= TIMING.gate_deadlock]
    waits = [(state, state.last_call) for state in standing if state.last_call]
    callers = [(state, call) for state, call in waits if state.hook == "prepare_data" and call.seq is not None]
    held = [state for state, call in waits if call.op.startswith("monitored_barrier") and not call.site]
    if not callers or not any(state.reached < callers[0][0].reached for state in held):
        return None
    culprits, call = [state for state, _ in callers], callers[0][1]
    summary = f"{who(culprits)} called a collective in prepare_data, which the other ranks do not run"
    advice = "Take it out, since Lightning makes the others wait for that hook anyway, or move the work to setup()."
    return placed(blame(Kind.MISMATCH, culprits, states, summary, advice), call, call.site)


def _as_its_device_sees_it(state: RankState) -> RankState:
    """Without the calls that the host has enqueued behind the one in which the device waits."""
    calls, reached, unreached = list(state.collectives), state.reached, state.unreached
    while calls and unreached > 0:
        call = calls.pop()
        if call.seq is not None:
            reached, unreached = call.seq, unreached - (reached - call.seq)
        elif call.group:
            unreached -= 1
    return replace(state, collectives=tuple(calls), reached=reached)


def _stands(states: States, seconds: float) -> bool:
    return all(is_held_up(state) and state.stalled_for >= seconds for state in states)


def _call_key(state: RankState) -> object:
    return state.last_call and (state.last_call.group, state.last_call.number)


def _awaited_by(waiter: RankState, states: States) -> list[RankState]:
    """The ranks that have not yet made the call in which ``waiter`` waits."""
    call = waiter.last_call
    if call is None or call.seq is not None:
        return [state for state in states if state.reached < waiter.reached]
    number = call.number or 0
    if call.group.startswith(SECOND_BACKEND):  # every rank is a member
        return [state for state in states if dict(state.groups).get(call.group, 0) <= number]
    return [state for state in states if any(group == call.group and made <= number for group, made in state.groups)]


def _lead_to(start: States, goal: States, states: States) -> bool:
    """Whether the chain of waits from ``start`` comes to a rank of ``goal``."""
    goals, seen, pending = {state.rank for state in goal}, set(), list(start)
    while pending:
        state = pending.pop()
        if state.rank in goals:
            return True
        if (key := (state.reached, _call_key(state))) not in seen:  # ranks in one call wait for the same ranks
            seen.add(key)
            pending += _awaited_by(state, states)
    return False
