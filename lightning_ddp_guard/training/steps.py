"""One training step, on a rank with a batch or without.

After the forward, the ranks make the tally. A rank with a loss scales it on the device, by its share of the joined
batch times the ranks, which undoes DDP's plain average. A rank with none sends zero gradients. Only such a rank needs
the tally on the host before backward; the others read it when the step is over.
"""

from collections.abc import Callable, Mapping
from typing import Any

import torch
from torch import Tensor

from lightning_ddp_guard._patching import Patches, Proceed
from lightning_ddp_guard.compat.lightning.evaluation import Loops
from lightning_ddp_guard.compat.lightning.training import Point, TrainingLoop
from lightning_ddp_guard.compat.torch import ddp
from lightning_ddp_guard.compat.torch.sharding import blocks_of
from lightning_ddp_guard.data.requirements import Reason
from lightning_ddp_guard.monitor.guard import Guard
from lightning_ddp_guard.records import Call, Caller
from lightning_ddp_guard.syncing.exchange import exchange
from lightning_ddp_guard.syncing.logged_values import StepValues
from lightning_ddp_guard.training.feed import Feed, Policy
from lightning_ddp_guard.training.lockstep import reason_in_call
from lightning_ddp_guard.training.shares import FULL
from lightning_ddp_guard.training.stopwatch import Moment, Stopwatch
from lightning_ddp_guard.training.tally import Column, Part, Table, Tally


class Steps:
    """Runs the steps of one ``fit``. Its owner sets the public attributes, and takes them away again."""

    feed: Feed  # of the epoch in progress
    on_tally: Callable[[Table], None]  # gets each step's tally once the step is over
    before_backward: Callable[[Table], None] | None = None  # gets it earlier too

    def __init__(self, loop: TrainingLoop, policy: Policy, watch: Stopwatch, values: StepValues) -> None:
        self.first_bad_loss: Tensor | None = None  # in a step with several losses: how many came before a non-finite
        self._loop, self._policy, self._watch, self._values = loop, policy, watch, values
        self._device = loop.trainer.strategy.root_device
        self._model = Loops(loop.trainer).ddp_model
        self._no_loss = torch.zeros((), device=self._device)
        self._tally: Tally | None = None
        self._losses: list[Tensor] = []  # of manual optimization
        self._seen: Reason | None = None  # a collective of the step's own, of which the others have yet to hear
        self._has_gradients = False  # some rank has accumulated some

    def install(self, patches: Patches) -> None:
        loop = self._loop
        loop.intercept(patches, Point.AUTOMATIC, self._run_automatic)
        loop.intercept(patches, Point.STEP, self._step)
        loop.intercept(patches, Point.MANUAL, self._run_manual)
        loop.intercept(patches, Point.BACKWARD, self._backward)
        if guard := Guard.current():
            guard.observe(patches, self._observe)

    def _observe(self, call: Call) -> None:
        if self._values.in_step and call.via != Caller.DDP and not (self._seen or self._policy.lockstep):
            self._seen = reason_in_call(call)

    # Automatic optimization

    def _run_automatic(self, proceed: Proceed, *args: Any, **kwargs: Any) -> Any:
        if self._loop.starts_accumulating:
            self._has_gradients = False
        output = proceed(*args, **kwargs)
        self._end_step()
        return output

    def _step(self, _: Proceed, kwargs: Mapping[str, Any]) -> Any:
        part = self.feed.absence
        if part is None:
            result = self._forward(self._loop.run_step, kwargs)
            part = Part.SKIPPED if result.loss is None else Part.TRAINED
        else:
            assert self._model is not None  # or the job would be in lockstep
            ddp.forward_without_batch(self._model)
            result = self._loop.result()
        weight = self.feed.weight if part is Part.TRAINED else 0
        tally = self._make_tally(part, weight, result.loss)

        in_lockstep = self._policy.lockstep is not None or self._seen is not None
        if self.before_backward is not None:
            self.before_backward(tally.read())
        if part is not Part.TRAINED or (in_lockstep and tally.read()[:, Column.PART].any()):
            return self._without_loss(tally.read())
        if result.closure_loss.requires_grad:
            scale = None if in_lockstep else tally.against_the_mean(Column.WEIGHT)
            result.closure_loss.register_hook(lambda gradient: self._start_backward(gradient, scale))
        return result

    def _without_loss(self, table: Table) -> Any:
        """The result of a rank that has no loss, or whose loss is dropped because another has none."""
        self._watch.forget_step()
        trained = table[:, Column.PART] == Part.TRAINED
        others_go_on = trained.any() and not (self._policy.lockstep or table[:, Column.OWN_COLLECTIVES].any())
        must_average = self._has_gradients and not self._loop.is_accumulating
        if self._model is not None and (others_go_on or must_average):
            mean = table[trained, Column.LOSS].sum() / max(trained.sum(), 1)
            return self._loop.result(ddp.zero_loss(self._model, self._device), shown=mean)
        if (blocks := blocks_of(self._loop.trainer.strategy.model)) and blocks.needs.is_available(blocks, warn=False):
            blocks.reset()  # a backward would have sharded them again
        return self._loop.result()

    def _start_backward(self, gradient: Tensor, scale: Tensor | None) -> Tensor:
        self._watch.mark(Moment.BACKWARD)
        ddp.after_own_backward(lambda: self._watch.mark(Moment.BACKWARD_END))
        return gradient if scale is None else gradient * scale.to(gradient)

    def _backward(self, proceed: Proceed, loss: Tensor, *args: Any, **kwargs: Any) -> Any:
        if self._values.in_step:
            self._losses.append(_scalar(loss))
            return proceed(loss, *args, **kwargs)
        output = proceed(loss, *args, **kwargs)
        self._watch.mark(Moment.REDUCED)
        return output

    # Manual optimization

    def _run_manual(self, proceed: Proceed, *args: Any, **kwargs: Any) -> Any:
        output = self._forward(proceed, *args, **kwargs)
        loss = None
        if self._losses:
            losses = torch.stack([each.to(self._device) for each in self._losses])
            loss, self.first_bad_loss = losses.sum(), losses.isfinite().cumprod(0).sum()
        self._make_tally(Part.TRAINED, FULL, loss)
        self._end_step()
        return output

    # Both

    def _forward(self, step: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        self._watch.mark(Moment.FORWARD)
        self._losses, self._values.in_step = [], True
        try:
            return step(*args, **kwargs)
        finally:
            self._values.in_step = False
            self._watch.mark(Moment.FORWARD_END)

    def _make_tally(self, part: Part, weight: int, loss: Tensor | None) -> Tally:
        values = self._values
        flags = part, self.feed.is_last, self._loop.has_sigterm, values.has_new_names, self._seen is not None
        scalars = self._no_loss if loss is None else _scalar(loss), *values.cells()
        self._tally = Tally("the training step", self._device, (*flags, weight, *self._watch.timings()), scalars)
        return self._tally

    def _end_step(self) -> None:
        """Act on the tally. Every rank makes the same collectives here, and in an ordinary step none."""
        if self._tally is None:
            return
        table, self._tally = self._tally.read(), None
        some_absent, some_end, sigterm, new_names, own_collectives = table[:, Column.FLAGS].max(0).tolist()
        if own_collectives:
            self._policy.lockstep = next(filter(None, exchange("the step's own collectives", self._seen)))
            self._seen = None
            self.feed.fit_length()
        if not some_absent:
            self._has_gradients, self._policy.suspicion = True, None
        elif self._policy.lockstep is None:
            self._after_absences(table[:, Column.PART] == Part.TRAINED)
        if sigterm:
            self._loop.take_sigterm()
        self._values.end_step(table[:, Column.VALUES], table[:, Column.WEIGHT], new_names)
        self.feed.end_step(table[:, Column.IS_LAST] if some_end else ())
        self.on_tally(table)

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
