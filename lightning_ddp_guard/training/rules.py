"""The findings on training steps and epochs: pure functions of what every rank knows from the step exchanges."""

from collections.abc import Iterator, Sequence
from enum import Enum
from typing import Any, NamedTuple

from msgspec import Struct

from lightning_ddp_guard.records import Finding, Incident, Kind, Location, Stage, align, group_by, name_ranks, plural
from lightning_ddp_guard.records.wording import name_seconds
from lightning_ddp_guard.syncing.rules import listing
from lightning_ddp_guard.training.pace import Block, Part

_MOST_INDICES, _MOST_HOSTS = 64, 3


class Reason(NamedTuple):
    """Why the ranks must keep equal steps, so that none goes on alone."""

    text: str  # completes "... because"
    location: Location | None = None


class EpochCounts(Struct, frozen=True):
    """One epoch, or what was left of it after a resume. The lists have one item for each rank."""

    epoch: int
    batches: list[int]  # that the rank had, the skipped ones included
    skipped: list[int]
    first_skip: int | None  # the index of the batch
    did_some_skip_alone: bool  # in a step in which another rank had a loss
    lengths: Sequence[int | None]
    outlasting: Sequence[int]  # the ranks that had data left when the epoch ended with the shortest
    lockstep: Reason | None
    chose_to_stop: bool


def after_epoch(counts: EpochCounts) -> Iterator[Finding]:
    """All findings on an epoch."""
    for rule in (uneven_batches, dropped_samples, batch_skipped):
        yield from rule(counts)


def data_starts_again(epoch: int, batch: int) -> Finding:
    return Finding(
        "duplicate-samples",
        f"epoch {epoch} resumes at batch {batch}, but its loader starts again. Pass resume=True to the strategy",
        "That restores the place in the data. Without it, unless the script does so itself, the epoch trains on its "
        f"first {_batches(batch)} twice and never gets to its last.",
        certain=False,
    )


def _by_rank(title: str, numbers: Sequence[int]) -> str:
    groups = group_by(range(len(numbers)), numbers.__getitem__)
    return listing(align([("", title), *((name_ranks(ranks), f"{n:{len(title)}}") for n, ranks in groups.items())]))


def _batches(count: int) -> str:
    return f"{count} {plural(count, 'batch', 'batches')}"


def uneven_batches(counts: EpochCounts) -> Iterator[Finding]:
    """Some ranks stood idle while others finished."""
    least, most = min(counts.batches), max(counts.batches)
    if least < most:
        ranks = tuple(rank for rank, batches in enumerate(counts.batches) if batches == least)
        longest = f"rank {counts.batches.index(most)} had {most}"
        summary = f"In training epoch {counts.epoch}, {name_ranks(ranks)} had {_batches(least)} and {longest}."
        fix = "Every sample was trained on. The last steps had fewer samples each, and left some devices idle."
        yield Finding("uneven-batches", summary, fix, _by_rank("batches", counts.batches), True, ranks=ranks)


def dropped_samples(counts: EpochCounts) -> Iterator[Finding]:
    """The epoch ended with the shortest stream."""
    if not counts.outlasting:
        return
    shortest = name_ranks(set(range(len(counts.batches))) - set(counts.outlasting))
    lengths = [length for length in counts.lengths if length is not None]
    amount = f"the rest of the data of {name_ranks(counts.outlasting)}, whose length is unknown"
    if len(set(lengths)) > 1:
        amount = f"{_batches(sum(lengths) - min(lengths) * len(lengths))} of {name_ranks(counts.outlasting)}"
    ended = f"Training epoch {counts.epoch} ended with the data of {shortest}, after {_batches(counts.batches[0])}"
    ranks, reason = tuple(counts.outlasting), counts.lockstep
    if counts.chose_to_stop or reason is None:
        fix = (
            'The ranks stayed in step, as uneven="stop" asks. Shuffle the data, so that each epoch drops other samples.'
        )
        yield Finding("dropped-samples", f"{ended}, and dropped {amount}.", fix, repaired=True, ranks=ranks)
    else:
        fix = (
            f"No rank can go on alone, because {reason.text}. Give the ranks equal shards, or accept the loss with "
            'uneven="stop".'
        )
        yield Finding("dropped-samples", f"{ended}, and dropped {amount}.", fix, location=reason.location, ranks=ranks)


def batch_skipped(counts: EpochCounts) -> Iterator[Finding]:
    """``training_step`` returned None."""
    if ranks := tuple(rank for rank, skipped in enumerate(counts.skipped) if skipped):
        skipped = f"{name_ranks(ranks)} skipped {_batches(sum(counts.skipped))}"
        summary = f"In training epoch {counts.epoch}, {skipped}; the first was batch {counts.first_skip}."
        fix = "Gradients were averaged over the ranks that took part. Where none did, no weight changed."
        reason = counts.lockstep if counts.did_some_skip_alone else None
        if reason is not None:
            fix = f"The other ranks' batches of those steps were dropped too, because {reason.text}."
        detail = _by_rank("skipped", counts.skipped) if len(ranks) > 1 else ""
        yield Finding("batch-skipped", summary, fix, detail, reason is None, ranks=ranks)


def no_loss(epoch: int, ranks: int) -> Incident:
    """Lightning would have raised at the first such step."""
    summary = f"training_step returned None on every rank, for every batch of epoch {epoch}, so nothing was trained."
    advice = "Return the loss from training_step, or set self.automatic_optimization = False."
    return Incident(kind=Kind.FINDING, culprits=list(range(ranks)), stage=Stage.TRAIN, summary=summary, advice=advice)


class BadLoss(NamedTuple):
    """A rank whose loss was not finite."""

    rank: int
    value: float
    host: str
    indices: Sequence[Any]  # of its samples, where known
    order: int = 0  # of that loss among those of a step that has several


class BadLosses(NamedTuple):
    """Those of one batch."""

    losses: Sequence[BadLoss]
    trained: int  # how many ranks had a loss
    epoch: int
    batch: int

    @property
    def first(self) -> list[BadLoss]:
        """A later loss of one step only echoes an earlier."""
        return [each for each in self.losses if each.order == min(other.order for other in self.losses)]

    def __str__(self) -> str:
        ranks = name_ranks(each.rank for each in self.first)
        return f"The loss of {ranks} was {self.first[0].value} in batch {self.batch} of epoch {self.epoch}."


class Fate(Enum):
    """What became of the optimizer step after a non-finite loss."""

    SKIPPED = "Every rank left out that optimizer step."
    ZEROED = "Every rank zeroed the gradients of that optimizer step."
    STOPPED = "Its gradients have not reached the weights."
    SCALER = "The gradient scaler leaves out such a step."
    TAKEN = "It has made no weight non-finite, as where the script mends the gradients, so the step was left alone."


def non_finite_loss(bad: BadLosses, fate: Fate, spoilt: str | None = None, *, strict: bool) -> Finding:
    """``spoilt`` names a parameter or buffer that is not finite all the same. A strict job asks for no repair."""
    lines = [f"rank {each.rank}, on {each.host}{_samples(each.indices)}" for each in bad.first]
    fix = "Look at those samples, and at the device."
    if len(lines) == bad.trained > 1:
        fix = "Every rank's was, so look at the weights and the learning rate rather than the data."
    effect = fate.value if spoilt is None else f"{spoilt!r} is no longer finite."
    return Finding(
        "non-finite-loss",
        str(bad),
        f"{effect} {fix}",
        listing(lines),
        repaired=fate in (Fate.SKIPPED, Fate.ZEROED) and not (spoilt or strict),
        ranks=tuple(each.rank for each in bad.first),
        certain=fate not in (Fate.SCALER, Fate.TAKEN) or spoilt is not None,
    )


_FIND_THE_OPERATION = (
    "Trainer(detect_anomaly=True) names the operation. It is often a root, a norm or a logarithm at zero, or one in "
    "the branch that torch.where leaves out."
)


def non_finite_gradients(epoch: int, batch: int, strict: bool) -> Finding:
    """They had been averaged by then, so no rank can be named."""
    summary = f"The gradients after batch {batch} of epoch {epoch} were not finite, although every loss was."
    fix = f"They were kept from the weights on every rank. {_FIND_THE_OPERATION}"
    return Finding("non-finite-loss", summary, fix, repaired=not strict)


def never_finite(steps: int, first: BadLosses | None, ranks: int) -> Incident:
    """``first`` is None if all the losses of those steps were finite."""
    summary = f"[ddp-guard:non-finite-loss] {steps} optimizer steps in a row had non-finite gradients."
    culprits, advice = list(range(ranks)), f"Every loss was finite. {_FIND_THE_OPERATION}"
    if first is not None:
        culprits, summary = [each.rank for each in first.first], f"{summary} {first}"
        advice = "Look at the data and the device of a rank that is alone in that, and otherwise at the learning rate."
    return Incident(kind=Kind.FINDING, culprits=culprits, stage=Stage.TRAIN, summary=summary, advice=advice)


def lost_gradients(location: Location | None) -> Finding:
    """A backward has passed an operation on a tensor that ``self.all_gather`` had cut off from its graph."""
    summary = "The loss depends on a tensor from self.all_gather, which passes no gradient back to what it was given."
    fix = "On one device it would. Pass sync_grads=True, or detach() the tensor first if it is meant to be a constant."
    return Finding("lost-gradients", summary, fix, location=location, certain=False)


def _samples(indices: Sequence[Any]) -> str:
    if not indices:
        return ""
    more = f" and {len(indices) - _MOST_INDICES} more" if len(indices) > _MOST_INDICES else ""
    return f": samples {', '.join(map(str, indices[:_MOST_INDICES]))}{more}"


_SLOW_AT = {
    Part.DATA: (
        "loading data",
        "Look at that host's disk and network, at its DataLoader workers, and at the files that it reads.",
    ),
    Part.COMPUTE: (
        "computing",
        "Look for a throttled or shared device, for larger batches, and for work in the step that only that rank does.",
    ),
    Part.HOOKS: ("its hooks and the optimizer", "Look for work that only that rank does, and at that host's load."),
}


def slow_rank(ranks: Sequence[int], total: Block, hosts: Sequence[str]) -> Finding:
    """``hosts`` has every rank's."""
    worst = max(ranks, key=lambda rank: total.lags[:, rank].sum())
    lag, part = min(total.lags[:, worst].sum(), total.seconds), int(total.lags[:, worst].argmax())
    on = list(dict.fromkeys(hosts[rank] for rank in ranks))
    where = ", ".join(on[:_MOST_HOSTS]) + (" and other hosts" if on[_MOST_HOSTS:] else "")
    (doing, fix), own, excess = _SLOW_AT[part], total.own[part, worst], total.lags[part, worst]

    def a_step(seconds: float) -> str:
        return name_seconds(seconds / total.steps)

    summary = (
        f"{name_ranks(ranks)}, on {where}, {plural(len(ranks), 'holds', 'hold')} the others back by {doing}: "
        f"{a_step(own)} a step, where the usual rank takes {a_step(own - excess)}."
    )
    detail = (
        f"That costs the job up to {lag / total.seconds:.0%} of its time: {a_step(lag)} of each step's "
        f"{a_step(total.seconds)}, over a sample of {total.steps} steps."
    )
    return Finding("slow-rank", summary, fix, detail, ranks=tuple(ranks))
