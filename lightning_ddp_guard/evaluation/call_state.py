"""What the parts of ValSyncCheck share during one Trainer call."""

import math
from collections.abc import Hashable
from dataclasses import dataclass
from typing import Any, TypeVar

from lightning_ddp_guard.compat.lightning.evaluation import Loops
from lightning_ddp_guard.compat.torch.sharding import Blocks
from lightning_ddp_guard.evaluation.padding.plan import PaddingMode
from lightning_ddp_guard.evaluation.padding.requirements import Requirements
from lightning_ddp_guard.evaluation.replicas import ReplicaSample, sample_replica
from lightning_ddp_guard.evaluation.reporter import Reporter
from lightning_ddp_guard.syncing.columns import Columns
from lightning_ddp_guard.syncing.exchange import exchange, is_distributed
from lightning_ddp_guard.syncing.logged_values import LoggedValueSync
from lightning_ddp_guard.syncing.metrics import MetricSync

T = TypeVar("T")


@dataclass
class CallState:
    """The options and the long-lived objects of one Trainer call."""

    trainer: Any
    repairing: bool
    padding: PaddingMode
    reporter: Reporter
    observed: dict[str, Requirements]  # by stage: what the collectives that the script made have shown
    blocks: Blocks | None = None  # of a sharded model, if repairing
    validated: bool = False  # whether the training epoch in progress has had an evaluation pass

    def __post_init__(self) -> None:
        self.loops = Loops(self.trainer)
        self._columns = Columns()
        self.distributed = is_distributed(self.trainer)
        self.metrics = MetricSync(self.trainer.lightning_module, self.loops.in_training_batch)
        sampler = getattr(self.trainer.strategy, "distributed_sampler_kwargs", None) or {}
        self._shard = sampler.get("rank")
        self.copies: frozenset[int] = frozenset()  # ranks that are meant to read an earlier rank's data
        if self.distributed and sampler.get("num_replicas", math.inf) < self.trainer.world_size:
            self.copies = self.find_copies(None)

    def find_copies(self, data: Hashable) -> frozenset[int]:
        """The ranks that have both the data-parallel rank and the ``data`` of an earlier one. It is a collective."""
        everyone = exchange("the data-parallel ranks", (self._shard, data))
        firsts = {theirs: rank for rank, theirs in reversed(list(enumerate(everyone)))}
        return frozenset(range(len(everyone))) - set(firsts.values())

    def exchange(self, name: str, mine: T) -> list[T]:
        """Each rank's object, also on one device."""
        return exchange(name, mine) if self.distributed else [mine]

    def value_sync(self, where: str, *, training: bool) -> LoggedValueSync:
        name = f"the values logged in {where}"
        return LoggedValueSync(
            self.trainer, self.metrics, self._columns, name, training=training, repairing=self.repairing
        )

    def sample_replica(self) -> ReplicaSample | None:
        """None where the ranks' models are not meant to be the same."""
        if self.loops.ddp_model is None or not self.distributed or self.loops.averages_models:
            return None
        return sample_replica(self.loops.ddp_model, self.trainer.optimizers)
