"""The end of each training epoch: sync its values, and check that it validated and that the replicas agree."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from lightning_ddp_guard._patching import Patches
from lightning_ddp_guard.evaluation import value_rules
from lightning_ddp_guard.evaluation.context import Context
from lightning_ddp_guard.evaluation.fingerprints import batch_size
from lightning_ddp_guard.evaluation.ledger import Ledger
from lightning_ddp_guard.evaluation.training_rules import Replica, replicas_differ, validation_skipped
from lightning_ddp_guard.records.findings import Finding

Proceed = Callable[..., Any]


@dataclass(frozen=True)
class _Ending:
    batches: int
    skipped: Finding | None
    replica: Replica | None
    order: list[str]


class Epochs:
    def __init__(self, context: Context) -> None:
        self._context, self._loops = context, context.loops
        self._ledger = Ledger(context, "the values logged in training", training=True)
        self.validated = context.trainer.ckpt_path is not None  # a resumed epoch may have validated before it stopped

    def install(self, patches: Patches) -> None:
        self._loops.intercept(patches, "epoch_end", self._end)
        if self._context.distributed:
            self._ledger.install(patches)
            if self._loops.validates_by_clock:
                self._loops.intercept(patches, "due", self._agree_on_the_time)

    def count(self, batch: Any) -> None:
        self._ledger.samples[0] += batch_size(batch) or 1

    def _agree_on_the_time(self, proceed: Proceed, *args: Any, **kwargs: Any) -> bool:
        """Each rank asks its own clock whether to validate, but a pass needs all of them."""
        return bool(self._context.trainer.strategy.reduce_boolean_decision(proceed(*args, **kwargs), all=False))

    def _end(self, proceed: Proceed) -> None:
        trainer, loops, patches = self._context.trainer, self._loops, Patches()
        skipped = None
        if not self.validated and loops.epoch_owed_validation():
            skipped = validation_skipped(trainer.current_epoch, loops.training_batches, trainer.val_check_batch)
        self.validated = False
        try:
            loops.intercept(patches, "results_end", lambda proceed: self._end_results(proceed, skipped))
            if self._context.repairing:
                # The progress bar reads on rank 0 alone, before the module's hook and whatever that gathers.
                loops.end_training_batches()
                self._ledger.meet(None, after_batches=True)
                loops.intercept(patches, "bar", self._ledger.read_quietly)
                loops.before_monitoring_callbacks(patches, lambda: self._ledger.meet(None))
            proceed()
        finally:
            patches.undo()
        self._ledger.close()

    def _end_results(self, proceed: Proceed, skipped: Finding | None) -> None:
        context = self._context
        if not context.repairing:
            proceed()
        order = [] if context.repairing else self._ledger.synced_order()
        mine = _Ending(self._loops.training_batches, skipped, context.replica(), order)
        endings = self._ledger.meet(mine) if context.distributed else [mine]
        active = {rank for rank, ending in enumerate(endings) if ending.batches}
        findings = [
            *[ending.skipped for ending in endings if ending.skipped][:1],
            *self._ledger.findings(lambda _: active),
            *value_rules.order_differs([ending.order for ending in endings]),
            *replicas_differ([ending.replica for ending in endings]),
        ]
        context.listener.findings("train", findings)
        if context.repairing:
            proceed()
