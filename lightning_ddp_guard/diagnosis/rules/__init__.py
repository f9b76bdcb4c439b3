"""From the states of all ranks to a verdict. The live guard and the simulations call the same functions.

A rule is a function that returns an incident or None. The first to speak wins, so causes come before their symptoms:
a mismatch before the abort that it leads to, a rank's own exception before the lost connections of its peers.
"""

from dataclasses import replace

from lightning_ddp_guard.diagnosis.rules import departure, mismatch, stall, subgroups, training
from lightning_ddp_guard.diagnosis.rules.evidence import States
from lightning_ddp_guard.records import Incident, Status

_RULES = (
    training.resumed_differently,
    training.gradient_missing,
    mismatch.calls_differ,
    subgroups.calls_differ,
    departure.raised,
    departure.died,
    departure.cut_off,
    mismatch.left_early,
    departure.backend_failed,
    subgroups.call_in_prepare_data,
    subgroups.call_left_out,
    stall.over_limit,
)


def diagnose(states: States) -> Incident | None:
    """The incident that these states prove, if any."""
    # An interrupted job unravels in ways that look like faults. Only a death can have come before the signal.
    if any(state.status == Status.INTERRUPTED for state in states):
        return departure.died(states)
    for rule in _RULES:
        if incident := rule(states):
            return _with_repeat(incident)
    return None


def place_of(incident: Incident) -> str:
    """Equal for the same kind of fault at the same batch. Empty if the batch is unknown."""
    culprit = next((state for state in incident.ranks if state.rank in incident.culprits), None)
    if culprit is None or culprit.epoch is None:
        return ""
    return f"{incident.kind} in {incident.stage}, epoch {culprit.epoch}, batch {culprit.batch}"


def _with_repeat(incident: Incident) -> Incident:
    """A fault that comes back at the same place after a resume is no bad luck, and a restart will not cure it."""
    run, place = next(filter(None, (state.facts.last_fault for state in incident.ranks)), ("", ""))
    if not place or place != place_of(incident):
        return incident
    advice = (
        f"This is a repeat: the run {run} stopped in the same way at the same batch, and this one resumed it. Look at "
        "that batch's data and code, since another restart is likely to stop here too."
    )
    return replace(incident, summary=f"{incident.summary}, again", advice=f"{incident.advice}\n{advice}", repeats=run)
