"""What the parts of ValSyncCheck share during one Trainer call."""

from dataclasses import dataclass

from lightning_ddp_guard.compat.torch.sharding import Blocks
from lightning_ddp_guard.data.evaluation_audit import AuditContext
from lightning_ddp_guard.syncing.columns import Columns
from lightning_ddp_guard.syncing.logged_values import LoggedValueSync
from lightning_ddp_guard.syncing.metrics import MetricSync


@dataclass
class EvaluationContext(AuditContext):
    """The options of one Trainer call, and the objects that last from pass to pass."""

    blocks: Blocks | None = None  # of a sharded model, if repairing
    validated: bool = False  # whether the training epoch in progress has had an evaluation pass

    def __post_init__(self) -> None:
        super().__post_init__()
        self._columns = Columns()
        self.metrics = MetricSync(self.trainer.lightning_module, self.loops.in_training_batch)

    def value_sync(self, where: str, *, training: bool) -> LoggedValueSync:
        name = f"the values logged in {where}"
        return LoggedValueSync(
            self.trainer, self.metrics, self._columns, name, training=training, repairing=self.repairing
        )
