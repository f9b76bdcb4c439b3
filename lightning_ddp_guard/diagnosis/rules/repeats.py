"""A fault that comes back at the same place after a resume is no bad luck, and another restart will not cure it."""

from dataclasses import replace

from lightning_ddp_guard.records import Incident


def place_of(incident: Incident) -> str:
    """Equal for the same kind of fault at the same batch. Empty if the batch is unknown."""
    culprit = next((state for state in incident.ranks if state.rank in incident.culprits), None)
    if culprit is None or culprit.epoch is None:
        return ""
    return f"{incident.kind} in {incident.stage}, epoch {culprit.epoch}, batch {culprit.batch}"


def with_repeat(incident: Incident) -> Incident:
    run, place = next(filter(None, (state.facts.last_fault for state in incident.ranks)), ("", ""))
    if not place or place != place_of(incident):
        return incident
    advice = (
        f"This is a repeat: the run {run} stopped in the same way at the same batch, and this one resumed it. Look at "
        "that batch's data and code, since another restart is likely to stop here too."
    )
    return replace(incident, summary=f"{incident.summary}, again", advice=f"{incident.advice}\n{advice}", repeats=run)
