"""Takes a resumed ``fit`` back to its resume point, after Lightning has loaded the weights and the optimizers.

Within an epoch, the loop starts that epoch as usual and from the same random state, since its hooks may set up what
no checkpoint holds. What they change of the saved state is put back. Then the loaders move on to the resume point's
batch, and the loop does whatever was still due after it.
"""

import contextlib
import copy
import math
from collections.abc import Callable, Iterator
from typing import TYPE_CHECKING, Any

from msgspec import Struct

from lightning_ddp_guard.compat.lightning.checkpoint import callback_metrics
from lightning_ddp_guard.compat.torch import skipping
from lightning_ddp_guard.compat.torch.weights import WeightCopy
from lightning_ddp_guard.loop import Order, Proceed, Scope, Span, Subscriber
from lightning_ddp_guard.loop.position import Counters
from lightning_ddp_guard.resuming.loaders import LoaderMover, workers_shortfall
from lightning_ddp_guard.resuming.points import BatchPhase, ResumePointRecorder

if TYPE_CHECKING:
    import lightning.pytorch as pl


class ResumeTarget(Struct):
    """A resume point as one rank knows it. What is empty is not restored."""

    counts: Counters
    phase: BatchPhase
    moment: str = ""
    own: dict[str, Any] = {}  # from `ResumePointRecorder.own_state`
    buffers: dict[str, Any] = {}
    metrics: dict[str, Any] = {}  # for plateau schedulers and callbacks
    has_stopped: bool = False
    is_restart: bool = False  # of an unfinished run, whose last hooks are due even if it has no step left
    attributes: list[tuple[object, str]] = []  # that the script has restored by itself, each with its owner


class Restorer(Subscriber):
    """Steers the first epoch of a resumed ``fit``. ``tell`` is called once, with what it could not restore exactly."""

    order = Order.RESTORING

    def __init__(
        self, trainer: "pl.Trainer", recorder: ResumePointRecorder, target: ResumeTarget, tell: Callable[..., None]
    ) -> None:
        self._trainer, self._recorder, self._target, self._tell = trainer, recorder, target, tell
        self._epoch_generators = target.own.get("epoch", {})
        self.scope = Scope(trainer)  # it closes it as soon as it is done
        self._position = self.scope.position
        self._loaders = LoaderMover(trainer, self._position, recorder.loaders, target.own)

    def move_to_epoch(self) -> None:
        """Before the loaders are made, since they may depend on it."""
        target, position = self._target, self._position
        position.forget_restart()
        position.move_to_epoch(target.counts.epoch + (target.phase >= BatchPhase.EPOCH_ENDING))
        position.move_to_batch(target.counts)

    def begin(self) -> None:
        """As the fit loop starts."""
        target, position = self._target, self._position
        callback_metrics(self._trainer).update(target.metrics)
        if target.phase is BatchPhase.EPOCH_ENDING:
            position.move_to_epoch(target.counts.epoch)
            self._trainer.fit_loop.epoch_loop.update_lr_schedulers("epoch", update_plateau_schedulers=True)
            position.move_to_epoch(target.counts.epoch + 1)
        position.is_data_restored = True
        self.scope.subscribe(self)

    def skips_fit(self, proceed: Proceed) -> bool:
        return not self._target.is_restart and bool(proceed())

    def is_fit_done(self, proceed: Proceed) -> bool:
        target = self._target
        owes_epoch_end = target.is_restart and target.phase < BatchPhase.EPOCH_ENDING and not target.has_stopped
        return not owes_epoch_end and bool(proceed())

    def starting_epoch(self) -> Span:
        return self._start_next_epoch() if self._target.phase >= BatchPhase.EPOCH_ENDING else self._start_epoch_again()

    def _start_next_epoch(self) -> Span:
        self.scope.close()
        epoch = self._trainer.current_epoch
        self._loaders.end_last_epoch(epoch)
        self._put_own_state()
        self._tell(workers_shortfall(self._position.loaders, epoch, 0))
        self._recorder.is_paused = False
        yield None

    def _start_epoch_again(self) -> Span:
        self._loaders.end_last_epoch(self._target.counts.epoch)
        with self._keeping_saved_state():
            self._set_generators(self._epoch_generators.get("hooks"))
            yield None

    @contextlib.contextmanager
    def _keeping_saved_state(self) -> Iterator[None]:
        trainer = self._trainer
        weights, callbacks = WeightCopy(trainer.lightning_module), self._recorder.callbacks.take()
        schedulers = [config.scheduler for config in trainer.lr_scheduler_configs]
        scheduled = [copy.deepcopy(scheduler.state_dict()) for scheduler in schedulers]
        groups = [group for optimizer in trainer.optimizers for group in optimizer.param_groups]
        settings = [{name: copy.copy(value) for name, value in each.items() if name != "params"} for each in groups]
        attributes = [
            (owner, name, vars(owner)[name]) for owner, name in self._target.attributes if name in vars(owner)
        ]
        yield
        weights.put_back()
        self._recorder.callbacks.put(callbacks)
        for scheduler, state in zip(schedulers, scheduled, strict=True):
            scheduler.load_state_dict(state)
        for group, setting in zip(groups, settings, strict=True):
            group.update(setting)
        for owner, name, value in attributes:
            vars(owner)[name] = value

    def start_batches(self, proceed: Proceed, fetcher: Any) -> None:
        trainer, target, recorder = self._trainer, self._target, self._recorder
        counts = _within(target.counts, trainer.num_training_batches)

        def restart() -> None:
            """Lightning makes the iterators here in every epoch but the first."""
            for loader in self._position.loaders if counts.epoch == 0 else ():
                skipping.end_workers(loader)
            self._set_generators(self._epoch_generators.get("loaders"))
            proceed(fetcher)
            if counts.epoch == 0:
                iter(fetcher)
            self._set_generators(self._epoch_generators.get("batch"))

        of_data = self._loaders.move_within_epoch(restart, counts.epoch, counts.fetched, recorder.opening)
        has_totals = "totals" not in target.own or recorder.carried.put(target.own["totals"], self.scope)
        of_totals = (
            "" if has_totals else "what the steps collected for this epoch's end, some of which no checkpoint holds"
        )
        self._tell(of_data, workers_shortfall(self._position.loaders, counts.epoch, counts.fetched), of_totals)
        self._position.move_to_batch(counts)
        self._put_own_state()
        recorder.start_at(counts, target.phase, target.moment, self._epoch_generators)
        if target.phase < BatchPhase.READY:
            with Scope(trainer) as scope:
                if target.phase is BatchPhase.VALIDATED:
                    scope.subscribe(AlreadyValidated())
                trainer.fit_loop.epoch_loop.on_advance_end(fetcher)

    def ending_epoch(self) -> Span:
        self.scope.close()
        self._loaders.end_resumed_epoch()
        yield None

    def ending_training(self) -> Span:
        """No epoch was left."""
        target = self._target
        self._put_own_state()
        phase = BatchPhase.EPOCH_ENDED if target.phase >= BatchPhase.EPOCH_ENDING else target.phase
        self._recorder.start_at(target.counts, phase, target.moment, self._epoch_generators)
        self._recorder.has_stopped = target.has_stopped
        yield None

    def _put_own_state(self) -> None:
        self._recorder.buffers.put(self._target.buffers)
        self._set_generators(self._target.own.get("generators"))

    def _set_generators(self, states: Any) -> None:
        self._recorder.generators.put(states, self._position.loaders)


def _within(counts: Counters, length: float) -> Counters:
    """The epoch may be shorter than it was, as on more ranks."""
    if math.isinf(length) or (counts.batches < length and not counts.is_last):
        return counts
    return counts._replace(batches=int(length), fetched=min(counts.fetched, int(length)), is_last=True)


class AlreadyValidated(Subscriber):
    """The checkpoint was saved at the end of this batch's validation."""

    order = Order.RESTORING

    def is_validation_due(self, proceed: Proceed) -> bool:
        return False
