import random

import numpy as np
import pytest
import torch

from lightning_ddp_guard.data.checksums import UnreadableData, batch_checksums, batch_size, find_duplicates
from lightning_ddp_guard.data.evaluation_audit import BatchCounter
from lightning_ddp_guard.data.loaders import LoaderSpec
from lightning_ddp_guard.data.padding import Outcome


@pytest.mark.parametrize("seed", range(40))
def test_sharded_data_is_never_accused_however_few_its_values(seed):
    choose = random.Random(seed)
    for values in (1, 2, 3, 10, 100, 10_000):
        ranks, each = choose.randint(2, 8), choose.randint(16, 256)
        data = [choose.randrange(values) for _ in range(ranks * each)]
        for arranged in (data, sorted(data), [n % min(values, 5) for n in range(len(data))]):
            if arranged == sorted(data) and values >= each:
                continue  # neighbours that are equal do go to different ranks, and are the same data
            assert not find_duplicates({rank: arranged[rank::ranks] for rank in range(ranks)})
            assert not find_duplicates({rank: arranged[rank * each : (rank + 1) * each] for rank in range(ranks)})


def test_copies_are_found_in_order_shuffled_and_among_labels():
    choose = random.Random(0)
    labels = [choose.randrange(2) for _ in range(40)]
    assert find_duplicates({0: [1, 2, 3], 1: [4, 5, 6], 2: [3, 2, 1]}) == [(0, 2)]
    assert find_duplicates({rank: choose.sample(range(2000), 256) for rank in range(2)}) == [(0, 1)]
    assert find_duplicates({0: labels, 1: labels}) == [(0, 1)]


def test_a_sample_has_one_checksum_in_any_batch_and_every_field_counts():
    def batch(ids, word):
        return {"x": torch.tensor(ids, dtype=torch.bfloat16), "more": [np.array(ids), [word] * len(ids)]}

    assert batch_checksums(batch([1, 2, 3], "a"), 8)[1:] == batch_checksums(batch([2, 3, 4], "a"), 2)
    assert not set(batch_checksums(batch([1, 2], "a"), 8)) & set(batch_checksums(batch([1, 2], "b"), 8))
    assert batch_size(batch([1, 2, 3], "a")) == 3


def test_a_batch_that_cannot_be_read_whole_is_not_judged_by_a_part():
    with pytest.raises(UnreadableData):
        batch_checksums((torch.arange(4), torch.ones(4, device="meta")), 8)
    counter = BatchCounter(LoaderSpec(None, 9, stream=True), seek_duplicates=True)
    counter.add((torch.arange(4), object()))
    assert (counter.counts(Outcome()).samples, counter.counts(Outcome()).checksums) == (4, ((),))


def test_the_sample_is_bounded():
    counter = BatchCounter(LoaderSpec(None, 999, stream=True, workers=3), seek_duplicates=True)
    for _ in range(500):
        counter.add(torch.ones(100, 2))
    assert [len(checksums) for checksums in counter.counts(Outcome()).checksums] == [96] * 3
