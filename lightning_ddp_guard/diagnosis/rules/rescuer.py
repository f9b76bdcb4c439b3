"""Which rank writes the rescue checkpoint."""

from lightning_ddp_guard.records import Incident, Kind, RankState, Stage, Status

_DEVICE_FAILURES = ("gpu-hardware", "device-assert", "cuda-kernel-fault")  # after these, every CUDA call fails


def choose_rescuer(incident: Incident, passes_collectives: bool = False) -> tuple[int | None, str]:
    """Return the rank and an empty text; or None, and a sentence that says why there is none.

    ``passes_collectives`` says that a rank can save from behind a collective that never ends.
    """
    if incident.kind == Kind.STALL and incident.stage == Stage.CHECKPOINT:
        return None, "No rescue checkpoint: saving a checkpoint is what stalled."
    if incident.kind == Kind.FINDING:  # every rank has arrived at it by itself, and is held
        return 0, ""
    blamed = set(incident.culprits)
    able = [state for state in incident.ranks if state.can_rescue]
    if not able:  # a rank that is running will soon be
        able = [state for state in incident.ranks if state.status == Status.RUNNING and state.rank not in blamed]
    are_blocked = incident.ranks and all(state.in_flight for state in able or incident.ranks)
    if incident.kind == Kind.STALL and are_blocked and not (passes_collectives and able):
        return None, "No rescue checkpoint: every rank that could write one has a blocked device."
    if not able:
        return None, "No rescue checkpoint: every rank that could write one is in the middle of an optimizer step."
    if owing := list(filter(_owes_a_hook, able)):
        able = owing
    # A culprit's weights are as good as any, but its device or disk may be the trouble. Rank 0 usually saves.
    return min(able, key=lambda state: (_risk_of_blocking(state), state.rank in blamed, state.rank)).rank, ""


def _owes_a_hook(state: RankState) -> bool:
    """It raised as an epoch or a validation ended. A run that resumed from a rank further on would skip that hook."""
    is_ending = state.hook.endswith(("epoch_end", "validation_end")) and state.stage != Stage.CHECKPOINT
    return state.status == Status.FAILED and is_ending and state.failure not in _DEVICE_FAILURES and not state.in_flight


def _risk_of_blocking(state: RankState) -> tuple[int, ...]:
    """On NCCL a device is blocked by the first collective that some rank does not join.

    So the safest rank has enqueued the fewest, has none in flight, and is not on its way to the gradients' all_reduce,
    which nothing can hold back. That is often the culprit, unless its device has failed.
    """
    if state.in_flight is None:
        return ()
    heads_for_backward = state.status == Status.RUNNING and state.stage == Stage.TRAIN
    return state.failure in _DEVICE_FAILURES, state.reached - state.at_gate, bool(state.in_flight), heads_for_backward


def are_all_at_gates(incident: Incident) -> bool:
    """Whether each rank is alive and stands still outside the backend, and all have given it the same calls."""
    ready = [state for state in incident.ranks if state.can_rescue and (state.at_gate or state.status == Status.FAILED)]
    is_even = len(ready) == len(incident.ranks) and len({state.reached - state.at_gate for state in ready}) == 1
    return is_even or incident.kind == Kind.FINDING  # at which every rank has arrived by itself


def refuse_joint_rescue(incident: Incident, passes_collectives: bool = False) -> str:
    """Why the ranks cannot write a sharded checkpoint together, or nothing if they can."""
    if are_all_at_gates(incident):
        return ""
    if not passes_collectives:
        return "No rescue checkpoint: a sharded model can be saved only while every rank is alive and waits at a gate."
    lost = (Status.DEAD, Status.SILENT, Status.LEFT)
    if all(
        each.can_rescue and each.status not in lost and each.failure not in _DEVICE_FAILURES for each in incident.ranks
    ):
        return ""
    return "No rescue checkpoint: a sharded model can be saved only while every rank is alive and between two steps."
