"""Follows Lightning's loops, and keeps the rank's stage, hook, epoch and batch in its journal."""

from collections.abc import Callable
from threading import get_ident
from typing import TYPE_CHECKING, Any

from lightning_ddp_guard.compat.lightning import trainer as private
from lightning_ddp_guard.monitor import journal as j
from lightning_ddp_guard.monitor.session import Session

if TYPE_CHECKING:
    from lightning.pytorch import Trainer

Function = Callable[..., Any]

_VERDICT_S = 3.0


class Tracker:
    """Its wrappers sit on Lightning's classes, so they pass through for other threads and once it is retired."""

    def __init__(self, session: Session, trainer: "Trainer", can_rescue: bool) -> None:
        self.owes_validation = False  # the training batch is over, and its validation is not
        self.in_validation_epoch = False
        self.in_new_epoch = False  # no batch of this epoch has been counted yet
        self._session, self._trainer, self._words = session, trainer, session.words
        self._move = session.position.move
        self._thread: int | None = session.thread
        self._stage = "startup"
        self._can_rescue = can_rescue
        self._stepping = self._in_training_pass = self._in_evaluation_pass = self._batch_counted = False
        self._before: dict[str, Callable[[], None]] = {
            "on_train_start": lambda: self._enter("other"),
            "on_train_epoch_start": self._start_training_epoch,
            "on_after_backward": self._start_optimizer_step,
            "on_before_optimizer_step": self._start_optimizer_step,
            "on_train_batch_end": self._end_optimizer_step,
            "on_train_epoch_end": self._end_training_pass,
            "on_train_end": lambda: self._enter("other"),
            "on_validation_epoch_start": self._start_validation_epoch,
        }
        for kind in ("validation", "test", "predict"):
            self._before[f"on_{kind}_batch_start"] = self._start_evaluation_batch
            self._before[f"on_{kind}_batch_end"] = self._end_evaluation_batch
            self._before[f"on_{kind}_epoch_end"] = self._end_evaluation_epoch

    @property
    def is_between_steps(self) -> bool:
        return bool(self._words[j.CAN_RESCUE])

    def install(self) -> None:
        patches, trainer = self._session.patches, self._trainer
        private.wrap_hook_calls(patches, trainer, self._hook_caller)
        private.wrap_fetching(patches, trainer, self._fetcher)
        private.wrap_training_batch(patches, trainer, self._training_batch)
        private.wrap_signal_handlers(patches, trainer, self._signal_handler)
        private.wrap_launcher_kill(patches, trainer, self._launcher_kill)
        private.wrap_evaluation(patches, trainer, self._evaluation)
        patches.replace(type(trainer), "save_checkpoint", self._checkpointing)
        self._session.cleanup.callback(self._retire)

    def _retire(self) -> None:
        self._thread = None

    def _hook_caller(self, call: Function) -> Function:
        words, move, before, position = self._words, self._move, self._before, self._session.position

        def call_hook(trainer: "Trainer", hook_name: str, *args: Any, **kwargs: Any) -> Any:
            if get_ident() != self._thread:
                return call(trainer, hook_name, *args, **kwargs)
            if trainer is not self._trainer:  # a Trainer inside one of our hooks: its progress is ours
                words[j.PROGRESS] += 1
                return call(trainer, hook_name, *args, **kwargs)
            if words[j.HALT] and not self._stepping:  # an optimizer step is let finish, for the rescue's sake
                self._session.hold()
            if hook_name in before:
                before[hook_name]()
            outer = position.hook
            move(self._stage, hook_name)
            result = call(trainer, hook_name, *args, **kwargs)
            move(self._stage, outer)
            return result

        return call_hook

    def _fetcher(self, fetch: Function) -> Function:
        words, move, position = self._words, self._move, self._session.position
        is_next = fetch.__name__ == "__next__"

        def fetch_batch(fetcher: Any) -> Any:
            if get_ident() != self._thread:
                return fetch(fetcher)
            hook = position.hook
            if is_next:
                words[j.BATCH] = words[j.BATCHES]
            move("data", hook)
            try:
                batch = fetch(fetcher)
            except StopIteration:
                if not hook:  # with a hook, the user's step is doing its own fetching
                    self._end_evaluation_pass()
                move(self._stage, hook)
                raise
            move(self._stage, hook)
            return batch

        return fetch_batch

    def _training_batch(self, advance: Function) -> Function:
        words, position = self._words, self._session.position

        def run_batch(loop: Any, *args: Any, **kwargs: Any) -> Any:
            if get_ident() != self._thread or loop.trainer is not self._trainer:
                return advance(loop, *args, **kwargs)
            if self._words[j.EPOCH] != self._trainer.current_epoch:  # a resumed epoch has no on_train_epoch_start
                self._start_training_epoch()
            self._stage, self.in_new_epoch = "train", False
            words[j.BATCH] = words[j.BATCHES] = private.training_batches_done(self._trainer)
            position.set_hot(True)
            position.move("train")
            try:
                result = advance(loop, *args, **kwargs)
            except StopIteration:
                self._leave_training_batch()
                raise
            self._leave_training_batch()
            return result

        return run_batch

    def _leave_training_batch(self) -> None:
        self._words[j.BATCH] = j.NONE
        self._words[j.BATCHES] = private.training_batches_done(self._trainer)
        self._end_optimizer_step()
        self._session.position.set_hot(False)
        if private.is_last_training_batch(self._trainer):
            self._end_training_pass()

    def _evaluation(self, run: Function) -> Function:
        def run_evaluation(loop: Any, *args: Any, **kwargs: Any) -> Any:
            if get_ident() != self._thread or loop.trainer is not self._trainer:
                return run(loop, *args, **kwargs)
            trainer, outer, batches = self._trainer, self._stage, self._words[j.BATCHES]
            self.owes_validation = outer == "train"
            self._in_evaluation_pass, self._words[j.BATCHES] = True, 0
            self._enter(_evaluation_stage(trainer))
            result = run(loop, *args, **kwargs)
            self._end_evaluation_pass()
            self.owes_validation, self._words[j.BATCHES] = False, batches
            self._enter("other" if outer == "startup" else outer)
            return result

        return run_evaluation

    def _checkpointing(self, save: Function) -> Function:
        def save_checkpoint(*args: Any, **kwargs: Any) -> Any:
            if get_ident() != self._thread:
                return save(*args, **kwargs)
            if self._words[j.AT_GATE]:  # called from a signal handler, which the other ranks run at other points
                self._session.interrupt()
            outer, hook = self._stage, self._session.position.hook
            self._enter("checkpoint", hook)
            try:
                result = save(*args, **kwargs)
            finally:
                self._stage = outer  # after an error the journal keeps the stage in which it arose
            self._move(outer, hook)
            self._session.watchdog.announce()
            return result

        return save_checkpoint

    def _signal_handler(self, handle: Function) -> Function:
        def handle_signal(*args: Any, **kwargs: Any) -> Any:
            if self._thread is not None:
                self._session.interrupt()
            return handle(*args, **kwargs)

        return handle_signal

    def _launcher_kill(self, check: Function) -> Function:
        """Lightning's launcher kills all ranks once one has failed. Let the report and the rescue come first."""

        def check_children(observer: Any) -> Any:
            if self._thread is not None and private.a_child_failed(observer) and self._words[j.STATE] != j.INTERRUPTED:
                done = self._session.watchdog.done
                if not done.wait(_VERDICT_S) and self._words[j.HALT]:
                    done.wait()
                if self._words[j.HALT]:
                    return False  # its next look comes in a few seconds: by then the ranks have raised GuardError
            return check(observer)

        return check_children

    def _enter(self, stage: str, hook: str = "") -> None:
        if stage != self._stage:
            self._stage = stage
            self._move(stage, hook)
            self._session.watchdog.announce()

    def _start_training_epoch(self) -> None:
        self._enter("train")
        self._words[j.EPOCH] = self._trainer.current_epoch
        self._words[j.BATCHES] = 0
        self._in_training_pass = self.in_new_epoch = True
        self._end_optimizer_step()

    def _end_training_pass(self) -> None:
        if self._in_training_pass:
            self._in_training_pass = self.in_new_epoch = False
            self._words[j.TRAIN_BATCHES] = self._words[j.BATCHES]
            self._words[j.TRAIN_PASSES] += 1

    def _start_optimizer_step(self) -> None:
        if not self._stepping and self._stage == "train":
            self._words[j.CAN_RESCUE] = 0
            if self._words[j.HALT]:  # a rescue may have begun just before the flag fell
                self._end_optimizer_step()
                self._session.hold()
            self._stepping = True

    def _end_optimizer_step(self) -> None:
        self._stepping = False
        self._words[j.CAN_RESCUE] = self._can_rescue

    def _start_validation_epoch(self) -> None:
        self.in_validation_epoch = True

    def _start_evaluation_batch(self) -> None:
        self._words[j.BATCH] = self._words[j.BATCHES]
        self._batch_counted = False

    def _end_evaluation_batch(self) -> None:
        if not self._batch_counted:  # the hook comes twice: for the callbacks and for the module
            self._batch_counted = True
            self._words[j.BATCHES] += 1

    def _end_evaluation_pass(self) -> None:
        if self._in_evaluation_pass:
            self._in_evaluation_pass = False
            self._words[j.BATCH] = j.NONE
            self._words[j.EVAL_BATCHES] = self._words[j.BATCHES]
            self._words[j.EVAL_PASSES] += 1

    def _end_evaluation_epoch(self) -> None:
        self.in_validation_epoch = False
        self._end_evaluation_pass()

    def start_teardown(self) -> None:
        self._enter("teardown")


def _evaluation_stage(trainer: "Trainer") -> str:
    if trainer.sanity_checking:
        return "sanity"
    return "test" if trainer.testing else "predict" if trainer.predicting else "validation"
