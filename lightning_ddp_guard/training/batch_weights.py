"""Weighs batches by the user's ``batch_size_fn``, over the ranks and over gradient accumulation.

The gradient of a mean over all tokens is each batch's gradient times its count, over the sum of the counts. DDP and
FSDP divide by the number of ranks instead, and Lightning by the number of accumulated batches. The sum is known only
at the last of them, so each loss is scaled against a provisional *unit*, and the gradients are corrected once after the
last backward. The counts stay on the device throughout.
"""

import functools
import math
import numbers
import reprlib
from collections.abc import Callable, Mapping
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor

from lightning_ddp_guard.compat.torch import ddp, gradients
from lightning_ddp_guard.loop import LoopPosition, Order, Proceed, Span, Subscriber

if TYPE_CHECKING:
    import lightning.pytorch as pl

BatchSizeFn = Callable[[Any], Any]

_NO_COUNT = -1.0


class BatchWeights(Subscriber):
    """Counts each batch and scales its loss. On one device it is the only subscriber; on several, ``Steps`` uses it."""

    order = Order.TRAINING

    def __init__(self, trainer: "pl.Trainer", position: LoopPosition, batch_size_fn: BatchSizeFn) -> None:
        self.is_empty = False  # the host knows that the last count was zero
        self._trainer, self._position, self._batch_size_fn = trainer, position, batch_size_fn
        self._device = trainer.strategy.root_device
        self._dtype = torch.float32 if self._device.type == "mps" else torch.float64
        self._problem = ""  # with the last count
        self._window: tuple[Tensor, Tensor] | None = None  # the unit and the sum, of the batches accumulated so far

    def training_epoch(self, fetcher: Any) -> Span:
        self.refuse_unless_possible()
        yield None

    def training_step(self, proceed: Proceed, kwargs: Mapping[str, Any]) -> Any:
        count = self.count(kwargs["batch"])
        result = proceed(kwargs)
        if result.closure_loss is None:
            count = torch.zeros_like(count)
        elif self._problem:
            raise self.error({0: self._problem})
        self.apply(result.closure_loss, count[None], 0)
        return result

    def refuse_unless_possible(self) -> None:
        trainer = self._trainer
        obstacles = {
            "the module uses manual optimization": not trainer.lightning_module.automatic_optimization,
            "training_step takes dataloader_iter": self._position.step_fetches,
            "the strategy accumulates the gradients itself": (
                trainer.strategy.handles_gradient_accumulation and trainer.accumulate_grad_batches > 1
            ),
        }
        for obstacle, holds in obstacles.items():
            if holds:
                raise ValueError(
                    f"TrainSyncCheck cannot weigh batches by batch_size_fn, because {obstacle}. Leave the argument "
                    "out, and scale the loss in training_step."
                )

    def count(self, batch: Any) -> Tensor:
        """A scalar on the device. It is negative if there is no count, so that every rank hears of that."""
        self._problem, self.is_empty = "", False
        try:
            count = self._batch_size_fn(batch)
        except Exception as error:
            self._problem, count = f"raised {error!r}", _NO_COUNT
        if isinstance(count, Tensor) and count.numel() == 1 and count.dtype != torch.bool and not count.is_cpu:
            return count.detach().reshape(()).to(self._device, self._dtype)
        number = _number_in(count)
        if not 0 <= number < math.inf:
            self._problem, number = self._problem or f"returned {reprlib.repr(count)}", _NO_COUNT
        self.is_empty = number == 0
        return torch.full((), number, dtype=self._dtype, device=self._device)

    def problem(self, count: float) -> str:
        """What was wrong with this rank's ``count``, as it came back from the device. Empty if nothing was."""
        if 0 <= count < math.inf:
            return ""
        return self._problem or f"returned {count}"

    def error(self, problems: Mapping[int, str]) -> ValueError:
        """``problems`` is by rank."""
        rank, problem = next(iter(problems.items()))
        return ValueError(
            f"The batch_size_fn of TrainSyncCheck {problem} on rank {rank}, in batch {self._position.batches_done} of "
            f"epoch {self._trainer.current_epoch}. It gets the batch that training_step gets, and must return how many "
            "samples or tokens the loss is a mean over: a number that is not negative, or a tensor with one."
        )

    def apply(self, loss: Tensor | None, counts: Tensor, rank: int) -> None:
        """Call it before each backward, and with no ``loss`` where there is none. ``counts`` has every rank's."""
        accumulated = self._trainer.accumulate_grad_batches
        counts = counts.nan_to_num(0, 0, 0).clamp(min=0)
        unit = total = counts.sum()
        if self._window is not None and (self._position.batches_begun - 1) % accumulated:
            earlier_unit, earlier_total = self._window
            unit, total = torch.where(earlier_total > 0, earlier_unit, unit), earlier_total + total
        self._window = (unit, total) if self._position.is_accumulating else None

        if loss is not None and not loss.requires_grad:
            loss = None
        if loss is not None:
            scale = (counts[rank] * len(counts) / unit).nan_to_num(0)
            loss.register_hook(lambda gradient: gradient * scale.to(gradient))  # hooks still get the step's own loss
        if accumulated > 1 and self._window is None:
            correct = functools.partial(self._scale_accumulated, (unit * accumulated / total).nan_to_num(1))
            if loss is None:
                correct()
            else:  # so that on_after_backward and clipping see the gradients of one process
                loss.register_hook(lambda _: ddp.after_reduction(correct))

    def _scale_accumulated(self, factor: Tensor) -> None:
        for group in self._trainer.optimizers[0].param_groups:
            gradients.scale(group["params"], factor)


def _number_in(count: Any) -> float:
    """NaN if it holds none, or several."""
    if hasattr(count, "item") and math.prod(getattr(count, "shape", ())) == 1:
        count = count.item()
    return float(count) if isinstance(count, numbers.Real) and not isinstance(count, bool) else math.nan
