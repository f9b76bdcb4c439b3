"""Ranks that make no progress.

The ranks that have entered the fewest collectives and are not waiting themselves are the awaited ones. Only they are
held to a limit, and it is that of their own stage: a rank that waits in a training step for one that saves a checkpoint
waits as long as a checkpoint may take.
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
_KERNEL_ADVICE = (
    "A kernel is still running there, or the GPU has hung. The host has run ahead, so its stack does not show which "
    "kernel: run again with CUDA_LAUNCH_BLOCKING=1 for that. Look for Xid errors in `dmesg` too."
)


def over_limit(states: States) -> Incident | None:
    """The awaited ranks that are past the limit of the stage that they are in."""

    def allowed(state: RankState, keeps_waiting: bool) -> float:
        applies = state.limit_set or keeps_waiting  # a default limit does not stop a job in which nobody waits
        return state.limit if applies and state.limit is not None else math.inf

    return _stall(states, allowed)


def worth_a_warning(states: States, warn_after: float) -> Incident | None:
    """The same explanation ahead of any limit. Waiting under ``idle()`` is as intended."""
    if any(state.status == Status.INTERRUPTED for state in states):
        return None
    waiters = [state for state in states if is_held_up(state)]
    if waiters and all(state.stage == Stage.IDLE for state in waiters):
        return None
    return _stall(states, lambda state, _: math.inf if state.stage == Stage.IDLE else warn_after)


def _stall(states: States, allowed: Callable[[RankState, bool], float]) -> Incident | None:
    """``allowed`` gives a rank's limit, from its state and whether it keeps another rank waiting."""
    present = [state for state in states if state.status in ACTIVE or state.link_error]
    if not present:
        return None
    least = min(state.reached for state in present)
    busy = [state for state in present if not is_held_up(state)]
    # A rank that is ahead is taken to be waiting, as it does unseen in backward or on a device.
    awaited = [state for state in busy if state.reached == least] or busy
    waiting = [state for state in present if is_held_up(state) or has_busy_device(state) or state.reached > least]
    keeps_waiting = any(state.stage != Stage.IDLE for state in waiting)
    # Time before the latest arrival may have been spent waiting for it, so it counts against nobody.
    settled = min(state.arrived_ago for state in present)

    suspects = awaited or present
    late = [state for state in suspects if min(state.stalled_for, settled) > allowed(state, keeps_waiting)]
    if not late or (not awaited and len(late) < len(present)):
        return None
    # Ranks that stopped together pass their limits a moment apart.
    late = [s for s in suspects if s in late or min(s.stalled_for, settled) > 0.8 * allowed(s, keeps_waiting)]
    first = late[0]
    time = format_duration(min(first.stalled_for, settled))
    if not awaited and all(map(waits_on_device, present)):
        summary = f"every rank has enqueued a collective, and no device has completed one for {time}"
        in_groups = any(state.last_call and state.last_call.seq is None for state in present)
        return blame(Kind.STALL, late, states, summary, _DEADLOCK_ADVICE if in_groups else _DEVICE_ADVICE)
    if not awaited:
        summary = f"every rank has been waiting in a collective for {time}"
        return blame(Kind.STALL, late, states, summary, _DEADLOCK_ADVICE)
    if all(map(has_busy_device, late)):
        devices = wording.plural(len(late), "device of {} has", "devices of {} have").format(who(late))
        summary = f"the {devices} not come to the next collective for {time}"
        return replace(blame(Kind.STALL, late, states, summary, _advice(first)), location=None)
    subject = f"{who(late)} {wording.plural(len(late), 'has', 'have')}"
    if first.stage == Stage.DATA and first.batch is not None:
        summary = f"{subject} been waiting for batch {first.batch} of the loader for {time}"
    else:
        summary = f"{subject} made no progress in stage {first.stage} for {time}"
    return blame(Kind.STALL, late, states, summary, _advice(first))


def _advice(state: RankState) -> str:
    unknown = "The stack shows where it is stuck." if state.stack else "The cause is unknown: it gave no stack."
    cause = _ADVICE.get(state.stage, unknown)
    if has_busy_device(state):
        cause = _KERNEL_ADVICE
    if state.status == Status.SILENT:
        cause = _SILENT_ADVICE
    if state.limit is None:
        return f"{cause} This stage has no limit."
    remedy = f'raise stage_timeouts["{state.stage}"] or give the work a stage() of its own'
    if state.section:
        remedy = f"raise the timeout of stage({state.section!r})"
    return f"{cause}\nThe limit is {format_duration(state.limit)}. If the wait is expected, {remedy}."
