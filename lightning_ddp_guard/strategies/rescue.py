"""The rescue checkpoint. A rank writes it on a thread of its own, while its main thread is held or blocked."""

import contextlib
import math
import os
from typing import Any

import torch

from lightning_ddp_guard._deadlines import TIMING, polling, within
from lightning_ddp_guard.compat.lightning import checkpoint
from lightning_ddp_guard.compat.torch.devices import Blocked, DeviceWatch, on_host
from lightning_ddp_guard.compat.torch.sharding import blocks_of
from lightning_ddp_guard.strategies.tracker import Tracker


class Rescue:
    """The watchdog calls ``is_wanted``, and a thread of the shutdown ``save``."""

    def __init__(self, trainer: Any) -> None:
        self.tracker: Tracker | None = None  # set as soon as the guard has started
        self._trainer = trainer

    def is_wanted(self) -> bool:
        return bool(self._trainer.global_step > 0)

    def save(self, path: str) -> None:
        checkpoint.write(self._trainer, self._resumable_state(), path)

    def _resumable_state(self) -> dict[str, Any]:
        trainer, tracker = self._trainer, self.tracker
        # The job is halted: a step that is under way may finish, and no other can begin.
        if tracker is None or not any(tracker.is_between_steps for _ in polling(TIMING.optimizer_step)):
            raise RuntimeError(f"rank {trainer.global_rank} is in the middle of an optimizer step")
        if trainer.strategy.root_device.type == "cuda":
            torch.cuda.set_device(trainer.strategy.root_device)  # it is set per thread
        try:
            state = self._state(tracker)
        except Blocked as error:
            raise RuntimeError(f"rank {trainer.global_rank} was the best placed to write one, but {error}") from None
        if tracker.owes_validation:
            checkpoint.resume_before_validation(state)
        else:
            checkpoint.resume_before_batch(state, tracker.in_new_epoch)
        return state

    def _state(self, tracker: Tracker) -> dict[str, Any]:
        """With its tensors on the host."""
        device = DeviceWatch(self._trainer.strategy.root_device)
        device.await_idle()
        if tracker.in_validation_epoch:
            checkpoint.restore_trained_weights(self._trainer)
        state = checkpoint.dump(self._trainer)
        # The main thread may yet reach backward, and enqueue an all_reduce in front of the copies.
        moved: dict[str, Any] = within(math.inf, lambda: on_host(state), meanwhile=device.check_collectives)
        return moved


class JointRescue(Rescue):
    """For the sharded strategies: all ranks write the strategy's own checkpoint, as ``save_checkpoint`` would."""

    def last_checkpoint(self) -> str:
        last = (self.tracker and self.tracker.last_checkpoint) or self._trainer.ckpt_path
        return f"The last checkpoint is {last}" if last else "This run has saved no checkpoint."

    def save(self, path: str) -> None:
        strategy, state = self._trainer.strategy, self._resumable_state()
        os.makedirs(os.path.dirname(path), exist_ok=True)
        strategy.save_checkpoint(state, unfinished := f"{path}.partial")
        strategy.barrier()
        if strategy.local_rank == 0:
            with contextlib.suppress(FileNotFoundError):  # no error: another node shares the disk, or wrote alone
                os.rename(unfinished, path)
        strategy.barrier()

    def _state(self, tracker: Tracker) -> dict[str, Any]:
        DeviceWatch(self._trainer.strategy.root_device).await_idle()
        if blocks := blocks_of(self._trainer.strategy.model):
            blocks.reset()  # the main thread may be held in the middle of a forward
        return checkpoint.dump(self._trainer)
