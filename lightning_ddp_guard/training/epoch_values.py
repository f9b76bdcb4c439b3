"""The end of an epoch whose batches were unequal, where no ValSyncCheck syncs the logged values by name.

Lightning would pair them by position, and round each rank's count of samples.
"""

from typing import Any

from lightning_ddp_guard._patching import Patches, Proceed
from lightning_ddp_guard.compat.lightning.evaluation import Loops, Point
from lightning_ddp_guard.compat.torch.metrics import on_sync
from lightning_ddp_guard.evaluation.epochs import sync_at_epoch_end
from lightning_ddp_guard.syncing.columns import Columns
from lightning_ddp_guard.syncing.logged_values import LoggedValueSync
from lightning_ddp_guard.syncing.metrics import MetricSync


def end_epoch_by_name(trainer: Any, batches: int, proceed: Proceed) -> None:
    """``proceed`` runs the hooks that end the epoch. ``batches`` is how many this rank trained on."""
    loops, patches = Loops(trainer), Patches()
    metrics = MetricSync(trainer.lightning_module, loops.in_training_batch)
    name = "the values logged in training"
    values = LoggedValueSync(trainer, metrics, Columns(), name, training=True, repairing=True)

    def end_results(proceed: Proceed) -> None:
        values.sync()
        proceed()

    try:
        on_sync(patches, metrics.merge)
        values.install(patches)
        values.catch_up()
        values.samples = [batches]
        sync_at_epoch_end(patches, loops, values)
        loops.intercept(patches, Point.RESULTS_END, end_results)
        proceed()
    finally:
        patches.undo()
    values.close()
