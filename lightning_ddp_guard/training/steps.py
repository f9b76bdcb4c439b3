"""One training step, on a rank with a batch or without.

After the forward, the ranks make the step exchange. A rank with no loss sends zero gradients, so DDP's average has to
be scaled by the ranks over those with a loss. As a rule that is done after backward, which then need not wait for the
exchange, and a step in which all have a loss has nothing to do. Where the gradients hold more than this backward's, or
are used before it ends, or the batches are weighed, each rank instead scales its loss, on the device.

Each rank waits for the exchange on the host once. In a plain step that is after backward. It is before backward on a
rank with no loss, in lockstep, and in a job that syncs values, where Lightning too would wait in the step.
"""

import contextlib
from collections.abc import Callable, Mapping
from typing import Any

import numpy as np
import torch
from torch import Tensor

from lightning_ddp_guard.compat.lightning.evaluation import Loops
from lightning_ddp_guard.compat.lightning.hooks import overrides
from lightning_ddp_guard.compat.torch import ddp, gradients
from lightning_ddp_guard.compat.torch.sharding import blocks_of
from lightning_ddp_guard.loop import Order, Proceed, Scope, Span, Subscriber
from lightning_ddp_guard.syncing.exchange import exchange
from lightning_ddp_guard.training.batch_weights import BatchWeights
from lightning_ddp_guard.training.catch_up import catch_up
from lightning_ddp_guard.training.fetcher import UnevenFetcher, UnevenPolicy
from lightning_ddp_guard.training.lockstep import watch_collectives
from lightning_ddp_guard.training.rules import Reason
from lightning_ddp_guard.training.step_exchange import StepColumn, StepExchange, StepOutcome, StepValues, Table
from lightning_ddp_guard.training.stopwatch import UNTIMED, Moment, Stopwatch

_GRADIENT_HOOKS = ("backward", "optimizer_zero_grad")  # with which a script can use gradients early, or keep them


class Steps(Subscriber):
    """Runs the steps of one ``fit``. Its owner sets the public attributes, and takes them away again."""

    order = Order.TRAINING
    batches: UnevenFetcher  # of the epoch in progress
    on_step: Callable[[Table], None]  # gets each step's exchange once the step is over
    before_backward: Callable[[Table], None] | None = None  # gets it earlier too

    def __init__(
        self, scope: Scope, policy: UnevenPolicy, watch: Stopwatch, values: StepValues, weights: BatchWeights | None
    ) -> None:
        trainer = scope.trainer
        self.first_bad_loss: Tensor | None = None  # in a step with several losses: how many came before a non-finite
        self._trainer, self._position, self._hooks = trainer, scope.position, scope.hooks
        self._policy, self._watch, self._values, self._weights = policy, watch, values, weights
        self._device = trainer.strategy.root_device
        self._model = Loops(trainer).ddp_model
        self._zero, self._one = torch.zeros((), device=self._device), torch.ones((), device=self._device)
        self._weight = self._one  # of the batch in hand
        self.step_exchange: StepExchange | None = None  # from the end of a forward to the end of its step
        self.were_gradients_finite = self._one  # for the next exchange to carry
        self._losses: list[Tensor] = []  # of manual optimization
        self._seen: Reason | None = None  # a collective of the step's own, of which the others have yet to hear
        self._has_gradients = False  # some rank has accumulated some
        self._are_values_reduced = self._asks_for_last = False
        self._is_first = True
        self._can_scale_gradients = self._scales_gradients = False  # after backward: in this epoch, and in this step

    def follow(self, scope: Scope) -> None:
        scope.subscribe(self)
        if not self._trainer.lightning_module.automatic_optimization:
            scope.subscribe(ManualBackwards(self))
        self._values.follow(scope, self._sync_values_early)
        watch_collectives(scope, lambda: self._values.in_step, self._note_collective)

    def _note_collective(self, reason: Reason) -> None:
        self._values.collective_follows |= self._values.logged > 0
        if not (self._seen or self._policy.lockstep):
            self._seen = reason

    def read_is_last_batch(self, proceed: Proceed) -> Any:
        self._asks_for_last |= hasattr(self, "batches") and not self.batches.knows_of_next
        return proceed()

    def all_have_none(self) -> bool:
        """A rank whose loader gave None makes the step's exchange before any hook, to learn whether there is a step."""
        assert self._model is not None  # or the job would be in lockstep
        ddp.start_forward(self._model)
        table = self._finish_forward(StepOutcome.GOT_NONE, None).read()
        if (table.rows[:, StepColumn.PART] != StepOutcome.GOT_NONE).any():
            return False
        self._end_step(is_taken=False)
        return True

    # Automatic optimization

    def training_epoch(self, fetcher: Any) -> Span:
        is_stock = not any(overrides(self._trainer.lightning_module, hook) for hook in _GRADIENT_HOOKS)
        is_plain_ddp = self._model is not None and not ddp.has_communication_hook(self._model)
        self._can_scale_gradients = is_stock and is_plain_ddp and self._weights is None
        yield None

    def optimizing(self) -> Span:
        accumulated = self._trainer.accumulate_grad_batches
        self._scales_gradients = self._can_scale_gradients and accumulated == 1
        if accumulated == 1 or (self._position.batches_begun - 1) % accumulated == 0:
            self._has_gradients = False  # they have been zeroed
        yield None
        self._end_step()

    def training_step(self, proceed: Proceed, kwargs: Mapping[str, Any]) -> Any:
        part, weights = self.batches.absence, self._weights
        if part is not None:
            assert self._model is not None  # or the job would be in lockstep
            if part is StepOutcome.IDLE:
                ddp.start_forward(self._model)
                self._finish_forward(part, None)
            ddp.end_forward(self._model)
            return self._without_loss()

        if weights is not None:
            self._weight = weights.count(kwargs["batch"])
        self._start_forward()
        try:
            result = self._hooks.run_training_step(kwargs)
        finally:
            self._end_forward()
        part = StepOutcome.SKIPPED if result.loss is None else StepOutcome.TRAINED
        step_exchange = self._finish_forward(part, result.loss)

        in_lockstep = self._policy.lockstep is not None or self._seen is not None
        if part is StepOutcome.SKIPPED or (in_lockstep and step_exchange.read().most[StepColumn.PART]):
            return self._without_loss()
        if weights is not None:
            if weights.is_empty and self._model is not None and not in_lockstep:  # its gradients may be 0 / 0
                result.closure_loss = ddp.zero_loss(self._model, self._device)
            weights.apply(result.closure_loss, step_exchange.on_device(StepColumn.WEIGHT), self._trainer.global_rank)
        if result.closure_loss.requires_grad:
            if self._watch.is_on:
                result.closure_loss.register_hook(self._watch.time_backward)
            may_be_fewer = step_exchange.table is None or step_exchange.table.most[StepColumn.PART]
            if weights is None and not in_lockstep and not self._scales_gradients and may_be_fewer:
                scale = step_exchange.against_the_mean(StepColumn.WEIGHT)
                result.closure_loss.register_hook(lambda gradient: gradient * scale.to(gradient))
        return result

    def backward_ends(self) -> None:
        if self._scales_gradients and self.step_exchange is not None and self._model is not None:
            table = self.step_exchange.read()
            if table.most[StepColumn.PART]:
                factor = len(table.rows) / np.sum(table.rows[:, StepColumn.PART] == StepOutcome.TRAINED)
                gradients.scale(self._model.parameters(), torch.full((), factor, dtype=torch.float64))

    def _without_loss(self) -> Any:
        """The result of a rank that has no loss, or whose loss is dropped because another has none."""
        assert self.step_exchange is not None
        self._watch.forget_step()
        table = self.step_exchange.read()
        trained = table.rows[:, StepColumn.PART] == StepOutcome.TRAINED
        others_go_on = trained.any() and not (self._policy.lockstep or table.most[StepColumn.OWN_COLLECTIVES])
        must_average = self._has_gradients and not self._position.is_accumulating
        if self._model is not None and (others_go_on or must_average):
            counted = table.rows[table.rows[:, StepColumn.WEIGHT] > 0]
            losses, weights = counted[:, StepColumn.LOSS], counted[:, StepColumn.WEIGHT]
            mean = np.average(losses, weights=weights) if len(losses) else 0.0
            result = self._hooks.step_result(ddp.zero_loss(self._model, self._device), shown=float(mean))
        else:
            if (blocks := blocks_of(self._trainer.strategy.model)) and blocks.needs.is_available(blocks, warn=False):
                blocks.reset()  # a backward would have sharded them again
            result = self._hooks.step_result()
        if self._weights is not None:
            counts = self.step_exchange.on_device(StepColumn.WEIGHT) * bool(others_go_on)
            self._weights.apply(result.closure_loss, counts, self._trainer.global_rank)
        return result

    # Manual optimization

    def optimizing_manually(self) -> Span:
        self._start_forward()
        try:
            yield None
        finally:
            self._end_forward()
        loss = None
        if self._losses:
            losses = torch.stack([each.to(self._device) for each in self._losses])
            loss, self.first_bad_loss = losses.sum(), losses.isfinite().cumprod(0).sum()
        self._finish_forward(StepOutcome.TRAINED, loss)
        self._end_step()

    def manual_backward(self, loss: Tensor) -> Span:
        if self._values.in_step:
            self._losses.append(_scalar(loss))
            self._values.collective_follows |= self._values.logged > 0
        is_timed = self._watch.is_on and loss.requires_grad
        with loss.register_hook(self._watch.time_manual_backward) if is_timed else contextlib.nullcontext():
            yield None

    # Both

    def _start_forward(self) -> None:
        if self._watch.is_on:
            self._watch.mark(Moment.FORWARD)
        self._losses, self._values.in_step = [], True
        self._values.collective_may_follow = self._is_first or self._policy.lockstep is not None

    def _end_forward(self) -> None:
        self._values.in_step = False
        if self._watch.is_on:
            self._watch.mark(Moment.FORWARD_END)

    def _exchange(self, part: StepOutcome, loss: Tensor | None, *, waits: bool, reads: int = 0) -> StepExchange:
        values, has_seen = self._values, self._seen is not None
        flags = part, self.batches.is_last, self._position.has_sigterm, has_seen, self._asks_for_last
        timings = self._watch.timings() if self._watch.is_on else UNTIMED
        numbers = *flags, values.has_new_names, reads, waits, *timings
        weight = self._weight if part is StepOutcome.TRAINED else self._zero
        scalars = weight, self._zero if loss is None else _scalar(loss), self.were_gradients_finite, *values.cells()
        return StepExchange("the training step", self._device, numbers, scalars)

    def _sync_values_early(self) -> None:
        """For a step that needs its values before it is over. A rank that has logged fewer gets time to log them."""
        logged = self._values.logged
        while True:
            table = self._exchange(StepOutcome.TRAINED, None, waits=True, reads=logged).read()
            self._values.reduce(table)
            reads = table.rows[:, StepColumn.READS]
            if not ((reads > 0) & (reads < logged)).any():
                return

    def _finish_forward(self, part: StepOutcome, loss: Tensor | None) -> StepExchange:
        """Make the step exchange, and again for as long as it meets a rank that is still in its step."""
        values, in_lockstep = self._values, self._policy.lockstep is not None or self._seen is not None
        waits = bool(part or in_lockstep or self._is_first or self.before_backward or values.columns or values.logged)
        self.step_exchange = self._exchange(part, loss, waits=waits)
        self._are_values_reduced = False
        if not waits:
            return self.step_exchange
        while (table := self.step_exchange.read()).most[StepColumn.READS]:
            values.reduce(table)
            self.step_exchange = self._exchange(part, loss, waits=True)
        if table.least[StepColumn.WAITS]:  # so a further collective would pair
            self._reduce_values(table)
            if self.before_backward is not None:
                self.before_backward(table)
        return self.step_exchange

    def _reduce_values(self, table: Table) -> None:
        """First stop every rank if one of them has no count to weigh by."""
        column = StepColumn.WEIGHT
        if self._weights is not None and not (table.is_finite(column) and table.least[column] >= 0):
            problems = exchange("the batch sizes", self._weights.problem(table.rows[self._trainer.global_rank, column]))
            raise self._weights.error({rank: problem for rank, problem in enumerate(problems) if problem})
        self._values.reduce(table)
        self._are_values_reduced = True

    def _end_step(self, is_taken: bool = True) -> None:
        """Act on the step exchange. Every rank makes the same collectives here, and in an ordinary step none."""
        if self.step_exchange is None:
            return
        table, self.step_exchange = self.step_exchange.read(), None
        if not self._are_values_reduced:
            self._reduce_values(table)
        some_absent, some_end, sigterm, own_collectives, asks_for_last = table.most[StepColumn.FLAGS]
        if own_collectives:
            self._policy.lockstep = next(filter(None, exchange("the step's own collectives", self._seen)))
            self._seen = None
            self.batches.fit_length()
        if asks_for_last and not self._policy.needs_last_early:
            self._policy.needs_last_early = True
            self.batches.tell_last_early()
        if not some_absent:
            self._has_gradients, self._is_first = True, False
        elif self._policy.lockstep is None:
            self._after_absences((table.rows[:, StepColumn.PART] == StepOutcome.TRAINED).tolist())
        if sigterm:
            self._position.end_on_sigterm()
        self.batches.end_step(table.rows[:, StepColumn.IS_LAST] if some_end else ())
        if is_taken:
            self.on_step(table)

    def _after_absences(self, trained: list[bool]) -> None:
        if any(trained) and self._model is not None:
            self._has_gradients, self._is_first = True, False
            catch_up(self._model, self._trainer.optimizers[0], trained)


class ManualBackwards(Subscriber):
    """Tells the steps of each ``manual_backward``."""

    order = Order.TRAINING

    def __init__(self, steps: Steps) -> None:
        self._steps = steps

    def backward(self, loss: Tensor) -> Span:
        return self._steps.manual_backward(loss)


def _scalar(loss: Tensor) -> Tensor:
    """Under tensor parallelism a loss may be a DTensor, and a ``backward`` of the user's may take any shape."""
    loss = loss.detach()
    if hasattr(loss, "to_local"):
        loss = loss.to_local()
    return loss.sum() if loss.ndim else loss
