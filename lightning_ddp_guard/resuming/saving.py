"""What ``resume=True`` does whenever a checkpoint is saved: it adds the resume point, and lists it in the index."""

import contextlib
import inspect
import os
import sys
import threading
import traceback
from types import CodeType
from typing import TYPE_CHECKING, Any

from torch import Tensor

from lightning_ddp_guard._errors import tolerating
from lightning_ddp_guard.compat.lightning import checkpoint as private
from lightning_ddp_guard.compat.lightning.strategy import StrategyKind, kind_of
from lightning_ddp_guard.compat.lightning.trees import lightning_module
from lightning_ddp_guard.compat.torch import pruning, streams
from lightning_ddp_guard.compat.torch.devices import on_host
from lightning_ddp_guard.compat.torch.reducer import GradientOrder
from lightning_ddp_guard.compat.torch.weights import first_unsound
from lightning_ddp_guard.loop import Order, Proceed, Scope, Span, Subscriber
from lightning_ddp_guard.loop.snapshots import torch_seed
from lightning_ddp_guard.reporting import remote
from lightning_ddp_guard.reporting.terminal import say
from lightning_ddp_guard.resuming import files, job, loaders
from lightning_ddp_guard.resuming.index import CheckpointIndex, IndexEntry, ListedCheckpoint
from lightning_ddp_guard.resuming.points import ResumePoint, ResumePointRecorder
from lightning_ddp_guard.resuming.rows import LoggerRows
from lightning_ddp_guard.resuming.saved import ResumeState
from lightning_ddp_guard.resuming.stock_callbacks import LearningRateSearches
from lightning_ddp_guard.syncing.exchange import exchange

if TYPE_CHECKING:
    import lightning.pytorch as pl


class Saver(Subscriber):
    """Keeps one attempt's entry in the index. ``root`` is the function that entered Lightning.

    Once the job is halted, other threads may make a checkpoint and list it, and call ``leave_states``.
    """

    order = Order.RESUMING

    def __init__(self, scope: Scope, index: CheckpointIndex, entry: IndexEntry, root: CodeType) -> None:
        trainer = scope.trainer
        self.index, self.entry = index, entry
        self.earlier: list[IndexEntry] = []  # the attempts that this one goes on from
        self.got_signal = False
        self.recorder = ResumePointRecorder(trainer, scope.position)
        self.rows = LoggerRows(trainer, self.recorder, index, entry.attempt)
        self.searches, self.gradient_order = LearningRateSearches(trainer, self.recorder), GradientOrder(None)
        self._trainer, self._position, self._root = trainer, scope.position, root
        self._thread, self._is_sharded = threading.get_ident(), kind_of(type(trainer.strategy)) is not StrategyKind.DDP
        self._alike: list[str] = []
        self._overtaken: set[str] = set()
        self._has_warned = False
        self._outer_error = sys.exc_info()[1]  # `fit` may itself be a retry

    @property
    def is_cut_by_signal(self) -> bool:
        """A signal's handler may end ``fit`` through ``should_stop``, as early stopping does. That is no finish."""
        return self.got_signal and bool(self._trainer.should_stop)

    @property
    def rescues(self) -> list[ListedCheckpoint]:
        return [rescue for entry in (*self.earlier, self.entry) for rescue in entry.rescues]

    def has_saved_this_step(self) -> bool:
        """Whether a sound checkpoint of the run has the present weights. Only rank 0 knows them all."""
        listed = [each for entry in (*self.earlier, self.entry) for each in entry.entries]
        with tolerating(OSError, when="looking for a checkpoint of this step"):
            present = (each for each in listed if each.progress[0] == self._trainer.global_step)
            return any(files.condition_of(each) is files.Condition.SOUND for each in present)
        return False

    # The index

    def write_entry(self) -> None:
        try:
            self.index.write_entry(self._trainer.global_rank, self.entry)
        except OSError as error:
            if not self._has_warned:
                say(f"ddp-guard: warning: resume=True cannot list checkpoints in {self.index.report_dir}: {error}.")
            self._has_warned = True

    def list_checkpoint(self, checkpoint: dict[str, Any], path: str) -> ListedCheckpoint | None:
        """What was last listed under the same path stays, since the write may not get as far as replacing it."""
        saved = ResumeState.of(checkpoint)
        if saved is None or not saved.is_sound:
            return None
        path, sizes, entries = _absolute(path), {}, self.entry.entries
        if self._is_sharded:
            with tolerating(OSError, when="listing a checkpoint's files"):
                sizes = files.sizes_in(path)
        replaced = [each for each in entries if each.path == path][:-1]
        listed = ListedCheckpoint(path, saved.token, saved.progress, sizes)
        self.entry.entries = [*(each for each in entries if each not in replaced), listed]
        self.write_entry()
        self.rows.upload()
        return listed

    def remove_overtaken_rescues(self, by: ListedCheckpoint) -> None:
        """A rescue on a server is not overtaken by a file on a disk that may go with the machine."""
        behind = [each for each in self.rescues if each.progress <= by.progress and each.token != by.token]
        behind = [each for each in behind if remote.is_url(by.path) or not remote.is_url(each.path)]
        if behind := [each for each in behind if each.token + each.path not in self._overtaken]:
            with tolerating(OSError, when="removing a rescue that has been overtaken"):
                if files.condition_of(by) is files.Condition.SOUND:
                    self._overtaken.update(each.token + each.path for each in behind)
                    files.remove(behind)

    def leave_states(self) -> None:
        """For a checkpoint that holds only its writer's: this rank's own, at its last few resume points.

        A resume point's tensors may lie behind a collective that never ends. So what is ready is written first, and
        again whenever the device gets further.
        """
        with tolerating(Exception, when="leaving this rank's states"):
            points = self.recorder.recent()
            while True:
                pending = {moment: point.reached for moment, point in points.items() if not point.is_ready}
                states = {moment: self._with_buffers(point, moment not in pending) for moment, point in points.items()}
                with streams.side_stream(self.recorder.device):
                    states = on_host(states)
                self.index.write_states(self.entry.attempt, self._trainer.global_rank, states)
                if not pending:
                    return
                next(filter(None, pending.values())).synchronize()

    def _with_buffers(self, point: ResumePoint, is_ready: bool) -> dict[str, Any]:
        state = {**self.recorder.own_state(point), "buffers": self.recorder.buffers.by_name(point.buffers)}
        return state if is_ready else {name: part for name, part in state.items() if name not in ("buffers", "totals")}

    # The events

    def starting_training(self) -> Span:
        """Check whether all ranks start with the same states. If so, a dead rank's can be taken from a survivor."""
        if not self._position.hook:
            random = self.recorder.generators.take(())
            mine = job.digest(torch_seed(random)), job.digest(loaders.states_of(self._position.loaders))
            seeds, states = (len(set(column)) == 1 for column in zip(*exchange("the seeds", mine), strict=True))
            self._alike = ["generators", "epoch"] * seeds + ["loaders", "place"] * states
        yield None

    def dump_checkpoint(self, proceed: Proceed) -> dict[str, Any]:
        checkpoint: dict[str, Any] = proceed()
        trainer, recorder, is_rescue = self._trainer, self.recorder, threading.get_ident() != self._thread
        # Otherwise the ranks may be at different places, or only this one here, and an exchange could hang.
        in_step = not is_rescue and sys.exc_info()[1] is self._outer_error and _is_saved_by_all(trainer, self._root)
        point = recorder.for_checkpoint((self._position.hook or "a loop") if in_step else "")
        if point is None or "optimizer_states" not in checkpoint:  # weights alone resume nothing
            return checkpoint
        ranks, is_sound = {trainer.global_rank: recorder.own_state(point)}, True
        if not is_rescue:
            is_sound = first_unsound(dict(trainer.lightning_module.named_parameters())) is None
        if in_step:
            everyone = exchange("the ranks' generators", (ranks[trainer.global_rank], is_sound))
            ranks = {rank: state for rank, (state, _) in enumerate(everyone)}
            is_sound = all(theirs for _, theirs in everyone)
        elif not is_rescue:
            self.leave_states()
        metrics = private.callback_metrics(trainer)
        repeats_batches = point.counts.batches < self._position.batches_done
        is_behind = not in_step or point.counts.batches < self._position.batches_begun
        ResumeState(
            job=self.index.job,
            attempt=self.entry.attempt,
            token=files.TOKEN_PREFIX + job.digest((self.entry.attempt, point.counts, int(point.phase))),
            counts=point.counts._asdict(),
            phase=int(point.phase),
            moment=point.moment,
            world_size=trainer.world_size,
            writer=trainer.global_rank,
            ranks=ranks,
            alike=self._alike,
            buffers=recorder.buffers.by_name(point.buffers) if is_behind else {},
            callbacks=point.callbacks if is_behind else {},
            callbacks_ahead=sorted(recorder.callbacks.left_out) if repeats_batches else [],
            metrics={name: value for name, value in metrics.items() if type(value) is Tensor and value.numel() == 1},
            gradient_order=self.gradient_order.names,
            masks={} if self._is_sharded else pruning.masks_of(trainer.lightning_module),
            searches=self.searches.found,
            should_stop=bool(trainer.should_stop) and not self.is_cut_by_signal,
            has_stopped=recorder.has_stopped,
            is_sound=is_sound,
        ).put_into(checkpoint)
        return checkpoint

    def writing_checkpoint(self, checkpoint: dict[str, Any], path: Any) -> Span:
        """A file is listed first, since the process may not outlive the write. A folder's files are known after."""
        if not self._trainer.is_global_zero or str(path).endswith(files.PARTIAL):
            yield None
            return
        whole = dict(checkpoint)  # the strategies take it apart
        listed = None if self._is_sharded else self.list_checkpoint(whole, str(path))
        with files.marked_unfinished(str(path)) if self._is_sharded else contextlib.nullcontext():
            yield None
        if self._is_sharded:
            listed = self.list_checkpoint(whole, str(path))
        folders = [getattr(each, "dirpath", None) for each in self._trainer.checkpoint_callbacks]
        if listed and any(each and listed.path.startswith(_absolute(str(each))) for each in folders):
            self.remove_overtaken_rescues(listed)  # a file that the script saves elsewhere may not be meant to last

    def removing_checkpoint(self, path: Any) -> Span:
        yield None
        gone = _absolute(str(path))
        self.entry.entries = [each for each in self.entry.entries if each.path != gone]


def _absolute(path: str) -> str:
    return path if remote.is_url(path) else os.path.abspath(path)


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
