"""Follows Lightning's loops, and tells the guard the rank's stage, hook, epoch and batch.

A callback could not do this: it runs beside the other callbacks and not around them, and sees no fetch of a batch. So
the tracker wraps the functions through which Lightning calls every hook, fetches every batch and runs every loop.
"""

import functools
from collections.abc import Callable
from threading import get_ident
from typing import Any

from lightning_ddp_guard._errors import tolerating
from lightning_ddp_guard._patching import Proceed
from lightning_ddp_guard.compat.lightning import trainer as private
from lightning_ddp_guard.compat.lightning.empty_hooks import EmptyHooks
from lightning_ddp_guard.monitor.guard import UNSET, Guard
from lightning_ddp_guard.records import Stage
from lightning_ddp_guard.resuming.lending import Loan


class Tracker:
    """It works on the guard's main thread. Its wrappers sit on Lightning's classes, so they let any other thread pass.

    The thread that writes a rescue checkpoint reads the public attributes, while the main thread is held.
    """

    def __init__(self, guard: Guard, trainer: Any, can_rescue: bool) -> None:
        self.owes_validation = False  # the training batch is over, and its validation is not
        self.loan: Loan | None = None  # during that validation, if there may be a rescue
        self.last_checkpoint: object = None  # the path of the last one that this call has saved
        self.in_new_epoch = False  # no batch of this epoch has been counted yet
        self._guard, self._trainer, self._counts, self._can_rescue = guard, trainer, guard.counts, can_rescue
        self._stage = Stage.STARTUP
        self._stepping = self._in_training_pass = self._in_evaluation_pass = self._batch_counted = False
        self._empty_hooks = EmptyHooks(trainer)
        private.wrap_hook_calls(guard.patches, trainer, self._call_hook)
        private.wrap_fetching(guard.patches, trainer, self._fetch)
        private.wrap_training_batch(guard.patches, trainer, self._run_training_batch)
        private.wrap_evaluation(guard.patches, trainer, self._run_evaluation)
        self._wrap_save_checkpoint()
        guard.enter(self._stage)

    @property
    def is_between_steps(self) -> bool:
        return self._counts.can_rescue

    def start_teardown(self) -> None:
        self._enter(Stage.TEARDOWN)

    # The wrappers

    def _call_hook(self, wrapped: Proceed, _: object, args: Any, kwargs: Any) -> Any:
        guard = self._guard
        if get_ident() != guard.thread or len(args) < 2:
            return wrapped(*args, **kwargs)
        if args[0] is not self._trainer:  # a Trainer inside one of our hooks: its progress is ours
            guard.note_progress()
            return wrapped(*args, **kwargs)
        if guard.is_halted() and not self._stepping:  # an optimizer step is let finish, for the rescue's sake
            guard.hold()
        hook = args[1]
        if hook in _BEFORE_HOOK:
            _BEFORE_HOOK[hook](self)
        if self._empty_hooks.is_empty(wrapped, hook):
            return None
        outer = guard.hook
        guard.move(self._stage, hook)
        result = wrapped(*args, **kwargs)
        guard.move(self._stage, outer)
        return result

    def _fetch(self, wrapped: Proceed, _: object, args: Any, kwargs: Any) -> Any:
        guard = self._guard
        if get_ident() != guard.thread:
            return wrapped(*args, **kwargs)
        hook = guard.hook
        if wrapped.__name__ == "__next__":
            self._counts.batch = self._counts.batches
        guard.move(Stage.DATA, hook)
        try:
            batch = wrapped(*args, **kwargs)
        except StopIteration:
            if not hook:  # with a hook, the user's step is doing its own fetching
                self._end_evaluation_pass()
            guard.move(self._stage, hook)
            raise
        guard.move(self._stage, hook)
        return batch

    def _run_training_batch(self, wrapped: Proceed, loop: Any, args: Any, kwargs: Any) -> Any:
        if get_ident() != self._guard.thread or loop.trainer is not self._trainer:
            return wrapped(*args, **kwargs)
        if self._counts.epoch != self._trainer.current_epoch:  # a resumed epoch has no on_train_epoch_start
            self._start_training_epoch()
        self._stage, self.in_new_epoch = Stage.TRAIN, False
        self._counts.batch = self._counts.batches = private.training_batches_done(self._trainer)
        self._guard.start_hot_loop()
        self._guard.move(Stage.TRAIN)
        try:
            result = wrapped(*args, **kwargs)
        except StopIteration:
            self._end_training_batch()
            raise
        self._end_training_batch()
        return result

    def _run_evaluation(self, wrapped: Proceed, loop: Any, args: Any, kwargs: Any) -> Any:
        if get_ident() != self._guard.thread or loop.trainer is not self._trainer:
            return wrapped(*args, **kwargs)
        outer, batches = self._stage, self._counts.batches
        self.owes_validation = outer is Stage.TRAIN
        if self.owes_validation and self._can_rescue:
            with tolerating(RuntimeError, when="sampling the weights"):
                self.loan = Loan(self._trainer)
        self._in_evaluation_pass, self._counts.batches = True, 0
        self._enter(_evaluation_stage(self._trainer))
        result = wrapped(*args, **kwargs)
        self._end_evaluation_pass()
        self.owes_validation, self.loan, self._counts.batches = False, None, batches
        self._enter(Stage.OTHER if outer is Stage.STARTUP else outer)
        return result

    def _wrap_save_checkpoint(self) -> None:
        """With a plain function: users keep this method on objects that get pickled, which a wrapt proxy cannot be."""
        guard, save = self._guard, type(self._trainer).save_checkpoint

        @functools.wraps(save)
        def save_checkpoint(*args: Any, **kwargs: Any) -> Any:
            if get_ident() != guard.thread:
                return save(*args, **kwargs)
            if guard.at_gate:  # called from a signal handler, which the other ranks run at other points
                guard.interrupt()
            outer, hook = self._stage, guard.hook
            self._enter(Stage.CHECKPOINT, hook)
            try:
                result = save(*args, **kwargs)
            finally:
                self._stage = outer  # after an error the guard keeps the stage in which it arose
            self.last_checkpoint = args[1] if len(args) > 1 else kwargs.get("filepath")
            guard.enter(outer, hook)
            return result

        guard.patches.set(type(self._trainer), "save_checkpoint", save_checkpoint)

    # What they note

    def _enter(self, stage: Stage, hook: str = "") -> None:
        if stage is not self._stage:
            self._stage = stage
            self._guard.enter(stage, hook)

    def _start_training(self) -> None:
        self._enter(Stage.OTHER)

    def _start_training_epoch(self) -> None:
        self._enter(Stage.TRAIN)
        self._counts.epoch = self._trainer.current_epoch
        self._counts.batches = 0
        self._in_training_pass = self.in_new_epoch = True
        self._end_optimizer_step()

    def _end_training_batch(self) -> None:
        self._counts.batch = UNSET
        self._counts.batches = private.training_batches_done(self._trainer)
        self._end_optimizer_step()
        self._guard.end_hot_loop()
        if private.is_last_training_batch(self._trainer):
            self._end_training_pass()

    def _end_training_pass(self) -> None:
        if self._in_training_pass:
            self._in_training_pass = self.in_new_epoch = False
            self._counts.train_batches = self._counts.batches
            self._counts.train_passes += 1

    def _end_training(self) -> None:
        self._guard.note(should_stop=bool(self._trainer.should_stop))
        self._enter(Stage.OTHER)

    def _start_optimizer_step(self) -> None:
        if not self._stepping and self._stage is Stage.TRAIN:
            self._counts.can_rescue = False
            if self._guard.is_halted():  # a rescue may have begun just before the flag fell
                self._end_optimizer_step()
                self._guard.hold()
            self._stepping = True

    def _end_optimizer_step(self) -> None:
        self._stepping = False
        self._counts.can_rescue = self._can_rescue

    def _start_evaluation_batch(self) -> None:
        if self.loan is not None:
            self.loan.batches_begin()
        self._counts.batch = self._counts.batches
        self._batch_counted = False

    def _end_evaluation_batch(self) -> None:
        if not self._batch_counted:  # the hook comes twice: for the callbacks and for the module
            self._batch_counted = True
            self._counts.batches += 1

    def _end_evaluation_pass(self) -> None:
        if self._in_evaluation_pass:
            self._in_evaluation_pass = False
            self._counts.batch = UNSET
            self._counts.eval_batches = self._counts.batches
            self._counts.eval_passes += 1

    def _end_evaluation_epoch(self) -> None:
        if self.loan is not None:  # this rank may have had no batch
            self.loan.batches_begin()
        self._end_evaluation_pass()


_EVALUATIONS = (Stage.VALIDATION, Stage.TEST, Stage.PREDICT)
_BEFORE_HOOK: dict[str, Callable[[Tracker], None]] = {
    "on_train_start": Tracker._start_training,
    "on_train_epoch_start": Tracker._start_training_epoch,
    "on_after_backward": Tracker._start_optimizer_step,
    "on_before_optimizer_step": Tracker._start_optimizer_step,
    "on_train_batch_end": Tracker._end_optimizer_step,
    "on_train_epoch_end": Tracker._end_training_pass,
    "on_train_end": Tracker._end_training,
    **{f"on_{stage}_batch_start": Tracker._start_evaluation_batch for stage in _EVALUATIONS},
    **{f"on_{stage}_batch_end": Tracker._end_evaluation_batch for stage in _EVALUATIONS},
    **{f"on_{stage}_epoch_end": Tracker._end_evaluation_epoch for stage in _EVALUATIONS},
}


def _evaluation_stage(trainer: Any) -> Stage:
    if trainer.sanity_checking:
        return Stage.SANITY
    if trainer.testing:
        return Stage.TEST
    if trainer.predicting:
        return Stage.PREDICT
    return Stage.VALIDATION
