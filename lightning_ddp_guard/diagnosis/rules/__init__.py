"""From the states of all ranks to a verdict. The live guard and the simulations call the same functions.

A rule is a function that returns an incident or None. The first to speak wins, so causes come before their symptoms:
a mismatch before the abort that it leads to, a rank's own exception before the lost connections of its peers.
"""

from lightning_ddp_guard.diagnosis.rules import departure, mismatch, stall, subgroups, training
from lightning_ddp_guard.diagnosis.rules.evidence import States
from lightning_ddp_guard.diagnosis.rules.repeats import with_repeat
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
            return with_repeat(incident)
    return None
