"""The rescue checkpoint: one rank writes it on a thread of its own, while its main thread is held or blocked."""

import math
from typing import Any

import torch

from lightning_ddp_guard._deadlines import TIMING, polling, within
from lightning_ddp_guard.compat.lightning import checkpoint
from lightning_ddp_guard.compat.lightning.strategy import Kind, kind_of
from lightning_ddp_guard.compat.torch.devices import Blocked, DeviceWatch, on_host
from lightning_ddp_guard.strategies.tracker import Tracker


class Rescue:
    """The watchdog calls ``is_wanted``, and a thread of the shutdown ``save``."""

    def __init__(self, trainer: Any) -> None:
        self.tracker: Tracker | None = None  # set as soon as the guard has started
        self._trainer = trainer

    def is_wanted(self) -> bool:
        return bool(self._trainer.global_step > 0)

    def save(self, path: str) -> None:
        trainer, tracker = self._trainer, self.tracker
        if kind_of(type(trainer.strategy)) is not Kind.DDP:
            last = (tracker and tracker.last_checkpoint) or trainer.ckpt_path
            remedy = f"The last checkpoint is {last}" if last else "This run has saved no checkpoint"
            raise RuntimeError(f"no rank holds the whole training state. {remedy}")
        # The job is halted: a step that is under way may finish, and no other can begin.
        if tracker is None or not any(tracker.is_between_steps for _ in polling(TIMING.optimizer_step)):
            raise RuntimeError(f"rank {trainer.global_rank} is in the middle of an optimizer step")
        if trainer.strategy.root_device.type == "cuda":
            torch.cuda.set_device(trainer.strategy.root_device)  # it is set per thread
        try:
            state = self._state_on_host(tracker)
        except Blocked as error:
            raise RuntimeError(f"rank {trainer.global_rank} was the best placed to write one, but {error}") from None
        if tracker.owes_validation:
            checkpoint.resume_before_validation(state)
        else:
            checkpoint.resume_before_batch(state, tracker.in_new_epoch)
        checkpoint.write(trainer, state, path)

    def _state_on_host(self, tracker: Tracker) -> dict[str, Any]:
        device = DeviceWatch(self._trainer.strategy.root_device)
        device.await_idle()
        if tracker.in_validation_epoch:
            checkpoint.restore_trained_weights(self._trainer)
        state = checkpoint.dump(self._trainer)
        # The main thread may yet reach backward, and enqueue an all_reduce in front of the copies.
        moved: dict[str, Any] = within(math.inf, lambda: on_host(state), meanwhile=device.check_collectives)
        return moved
