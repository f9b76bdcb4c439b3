"""The epochs of training: sync the values of each, and check that it validated and that the replicas agree."""

import math
from typing import Any

from lightning_ddp_guard.evaluation.context import EvaluationContext
from lightning_ddp_guard.evaluation.settings import settings_differ, settings_of
from lightning_ddp_guard.loop import LoopPosition, Order, Proceed, Scope, Span, Subscriber
from lightning_ddp_guard.records import Finding, Stage
from lightning_ddp_guard.syncing.columns import GatheredValue
from lightning_ddp_guard.syncing.logged_values import EpochEndSync
from lightning_ddp_guard.syncing.replicas import replicas_differ
from lightning_ddp_guard.syncing.rules import order_differs


class EpochChecker(Subscriber):
    """Follows the training epochs of one ``fit``."""

    order = Order.EVALUATION

    def __init__(self, state: EvaluationContext, position: LoopPosition) -> None:
        self._state, self._position = state, position
        self._values = state.value_sync("training", training=True)
        self._is_ending = position.has_had_batch = False
        self._skipped: Finding | None = None  # on the validation of the epoch that is ending
        state.validated = state.trainer.ckpt_path is not None  # a resumed epoch may have validated before it stopped

    def follow(self, scope: Scope) -> None:
        self._values.follow(scope)
        scope.subscribe(self)
        if self._state.distributed and self._state.loops.validates_by_clock:
            scope.subscribe(_OneClock(self._state.trainer.strategy))

    def starting_training(self) -> Span:
        """After the script's own hooks, in which it may give every rank the same settings."""
        yield None
        if (state := self._state).distributed and not state.loops.averages_models:
            settings = state.exchange("the settings of the training", settings_of(state.trainer))
            state.reporter.findings(Stage.TRAIN, settings_differ(settings))

    def ending_epoch(self) -> Span:
        state, trainer, self._skipped = self._state, self._state.trainer, None
        if not state.validated and state.loops.epoch_owed_validation():
            self._skipped = _validation_skipped(
                trainer.current_epoch, self._position.batches_begun, trainer.val_check_batch
            )
        state.validated, self._is_ending = False, True
        with Scope(trainer) as scope:
            scope.callback(setattr, self, "_is_ending", False)
            if state.repairing:
                state.metrics.check_results(scope)
                scope.subscribe(EpochEndSync(state.loops, self._values))
            yield None
        self._position.has_had_batch = False
        self._values.close()

    def reading_epoch_values(self) -> Span:
        """Lightning reads them after our sync with repair, and otherwise before it, with syncs of its own."""
        if self._is_ending and self._state.repairing:
            self._report([])
        yield None
        if self._is_ending and not self._state.repairing:
            self._report(self._values.synced_order())

    def _report(self, order: list[str]) -> None:
        """``order`` is that in which Lightning has synced the values."""
        state = self._state
        mine = self._position.has_had_batch, self._skipped, state.sample_replica(), order
        had_batches, skips, replicas, orders = self._values.sync(*mine)
        active = {rank for rank, had in enumerate(had_batches) if had}
        findings = [skip for skip in skips if skip][:1]
        findings += self._values.findings(lambda _: active, _is_whole)
        findings += order_differs(orders)
        findings += replicas_differ(replicas)
        state.reporter.findings(Stage.TRAIN, findings)


def _is_whole(value: GatheredValue) -> bool:
    """For a value that some ranks lack. A plain mean from the epoch's end may be of the others' own outputs."""
    spec = value.spec
    is_plain_mean = spec.call.attribute is None and spec.call.reduction == "mean" and not value.has_batch_size
    return not (spec.from_end and is_plain_mean)


class _OneClock(Subscriber):
    """Each rank asks its own clock whether to validate, but a pass needs all of them."""

    order = Order.EVALUATION

    def __init__(self, strategy: Any) -> None:
        self._strategy = strategy

    def is_validation_due(self, proceed: Proceed) -> bool:
        return bool(self._strategy.reduce_boolean_decision(proceed(), all=False))


def _validation_skipped(epoch: int, batches: int, due: float | None) -> Finding:
    """``due`` is the batch after which Lightning would have validated."""
    expected = f", and validation was due after {due:g}" if due is not None and math.isfinite(due) else ""
    return Finding(
        "validation-skipped",
        f"Epoch {epoch} did not validate: its training data ended after {batches} batches{expected}.",
        "A stream's __len__ must count this rank's samples alone, and an integer val_check_interval must fit in an "
        "epoch. Without a __len__, Lightning validates when the data ends.",
    )
