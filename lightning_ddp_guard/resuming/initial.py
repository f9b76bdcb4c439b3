"""The way back from a checkpoint that turns out, after Lightning has loaded it, to be another run's."""

import copy
from typing import TYPE_CHECKING, Any

import torch.distributed as dist

from lightning_ddp_guard.compat.lightning.hooks import overrides
from lightning_ddp_guard.compat.torch.weights import WeightCopy, own_tensors

if TYPE_CHECKING:
    import lightning.pytorch as pl


class InitialState:
    """Under DDP: what loading replaces, as it was before. Make it before the load, and ``add_training_state`` after."""

    def __init__(self, trainer: "pl.Trainer") -> None:
        self._trainer, self._weights = trainer, WeightCopy(trainer.lightning_module)
        self._states: list[tuple[Any, dict[str, Any]]] = []
        self._add(*trainer.callbacks, *filter(None, [trainer.datamodule]))  # type: ignore[attr-defined]

    def add_training_state(self) -> None:
        """Once the optimizers are made."""
        trainer = self._trainer
        schedulers = [config.scheduler for config in trainer.lr_scheduler_configs]
        self._add(*trainer.optimizers, *schedulers, trainer.precision_plugin, trainer.fit_loop)

    def obstacle(self, *, has_fit_started: bool) -> str:
        """Who may have kept something of the checkpoint that cannot be taken back, or nothing."""
        trainer = self._trainer
        hooks = ("on_load_checkpoint", "on_fit_start") if has_fit_started else ("on_load_checkpoint",)
        for owner in (trainer.lightning_module, *trainer.callbacks):  # type: ignore[attr-defined]
            is_summary = "ModelSummary" in (cls.__name__ for cls in type(owner).__mro__)
            if hook := next((hook for hook in hooks if overrides(owner, hook) and not is_summary), None):
                return f"{type(owner).__name__}.{hook}"
        blank = (owner for owner, state in self._states if not state and owner.state_dict())
        return next((f"{type(owner).__name__}.load_state_dict" for owner in blank), "")

    def put_back(self) -> None:
        """A collective: the ranks may have begun with different weights, and DDP gave them those of rank 0."""
        self._weights.put_back()
        for tensor in own_tensors(self._trainer.lightning_module).values():
            dist.broadcast(tensor, src=0)
        for owner, state in self._states:
            if state:
                owner.load_state_dict(copy.deepcopy(state))

    def _add(self, *owners: Any) -> None:
        self._states += [(owner, copy.deepcopy(owner.state_dict())) for owner in owners]
