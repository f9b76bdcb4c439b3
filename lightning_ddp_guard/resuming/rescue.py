"""The rescue checkpoint. A rank writes it on a thread of its own, while its main thread is held or blocked."""

import contextlib
import math
import os
import socket
from typing import TYPE_CHECKING, Any

from lightning_ddp_guard._deadlines import TIMING, now, polling, within
from lightning_ddp_guard._errors import tolerating
from lightning_ddp_guard.compat.features import Feature
from lightning_ddp_guard.compat.lightning import checkpoint
from lightning_ddp_guard.compat.torch import streams
from lightning_ddp_guard.compat.torch.devices import Blocked, DeviceWatch, on_host
from lightning_ddp_guard.compat.torch.sharding import blocks_of
from lightning_ddp_guard.compat.torch.weights import first_unsound
from lightning_ddp_guard.loop import LoopPosition, Order, Scope, Span, Subscriber, points_of
from lightning_ddp_guard.monitor.guard import Guard
from lightning_ddp_guard.records import Stage
from lightning_ddp_guard.reporting import remote
from lightning_ddp_guard.reporting.folder import RESCUE_FILE, replacing
from lightning_ddp_guard.reporting.publishing import shown
from lightning_ddp_guard.resuming.resumer import Resumer
from lightning_ddp_guard.resuming.swapped_weights import SwappedWeights
from lightning_ddp_guard.syncing.exchange import exchange

if TYPE_CHECKING:
    import lightning.pytorch as pl


class Rescue(Subscriber):
    """Saves the training state of a halted ``fit`` from one rank.

    The watchdog calls ``is_wanted``, and a thread of the shutdown ``save``, which may take ``limit`` seconds.
    """

    order = Order.RESUMING

    def __init__(self, trainer: "pl.Trainer", report_dir: str, limit: float) -> None:
        self._trainer, self._report_dir, self._limit = trainer, report_dir, limit
        self._followed: tuple[Guard, LoopPosition] | None = None
        self._resumer: Resumer | None = None
        self._swapped: SwappedWeights | None = None  # during the validation after a training batch

    def follow(self, guard: Guard, scope: Scope, resumer: Resumer | None) -> None:
        """As soon as the guard has started."""
        self._followed, self._resumer = (guard, scope.position), resumer
        scope.subscribe(self)
        scope.callback(setattr, self, "_followed", None)

    def evaluating(self, owner: Any) -> Span:
        if self._followed and self._followed[1].stage is Stage.TRAIN:
            with tolerating(RuntimeError, when="sampling the weights"):
                self._swapped = SwappedWeights(self._trainer)
        yield None
        self._swapped = None  # not after an error, which a rescue may follow

    def starting_pass(self) -> Span:
        yield None
        if self._swapped is not None:
            self._swapped.batches_begin()

    def is_wanted(self) -> bool:
        return bool(self._trainer.global_step > 0)

    def save(self, run: str) -> str:
        deadline = now() + 0.9 * self._limit  # so that there is time to say where the local copy is
        twin = remote.local_twin(self._report_dir)
        state, local = self._resumable_state(), os.path.join(twin, run, RESCUE_FILE)
        self._write(state, local)
        self._list(state, local)
        if not remote.is_url(self._report_dir):
            return self._end(f"Training state saved: {shown(local)}")
        url = os.path.join(self._report_dir, run, RESCUE_FILE)
        if failure := self._upload(local, url, deadline - now()):
            where = f"{shown(local)} on {socket.gethostname()}"
            return self._end(f"Training state saved: {where}. It did not reach {url}: {failure}.")
        self._list(state, url)
        if self._speaks_for_node():
            remote.discard(local, twin)
        return self._end(f"Training state saved: {url}")

    def _resumable_state(self) -> dict[str, Any]:
        assert self._followed is not None
        trainer, (guard, position) = self._trainer, self._followed
        # The job is halted: a step that is under way may finish, and no other can begin.
        if not any(guard.counts.can_rescue for _ in polling(TIMING.optimizer_step)):
            raise RuntimeError(f"rank {trainer.global_rank} is in the middle of an optimizer step")
        if self._resumer is not None and self._resumer.is_restoring:
            raise RuntimeError(f"the run had not got beyond {trainer.ckpt_path}")
        streams.use_in_thread(trainer.strategy.root_device)
        try:
            device = DeviceWatch(trainer.strategy.root_device, guard.has_busy_device)
            device.await_idle()
            state = self._state(device)
        except Blocked as error:
            raise RuntimeError(f"rank {trainer.global_rank} was the best placed to write one, but {error}") from None
        if position.owes_validation:
            checkpoint.resume_before_validation(state)
        else:
            checkpoint.resume_before_batch(state, position.in_new_epoch)
        return state

    def _state(self, device: DeviceWatch) -> dict[str, Any]:
        """With its tensors on the host."""
        if self._swapped is not None:
            self._swapped.restore()
        state = checkpoint.dump(self._trainer)
        # The main thread may yet reach backward, and enqueue an all_reduce in front of the copies.
        moved: dict[str, Any] = within(math.inf, lambda: on_host(state), meanwhile=device.count_in_flight)
        weights = checkpoint.trained_weights(moved)
        names = (name for name, _ in self._trainer.lightning_module.named_parameters())
        _refuse(first_unsound({name: weights[name] for name in names if name in weights}))
        return moved

    def _write(self, state: dict[str, Any], path: str) -> None:
        with replacing(path) as scratch:
            checkpoint.write(self._trainer, state, scratch)

    def _upload(self, local: str, url: str, seconds: float) -> str:
        """What went wrong, if anything."""
        try:
            if self._speaks_for_node():
                remote.upload(local, url, seconds)
        except OSError as error:
            return str(error)[:200]
        return ""

    def _list(self, state: dict[str, Any], path: str) -> None:
        if self._resumer is not None and self._speaks_for_node():
            self._resumer.list_checkpoint(state, path)

    def _speaks_for_node(self) -> bool:
        return True

    def _end(self, outcome: str) -> str:
        return outcome


class JointRescue(Rescue):
    """For the sharded strategies: all ranks write the strategy's own checkpoint, as ``save_checkpoint`` would."""

    _last_saved: object = None

    def writing_checkpoint(self, checkpoint: dict[str, Any], path: Any) -> Span:
        yield None
        if Guard.current():  # and not the rescue's own thread
            self._last_saved = path

    def last_checkpoint(self) -> str:
        last = self._last_saved or self._trainer.ckpt_path
        return f"The last checkpoint is {last}" if last else "This run has saved no checkpoint."

    def _state(self, device: DeviceWatch) -> dict[str, Any]:
        if blocks := blocks_of(self._trainer.strategy.model):
            blocks.reset()  # the main thread may be held in the middle of a forward
        if self._swapped is not None:
            self._swapped.restore()
        _refuse(self._first_of_all(first_unsound(dict(self._trainer.lightning_module.named_parameters()))))
        return checkpoint.dump(self._trainer)

    def _write(self, state: dict[str, Any], path: str) -> None:
        strategy = self._trainer.strategy
        os.makedirs(os.path.dirname(path), exist_ok=True)
        strategy.save_checkpoint(state, unfinished := f"{path}.partial")
        strategy.barrier()
        if strategy.local_rank == 0:  # type: ignore[attr-defined]
            with contextlib.suppress(FileNotFoundError):  # no error: another node shares the disk, or wrote alone
                os.rename(unfinished, path)
        strategy.barrier()

    def _upload(self, local: str, url: str, seconds: float) -> str:
        return self._first_of_all(super()._upload(local, url, seconds)) or ""

    def _speaks_for_node(self) -> bool:
        return bool(self._trainer.local_rank == 0)

    def _end(self, outcome: str) -> str:
        """The first rank to return speaks for all, and the job then ends."""
        self._trainer.strategy.barrier()
        return outcome

    def _first_of_all(self, mine: str | None) -> str | None:
        return next(filter(None, exchange("the rescue", mine)), None)


RESCUE = Feature("no rescue checkpoint is written", (*points_of(JointRescue), *checkpoint.DUMPING))


def _refuse(unsound: str | None) -> None:
    if unsound is not None:
        raise RuntimeError(f"the parameter {unsound} is already NaN or infinite")
