"""Which rank writes the rescue checkpoint."""

from lightning_ddp_guard.records import Incident, Kind, RankState, Stage, Status

_DEVICE_FAILURES = ("gpu-hardware", "device-assert", "cuda-kernel-fault")  # after these, every CUDA call fails


def choose_rescuer(incident: Incident) -> tuple[int | None, str]:
    """Return the rank and an empty text; or None, and a sentence that says why there is none."""
    if incident.kind == Kind.STALL and incident.stage == Stage.CHECKPOINT:
        return None, "No rescue checkpoint: saving a checkpoint is what stalled."
    if incident.kind == Kind.FINDING:  # every rank has arrived at it by itself, and is held
        return 0, ""
    blamed = set(incident.culprits)
    able = [state for state in incident.ranks if state.can_rescue]
    if not able:  # a rank that is running will soon be
        able = [state for state in incident.ranks if state.status == Status.RUNNING and state.rank not in blamed]
    if incident.kind == Kind.STALL and incident.ranks and all(state.in_flight for state in able or incident.ranks):
        return None, "No rescue checkpoint: every rank that could write one has a blocked device."
    if not able:
        return None, "No rescue checkpoint: every rank that could write one is in the middle of an optimizer step."
    # A culprit's weights are as good as any, but its device or disk may be the trouble. Rank 0 usually saves.
    return min(able, key=lambda state: (_risk_of_blocking(state), state.rank in blamed, state.rank)).rank, ""


def _risk_of_blocking(state: RankState) -> tuple[int, ...]:
    """On NCCL a device is blocked by the first collective that some rank does not join.

    So the safest rank has enqueued the fewest, has none in flight, and is not on its way to the gradients' all_reduce,
    which nothing can hold back. That is often the culprit, unless its device has failed.
    """
    if state.in_flight is None:
        return ()
    heads_for_backward = state.status == Status.RUNNING and state.stage == Stage.TRAIN
    return state.failure in _DEVICE_FAILURES, state.reached - state.at_gate, bool(state.in_flight), heads_for_backward


def refuse_joint_rescue(incident: Incident) -> str:
    """Why the ranks cannot write a sharded checkpoint together, or nothing if they can.

    Each must be alive and stand still outside the backend, and all must have given it the same calls.
    """
    if incident.kind == Kind.FINDING:  # every rank has arrived at it by itself
        return ""
    ready = [state for state in incident.ranks if state.can_rescue and (state.at_gate or state.status == Status.FAILED)]
    if len(ready) == len(incident.ranks) and len({state.reached - state.at_gate for state in ready}) == 1:
        return ""
    return "No rescue checkpoint: a sharded model can be saved only while every rank is alive and waits at a gate."
