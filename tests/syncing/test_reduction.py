"""Merging the ranks' values, on records alone."""

import math

from msgspec.structs import replace

from lightning_ddp_guard.compat.lightning.results import LogCall
from lightning_ddp_guard.syncing.reduction import RankValue, ValueSpec, merge

CALL = LogCall("validation_step", "x", None, True, False, True, False, True, "mean", True, False, False, None)


def by_rank(*values, **logged):
    return {rank: RankValue(ValueSpec(replace(CALL, **logged)), value) for rank, value in enumerate(values)}


def test_nan_and_infinity_come_through_as_on_one_process():
    for reduction in ("mean", "sum", "min", "max"):
        assert math.isnan(merge(by_rank(1, math.nan, reduction=reduction), [1, 1]))
    assert math.isnan(merge(by_rank(math.inf, -math.inf, reduction="sum"), [1, 1]))


def test_without_any_samples_an_epoch_end_mean_is_plain():
    at_end = by_rank(1, 3, hook="on_validation_epoch_end")
    unweighed = {rank: replace(part, weighed=False) for rank, part in at_end.items()}
    assert (merge(unweighed, [0, 0]), merge(unweighed, [3, 1])) == (2, 1.5)
