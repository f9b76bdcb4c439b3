"""Ranks that make no progress.

The ranks that have entered the fewest collectives and are not waiting themselves are the awaited ones. Only they are
held to a limit, and it is that of their own stage: a rank that waits in a training step for one that saves a checkpoint
waits as long as a checkpoint may take. A rank under ``idle()`` has no limit, so there the waiting rank's own applies.
"""

import math
from collections.abc import Callable
from dataclasses import replace

from lightning_ddp_guard._durations import format_duration
from lightning_ddp_guard.diagnosis.rules.evidence import (
    ACTIVE,
    States,
    blame,
    has_busy_device,
    is_held_up,
    locate,
    waits_on_device,
    who,
)
from lightning_ddp_guard.records import Incident, Kind, RankState, Stage, Status, wording

_ADVICE: dict[str, str] = {
    Stage.DATA: "Its loader gave no batch. Look for a blocked read, a hung worker or a corrupt sample; with "
    "num_workers=0 the stack shows the line.",
    Stage.CHECKPOINT: "Saving a checkpoint blocked. Check the disk or bucket, and any on_save_checkpoint hook.",
    Stage.STARTUP: "It never got to the first batch. Look at prepare_data, setup, the loggers and the network.",
}
_SILENT_ADVICE = (
    "It sends no heartbeat either: it is stopped (SIGSTOP, a debugger), in native code that holds the GIL, or cut off."
)
_DEADLOCK_ADVICE = (
    "No rank is behind the others. Either they wait in different groups, or in send and recv calls that do not match, "
    "or the network or a device has stopped."
)
_DEVICE_ADVICE = (
    "No rank is behind the others, so a device or the network has stopped. Look for Xid errors in `dmesg` and for a "
    "GPU that `nvidia-smi` has lost, check the links, and run again with NCCL_DEBUG=INFO."
)
_APART_ADVICE = (
    "The ranks have come to that collective by different calls, which may not fit each other. Every rank must make the "
    "same collectives in the same order: compare their last calls in the report."
)
_IDLE_ADVICE = (
    "A rank that has gone back to idle() will not come to that collective. Look for an error that only some ranks "
    "caught, or a return on only some. Have the ranks agree on a failed request before any of them leaves its stage."
)
_KERNEL_ADVICE = (
    "A kernel is still running there, or the GPU has hung. The host has run ahead, so its stack does not show which "
    "kernel: run again with CUDA_LAUNCH_BLOCKING=1 for that. Look for Xid errors in `dmesg` too."
)


def over_limit(states: States) -> Incident | None:
    """The awaited ranks that are past the limit of the stage that they are in."""

    def allowed(state: RankState, waiters: States) -> float:
        return _limit(state, [waiter for waiter in waiters if _has_waited(waiter, state, _limit(state, [waiter]))])

    return _stall(states, allowed)


def _limit(state: RankState, waiters: States) -> float:
    """A default limit stops only a job in which somebody waits for longer than the script's own timeouts allow."""
    limit = math.inf if state.limit is None else state.limit
    if state.limit_set:
        return limit
    return min((max(limit, _own_timeout(waiter)) for waiter in waiters), default=math.inf)


def worth_a_warning(states: States, warn_after: float) -> Incident | None:
    """The same explanation ahead of any limit. Waiting under ``idle()`` is as intended."""
    if any(state.status == Status.INTERRUPTED for state in states):
        return None
    waiters = [state for state in states if is_held_up(state)]
    if waiters and all(state.stage == Stage.IDLE for state in waiters):
        return None

    def allowed(state: RankState, waiters: States) -> float:
        # Until it trains, a script that has not asked for the guard may be at work that shows no progress.
        may_be_at_work = state.facts.unasked and not state.backwards and not state.section
        if may_be_at_work and not any(_has_waited(waiter, state, warn_after) for waiter in waiters):
            return math.inf
        return math.inf if state.stage == Stage.IDLE else warn_after

    return _stall(states, allowed)


def _waits_aside(waiter: RankState) -> bool:
    """In a subgroup or for a message."""
    return waiter.last_call is not None and waiter.last_call.seq is None


def _own_timeout(waiter: RankState) -> float:
    world, longest = waiter.facts.timeouts or (0.0, 0.0)
    return longest if _waits_aside(waiter) else world


def _has_waited(waiter: RankState, late: RankState, seconds: float) -> bool:
    """A subgroup may go on step by step without the late rank, so there a moment's wait shows nothing."""
    return waiter.reached > late.reached or waiter.stalled_for > seconds


def _stall(states: States, allowed: Callable[[RankState, States], float]) -> Incident | None:
    """``allowed`` gives a rank's limit, from its state and the ranks that wait."""
    present = [state for state in states if state.status in ACTIVE or state.link_error]
    if not present:
        return None
    least = min(state.reached for state in present)
    busy = [state for state in present if not is_held_up(state)]
    # A rank that is ahead is taken to be waiting, as it does unseen in backward or on a device.
    awaited = [state for state in busy if state.reached == least] or busy
    waiting = [state for state in present if is_held_up(state) or has_busy_device(state) or state.reached > least]
    waiting = [state for state in waiting if state.stage != Stage.IDLE]
    # Time before the latest arrival may have been spent waiting for it, so it counts against nobody.
    settled = min(state.arrived_ago for state in present)

    idle = [state for state in present if state.stage == Stage.IDLE]
    if idle and all(state.stage == Stage.IDLE for state in awaited):
        for waiter in waiting:
            if (waited := min(waiter.stalled_for, settled)) > allowed(waiter, [waiter]) and not has_busy_device(waiter):
                return _left_waiting(awaited or idle, waiter, waited, states)
    # One of each way of waiting, the longest, so that the work does not grow with the square of the ranks.
    waiting.sort(key=lambda state: state.stalled_for)
    waiting = list({(_waits_aside(state), state.reached > least): state for state in waiting}.values())
    suspects = awaited or present
    late = [state for state in suspects if min(state.stalled_for, settled) > allowed(state, waiting)]
    if not late or (not awaited and len(late) < len(present)):
        return None
    # Ranks that stopped together pass their limits a moment apart.
    late = [s for s in suspects if s in late or min(s.stalled_for, settled) > 0.8 * allowed(s, waiting)]
    first = late[0]
    time = format_duration(min(first.stalled_for, settled))
    if not awaited and all(map(waits_on_device, present)):
        summary = f"every rank has enqueued a collective, and no device has completed one for {time}"
        in_groups = any(state.last_call and state.last_call.seq is None for state in present)
        advice = _DEVICE_ADVICE if _wait_alike(states) else _APART_ADVICE
        return blame(Kind.STALL, late, states, summary, _DEADLOCK_ADVICE if in_groups else advice)
    if not awaited:
        summary = f"every rank has been waiting in a collective for {time}"
        return blame(Kind.STALL, late, states, summary, _DEADLOCK_ADVICE)
    if all(map(has_busy_device, late)):
        devices = wording.plural(len(late), "device of {} has", "devices of {} have").format(who(late))
        summary = f"the {devices} not come to the next collective for {time}"
        return replace(blame(Kind.STALL, late, states, summary, _advice(first, waiting)), location=None)
    subject = f"{who(late)} {wording.plural(len(late), 'has', 'have')}"
    if first.stage == Stage.DATA and first.batch is not None:
        summary = f"{subject} been waiting for batch {first.batch} of the loader for {time}"
    else:
        summary = f"{subject} made no progress in stage {first.stage} for {time}"
    return blame(Kind.STALL, late, states, summary, _advice(first, waiting))


def _wait_alike(states: States) -> bool:
    """Whether the journals show one call at the oldest collective in flight."""
    seq = min(state.reached - (state.in_flight or 0) for state in states)
    calls = [state.call_at(seq) for state in states]
    return len({call and (call.op, call.via, call.site) for call in calls}) == 1


def _left_waiting(idle: States, waiter: RankState, waited: float, states: States) -> Incident:
    summary = (
        f"{who(idle)} {wording.plural(len(idle), 'is', 'are')} idle, while rank {waiter.rank} has waited in stage "
        f"{waiter.stage} for {format_duration(waited)}"
    )
    incident = blame(Kind.STALL, idle, states, summary, _IDLE_ADVICE)
    location = locate(waiter.last_call.site if waiter.last_call else None, waiter.site)
    return replace(incident, stage=waiter.stage, where=wording.name_position(waiter), location=location)


def _advice(state: RankState, waiters: States) -> str:
    unknown = "The stack shows where it is stuck." if state.stack else "The cause is unknown: it gave no stack."
    cause = _ADVICE.get(state.stage, unknown)
    if has_busy_device(state):
        cause = _KERNEL_ADVICE
    if state.status == Status.SILENT:
        cause = _SILENT_ADVICE
    if state.limit is None:
        return f"{cause} This stage has no limit."
    limit = _limit(state, waiters)
    if math.isinf(limit):
        setting = f"the timeout of stage({state.section!r})" if state.section else f'stage_timeouts["{state.stage}"]'
        return f"{cause}\nNo rank is kept waiting, so nothing will stop the job. To have it stopped, set {setting}."
    remedy = f'raise stage_timeouts["{state.stage}"] or give the work a stage() of its own'
    if state.section:
        remedy = f"raise the timeout of stage({state.section!r})"
    return f"{cause}\nThe limit is {format_duration(limit)}. If the wait is expected, {remedy}."
