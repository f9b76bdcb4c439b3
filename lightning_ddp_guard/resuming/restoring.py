"""Takes a resumed ``fit`` back to its resume point, after Lightning has loaded the weights and the optimizers.

Within an epoch, the loop starts that epoch as usual and from the same random state, since its hooks may set up what
no checkpoint holds. What they change of the saved state is put back. Then the loaders move on to the resume point's
batch, and the loop does whatever was still due after it.
"""

import copy
import math
from collections.abc import Callable
from typing import TYPE_CHECKING, Any

from msgspec import Struct

from lightning_ddp_guard._errors import GuardError, warn_user
from lightning_ddp_guard.compat.lightning.checkpoint import callback_metrics
from lightning_ddp_guard.compat.torch import skipping
from lightning_ddp_guard.loop import Order, Proceed, Scope, Span, Subscriber
from lightning_ddp_guard.loop.position import Counters
from lightning_ddp_guard.resuming.points import BatchPhase, ResumePointRecorder

if TYPE_CHECKING:
    import lightning.pytorch as pl


class ResumeTarget(Struct, frozen=True):
    """A resume point as one rank knows it. What is empty is not restored."""

    counts: Counters
    phase: BatchPhase
    moment: str = ""
    own: dict[str, Any] = {}  # from `ResumePoint.own_state`
    buffers: dict[str, Any] = {}
    metrics: dict[str, Any] = {}  # for plateau schedulers and callbacks


class Restorer(Subscriber):
    """Steers the first epoch of a resumed ``fit``.

    ``on_data`` is told, once, how the loaders' place falls short of exact: with an empty text if it does not.
    """

    order = Order.RESTORING

    def __init__(
        self, trainer: "pl.Trainer", recorder: ResumePointRecorder, target: ResumeTarget, on_data: Callable[[str], None]
    ) -> None:
        self._trainer, self._recorder, self._target, self._on_data = trainer, recorder, target, on_data
        self._epoch_generators = target.own.get("epoch", {})
        self.scope = Scope(trainer)  # it closes it as soon as it is done
        self._position = self.scope.position

    def begin(self) -> None:
        """As the fit loop starts."""
        target, position = self._target, self._position
        position.forget_restart()
        position.move_to_epoch(target.counts.epoch)
        position.move_to_batch(target.counts)
        callback_metrics(self._trainer).update(target.metrics)
        if target.phase is BatchPhase.EPOCH_ENDING:
            self._trainer.fit_loop.epoch_loop.update_lr_schedulers("epoch", update_plateau_schedulers=True)
        if target.phase >= BatchPhase.EPOCH_ENDING:
            position.move_to_epoch(target.counts.epoch + 1)
        self.scope.subscribe(self)

    def starting_epoch(self) -> Span:
        return self._start_next_epoch() if self._target.phase >= BatchPhase.EPOCH_ENDING else self._start_epoch_again()

    def _start_next_epoch(self) -> Span:
        self.scope.close()
        self._end_last_epoch(self._target.own.get("loaders"))
        self._recorder.buffers.put(self._target.buffers)
        self._set_generators(self._target.own.get("generators"))
        self._on_data("")
        self._recorder.is_paused = False
        yield None

    def _end_last_epoch(self, states: list[Any] | None) -> None:
        """A loader with a state is taken to the end of the last epoch, from where it goes on by itself."""
        if states:
            self._load(states)
            iter(self._position.fetcher)

    def _start_epoch_again(self) -> Span:
        trainer = self._trainer
        self._end_last_epoch(self._target.own.get("last loaders"))
        schedulers = [config.scheduler for config in trainer.lr_scheduler_configs]
        groups = [group for optimizer in trainer.optimizers for group in optimizer.param_groups]
        scheduled = [copy.deepcopy(scheduler.state_dict()) for scheduler in schedulers]
        rates, callbacks = [copy.copy(group.get("lr")) for group in groups], self._recorder.callbacks.take()
        self._set_generators(self._epoch_generators.get("hooks"))
        yield None
        self._recorder.callbacks.put(callbacks)
        for scheduler, state in zip(schedulers, scheduled, strict=True):
            scheduler.load_state_dict(state)
        for group, rate in zip(groups, rates, strict=True):
            if rate is not None:
                group["lr"] = rate

    def start_batches(self, proceed: Proceed, fetcher: Any) -> None:
        trainer, target = self._trainer, self._target
        counts = _within(target.counts, trainer.num_training_batches)
        self._on_data(self._move_loaders(proceed, fetcher, counts))
        self._position.move_to_batch(counts)
        self._recorder.buffers.put(target.buffers)
        self._set_generators(target.own.get("generators"))
        self._recorder.start_at(counts.epoch, target.phase, target.moment, self._epoch_generators)
        if target.phase < BatchPhase.READY:
            with Scope(trainer) as scope:
                if target.phase is BatchPhase.VALIDATED:
                    scope.subscribe(AlreadyValidated())
                trainer.fit_loop.epoch_loop.on_advance_end(fetcher)

    def ending_epoch(self) -> Span:
        self.scope.close()
        with Scope(self._trainer) as scope:
            if self._position.batches_begun <= self._target.counts.batches:
                scope.subscribe(WithoutOutputs())
            yield None

    def _move_loaders(self, start: Proceed, fetcher: Any, counts: Counters) -> str:
        """``start`` is Lightning's, and makes the iterators in every epoch but the first. Returns the shortfall."""
        loaders, states = self._position.loaders, self._target.own.get("loaders")
        can_skip = not states and all(skipping.can_skip(loader, counts.fetched) for loader in loaders)
        if counts.epoch == 0:
            for loader in loaders:
                skipping.end_workers(loader)
        with Scope(self._trainer) as scope:
            skips = [skipping.Skip(scope.patches, loader, counts.fetched) for loader in loaders if can_skip]
            self._load(states)
            self._set_generators(self._epoch_generators.get("loaders"))
            start(fetcher)
            if counts.epoch == 0:
                iter(fetcher)
        self._set_generators(self._epoch_generators.get("batch"))
        for skip in skips:
            skip.now()
        if not counts.fetched:
            return ""
        if not can_skip and not states:
            _drop(fetcher, counts.fetched)
            return (
                f"a loader has no state to restore, so its first {counts.fetched} batches were read again and dropped"
            )
        fetcher.fetched += counts.fetched
        self._recorder.note_fetched(counts.fetched, states)
        if can_skip and any(loader.num_workers for loader in loaders):
            return "any random draws in DataLoader workers, for the rest of this epoch"
        return ""

    def _load(self, states: list[Any] | None) -> None:
        for loader, state in zip(self._position.loaders, states or (), strict=False):
            loader.load_state_dict(copy.deepcopy(state))

    def _set_generators(self, states: Any) -> None:
        self._recorder.generators.put(states, self._position.loaders)


def _within(counts: Counters, length: float) -> Counters:
    """The epoch may be shorter than it was, as on more ranks."""
    if math.isinf(length) or (counts.batches < length and not counts.is_last):
        return counts
    return counts._replace(batches=int(length), fetched=min(counts.fetched, int(length)), is_last=True)


def _drop(fetcher: Any, batches: int) -> None:
    source = getattr(fetcher, "iterator_wrapper", fetcher)  # the former where a step takes `dataloader_iter`
    for _ in range(batches):
        if next(source, None) is None:
            return


class AlreadyValidated(Subscriber):
    """The checkpoint was saved at the end of this batch's validation."""

    order = Order.RESTORING

    def is_validation_due(self, proceed: Proceed) -> bool:
        return False


class WithoutOutputs(Subscriber):
    """The hook often averages a list that the steps have filled, and no step of this epoch ran in this process."""

    order = Order.RESTORING

    def end_epoch_in_module(self, proceed: Proceed) -> None:
        try:
            proceed()
        except GuardError:
            raise
        except (RuntimeError, ValueError, ArithmeticError, IndexError) as error:
            warn_user(
                f"ddp-guard: on_train_epoch_end raised {error!r} in the resumed epoch, whose batches had all been "
                "trained before the restart. Training goes on."
            )
