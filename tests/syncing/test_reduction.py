"""Merging the ranks' values, on records alone."""

import math
import random

import numpy as np
import pytest
import torch
from msgspec.structs import replace

from lightning_ddp_guard.compat.lightning.results import LogCall
from lightning_ddp_guard.syncing.columns import Columns, RankValue, ValueSpec
from lightning_ddp_guard.syncing.copies import Copies
from lightning_ddp_guard.syncing.logged_values import epoch_value, reduce_ranks

CALL = LogCall("validation_step", "x", None, True, False, True, False, True, "mean", True, False, False, None)


def by_rank(*values, monitor="", **logged):
    spec, columns = ValueSpec(replace(CALL, **logged), monitor=monitor), Columns()
    return columns.unpack([columns.pack({"x": RankValue(spec, value)}) for value in values])["x"]


@pytest.mark.parametrize("array", [np.array, torch.tensor])
@pytest.mark.parametrize(("reduction", "expected"), [("mean", 2.5), ("sum", 4), ("min", 1), ("max", 3)])
def test_a_weight_of_zero_leaves_a_rank_out_of_any_reduction(array, reduction, expected):
    assert reduce_ranks(reduction, array([1, math.nan, 3]), array([1.0, 0, 3])) == expected


def test_a_tensor_is_reduced_in_its_own_precision():
    large = torch.tensor([2**60 + 1, 2])
    assert [reduce_ranks(reduction, large).item() for reduction in ("sum", "max")] == [2**60 + 3, 2**60 + 1]
    halves = torch.ones(2, 3, dtype=torch.bfloat16)
    mean = reduce_ranks("mean", halves, halves[:, :1])
    assert (mean.dtype, mean.tolist()) == (torch.bfloat16, [1, 1, 1])


def test_nan_and_infinity_come_through_as_on_one_process():
    for reduction in ("mean", "sum", "min", "max"):
        assert math.isnan(epoch_value(by_rank(1, math.nan, reduction=reduction)))
    assert math.isnan(epoch_value(by_rank(math.inf, -math.inf, reduction="sum")))


def test_a_declined_sync_is_obeyed_even_for_a_monitored_value():
    assert epoch_value(by_rank(1, 3, sync_dist=False)) == 2
    for monitor in ("", "EarlyStopping"):
        assert epoch_value(by_rank(1, 3, sync_dist=False, declines_sync=True, monitor=monitor)) is None


def test_copies_count_once_until_any_two_of_them_differ():
    copies = Copies({1: 0, 3: 2})
    copies.compare_by_name([{"x": 1, "own": 7}, {"x": 1}, {"x": 2}, {"x": 2}])
    assert (copies.counted(range(4)), copies.counted([1, 3])) == ([0, 2], [1, 3])
    copies.compare([(0, 1), (1, 1), (2, 2), (3, 5)])
    assert copies.counted(range(4)) == [0, 1, 2, 3]


def test_a_column_is_described_once_and_only_its_numbers_travel_after_that():
    columns, values = Columns(), {"x": RankValue(ValueSpec(CALL), 2.0)}
    first = columns.pack(values)
    columns.unpack([first])
    assert first[1]
    assert columns.pack(values) == (first[0], b"")


@pytest.mark.parametrize("seed", range(20))
def test_every_rank_gets_each_ranks_latest_value_whoever_logged_what(seed):
    rng = random.Random(seed)
    ranks, expected, received = [Columns() for _ in range(rng.randint(1, 6))], {}, {}
    specs = [ValueSpec(CALL), ValueSpec(replace(CALL, sync_dist=False))]
    for _ in range(4):
        keys = [rng.sample("abcde", rng.randint(0, 5)) for _ in ranks]
        logged = [{key: RankValue(rng.choice(specs), rng.random(), 2.0) for key in mine} for mine in keys]
        packed = [columns.pack(mine) for columns, mine in zip(ranks, logged, strict=True)]
        arrived = rng.choice([columns.unpack(packed) for columns in ranks])
        assert list(arrived) == list(dict.fromkeys(key for mine in keys for key in mine))
        for key, value in arrived.items():
            received[key] = received[key].updated(value) if key in received else value
            expected.setdefault(key, {}).update({rank: mine[key] for rank, mine in enumerate(logged) if key in mine})
    for key, value in received.items():
        parts = sorted(expected[key].items())
        assert list(zip(value.ranks, value.values, strict=True)) == [(rank, part.total / 2) for rank, part in parts]
        assert value.spec == parts[0][1].spec
