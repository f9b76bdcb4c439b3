"""The findings on what the script scores: pure functions of its reading and of what the ranks logged."""

import re
from collections.abc import Iterable, Iterator

from lightning_ddp_guard.evaluation.scoring.expressions import NAMES_A_RANK
from lightning_ddp_guard.evaluation.scoring.operations import RATIO
from lightning_ddp_guard.evaluation.scoring.script import Script
from lightning_ddp_guard.evaluation.scoring.values import Logged, Source
from lightning_ddp_guard.records import Finding, name_ranks, name_site
from lightning_ddp_guard.syncing.columns import GatheredValue
from lightning_ddp_guard.syncing.rules import (
    GATHER_FIRST,
    ActiveRanks,
    Coverage,
    absent_ranks,
    listing,
    score_the_whole,
)

_NAMED_LIKE_A_RATIO = re.compile(r"f1|prec|recall|iou|dice|jaccard", re.IGNORECASE)


def coverage(value: GatheredValue, script: Script) -> Coverage:
    """Whose samples stand behind a value that only some ranks logged."""
    spec, calls = value.spec, script.calls_behind(value.spec)
    if spec.call.attribute is not None or spec.from_start:
        return Coverage.WHOLE
    by_rank = any(call.on_some_ranks for call in calls)
    if by_rank and all(call.source is Source.SHARE for call in calls):
        return Coverage.SHARE if script.is_sure else Coverage.UNKNOWN
    if not spec.from_end or (calls and all(call.source is Source.ALL_RANKS for call in calls)):
        return Coverage.WHOLE
    if (
        calls and not by_rank and (value.has_batch_size or spec.call.reduction != "mean")
    ):  # the others had no such sample
        return Coverage.WHOLE
    return Coverage.UNKNOWN


def partial_values(values: Iterable[GatheredValue], active: ActiveRanks, script: Script) -> Iterator[Finding]:
    """Logged values that score one rank's share, or are a mean of such scores. One finding for each kind."""
    alone, averaged = [], []
    for value, absent in absent_ranks(values, active):
        spec, calls = value.spec, script.calls_behind(value.spec)
        is_meant = spec.call.attribute is not None or NAMES_A_RANK.search(spec.call.name)
        if is_meant or not _is_of_a_share(calls, script) or (value.agree and not absent):
            continue
        if spec.call.rank_zero_only or (absent and not spec.synced and coverage(value, script) is Coverage.SHARE):
            alone.append(value)
        elif spec.synced and spec.call.reduction == "mean" and not value.agree and _is_no_mean(value, calls):
            averaged.append(value)
    if alone:
        spec, ranks = alone[0].spec, alone[0].ranks[: 1 if alone[0].spec.call.rank_zero_only else None].tolist()
        summary = f"{spec.call.label()!r} covers the samples of {name_ranks(ranks)} alone, and not the whole set."
        yield _partial_value(summary, score_the_whole(spec), alone)
    if averaged:
        value = averaged[0]
        summary = (
            f"Each rank computes {value.spec.call.label()!r} from its own samples, with "
            f"{script.calls_behind(value.spec)[0].not_a_mean}, and sync_dist=True averages the results, which run from "
            f"{value.values.min():.6g} to {value.values.max():.6g}. That is not the score of the whole set."
        )
        yield _partial_value(summary, GATHER_FIRST, averaged)


def _partial_value(summary: str, fix: str, values: list[GatheredValue]) -> Finding:
    detail = listing([f"the same holds for {other.spec.call.label()!r}" for other in values[1:]])
    return Finding("partial-value", summary, fix, detail, location=values[0].spec.location)


def _is_of_a_share(calls: list[Logged], script: Script) -> bool:
    return script.is_sure and bool(calls) and all(call.source is Source.SHARE for call in calls)


def _is_no_mean(value: GatheredValue, calls: list[Logged]) -> bool:
    """A ratio may be a mean over the samples, or one that ``batch_size`` weights rightly. Its name has to tell."""
    is_ratio_right = value.has_batch_size or not _NAMED_LIKE_A_RATIO.search(value.spec.call.name)
    return all(call.not_a_mean and not (call.not_a_mean == RATIO and is_ratio_right) for call in calls)


def unlogged(script: Script) -> Iterator[Finding]:
    """What only the reading shows, since nothing is logged. Nobody has seen those lines run, so none is certain."""
    for location in script.shown[:1]:
        summary = "One rank reports a score of the outputs that it holds itself, which are only its share of the data."
        yield Finding("partial-value", summary, GATHER_FIRST, location=location, certain=False)
    for misuse in script.misuses[:1]:
        disorder = misuse.disorder
        order = "rank 0's samples first, then rank 1's"
        fix = "Use gather_all(..., interleave=True), or gather each sample's index along with it."
        if disorder.by_batch:
            order = "whole batches in turn, since it is given a list of batches"
            fix = "Join the batches first: gather_all(torch.cat(batches), interleave=True)."
        use = "matched with data in the dataset's order" if misuse.is_paired else "written out with no ids"
        summary = (
            f"The result of {disorder.name} at {name_site(disorder.location)} has {order}. The sampler deals the "
            f"samples to the ranks in turn, so that is not the dataset's order, but the result is {use}."
        )
        yield Finding("sample-order", summary, fix, location=misuse.location, certain=False)
