"""The end of each training epoch: sync its values, and check that it validated and that the replicas agree."""

import math
from typing import Any

from lightning_ddp_guard._patching import Patches, Proceed
from lightning_ddp_guard.compat.lightning.evaluation import Loops, Point
from lightning_ddp_guard.data.checksums import batch_size
from lightning_ddp_guard.evaluation.context import EvaluationContext
from lightning_ddp_guard.evaluation.scoring.audit import ScoringAudit
from lightning_ddp_guard.records import Finding, Stage
from lightning_ddp_guard.syncing.logged_values import LoggedValueSync
from lightning_ddp_guard.syncing.replicas import replicas_differ
from lightning_ddp_guard.syncing.rules import order_differs


class EpochChecker:
    """Follows the training epochs of one ``fit``."""

    def __init__(self, state: EvaluationContext, scoring: ScoringAudit) -> None:
        self._state, self._loops, self._scoring = state, state.loops, scoring
        self._values = state.value_sync("training", training=True)
        state.validated = state.trainer.ckpt_path is not None  # a resumed epoch may have validated before it stopped

    def install(self, patches: Patches) -> None:
        self._loops.intercept(patches, Point.EPOCH_END, self._end)
        self._values.install(patches)
        if self._state.distributed and self._loops.validates_by_clock:
            self._loops.intercept(patches, Point.VALIDATION_DUE, self._agree_on_the_time)

    def count(self, batch: Any) -> None:
        """Count a training batch's samples, by which a mean from the epoch's end is weighted."""
        self._values.samples[0] += batch_size(batch) or 1

    def _agree_on_the_time(self, proceed: Proceed, *args: Any, **kwargs: Any) -> bool:
        """Each rank asks its own clock whether to validate, but a pass needs all of them."""
        return bool(self._state.trainer.strategy.reduce_boolean_decision(proceed(*args, **kwargs), all=False))

    def _end(self, proceed: Proceed) -> None:
        trainer, loops, patches = self._state.trainer, self._loops, Patches()
        skipped = None
        if not self._state.validated and loops.epoch_owed_validation():
            skipped = _validation_skipped(trainer.current_epoch, loops.training_batches(), trainer.val_check_batch)
        self._state.validated = False
        try:
            loops.intercept(patches, Point.RESULTS_END, lambda proceed: self._end_results(proceed, skipped))
            if self._state.repairing:
                sync_at_epoch_end(patches, loops, self._values)
            proceed()
        finally:
            patches.undo()
        self._values.close()

    def _end_results(self, proceed: Proceed, skipped: Finding | None) -> None:
        """``proceed`` reads the values: after our sync with repair, and otherwise before it, with Lightning's syncs."""
        state, order = self._state, []  # the order in which Lightning synced the values
        if not state.repairing:
            proceed()
            order = self._values.synced_order()
        mine = self._values.samples[0], skipped, state.sample_replica(), order
        samples, skips, replicas, orders = self._values.sync(*mine)
        active = {rank for rank, count in enumerate(samples) if count}
        findings = [skip for skip in skips if skip][:1]
        findings += self._scoring.after_epoch(self._values, lambda _: active)
        findings += order_differs(orders)
        findings += replicas_differ(replicas)
        state.reporter.findings(Stage.TRAIN, findings)
        if state.repairing:
            proceed()


def sync_at_epoch_end(patches: Patches, loops: Loops, values: LoggedValueSync) -> None:
    """Sync now, and again between the module's last hook and the callbacks that monitor a value."""
    loops.end_training_batches()
    values.sync(after_batches=True)
    # The progress bar reads on rank 0 alone, before the module's hook and whatever that gathers.
    loops.intercept(patches, Point.PROGRESS_BAR, values.read_quietly)
    loops.before_monitoring_callbacks(patches, values.sync)


def _validation_skipped(epoch: int, batches: int, due: float | None) -> Finding:
    """``due`` is the batch after which Lightning would have validated."""
    expected = f", and validation was due after {due:g}" if due is not None and math.isfinite(due) else ""
    return Finding(
        "validation-skipped",
        f"Epoch {epoch} did not validate: its training data ended after {batches} batches{expected}.",
        "A stream's __len__ must count this rank's samples alone, and an integer val_check_interval must fit in an "
        "epoch. Without a __len__, Lightning validates when the data ends.",
    )
