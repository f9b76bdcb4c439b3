"""Merging and findings, on records alone."""

import math
from dataclasses import replace

from lightning_ddp_guard.compat.lightning.results import Logged
from lightning_ddp_guard.evaluation import data_rules
from lightning_ddp_guard.evaluation.data_rules import LoaderPass
from lightning_ddp_guard.evaluation.loaders import Deal, Promise, Reading
from lightning_ddp_guard.evaluation.shares import Key, Share, merge

LOGGED = Logged("validation_step", "x", None, True, False, True, False, True, "mean", True, False, False, None)
STREAM = Promise(None, math.inf, batch_size=4, stream=True)


def shares(*values, span="steps", **logged):
    return {rank: Share(Key(replace(LOGGED, **logged), span), value) for rank, value in enumerate(values)}


def test_nan_and_infinity_come_through_as_on_one_process():
    for reduction in ("mean", "sum", "min", "max"):
        assert math.isnan(merge(shares(1, math.nan, reduction=reduction), [1, 1]))
    assert math.isnan(merge(shares(math.inf, -math.inf, reduction="sum"), [1, 1]))


def test_without_any_samples_an_epoch_end_mean_is_plain():
    unweighed = {rank: replace(share, weighed=False) for rank, share in shares(1, 3, span="end").items()}
    assert (merge(unweighed, [0, 0]), merge(unweighed, [3, 1])) == (2, 1.5)


def test_the_table_stays_small_for_a_thousand_ranks():
    read = LoaderPass("the loader", [STREAM] * 1024, [Reading(n % 100, 4 * (n % 100)) for n in range(1024)])
    (finding,) = data_rules.audit(read)
    assert finding.code == "uneven-batches" and finding.ranks == tuple(range(0, 1024, 100))
    assert len(str(finding).splitlines()) < 15 and "..." in finding.detail


def test_a_drop_in_workers_is_reported_as_possible():
    read = LoaderPass("the loader", [replace(STREAM, drop_last=True, workers=2)], [Reading(3, 12)])
    assert "can leave up to 6 samples" in data_rules.dropped_samples(read).summary


def test_samples_that_len_cuts_off_are_reported():
    promise = Promise(3, 3, size=12, batch_size=4, stream=True, workers=2)  # each worker has batches of 4 and 2
    (finding,) = data_rules.audit(LoaderPass("the loader", [promise], [Reading(3, 10)]))
    assert "10 samples where len() promised 12" in finding.summary


def test_ranks_with_one_hand_read_the_same_data_unless_the_model_is_split_between_them():
    promises = [Promise(1, 1, 4, 4, deal=Deal(8, 2, rank // 2, 4)) for rank in range(4)]
    read = LoaderPass("the loader", promises, [Reading(1, 4)] * 4)
    assert data_rules.same_data(read).ranks == (0, 1, 2, 3)
    assert data_rules.same_data(replace(read, model_parallel=True)) is None
