import itertools

import pytest
from torch.utils.data import DataLoader, DistributedSampler

from lightning_ddp_guard._patching import Patches
from lightning_ddp_guard.data.evaluation_audit import BatchCounter
from lightning_ddp_guard.data.loaders import describe_loader
from lightning_ddp_guard.data.padding import may_lose_a_step, withhold


@pytest.mark.parametrize("no_single", [False, True])
def test_every_small_split_yields_each_sample_once(no_single):
    for size, ranks, batch_size in itertools.product(range(1, 26), range(1, 6), range(1, 6)):
        seen = []
        for rank in range(ranks):
            sampler = DistributedSampler(range(size), ranks, rank, seed=size)
            loader = DataLoader(range(size), batch_size, sampler=sampler)
            stock, spec, patches = list(loader.batch_sampler), describe_loader(loader, len(loader)), Patches()
            first = withhold(patches, loader, spec, no_single) if spec.reaches_padding else len(stock)
            batches = list(loader.batch_sampler)
            patches.undo()
            seen += itertools.chain(*batches)

            assert batches[:first] == stock[:first] and list(loader.batch_sampler) == stock
            assert all(1 <= len(batch) <= batch_size + no_single for batch in batches)
            if len(stock) > 1 and len(stock[-1]) > 1 and (no_single or batch_size > 2):
                assert min(map(len, batches)) > 1
            if spec.reaches_padding:
                assert may_lose_a_step(spec, no_single) == (len(batches) < len(stock))
            counter = BatchCounter(spec, seek_duplicates=False)
            for batch in batches:
                counter.add(batch)
            assert counter.counts(spec.reaches_padding).samples == sum(map(len, batches))
        assert sorted(seen) == list(range(size))
