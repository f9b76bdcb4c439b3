"""Which rank writes the rescue checkpoint."""

from lightning_ddp_guard.records.incident import Incident


def choose_rescuer(incident: Incident) -> tuple[int | None, str]:
    """A rank; or None, and a sentence that says why."""
    if incident.kind == "stall" and incident.stage == "checkpoint":
        return None, "No rescue checkpoint: saving a checkpoint is what stalled."
    blamed = set(incident.culprits)
    able = [state for state in incident.ranks if state.can_rescue] or [
        state
        for state in incident.ranks
        if state.status == "running" and state.rank not in blamed  # it will be soon
    ]
    if not able:
        return None, "No rescue checkpoint: every rank that could write one is in the middle of an optimizer step."
    # A culprit's weights are as good as any, but its device or disk may be the trouble. Rank 0 usually saves.
    return min(able, key=lambda state: (state.rank in blamed, state.rank)).rank, ""
