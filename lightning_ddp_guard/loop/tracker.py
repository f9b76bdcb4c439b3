"""Follows Lightning's loops, keeps the position, and tells the guard the rank's stage, hook, epoch and batch.

A callback could not do this: it runs beside the other callbacks and not around them, and sees no fetch of a batch.
"""

import contextlib
import functools
from collections.abc import Callable, Iterator, Mapping
from threading import get_ident
from typing import TYPE_CHECKING, Any

from torch import Tensor

from lightning_ddp_guard._patching import Patches
from lightning_ddp_guard.compat.features import Feature, names_in
from lightning_ddp_guard.compat.lightning.trees import lightning_module
from lightning_ddp_guard.loop.events import NOTICES, Order, Proceed, Span, Subscriber, points_of
from lightning_ddp_guard.loop.position import COUNTING, NO_BATCH, LoopPosition
from lightning_ddp_guard.monitor.guard import UNSET, Guard
from lightning_ddp_guard.records import Stage

if TYPE_CHECKING:
    import lightning.pytorch as pl

_CALLBACKS = "_call_callback_hooks"
_CALLERS = (_CALLBACKS, "_call_lightning_module_hook", "_call_lightning_datamodule_hook", "_call_strategy_hook")
HOOK_CALLS = tuple(f"{{tree}}.trainer.call:{name}" for name in _CALLERS)
STEP_RESULTS = names_in(
    "Trainer.fit_loop.epoch_loop.automatic_optimization.output_result_cls",
    *("from_training_step_output", "closure_loss", "loss"),
)

# They come in every step, next to a hook that is noted. If a rank is stuck in one, its stack names it.
_UNNOTED = frozenset(
    (
        *("on_before_batch_transfer", "transfer_batch_to_device", "on_after_batch_transfer"),
        *("on_before_zero_grad", "optimizer_zero_grad", "configure_gradient_clipping"),
    )
)


class HookCalls:
    """Wraps the functions through which Lightning calls every hook. They take the Trainer and its name first."""

    def __init__(self, trainer: "pl.Trainer", position: LoopPosition, patches: Patches) -> None:
        self.tracker: Tracker | None = None
        self.listeners: dict[str, list[Callable[..., None]]] = {name: [] for name in NOTICES}
        self._trainer, self._position = trainer, position
        self._calls = calls = lightning_module(trainer, "trainer.call")
        for name in _CALLERS:
            if hasattr(calls, name):
                patches.set(calls, name, self._noting(getattr(calls, name), name == _CALLBACKS))

    def run_training_step(self, kwargs: Mapping[str, Any]) -> Any:
        """Lightning's own step, less its refusal of None.

        The result has ``closure_loss`` for backward, and ``loss`` for the hooks. Both are None if the step gave None.
        """
        trainer = self._trainer
        output = self._calls._call_strategy_hook(trainer, "training_step", *kwargs.values())
        trainer.strategy.post_training_step()
        kind = trainer.fit_loop.epoch_loop.automatic_optimization.output_result_cls
        return kind.from_training_step_output(output, trainer.accumulate_grad_batches)

    def step_result(self, closure_loss: Tensor | None = None, shown: float = 0.0) -> Any:
        """In place of a step: a result with this loss for backward, and ``shown`` for the hooks."""
        result = self._trainer.fit_loop.epoch_loop.automatic_optimization.output_result_cls(closure_loss)
        if result.loss is not None:
            result.loss.fill_(shown)
        return result

    def _noting(self, call: Proceed, of_callbacks: bool) -> Proceed:
        """A plain function, since a step makes two dozen of these calls, and a proxy's are slower."""
        trainer, position = self._trainer, self._position

        @functools.wraps(call)
        def call_hook(*args: Any, **kwargs: Any) -> Any:
            tracker = self.tracker
            if tracker is not None and get_ident() != tracker.guard.thread:
                return call(*args, **kwargs)
            if len(args) < 2 or args[0] is not trainer:
                if tracker is not None:  # a Trainer inside one of our hooks: its progress is ours
                    tracker.guard.note_progress()
                return call(*args, **kwargs)

            hook = args[1]
            if position.has_no_batch:
                if hook == "batch_to_device" and args[2] is NO_BATCH:
                    return NO_BATCH
                args = _without_batch(*args)
            if of_callbacks:
                if hook == "on_train_batch_start":
                    position.has_had_batch |= args[2] is not None
                elif hook == "on_after_backward":
                    self._tell("backward_ends")
                elif kwargs.get("monitoring_callbacks"):
                    self._tell("before_monitoring_callbacks")
            if tracker is None or hook in _UNNOTED:
                return call(*args, **kwargs)

            guard = tracker.guard
            if not position.is_stepping and guard.is_halted():  # an optimizer step is let finish, for the rescue's sake
                guard.hold()
            if of_callbacks and hook in _BEFORE_HOOK:  # every one of these goes to the callbacks first
                _BEFORE_HOOK[hook](tracker)
            outer, position.hook = position.hook, hook
            guard.move(position.stage, hook)
            result = call(*args, **kwargs)
            position.hook = outer
            guard.move(position.stage, outer)
            return result

        return call_hook

    def _tell(self, notice: str) -> None:
        for listener in self.listeners[notice]:
            listener()


def _without_batch(trainer: "pl.Trainer", hook: str, *args: Any) -> tuple[Any, ...]:
    """The arguments as Lightning gives them for a batch that is None."""
    given = [None if each is NO_BATCH else each for each in args]
    if hook == "on_train_batch_end" and not given[0]:
        given[0] = None  # the outputs
    return trainer, hook, *given


class Tracker(Subscriber):
    """Keeps the position for one guard. After an error it leaves everything as it was, for the report."""

    order = Order.MONITOR

    def __init__(self, guard: Guard, trainer: "pl.Trainer", position: LoopPosition, can_rescue: bool) -> None:
        self.guard, self._counts = guard, guard.counts
        self._trainer, self._position, self._can_rescue = trainer, position, can_rescue
        self._in_training_pass = self._in_evaluation_pass = False
        self._wrap_save_checkpoint()
        guard.enter(position.stage)

    def start_teardown(self) -> None:
        self._enter(Stage.TEARDOWN)

    @contextlib.contextmanager
    def saving(self) -> Iterator[None]:
        """The block is the stage ``checkpoint``."""
        outer, hook = self._position.stage, self._position.hook
        self._enter(Stage.CHECKPOINT, hook)
        try:
            yield
        finally:
            self._position.stage = outer  # after an error the guard keeps the stage in which it arose
        self.guard.enter(outer, hook)

    def starting_to_fetch(self) -> Span:
        return self.fetching(counts=False)

    def fetching(self, counts: bool = True) -> Span:
        guard, position = self.guard, self._position
        if get_ident() != guard.thread:
            yield None
            return
        if counts:
            self._counts.batch = self._counts.batches
        guard.move(Stage.DATA, position.hook)
        try:
            yield None
        except StopIteration:
            if not position.hook:  # with a hook, the user's step is doing its own fetching
                self._end_evaluation_pass()
            guard.move(position.stage, position.hook)
            raise
        guard.move(position.stage, position.hook)

    def training_batch(self, fetcher: Any) -> Span:
        position = self._position
        if self._counts.epoch != self._trainer.current_epoch:  # a resumed epoch has no on_train_epoch_start
            self._start_training_epoch()
        position.stage, position.hook, position.in_new_epoch = Stage.TRAIN, "", False
        self._counts.batch = self._counts.batches = position.batches_done
        self.guard.start_hot_loop()
        self.guard.move(Stage.TRAIN)
        try:
            yield None
        except StopIteration:
            self._end_training_batch()
            raise
        self._end_training_batch()

    def evaluating(self, owner: Any) -> Span:
        position = self._position
        outer, batches = position.stage, self._counts.batches
        position.owes_validation = outer is Stage.TRAIN
        self._in_evaluation_pass, self._counts.batches = True, 0
        self._enter(_evaluation_stage(self._trainer))
        yield None
        self._end_evaluation_pass()
        position.owes_validation, self._counts.batches = False, batches
        self._enter(Stage.OTHER if outer is Stage.STARTUP else outer)

    def _wrap_save_checkpoint(self) -> None:
        """With a plain function: users keep this method on objects that get pickled, which a wrapt proxy cannot be."""
        guard, saving, save = self.guard, self.saving, type(self._trainer).save_checkpoint

        @functools.wraps(save)
        def save_checkpoint(*args: Any, **kwargs: Any) -> Any:
            if get_ident() != guard.thread:
                return save(*args, **kwargs)
            if guard.at_gate:  # called from a signal handler, which the other ranks run at other points
                guard.interrupt()
            with saving():
                return save(*args, **kwargs)

        guard.patches.set(type(self._trainer), "save_checkpoint", save_checkpoint)

    # What they note

    def _enter(self, stage: Stage, hook: str = "") -> None:
        if stage is not self._position.stage:
            self._position.stage, self._position.hook = stage, hook
            self.guard.enter(stage, hook)

    def _start_training(self) -> None:
        self._enter(Stage.OTHER)

    def _start_training_epoch(self) -> None:
        self._enter(Stage.TRAIN)
        self._counts.epoch = self._trainer.current_epoch
        self._counts.batches = 0
        self._in_training_pass = self._position.in_new_epoch = True
        self._end_optimizer_step()

    def _end_training_batch(self) -> None:
        self._counts.batch = UNSET
        self._counts.batches = self._position.batches_done
        self._end_optimizer_step()
        self.guard.end_hot_loop()
        if self._position.is_last_batch:
            self._end_training_pass()

    def _end_training_pass(self) -> None:
        if self._in_training_pass:
            self._in_training_pass = self._position.in_new_epoch = False
            self._counts.train_batches = self._counts.batches
            self._counts.train_passes += 1

    def _end_training(self) -> None:
        self.guard.note(should_stop=bool(self._trainer.should_stop))
        self._enter(Stage.OTHER)

    def _start_optimizer_step(self) -> None:
        if not self._position.is_stepping and self._position.stage is Stage.TRAIN:
            self._counts.can_rescue = False
            if self.guard.is_halted():  # a rescue may have begun just before the flag fell
                self._end_optimizer_step()
                self.guard.hold()
            self._position.is_stepping = True

    def _end_optimizer_step(self) -> None:
        self._position.is_stepping = False
        self._counts.can_rescue = self._can_rescue

    def _start_evaluation_batch(self) -> None:
        self._counts.batch = self._counts.batches

    def _end_evaluation_batch(self) -> None:
        self._counts.batches += 1

    def _end_evaluation_pass(self) -> None:
        if self._in_evaluation_pass:
            self._in_evaluation_pass = False
            self._counts.batch = UNSET
            self._counts.eval_batches = self._counts.batches
            self._counts.eval_passes += 1


TRACKING = Feature(
    "stages are neither named nor limited, and no rescue checkpoint is written",
    (*HOOK_CALLS, *points_of(Tracker), *COUNTING),
)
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
    **{f"on_{stage}_epoch_end": Tracker._end_evaluation_pass for stage in _EVALUATIONS},
}


def _evaluation_stage(trainer: "pl.Trainer") -> Stage:
    if trainer.sanity_checking:
        return Stage.SANITY
    if trainer.testing:
        return Stage.TEST
    if trainer.predicting:
        return Stage.PREDICT
    return Stage.VALIDATION
