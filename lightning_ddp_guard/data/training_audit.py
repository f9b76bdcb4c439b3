"""Audit the training data once, early in a ``fit``: do the ranks share out one dataset, and read different parts?"""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import Any

from lightning_ddp_guard.compat.torch.data import draws_shards_at_random
from lightning_ddp_guard.data import datasets, rules
from lightning_ddp_guard.data.counting import ChecksumSample, LoaderCounts
from lightning_ddp_guard.data.duplicates import overlapping
from lightning_ddp_guard.data.loaders import describe_training_loader
from lightning_ddp_guard.records import Finding, name_ranks
from lightning_ddp_guard.syncing.exchange import exchange

STEPS = 512  # after which the audit ends, unless the epoch does first
_MOST_CHECKSUMS, _OF_ALL_RANKS, _LEAST_CHECKSUMS = 4096, 1 << 18, 256


class TrainingAudit:
    """``add`` takes checksums of the first batches. ``findings`` is a collective."""

    def __init__(self, trainer: Any, loaders: Sequence[Any]) -> None:
        self._trainer, self._loaders = trainer, loaders
        self._specs = list(map(describe_training_loader, loaders))
        most = max(min(_MOST_CHECKSUMS, _OF_ALL_RANKS // trainer.world_size), _LEAST_CHECKSUMS)
        self._sample = ChecksumSample(self._specs[0].workers, STEPS, most)
        self._is_wanted = not any(spec.has_standard_split for spec in self._specs)  # that repeats only its padding
        self._is_wanted &= not any(map(draws_shards_at_random, loaders))

    def add(self, batch: Any) -> None:
        if self._is_wanted:
            self._sample.add(batch)

    def findings(self) -> list[Finding]:
        sampler = getattr(self._trainer.strategy, "distributed_sampler_kwargs", None) or {}
        shard = sampler.get("rank", self._trainer.global_rank)
        columns = {n: self._columns(n, datasets.FEW_ROWS) for n, spec in enumerate(self._specs) if spec.is_sharded}
        everyone = exchange("the training data", (self._specs, self._sample.checksums, shard, columns))
        all_specs, checksums, shards, all_columns = zip(*everyone, strict=True)

        findings: list[Finding] = []
        for n, specs in enumerate(zip(*all_specs, strict=False)):
            if all(spec.is_sharded for spec in specs):
                column = None
                if any(theirs[n] != all_columns[0][n] for theirs in all_columns):
                    column = datasets.differing_column(exchange("the datasets", self._columns(n, datasets.MANY_ROWS)))
                name = f"training loader {n}" if len(all_specs[0]) > 1 else "the training loader"
                findings += [replace(each, fix=_SEED_IT) for each in rules.datasets_differ(name, specs, column)]
        # Under tensor parallelism, the ranks of one data-parallel rank are meant to read the same batches.
        firsts = {shard: rank for rank, shard in reversed(list(enumerate(shards)))}
        copies = set(range(len(shards))) - set(firsts.values())
        counts = [LoaderCounts(0, 0, theirs) for theirs in checksums]
        return [*findings, *same_data(rules.LoaderPass("", [specs[0] for specs in all_specs], counts, copies=copies))]

    def _columns(self, loader: int, rows: int) -> dict[str, datasets.Column]:
        return datasets.read_columns(self._loaders[loader], rows)


_SEED_IT = (
    "Some samples are trained on twice in an epoch, and others never. Build and shuffle the dataset with one seed on "
    "every rank. If each rank holds a shard of its own, pass use_distributed_sampler=False."
)


def same_data(read: rules.LoaderPass) -> Iterator[Finding]:
    """Two ranks, or two workers of one rank, train on the same samples."""
    shuffled = "If the ranks shuffle a list before they split it, they must do so with one seed."
    if readers := rules.repeating_readers(read):
        summary = f"In training, {readers.who} read the same data."
        fix = f"Those samples count more than once in each epoch. {readers.fix} {shuffled}"
        yield Finding("duplicate-samples", summary, fix, ranks=readers.ranks)
    elif ranks := overlapping({rank: sum(read.counts[rank].checksums, ()) for rank in read.counted}):
        summary = f"In training, {name_ranks(ranks)} read some of the same samples."
        fix = f"Those count more than once in each epoch, and others may never. {shuffled}"
        yield Finding("duplicate-samples", summary, fix, ranks=tuple(ranks))
