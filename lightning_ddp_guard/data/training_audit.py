"""Audit the training data once, early in a ``fit``: do the ranks share out one dataset, and read different parts?"""

from collections.abc import Sequence
from typing import TYPE_CHECKING

from lightning_ddp_guard.compat.torch.data import draws_shards_at_random
from lightning_ddp_guard.data import datasets, rules
from lightning_ddp_guard.data.checksums import ChecksumSample, copies_among
from lightning_ddp_guard.data.loaders import describe_training_loader, shard_of
from lightning_ddp_guard.records import Finding, Stage
from lightning_ddp_guard.syncing.exchange import exchange

if TYPE_CHECKING:
    import lightning.pytorch as pl

STEPS = 512  # after which the audit ends, unless the epoch does first
_MOST_CHECKSUMS, _OF_ALL_RANKS, _LEAST_CHECKSUMS = 4096, 1 << 18, 256


class TrainingAudit:
    """Takes checksums of this rank's first training batches, and then compares its data with the other ranks'."""

    def __init__(self, trainer: "pl.Trainer", loaders: Sequence[object]) -> None:
        self._loaders = loaders
        self._shard, _ = shard_of(trainer)
        self._specs = list(map(describe_training_loader, loaders))
        most = max(min(_MOST_CHECKSUMS, _OF_ALL_RANKS // trainer.world_size), _LEAST_CHECKSUMS)
        # The standard split repeats only its padding, and shards that are drawn at random repeat by design.
        is_exempt = any(spec.has_standard_split for spec in self._specs) or any(map(draws_shards_at_random, loaders))
        self.sample = ChecksumSample(self._specs[0].workers, 0 if is_exempt else STEPS, most)

    def findings(self) -> list[Finding]:
        """It is a collective."""
        mine = self._specs, self.sample.checksums, self._shard
        specs, checksums, shards = zip(*exchange("the training data", mine), strict=True)
        findings = datasets.compare_datasets(Stage.TRAIN, self._loaders, specs)
        findings += rules.same_training_data([theirs[0] for theirs in specs], checksums, copies_among(shards))
        return findings
