"""Weights that are swapped into the model for a validation, as by ``WeightAveraging`` or an EMA callback.

A rescue must not take them for the trained ones. So a few weights are sampled before the hooks that start a validation,
and again after them. If those hooks changed the model, the rescue calls the hooks that would have changed it back.
"""

import functools
from collections.abc import Callable, Iterator
from typing import TYPE_CHECKING

from torch import Tensor

from lightning_ddp_guard._errors import tolerating
from lightning_ddp_guard.compat.lightning.hooks import overrides
from lightning_ddp_guard.compat.torch.weights import Sampler, are_equal

if TYPE_CHECKING:
    import lightning.pytorch as pl

# Innermost first, as Lightning closes them.
_OPENING = ("on_validation_epoch_start", "on_validation_start", "on_validation_model_eval")
_CLOSING = ("on_validation_epoch_end", "on_validation_end", "on_validation_model_train")


class SwappedWeights:
    """Of one validation. The main thread makes it before the first hook, and the rescue's thread calls ``restore``."""

    def __init__(self, trainer: "pl.Trainer") -> None:
        self._trainer = trainer
        self._sampler = Sampler(trainer.lightning_module.parameters())
        self._trained = self._sampler.take()
        self._swapped: list[Tensor] | None = None

    def batches_begin(self) -> None:
        if self._swapped is None:
            self._swapped = self._sampler.take()

    def restore(self) -> None:
        """Give the model its trained weights back, if it has swapped ones. Raises RuntimeError if it cannot."""
        now = self._sampler.take()
        if are_equal(now, self._trained) or (self._swapped is not None and not are_equal(now, self._swapped)):
            return  # a change that came later is meant to last, as pruning is
        for hook in self._closing_hooks():
            with tolerating(Exception, when="calling a hook that may restore the weights"):
                hook()
            if are_equal(self._sampler.take(), self._trained):
                return
        raise RuntimeError("a hook changed the weights for validation, and none would change them back")

    def _closing_hooks(self) -> Iterator[Callable[[], None]]:
        """The closing hooks of those who have an opening hook too. Others, such as ModelCheckpoint, swap nothing."""
        trainer, module = self._trainer, self._trainer.lightning_module
        for owner in (*trainer.callbacks, module):  # type: ignore[attr-defined]
            arguments = () if owner is module else (trainer, module)
            if any(overrides(owner, hook) for hook in _OPENING):
                closing = (getattr(owner, hook) for hook in _CLOSING if overrides(owner, hook))
                yield from (functools.partial(hook, *arguments) for hook in closing)
