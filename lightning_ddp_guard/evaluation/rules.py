"""The findings on the values that an evaluation pass has logged: pure functions of them, and of what the ranks did."""

from collections.abc import Iterable, Iterator, Sequence
from typing import NamedTuple

from lightning_ddp_guard.records import Finding, name_ranks
from lightning_ddp_guard.syncing.columns import GatheredValue
from lightning_ddp_guard.syncing.rules import ActiveRanks, absent_ranks, listing, score_the_whole


class Evidence(NamedTuple):
    """What the ranks were seen to do in a pass."""

    is_split: bool  # otherwise a rank's share of the data is the whole
    shards: int
    has_copies: bool  # several ranks share each shard
    has_kept: bool  # the steps kept something
    has_gathered: bool  # the ranks sent each other data, or may have done so unseen


def is_whole(value: GatheredValue, seen: Evidence) -> bool:
    """For a value that some ranks lack. A step's may be rare, but if only rank 0 has it, that may be by design."""
    spec = value.spec
    is_of_steps = spec.call.attribute is None and not (spec.from_start or spec.from_end)
    return not (is_of_steps and value.ranks.tolist() == [0] and seen.is_split) or _skips_only_copies(value, seen)


def _skips_only_copies(value: GatheredValue, seen: Evidence) -> bool:
    """Of the ranks that share a batch, one may log for all, as the last stage of a pipeline does."""
    return seen.has_copies and len(value.ranks) >= seen.shards


def shares_among(values: Iterable[GatheredValue], active: ActiveRanks, seen: Evidence) -> list[GatheredValue]:
    """The values that may be the score of one rank's samples, or a mean of such scores."""
    return [value for value, absent in absent_ranks(values, active) if _may_be_a_share(value, bool(absent), seen)]


def _may_be_a_share(value: GatheredValue, is_absent_somewhere: bool, seen: Evidence) -> bool:
    spec = value.spec
    if spec.call.attribute is not None or spec.from_start or not seen.is_split:
        return False
    is_absent_somewhere = is_absent_somewhere and not _skips_only_copies(value, seen)
    if not spec.from_end:
        return spec.call.rank_zero_only and (is_absent_somewhere or not value.agree)
    if not seen.has_kept or (
        spec.synced and (value.has_batch_size or spec.call.reduction != "mean") and len(value.ranks) > 1
    ):
        return False  # with a weight or another reduction, the script has said how the parts add up
    if is_absent_somewhere or spec.call.rank_zero_only:
        return not seen.has_gathered and (is_absent_somewhere or not value.agree)
    # Shares can score alike. A constant agrees too, but nobody needs to sync one.
    return not value.agree or (spec.synced and not seen.has_gathered)


def partial_value(shares: Sequence[GatheredValue]) -> Iterator[Finding]:
    """One finding for all the values from ``shares_among``."""
    for value in shares[:1]:
        spec, label = value.spec, value.spec.call.label()
        if spec.synced and len(value.ranks) > 1:
            summary = (
                f"{label!r} is the mean of values that each rank seems to compute from its own outputs, which run from "
                f"{value.values.min():.6g} to {value.values.max():.6g}. That need not be the score of the whole set."
            )
        elif spec.call.rank_zero_only or len(value.ranks) == 1:
            summary = f"{label!r} seems to cover the samples of {name_ranks(value.ranks[:1].tolist())} alone."
        else:
            summary = f"{label!r} differs between the ranks, and on each it seems to cover that rank's samples alone."
        fix = score_the_whole(spec)
        if spec.from_end:
            fix += " For a plain mean, log it on every rank with sync_dist=True and batch_size= the rank's samples."
        detail = listing([f"the same holds for {other.spec.call.label()!r}" for other in shares[1:]])
        yield Finding("partial-value", summary, fix, detail, location=spec.location, certain=False)
