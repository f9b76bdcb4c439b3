"""``resume=True`` in one ``fit``: which checkpoint it loads, what its checkpoints hold, and the index of them."""

import inspect
import os
import secrets
import sys
import threading
import traceback
from types import CodeType
from typing import TYPE_CHECKING, Any

from torch import Tensor

from lightning_ddp_guard._deadlines import TIMING, polling
from lightning_ddp_guard._errors import tolerating, warn_user
from lightning_ddp_guard.compat.features import Feature
from lightning_ddp_guard.compat.lightning import checkpoint as private
from lightning_ddp_guard.compat.lightning.strategy import StrategyKind, kind_of
from lightning_ddp_guard.compat.lightning.trees import lightning_module
from lightning_ddp_guard.compat.torch import streams
from lightning_ddp_guard.compat.torch.devices import on_host
from lightning_ddp_guard.compat.torch.reducer import GradientOrder
from lightning_ddp_guard.compat.torch.weights import first_unsound
from lightning_ddp_guard.loop import Instead, Order, Proceed, Scope, Span, Subscriber, points_of
from lightning_ddp_guard.loop.position import MOVING
from lightning_ddp_guard.loop.snapshots import torch_seed
from lightning_ddp_guard.monitor.guard import Guard
from lightning_ddp_guard.records import group_by, name_ranks
from lightning_ddp_guard.reporting import remote
from lightning_ddp_guard.reporting.terminal import say
from lightning_ddp_guard.resuming import files, job
from lightning_ddp_guard.resuming.finding import CheckpointFinder
from lightning_ddp_guard.resuming.index import CheckpointIndex, IndexEntry, ListedCheckpoint
from lightning_ddp_guard.resuming.points import ResumePoint, ResumePointRecorder
from lightning_ddp_guard.resuming.restoring import AlreadyValidated, Restorer, ResumeTarget
from lightning_ddp_guard.resuming.saved import ResumeState, target_in_stock, target_of
from lightning_ddp_guard.syncing.exchange import exchange

if TYPE_CHECKING:
    import lightning.pytorch as pl


class Resumer(Subscriber):
    """Chooses the checkpoint of one ``fit``, restores it, and adds to those that are saved what a resume needs.

    ``root`` is the function that entered Lightning. ``finds`` says whether the checkpoint is the guard's to choose, as
    it is unless the user has named one. Once the job is halted, other threads may make a checkpoint and list it, and
    call ``leave_states``.
    """

    order = Order.RESUMING

    def __init__(
        self, guard: Guard, scope: Scope, report_dir: str, root: CodeType, *, finds: bool, earlier_fits: int
    ) -> None:
        trainer = scope.trainer
        self._guard, self._trainer, self._report_dir, self._finds = guard, trainer, report_dir, finds
        self._position, self._root = scope.position, root
        self._thread, self._is_sharded = threading.get_ident(), kind_of(type(trainer.strategy)) is not StrategyKind.DDP
        mine = job.describe(trainer, earlier_fits), secrets.token_hex(4)
        traits, self._attempt = exchange("the job", mine if trainer.is_global_zero else None)[0] or mine
        self._index, self._entry = (
            CheckpointIndex(report_dir, job.digest(sorted(traits.items()))),
            IndexEntry(guard.run, traits),
        )
        self._recorder, self._order = ResumePointRecorder(trainer, scope.position), GradientOrder(None)
        self._saved: ResumeState | None = None  # of the loaded checkpoint
        self._target: ResumeTarget | None = None
        self._differences: list[str] = []  # from an unbroken run
        self._alike: list[str] = []
        self.got_signal = self._has_loaded = self._has_warned = False
        self._outer_error = sys.exc_info()[1]  # `fit` may itself be a retry
        scope.subscribe(self, self._recorder)

    @property
    def is_restoring(self) -> bool:
        """The loop's counters are not yet those of the weights."""
        return self._target is not None and self._recorder.is_paused

    def finish(self) -> None:
        """``fit`` has returned, so the job's next run starts afresh."""
        if self._trainer.local_rank == 0 and not self._is_preempted():
            try:
                self._index.remove()
            except OSError as error:
                warn_user(f"ddp-guard: the next run may take this one for unfinished: {self._report_dir}: {error}")

    def _is_preempted(self) -> bool:
        """A signal's handler may end ``fit`` through ``should_stop``, as early stopping does. That is no finish."""
        return self.got_signal and bool(self._trainer.should_stop)

    def list_checkpoint(self, checkpoint: dict[str, Any], path: str) -> None:
        saved = ResumeState.of(checkpoint)
        if saved is None or not saved.is_sound:
            return
        path, sizes = path if remote.is_url(path) else os.path.abspath(path), {}
        if self._is_sharded:
            with tolerating(OSError, when="listing a checkpoint's files"):
                sizes = files.sizes_in(path)
        self._entry.entries.append(ListedCheckpoint(path, saved.token, saved.progress, sizes))
        self._write_entry()

    def leave_states(self) -> None:
        """For a checkpoint that holds only its writer's: this rank's own, at its last few resume points.

        A resume point's buffers may lie behind a collective that never ends. So what is ready is written first, and
        again whenever the device gets further.
        """
        with tolerating(Exception, when="leaving this rank's states"):
            points = self._recorder.recent()
            while True:
                pending = {moment: point.buffers for moment, point in points.items() if not point.buffers.is_ready}
                states = {moment: self._on_host(point, moment not in pending) for moment, point in points.items()}
                self._index.write_states(f"{self._attempt}-{self._trainer.global_rank}", states)
                if not pending:
                    return
                next(copy.made for copy in pending.values() if copy.made).synchronize()

    def _on_host(self, point: ResumePoint, with_buffers: bool) -> dict[str, Any]:
        with streams.side_stream(self._trainer.strategy.root_device):
            state, flat = on_host((point.own_state(), point.buffers.flat if with_buffers else []))
        return {**state, "buffers": self._recorder.buffers.by_name(flat)}

    def _write_entry(self) -> None:
        try:
            self._index.write_entry(f"{self._attempt}-{self._trainer.global_rank}", self._entry)
        except OSError as error:
            if not self._has_warned:
                say(f"ddp-guard: warning: resume=True cannot list checkpoints in {self._report_dir}: {error}.")
            self._has_warned = True

    # Loading

    def loading_checkpoint(self, path: Any) -> Span:
        if self._has_loaded:  # a callback that tunes the learning rate restores a checkpoint of its own
            yield None
            return
        self._has_loaded, trainer = True, self._trainer
        if self._finds:
            finder = CheckpointFinder(self._guard, trainer, self._index, self._entry.traits, self._report_dir)
            path = finder.path_to_resume(path)
        if trainer.is_global_zero:
            self._write_entry()
        yield Instead(path)
        if checkpoint := private.loaded_checkpoint(trainer):
            self._aim_at(checkpoint)

    def _aim_at(self, checkpoint: dict[str, Any]) -> None:
        trainer = self._trainer
        self._saved = saved = ResumeState.of(checkpoint)
        if saved is None:
            self._target = target_in_stock(checkpoint, trainer.accumulate_grad_batches)
            self._differences = ["the random generators, which a checkpoint holds only with resume=True"]
            return
        index, name = CheckpointIndex(self._report_dir, saved.job), f"{saved.attempt}-{trainer.global_rank}"
        self._target, lost = target_of(saved, trainer.global_rank, trainer.world_size, lambda: index.read_states(name))
        self._differences += lost
        if trainer.world_size != saved.world_size:
            sizes = f"there are {trainer.world_size} ranks, and were {saved.world_size}"
            self._differences.append(f"the batches and the random generators, since {sizes}")
        checkpoint.setdefault("callbacks", {}).update(saved.callbacks)
        private.take_loader_states(checkpoint)

    def fitting(self) -> Span:
        trainer = self._trainer
        if self._position.hook:  # the same callback
            yield None
            return
        self._order = GradientOrder(trainer.strategy.model)
        try:
            if self._saved is not None:
                self._order.replay(self._saved.gradient_order)
                trainer.should_stop |= self._saved.should_stop and self._finds
            if self._target is None:
                self._recorder.is_paused = False
                if trainer.ckpt_path:
                    self._tell_differences("")
                yield None
            else:
                restorer = Restorer(trainer, self._recorder, self._target, self._tell_differences)
                with restorer.scope:
                    restorer.begin()
                    yield None
        finally:
            self._order.stop()

    def starting_training(self) -> Span:
        """Check whether all ranks start with the same states. If so, a dead rank's can be taken from a survivor."""
        if not self._position.hook:
            random = self._recorder.generators.take(())
            mine = job.digest(torch_seed(random)), job.digest(self._recorder.loader_states())
            seeds, loaders = (len(set(column)) == 1 for column in zip(*exchange("the seeds", mine), strict=True))
            self._alike = ["generators", "epoch"] * seeds + ["loaders"] * loaders
        yield None

    def _tell_differences(self, of_data: str) -> None:
        everyone = exchange("what the resume could not restore", [*self._differences, of_data])
        told = [(rank, text) for rank, texts in enumerate(everyone) for text in texts if text]
        alike = group_by(told, lambda each: each[1]).items()
        texts = [text.replace("{}", name_ranks(rank for rank, _ in ranks)) for text, ranks in alike]
        if texts and self._trainer.is_global_zero:
            say(f"ddp-guard: this may differ from an unbroken run: {'; '.join(texts)}.")

    # Saving

    def dump_checkpoint(self, proceed: Proceed) -> dict[str, Any]:
        checkpoint: dict[str, Any] = proceed()
        trainer, is_rescue = self._trainer, threading.get_ident() != self._thread
        # Otherwise the ranks may be at different places, or only this one here, and an exchange could hang.
        in_step = not is_rescue and sys.exc_info()[1] is self._outer_error and _is_saved_by_all(trainer, self._root)
        point = self._recorder.for_checkpoint((self._position.hook or "a loop") if in_step else "")
        if point is None or "optimizer_states" not in checkpoint:  # weights alone resume nothing
            return checkpoint
        ranks, is_sound = {trainer.global_rank: point.own_state()}, True
        if not is_rescue:
            is_sound = first_unsound(dict(trainer.lightning_module.named_parameters())) is None
        if in_step:
            everyone = exchange("the ranks' generators", (point.own_state(), is_sound))
            ranks = {rank: state for rank, (state, _) in enumerate(everyone)}
            is_sound = all(theirs for _, theirs in everyone)
        elif not is_rescue:
            self.leave_states()
        metrics = private.callback_metrics(trainer)
        is_behind = not in_step or point.counts.batches < self._position.batches_begun
        ResumeState(
            job=self._index.job,
            attempt=self._attempt,
            token=files.TOKEN_PREFIX + job.digest((self._attempt, point.counts, int(point.phase))),
            counts=point.counts._asdict(),
            phase=int(point.phase),
            moment=point.moment,
            world_size=trainer.world_size,
            writer=trainer.global_rank,
            ranks=ranks,
            alike=self._alike,
            buffers=self._recorder.buffers.by_name(point.buffers.flat) if is_behind else {},
            callbacks=point.callbacks if is_behind else {},
            metrics={name: value for name, value in metrics.items() if type(value) is Tensor and value.numel() == 1},
            gradient_order=self._order.names,
            should_stop=bool(trainer.should_stop) and not self._is_preempted(),
            is_sound=is_sound,
        ).put_into(checkpoint)
        return checkpoint

    def writing_checkpoint(self, checkpoint: dict[str, Any], path: Any) -> Span:
        """A file is listed first, since the process may not outlive the write. A folder's files are known after."""
        lists = self._trainer.is_global_zero and threading.get_ident() == self._thread
        listed = dict(checkpoint)  # the strategies take it apart
        if lists and not self._is_sharded:
            self.list_checkpoint(listed, str(path))
        yield None
        if lists and self._is_sharded:
            self.list_checkpoint(listed, str(path))

    def on_halt(self) -> None:
        """A step that is under way may yet finish."""
        for _ in polling(TIMING.tidy / 2):
            if self._guard.counts.can_rescue:
                break
        streams.use_in_thread(self._trainer.strategy.root_device)
        self.leave_states()


RESUMING = Feature(
    "resume=True does nothing",
    (
        *points_of(Resumer, ResumePointRecorder, Restorer, AlreadyValidated),
        *(*MOVING, *private.LOADING, "Trainer.fit_loop.epoch_loop.update_lr_schedulers"),
    ),
)


def _is_saved_by_all(trainer: "pl.Trainer", root: CodeType) -> bool:
    """Whether the caller is within ``Trainer.save_checkpoint``, which every rank must call, and in no signal handler.

    A handler is known by its argument: the frame that it has interrupted.
    """
    is_saving, saving = False, inspect.unwrap(lightning_module(trainer, "trainer").Trainer.save_checkpoint).__code__
    for frame, _ in traceback.walk_stack(sys._getframe(1)):
        if frame.f_code is root:
            break  # a look at the locals of the user's outer frames would keep them alive
        arguments = [frame.f_locals.get(name) for name in frame.f_code.co_varnames[: frame.f_code.co_argcount]]
        if frame.f_back is not None and any(each is frame.f_back for each in arguments):
            return False
        is_saving |= frame.f_code is saving and any(each is trainer for each in arguments)
    return is_saving
