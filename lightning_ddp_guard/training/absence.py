"""A rank with no batch in some steps: how it gets through the loop, and how the epoch's values are synced after."""

from collections.abc import Callable, Container, Mapping
from typing import TYPE_CHECKING, Any

from lightning_ddp_guard.compat.lightning.evaluation import Loops
from lightning_ddp_guard.compat.lightning.trees import lightning_module
from lightning_ddp_guard.compat.torch.metrics import on_sync
from lightning_ddp_guard.loop import Instead, Order, Proceed, Scope, Span, Subscriber
from lightning_ddp_guard.loop.position import NO_BATCH
from lightning_ddp_guard.syncing.columns import Columns
from lightning_ddp_guard.syncing.logged_values import EpochEndSync, LoggedValueSync
from lightning_ddp_guard.syncing.metrics import MetricSync

if TYPE_CHECKING:
    import lightning.pytorch as pl


class StepWithoutBatch(Subscriber):
    """Lets ``NO_BATCH`` through the loop. Hooks get None for it, and loggers nothing by the ``stale`` names."""

    order = Order.TRAINING

    def __init__(self, stale: Callable[[], Container[str]]) -> None:
        self._stale = stale

    def follow(self, scope: Scope) -> None:
        scope.patches.set(scope.position, "has_no_batch", True)
        # It measures the batch, and refuses a step that adds no sample.
        throughput = lightning_module(scope.trainer, "callbacks").ThroughputMonitor
        scope.patches.set(throughput, "on_train_batch_end", lambda *_, **__: None)
        scope.subscribe(self)

    def prepare_batch(self, proceed: Proceed, batch: Any) -> Any:
        return batch if batch is NO_BATCH else proceed(batch)

    def starting_to_log(self, batch: Any) -> Span:
        yield Instead(None)

    def logging_row(self, row: Mapping[str, Any]) -> Span:
        stale = self._stale()
        yield Instead({name: value for name, value in row.items() if name not in stale})


class UnequalEpochEnd(Subscriber):
    """Syncs by name the values of an epoch whose batches were unequal, where no ValSyncCheck does.

    Lightning would pair them by position, and round each rank's count of samples.
    """

    order = Order.TRAINING

    def __init__(self, trainer: "pl.Trainer") -> None:
        self._loops = Loops(trainer)
        self._metrics = MetricSync(trainer.lightning_module, self._loops.in_training_batch)
        name = "the values logged in training"
        self.values = LoggedValueSync(trainer, self._metrics, Columns(), name, training=True, repairing=True)

    def follow(self, scope: Scope) -> None:
        """A collective."""
        on_sync(scope.patches, self._metrics.merge)
        self.values.follow(scope)
        self.values.catch_up()
        scope.subscribe(EpochEndSync(self._loops, self.values), self)

    def reading_epoch_values(self) -> Span:
        self.values.sync()
        yield None
