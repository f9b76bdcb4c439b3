"""The findings on a pass's data, on records alone."""

import math
from dataclasses import replace

from lightning_ddp_guard.data import rules
from lightning_ddp_guard.data.checksums import copies_among
from lightning_ddp_guard.data.loaders import LoaderSpec, Sharding
from lightning_ddp_guard.data.rules import LoaderCounts, LoaderPass

STREAM = LoaderSpec(None, math.inf, batch_size=4, stream=True)


def test_the_table_stays_small_for_a_thousand_ranks():
    read = LoaderPass("the loader", [STREAM] * 1024, [LoaderCounts(n % 100, 4 * (n % 100)) for n in range(1024)])
    (finding,) = rules.audit(read)
    assert finding.code == "uneven-batches" and finding.ranks == tuple(range(0, 1024, 100))
    assert len(str(finding).splitlines()) < 15 and "..." in finding.detail


def test_a_drop_in_workers_is_reported_as_possible():
    read = LoaderPass("the loader", [replace(STREAM, drop_last=True, workers=2)], [LoaderCounts(3, 12)])
    assert "can leave up to 6 samples" in next(rules.dropped_samples(read)).summary


def test_samples_that_len_cuts_off_are_reported():
    spec = LoaderSpec(3, 3, size=12, batch_size=4, stream=True, workers=2)  # each worker has batches of 4 and 2
    (finding,) = rules.audit(LoaderPass("the loader", [spec], [LoaderCounts(3, 10)]))
    assert "10 samples where len() promised 12" in finding.summary


def test_ranks_with_one_shard_read_the_same_data_unless_the_model_is_split_between_them():
    specs = [LoaderSpec(1, 1, 4, 4, sharding=Sharding(8, 2, rank // 2, 4)) for rank in range(4)]
    read = LoaderPass("the loader", specs, [LoaderCounts(1, 4)] * 4)
    assert next(rules.same_data(read)).ranks == (0, 1, 2, 3)
    assert not list(rules.same_data(replace(read, copies={1, 3})))


def test_in_training_too_a_copy_may_read_an_earlier_ranks_data():
    checksums = [((1, 2, 3),), ((1, 2, 3),), ((4, 5, 6),), ((4, 5, 6),)]
    (finding,) = rules.same_training_data([STREAM] * 4, checksums, copies_among([0, 1, 2, 2]))
    assert finding.ranks == (0, 1) and finding.summary.startswith("In training")
    assert not list(rules.same_training_data([STREAM] * 4, checksums, copies_among([0, 0, 1, 1])))
