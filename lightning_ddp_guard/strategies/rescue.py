"""The rescue checkpoint, written aside while the rank's main thread is held or blocked."""

import time
from typing import TYPE_CHECKING

import torch

from lightning_ddp_guard.compat.lightning import checkpoint

if TYPE_CHECKING:
    from lightning.pytorch import Trainer

    from lightning_ddp_guard.strategies.tracker import Tracker

_STEP_S = 5.0


class Rescue:
    tracker: "Tracker"

    def __init__(self, trainer: "Trainer") -> None:
        self._trainer = trainer

    def is_wanted(self) -> bool:
        return self._trainer.global_step > 0

    def save(self, path: str) -> None:
        trainer, tracker = self._trainer, self.tracker
        # The job is halted: a step that is under way may finish, and no other can begin.
        deadline = time.monotonic() + _STEP_S
        while not tracker.is_between_steps:
            if time.monotonic() > deadline:
                raise RuntimeError(f"rank {trainer.global_rank} is in the middle of an optimizer step")
            time.sleep(0.01)
        if trainer.strategy.root_device.type == "cuda":
            torch.cuda.set_device(trainer.strategy.root_device)  # it is set per thread
        if tracker.in_validation_epoch:
            checkpoint.restore_trained_weights(trainer)
        state = checkpoint.dump(trainer)
        if tracker.owes_validation:
            checkpoint.resume_before_validation(state)
        else:
            checkpoint.resume_before_batch(state, tracker.in_new_epoch)
        checkpoint.write(trainer, state, path)
