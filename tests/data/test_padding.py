import itertools

from torch.utils.data import DataLoader, DistributedSampler

from lightning_ddp_guard._patching import Patches
from lightning_ddp_guard.data.evaluation_audit import BatchCounter
from lightning_ddp_guard.data.loaders import describe_loader
from lightning_ddp_guard.data.padding import Outcome, RepeatFinder, withhold


def test_every_small_split_yields_each_sample_once():
    for size, ranks, batch_size in itertools.product(range(1, 26), range(1, 6), range(1, 6)):
        seen = []
        for rank in range(ranks):
            sampler = DistributedSampler(range(size), ranks, rank, seed=size)
            loader = DataLoader(range(size), batch_size, sampler=sampler)
            stock, spec, patches = list(loader.batch_sampler), describe_loader(loader, len(loader)), Patches()
            first = withhold(patches, loader, spec) if spec.reaches_padding else len(stock)
            batches = list(loader.batch_sampler)
            patches.undo()
            seen += itertools.chain(*batches)

            assert batches[:first] == stock[:first] and list(loader.batch_sampler) == stock
            assert all(1 <= len(batch) <= batch_size for batch in batches)
            if len(stock) > 1 and len(stock[-1]) > 1 and batch_size > 2:
                assert min(map(len, batches)) > 1
            counter = BatchCounter(spec, seek_duplicates=False)
            for batch in batches:
                counter.add(batch)
            assert counter.counts(Outcome(is_withheld=spec.reaches_padding)).samples == sum(map(len, batches))
        assert sorted(seen) == list(range(size))


def test_the_finder_changes_no_batch_and_names_the_one_with_the_repeat():
    for size, ranks, batch_size in itertools.product(range(1, 26), range(1, 6), range(1, 6)):
        seen = []
        for rank in range(ranks):
            loader = DataLoader(
                range(size), batch_size, sampler=DistributedSampler(range(size), ranks, rank, seed=size)
            )
            stock, spec, patches = list(loader.batch_sampler), describe_loader(loader, len(loader)), Patches()
            finder = RepeatFinder(patches, loader, spec)
            for index, batch in enumerate(loader.batch_sampler):
                short = finder.without_repeat(index) if spec.reaches_padding else None
                assert batch == stock[index]
                seen += batch if short is None else short
            patches.undo()
        assert sorted(seen) == list(range(size))
