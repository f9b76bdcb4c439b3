"""Faults of training whose cause a rank has noted among its facts.

A fact alone stops nothing. These rules speak once the calls have failed to pair, or the job has come to a stand, and
then they go before the rules that would name only the symptom.
"""

from dataclasses import replace

from lightning_ddp_guard._deadlines import TIMING
from lightning_ddp_guard.diagnosis.pairing import first_divergence, was_aborted_by_gloo
from lightning_ddp_guard.diagnosis.rules.evidence import States, blame, is_held_up, who
from lightning_ddp_guard.records import Facts, Incident, Kind, RankState, Row, Stage, Status, group_by, plural

_MOST_NAMED = 3
UNUSED_PARAMETERS = "unused-parameters"  # in the table of failures: what DDP raises after any unfinished backward
CAUGHT_IN_BACKWARD = (
    "DDP averages the gradients during backward, so one that is cut short cannot be skipped. Let that error end the "
    "job, or catch errors only in the forward and return None from training_step, which TrainSyncCheck allows."
)


def resumed_differently(states: States) -> Incident | None:
    """Only some ranks resumed from a checkpoint, or not all from one of the same step."""
    noted = [state for state in states if state.facts.checkpoint is not None]
    resumed = [state for state in noted if state.facts.checkpoint]
    starts = {state.facts.start for state in noted if state.facts.start}
    # A sharded strategy makes collectives as it loads, before the step is known.
    loads_alone = len(resumed) < len(noted) and any(state.facts.start is None for state in resumed)
    if not resumed or (len(starts) < 2 and not loads_alone) or first_divergence(states) is None:
        return None
    if len(noted) < len(states) and max(state.arrived_ago for state in noted) < TIMING.latecomer:
        return None
    sides = sorted(group_by(noted, lambda state: _beginning(state.facts)).items(), key=lambda side: len(side[1]))
    is_tie = len(sides) < 2 or len(sides[-1][1]) == len(sides[-2][1])
    culprits = [state for _, side in (sides if is_tie else sides[:-1]) for state in side]
    summary = "the ranks resumed from different checkpoints"
    if len(resumed) < len(noted):
        summary = f"only {who(resumed)} resumed from a checkpoint"
    advice = (
        "Every rank must be given the same checkpoint as ckpt_path. Look for a path that each process makes up for "
        "itself, such as one with the time in it, and for a folder that only some nodes can see."
    )
    rows = tuple(Row(tuple(state.rank for state in side), (how, side[0].facts.checkpoint or "")) for how, side in sides)
    incident = blame(Kind.MISMATCH, culprits, states, summary, advice)
    return replace(incident, stage=Stage.STARTUP, where="stage startup", location=None, rows=rows)


def _beginning(facts: Facts) -> str:
    if not facts.checkpoint:
        return "given no checkpoint"
    if facts.start is None:
        return "resuming"
    return f"resumed at epoch {facts.start[0]}, step {facts.start[1]}"


def gradient_missing(states: States) -> Incident | None:
    """A rank's backward left out parameters or was cut short, so it never joined an all_reduce that others started."""
    culprits = [state for state in states if _unfinished_at(state) is not None]
    if not culprits:
        return None
    first = min(culprits, key=lambda state: _unfinished_at(state) or 0)
    ahead = [state for state in states if _went_further(state, first)]
    has_aborted = any(map(was_aborted_by_gloo, states))
    has_failed = first.status in (Status.FAILED, Status.LEFT)
    stands = is_held_up(first) and first.stalled_for >= TIMING.gate_deadlock
    if not (ahead and (stands or has_failed or first_divergence(states))) and not has_aborted:
        return None
    names = first.facts.no_gradient
    listed = ", ".join(names[:_MOST_NAMED]) + " and more" * (len(names) > _MOST_NAMED)
    alike = [state for state in culprits if state.facts.no_gradient == names]
    summary = f"the {plural(len(names), 'parameter', 'parameters')} {listed} got no gradient on {who(alike)}"
    advice = (
        "DDP waits for a gradient of every trainable parameter, so it could not average that step's. If a batch may "
        "leave parameters unused, pass find_unused_parameters=True to the strategy."
    )
    if error := first.facts.backward_error:
        alike = [state for state in culprits if state.facts.backward_error]
        summary, advice = f"the backward of {who(alike)} was cut short by {error}, which was caught", CAUGHT_IN_BACKWARD
    incident = blame(Kind.MISMATCH, culprits, states, summary, advice)
    where = f"stage train, backward {first.backwards} of this fit"
    return replace(incident, stage=Stage.TRAIN, where=where, location=None, divergence=_unfinished_at(first))


def _unfinished_at(state: RankState) -> int | None:
    """The seq of the all_reduce that the rank's latest backward owes."""
    has_raised = state.status == Status.FAILED and not state.link_error and state.failure != UNUSED_PARAMETERS
    if state.facts.no_gradient_at is None or (state.facts.backward_error and has_raised):  # so it was not caught
        return None
    backwards, reached = state.facts.no_gradient_at
    return reached if backwards == state.backwards else None


def _went_further(state: RankState, culprit: RankState) -> bool:
    """Whether the rank has started, in the same backward, the all_reduce that ``culprit`` owes."""
    owed = _unfinished_at(culprit) or 0
    if state.facts.no_gradient_at is None or state.facts.no_gradient_at[0] < culprit.backwards:
        return state.backwards >= culprit.backwards and state.reached > owed
    backwards, reached = state.facts.no_gradient_at  # a program may leave the rest to a second backward
    return backwards == culprit.backwards and reached > owed
