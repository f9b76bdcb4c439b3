"""One training step, on a rank with a batch or without.

After the forward, the ranks make the step exchange. A rank with a loss scales it on the device, by its share of the
joined batch times the ranks, which undoes DDP's plain average. A rank with none sends zero gradients. Only such a rank
needs the exchange on the host before backward; the others read it when the step is over.
"""

from collections.abc import Callable, Mapping
from typing import Any

import torch
from torch import Tensor

from lightning_ddp_guard.compat.lightning.evaluation import Loops
from lightning_ddp_guard.compat.torch import ddp
from lightning_ddp_guard.compat.torch.sharding import blocks_of
from lightning_ddp_guard.data.requirements import Reason
from lightning_ddp_guard.loop import Order, Proceed, Scope, Span, Subscriber
from lightning_ddp_guard.monitor.guard import Guard
from lightning_ddp_guard.records import Call, Caller
from lightning_ddp_guard.syncing.exchange import exchange
from lightning_ddp_guard.training.batch_weights import FULL
from lightning_ddp_guard.training.fetcher import UnevenFetcher, UnevenPolicy
from lightning_ddp_guard.training.lockstep import reason_in_call
from lightning_ddp_guard.training.step_exchange import StepColumn, StepExchange, StepOutcome, StepValues, Table
from lightning_ddp_guard.training.stopwatch import UNTIMED, Moment, Stopwatch


class Steps(Subscriber):
    """Runs the steps of one ``fit``. Its owner sets the public attributes, and takes them away again."""

    order = Order.TRAINING
    batches: UnevenFetcher  # of the epoch in progress
    on_step: Callable[[Table], None]  # gets each step's exchange once the step is over
    before_backward: Callable[[Table], None] | None = None  # gets it earlier too

    def __init__(self, scope: Scope, policy: UnevenPolicy, watch: Stopwatch, values: StepValues) -> None:
        trainer = scope.trainer
        self.first_bad_loss: Tensor | None = None  # in a step with several losses: how many came before a non-finite
        self._trainer, self._position, self._hooks = trainer, scope.position, scope.hooks
        self._policy, self._watch, self._values = policy, watch, values
        self._device = trainer.strategy.root_device
        self._model = Loops(trainer).ddp_model
        self._no_loss = torch.zeros((), device=self._device)
        self._step_exchange: StepExchange | None = None
        self._losses: list[Tensor] = []  # of manual optimization
        self._seen: Reason | None = None  # a collective of the step's own, of which the others have yet to hear
        self._has_gradients = False  # some rank has accumulated some

    def follow(self, scope: Scope) -> None:
        scope.subscribe(self)
        if guard := Guard.current():
            guard.observe(scope.patches, self._observe)

    def _observe(self, call: Call) -> None:
        if self._values.in_step and call.via != Caller.DDP and not (self._seen or self._policy.lockstep):
            self._seen = reason_in_call(call)

    # Automatic optimization

    def optimizing(self) -> Span:
        if (self._position.batches_begun - 1) % self._trainer.accumulate_grad_batches == 0:
            self._has_gradients = False  # they have been zeroed
        yield None
        self._end_step()

    def training_step(self, proceed: Proceed, kwargs: Mapping[str, Any]) -> Any:
        part = self.batches.absence
        if part is None:
            self._start_forward()
            try:
                result = self._hooks.run_training_step(kwargs)
            finally:
                self._end_forward()
            part = StepOutcome.SKIPPED if result.loss is None else StepOutcome.TRAINED
        else:
            assert self._model is not None  # or the job would be in lockstep
            ddp.forward_without_batch(self._model)
            result = self._hooks.step_result()
        weight = self.batches.weight if part is StepOutcome.TRAINED else 0
        step_exchange = self._exchange(part, weight, result.loss)

        in_lockstep = self._policy.lockstep is not None or self._seen is not None
        if self.before_backward is not None:
            self.before_backward(step_exchange.read())
        if part is not StepOutcome.TRAINED or (in_lockstep and step_exchange.read()[:, StepColumn.PART].any()):
            return self._without_loss(step_exchange.read())
        if result.closure_loss.requires_grad:
            if self._watch.is_on:
                result.closure_loss.register_hook(self._time_backward)
            if not in_lockstep:
                scale = step_exchange.against_the_mean(StepColumn.WEIGHT)
                result.closure_loss.register_hook(lambda gradient: gradient * scale.to(gradient))
        return result

    def _without_loss(self, table: Table) -> Any:
        """The result of a rank that has no loss, or whose loss is dropped because another has none."""
        self._watch.forget_step()
        trained = table[:, StepColumn.PART] == StepOutcome.TRAINED
        others_go_on = trained.any() and not (self._policy.lockstep or table[:, StepColumn.OWN_COLLECTIVES].any())
        must_average = self._has_gradients and not self._position.is_accumulating
        if self._model is not None and (others_go_on or must_average):
            mean = table[trained, StepColumn.LOSS].sum() / max(trained.sum(), 1)
            return self._hooks.step_result(ddp.zero_loss(self._model, self._device), shown=mean)
        if (blocks := blocks_of(self._trainer.strategy.model)) and blocks.needs.is_available(blocks, warn=False):
            blocks.reset()  # a backward would have sharded them again
        return self._hooks.step_result()

    def _time_backward(self, _: Tensor) -> None:
        self._watch.mark(Moment.BACKWARD)
        ddp.after_own_backward(lambda: self._watch.mark(Moment.BACKWARD_END))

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
        self._exchange(StepOutcome.TRAINED, FULL, loss)
        self._end_step()

    # Both

    def backward(self, loss: Tensor) -> Span:
        if self._values.in_step:
            self._losses.append(_scalar(loss))
        yield None
        if self._watch.is_on and not self._values.in_step:
            self._watch.mark(Moment.REDUCED)

    def _start_forward(self) -> None:
        if self._watch.is_on:
            self._watch.mark(Moment.FORWARD)
        self._losses, self._values.in_step = [], True

    def _end_forward(self) -> None:
        self._values.in_step = False
        if self._watch.is_on:
            self._watch.mark(Moment.FORWARD_END)

    def _exchange(self, part: StepOutcome, weight: int, loss: Tensor | None) -> StepExchange:
        values = self._values
        flags = part, self.batches.is_last, self._position.has_sigterm, values.has_new_names, self._seen is not None
        scalars = self._no_loss if loss is None else _scalar(loss), *values.cells()
        timings = self._watch.timings() if self._watch.is_on else UNTIMED
        self._step_exchange = StepExchange("the training step", self._device, (*flags, weight, *timings), scalars)
        return self._step_exchange

    def _end_step(self) -> None:
        """Act on the step exchange. Every rank makes the same collectives here, and in an ordinary step none."""
        if self._step_exchange is None:
            return
        table, self._step_exchange = self._step_exchange.read(), None
        some_absent, some_end, sigterm, new_names, own_collectives = table[:, StepColumn.FLAGS].max(0).tolist()
        if own_collectives:
            self._policy.lockstep = next(filter(None, exchange("the step's own collectives", self._seen)))
            self._seen = None
            self.batches.fit_length()
        if not some_absent:
            self._has_gradients, self._policy.suspicion = True, None
        elif self._policy.lockstep is None:
            self._after_absences(table[:, StepColumn.PART] == StepOutcome.TRAINED)
        if sigterm:
            self._position.end_on_sigterm()
        self._values.end_step(table[:, StepColumn.VALUES], table[:, StepColumn.WEIGHT], new_names)
        self.batches.end_step(table[:, StepColumn.IS_LAST] if some_end else ())
        self.on_step(table)

    def _after_absences(self, trained: Any) -> None:
        if trained.any():
            self._has_gradients = True
            if not trained[0]:
                ddp.take_buffers_from(self._model, int(trained.argmax()))


def _scalar(loss: Tensor) -> Tensor:
    """Under tensor parallelism a loss may be a DTensor, and a ``backward`` of the user's may take any shape."""
    loss = loss.detach()
    if hasattr(loss, "to_local"):
        loss = loss.to_local()
    return loss.sum() if loss.ndim else loss
