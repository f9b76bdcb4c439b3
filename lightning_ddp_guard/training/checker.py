"""Follows one ``fit``: gives each epoch its fetcher, and turns what the step exchanges show into findings."""

import socket
from typing import Any

import numpy as np

from lightning_ddp_guard._errors import GuardWarning, tolerating, warn_user
from lightning_ddp_guard.compat.lightning import evaluation
from lightning_ddp_guard.compat.lightning.hooks import restores_own_state
from lightning_ddp_guard.compat.torch import ddp
from lightning_ddp_guard.compat.torch.data import RecentIndices, have_states
from lightning_ddp_guard.data import training_audit as audit
from lightning_ddp_guard.data.order import OrderAudit
from lightning_ddp_guard.loop import Instead, Order, Scope, Span, Subscriber, points_of
from lightning_ddp_guard.loop.position import STEPPING
from lightning_ddp_guard.loop.tracker import HOOK_CALLS, STEP_RESULTS
from lightning_ddp_guard.monitor.guard import Guard
from lightning_ddp_guard.records import Checking, Stage
from lightning_ddp_guard.syncing.exchange import exchange
from lightning_ddp_guard.syncing.reporter import Reporter
from lightning_ddp_guard.training import rules
from lightning_ddp_guard.training.absence import StepWithoutBatch, UnequalEpochEnd
from lightning_ddp_guard.training.batch_weights import BatchSizeFn, BatchWeights
from lightning_ddp_guard.training.fetcher import UnevenFetcher, UnevenPolicy
from lightning_ddp_guard.training.lockstep import EarlyAgreement, Uneven, reason_in_setup
from lightning_ddp_guard.training.lost_gradients import LostGradients
from lightning_ddp_guard.training.non_finite import NonFiniteSteps
from lightning_ddp_guard.training.pace import SlowRankDetector
from lightning_ddp_guard.training.rules import Reason
from lightning_ddp_guard.training.step_exchange import StepColumn, StepOutcome, StepValues, Table
from lightning_ddp_guard.training.steps import ManualBackwards, Steps
from lightning_ddp_guard.training.stopwatch import Moment, Stopwatch


class TrainingChecker(Subscriber):
    """Follows the epochs and batches of one ``fit``, and reports on them."""

    order = Order.TRAINING
    _scope: Scope  # while it follows

    def __init__(self, scope: Scope, uneven: Uneven, batch_size_fn: BatchSizeFn | None, reporter: Reporter) -> None:
        trainer = scope.trainer
        self._trainer, self._position, self._reporter = trainer, scope.position, reporter
        self._policy = UnevenPolicy(uneven)
        self._watch, self._detector = Stopwatch(trainer.strategy.root_device), SlowRankDetector()
        self._values, self._indices, self._order = StepValues(trainer), RecentIndices(), OrderAudit()
        self._weights = None if batch_size_fn is None else BatchWeights(trainer, scope.position, batch_size_fn)
        self._steps = Steps(scope, self._policy, self._watch, self._values, self._weights)
        self._non_finite = NonFiniteSteps(scope, self._steps, self._indices, reporter)
        self._without_batch: Scope | None = None  # of a step in which this rank has none
        self._audit: audit.TrainingAudit | None = None
        self._is_audited = self._has_new_pace = False
        self._is_first_epoch = True
        self._slow_ranks: set[int] = set()
        self._start_counting()

    def follow(self, scope: Scope, *, is_trial: bool) -> None:
        """A trial of ``lr_find`` is meant to diverge, and so is let."""
        scope.patches.set(self._steps, "on_step", self._on_step)
        scope.patches.set(self, "_scope", scope)
        if not is_trial:
            self._non_finite.follow(scope)
            LostGradients(scope, self._reporter).follow(scope)
        self._indices.install(scope.patches, warn=self._trainer.is_global_zero)
        self._steps.follow(scope)
        scope.subscribe(self)

    # Epochs

    def _start_counting(self) -> None:
        self._step_count, self._were_batches_unequal, self._did_some_skip_alone = 0, False, False
        self._first_skip: int | None = None
        self._has_had_loss = self._has_returned_none = False
        self._idle, self._skipped = np.zeros((2, self._trainer.world_size), int)

    def training_epoch(self, fetcher: Any) -> Span:
        trainer, policy = self._trainer, self._policy
        batches = UnevenFetcher(trainer, self._position, policy, self._watch, self._on_fetch, self._steps.all_have_none)
        if self._weights is not None:
            self._weights.refuse_unless_possible()
        policy.lockstep = policy.lockstep or reason_in_setup(trainer)
        if batches.step_fetches:
            policy.lockstep = policy.lockstep or Reason("training_step takes dataloader_iter")
        if evaluation.Loops(trainer).ddp_model is None:
            policy.lockstep = policy.lockstep or Reason("the strategy averages the gradients without DDP's wrapper")
        if not self._is_audited:
            self._audit = audit.TrainingAudit(trainer, self._position.loaders)
        self._start_counting()
        was_resumed = self._is_first_epoch and self._position.batches_begun > 0  # later, that is the last epoch's count
        self._steps.batches, self._is_first_epoch = batches, False
        if was_resumed:
            self._check_resumed_data()
        elif not trainer.overfit_batches:  # type: ignore[attr-defined]
            self._order.start_epoch(trainer.current_epoch, self._position.loaders)
        try:
            yield None
        finally:
            del self._steps.batches  # it refers back to this checker

        # After a resume, the steps that gave a loss may all have been in the earlier run.
        if self._has_returned_none and not self._has_had_loss and not was_resumed:
            self._reporter.stop(rules.no_loss(trainer.current_epoch, trainer.world_size))
        trained, skipped = (self._step_count - self._idle).tolist(), self._skipped.tolist()
        counts = rules.EpochCounts(
            epoch=trainer.current_epoch,
            batches=trained,
            skipped=skipped,
            first_skip=self._first_skip,
            did_some_skip_alone=self._did_some_skip_alone,
            lengths=batches.lengths,
            outlasting=batches.outlasting,
            lockstep=policy.lockstep,
            chose_to_stop=policy.uneven is Uneven.STOP,
        )
        self._reporter.callback.report |= {"epoch": counts.epoch, "batches": trained, "skipped": skipped}
        self._end_audit()
        self._reporter.findings(Stage.TRAIN, [*rules.after_epoch(counts), *self._order.findings()])
        if batches.outlasting and not self._position.batches_begun and trainer.max_epochs == -1:
            trainer.should_stop = True  # a rank has no data, so no epoch would ever take a step

    def _check_resumed_data(self) -> None:
        """Lightning counts on from a checkpoint's batch, but starts the loaders again."""
        trainer, position = self._trainer, self._position
        is_restored = position.is_data_restored or have_states(position.loaders) or restores_own_state(trainer)
        is_over = position.is_last_batch or position.batches_begun >= trainer.num_training_batches
        if trainer.ckpt_path and not is_over and not is_restored:
            finding = rules.data_starts_again(trainer.current_epoch, position.batches_begun)
            self._reporter.findings(Stage.TRAIN, [finding])

    def ending_epoch(self) -> Span:
        trainer, guard = self._trainer, Guard.current()
        is_synced = guard and guard.facts.val_check == Checking.REPAIRS and getattr(trainer.strategy, "_guarded", False)
        if is_synced or not self._were_batches_unequal:
            yield None
            return
        end = UnequalEpochEnd(trainer)
        with Scope(trainer) as scope:
            end.follow(scope)
            yield None
        end.values.close()

    def _end_audit(self) -> None:
        if self._audit is not None:
            findings, self._audit, self._is_audited = self._audit.findings(), None, True
            self._reporter.findings(Stage.TRAIN, findings)

    # Batches

    def training_batch(self, fetcher: Any) -> Span:
        batches = self._steps.batches
        if batches.step_fetches and not batches.lengths:
            batches.start(has_batch=not fetcher.done)  # its StopIteration could not leave a generator
        return self._run_batch(batches)

    def _run_batch(self, batches: UnevenFetcher) -> Span:
        watch = self._watch
        if watch.is_on:
            if self._policy.lockstep is not None:
                watch.see_waits(self._scope)
            watch.start_step()
        try:
            yield None if batches.step_fetches else Instead(batches)
        except (TypeError, AttributeError, KeyError):
            if batches.absence is not None:
                _advise_on_hooks(self._trainer.global_rank)
            raise
        finally:
            if self._without_batch is not None:
                self._without_batch.close()
                self._without_batch = None
        if watch.is_on:
            watch.mark(Moment.END)
        else:
            watch.pause -= 1
            watch.is_on = not watch.pause
        # A stop here, between two steps, can save the training state.
        if self._non_finite.unreported:
            self._non_finite.report()
        if self._has_new_pace:
            self._check_pace()
        if self._step_count == audit.STEPS:
            self._end_audit()

    def _on_fetch(self, batch: Any) -> None:
        if batch is None:
            self._without_batch = Scope(self._trainer)
            StepWithoutBatch(self._values.stale_labels).follow(self._without_batch)
            return
        if self._audit is not None:
            self._audit.sample.add(batch)
        if self._order.batches_wanted:
            ahead = self._position.batches_read_ahead
            self._order.add(batch, [self._indices.of_last_batch(each, ahead) for each in self._position.iterators])
        is_sampling = self._audit is not None and self._audit.sample.is_open
        self._steps.batches.shows_batches = is_sampling or self._order.batches_wanted > 0

    def _on_step(self, table: Table) -> None:
        self._step_count += 1
        self._were_batches_unequal |= table.least[StepColumn.WEIGHT] != table.most[StepColumn.WEIGHT]
        self._has_had_loss |= table.least[StepColumn.PART] == StepOutcome.TRAINED
        if table.most[StepColumn.PART]:
            parts = table.rows[:, StepColumn.PART]
            skipped = (parts == StepOutcome.SKIPPED) | (parts == StepOutcome.GOT_NONE)
            self._idle += parts == StepOutcome.IDLE
            self._skipped += skipped
            self._has_returned_none |= StepOutcome.SKIPPED in parts
            self._did_some_skip_alone |= skipped.any() and StepOutcome.TRAINED in parts
            if self._first_skip is None and self._skipped.any():
                self._first_skip = self._position.batches_begun - 1
        self._non_finite.after_batch(table)
        self._has_new_pace = self._watch.is_on and self._detector.add(table.rows[:, StepColumn.TIMINGS])

    def _check_pace(self) -> None:
        self._has_new_pace = False
        self._watch.rest(self._detector.steps_to_next_block())
        if guard := Guard.current():
            guard.note(pace=self._detector.blocks[-1].pace_of(self._trainer.global_rank))
        ranks = self._detector.slow_ranks()
        if not self._slow_ranks.issuperset(ranks):
            self._slow_ranks.update(ranks)
            hosts = exchange("the hosts", socket.gethostname())
            self._reporter.findings(Stage.TRAIN, [rules.slow_rank(ranks, self._detector.total(), hosts)])


NEEDS = (
    *points_of(TrainingChecker, Steps, ManualBackwards, EarlyAgreement, StepWithoutBatch, UnequalEpochEnd),
    *(*HOOK_CALLS, *STEPPING, *STEP_RESULTS, *evaluation.SYNCING, *ddp.NAMES),
)


def _advise_on_hooks(rank: int) -> None:
    # Where warnings are errors, this one must not take the real error's place.
    with tolerating(GuardWarning, when="advising on the hooks"):
        warn_user(
            f"ddp-guard: rank {rank} has no batch in this step, so on_train_batch_start and on_train_batch_end get "
            'batch=None there. If a hook needs the batch, let it test for None, or pass TrainSyncCheck(uneven="stop").'
        )
