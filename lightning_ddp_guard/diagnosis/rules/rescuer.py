"""Which rank writes the rescue checkpoint."""

from lightning_ddp_guard.records import Incident, Kind, Stage, Status


def choose_rescuer(incident: Incident) -> tuple[int | None, str]:
    """Return the rank and an empty text; or None, and a sentence that says why there is none."""
    if incident.kind == Kind.STALL and incident.stage == Stage.CHECKPOINT:
        return None, "No rescue checkpoint: saving a checkpoint is what stalled."
    blamed = set(incident.culprits)
    able = [state for state in incident.ranks if state.can_rescue]
    if not able:  # a rank that is running will soon be
        able = [state for state in incident.ranks if state.status == Status.RUNNING and state.rank not in blamed]
    if not able:
        return None, "No rescue checkpoint: every rank that could write one is in the middle of an optimizer step."
    # A culprit's weights are as good as any, but its device or disk may be the trouble. Rank 0 usually saves.
    return min(able, key=lambda state: (state.rank in blamed, state.rank)).rank, ""
