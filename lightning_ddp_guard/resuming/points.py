"""Resume points: the places from which training could go on exactly, noted as the loop passes them.

Gradients that are half accumulated cannot be saved, since each rank has its own. But until the next optimizer step the
weights stay as they are. So a checkpoint from any moment pairs the weights of that moment with the latest resume
point, and the resumed run repeats the batches since, from the same random state.
"""

import collections
import contextlib
from collections.abc import Callable, Iterator
from enum import IntEnum
from typing import TYPE_CHECKING, Any

from msgspec import Struct, structs
from torch import Tensor

from lightning_ddp_guard._errors import tolerating
from lightning_ddp_guard.compat.torch import streams
from lightning_ddp_guard.compat.torch.devices import queue
from lightning_ddp_guard.compat.torch.weights import WeightWatch
from lightning_ddp_guard.loop import LoopPosition, Order, Span, Subscriber
from lightning_ddp_guard.loop.position import Counters
from lightning_ddp_guard.loop.snapshots import Buffers, CallbackStates, EpochTotals, Generators, States, Totals
from lightning_ddp_guard.resuming.loaders import EpochOpening, LoaderPlace, LoaderStates
from lightning_ddp_guard.resuming.totals import CarriedTotals

if TYPE_CHECKING:
    import lightning.pytorch as pl

_KEPT = 4  # the rank that writes a rescue may be a resume point or two behind this one


class BatchPhase(IntEnum):
    """How far the loop is with what follows a batch. The numbers are stored."""

    TRAINED = 0  # a validation may be due
    VALIDATED = 1  # plateau schedulers that step with the optimizer are due
    READY = 2  # the next batch, or the hooks that end the epoch
    EPOCH_ENDING = 3  # plateau schedulers that step with the epoch are due
    EPOCH_ENDED = 4


class ResumePoint(Struct, frozen=True):
    counts: Counters
    phase: BatchPhase
    moment: str  # the same on ranks whose generators have had the same things to do
    generators: States
    epoch_generators: dict[str, States]  # as the epoch's hooks, its loaders and its first batch began
    loaders: LoaderPlace | None
    opening: list[int] | None
    buffers: list[Tensor]
    callbacks: dict[str, Any]
    totals: Totals
    reached: streams.Event | None  # until the device gets there, the point's tensors on it hold nothing

    @property
    def is_ready(self) -> bool:
        return self.reached is None or self.reached.query()


def after_batches(counts: Counters) -> str:
    """A moment for any time between one batch and the next."""
    return f"after {counts.total}"


class ResumePointRecorder(Subscriber):
    """Notes the resume points of one ``fit``. Once the job is halted, other threads may read them."""

    order = Order.RESUMING
    # Asked before each batch, where the latest point is the present. Whoever sets these takes them away again.
    is_interrupted: Callable[[], bool]
    interrupt: Callable[[], None]

    def __init__(self, trainer: "pl.Trainer", position: LoopPosition) -> None:
        self.is_paused = True  # until the loops start, while a resumed run gets back to its place, and in a search
        self.has_stopped = False  # the hooks have ended an epoch that `max_steps` or `should_stop` cut short
        self.device = trainer.strategy.root_device
        self.generators, self.buffers = Generators(self.device), Buffers(trainer.lightning_module)
        self.callbacks, self.totals = CallbackStates(trainer), EpochTotals(trainer)
        self.carried = CarriedTotals(trainer, self.totals)
        self.loaders, self.opening = LoaderStates(position), EpochOpening(trainer, position)
        self.loaders_have_states = False
        self._trainer, self._position = trainer, position
        self._points: collections.deque[ResumePoint] = collections.deque(maxlen=_KEPT)
        self._epoch = self._resumed_at = 0  # the latter in batches of all epochs
        self._epoch_generators: dict[str, States] = {}
        self._has_validated = self._is_ending_epoch = False
        self._in_hooks = False  # of an epoch or a validation, which a resume from the latest point would run again
        self._weights: WeightWatch | None = None  # from before those hooks
        self._is_asynchronous = streams.record_event(self.device) is not None

    def start_at(self, counts: Counters, phase: BatchPhase, moment: str, epoch_generators: dict[str, States]) -> None:
        """A resumed run is back at its resume point."""
        self._epoch, self._resumed_at, self.is_paused = counts.epoch, counts.total, False
        self._epoch_generators = {**self._epoch_generators, **epoch_generators}
        self._record(phase)
        self._points[-1] = structs.replace(self._points[-1], moment=moment)

    def for_checkpoint(self, hook: str) -> ResumePoint | None:
        """The point that goes with the weights as they are. ``hook`` is the one that saves, and empty for a rescue."""
        if not self._points or self.is_paused:
            return None
        point = self._points[-1]
        if self._trainer.global_step > point.counts.step:
            return self._take(BatchPhase.TRAINED)
        if hook and self._is_ending_epoch and self._position.is_epoch_over:
            return self._take(BatchPhase.EPOCH_ENDING)
        if hook == "on_validation_end" and point.phase is BatchPhase.TRAINED:
            return self._take(BatchPhase.VALIDATED)
        return point

    def settled_point(self) -> ResumePoint | None:
        """The latest, if nothing that could change the weights has been given to the device since."""
        point = self._points[-1] if self._points and not self._in_hooks else None
        return point if point is not None and point.counts.step == self._trainer.global_step else None

    def have_hooks_changed_weights(self) -> bool:
        """Then the weights go with no resume point, since a resumed run would change them again."""
        return self._in_hooks and self._weights is not None and self._weights.has_changed()

    def recent(self) -> dict[str, ResumePoint]:
        """By moment. The rank that writes a rescue may have got further, so the present is among them too."""
        points = {point.moment: point for point in list(self._points)}
        if points and self._points[-1].phase is BatchPhase.EPOCH_ENDED:
            points[after_batches(self._points[-1].counts)] = self._points[-1]
        elif points and not ((collectives := queue()) and collectives.in_flight):  # a copy could block for good
            present = self._take(BatchPhase.TRAINED)
            points[after_batches(present.counts)] = present
        return points

    def own_state(self, point: ResumePoint) -> dict[str, Any]:
        """What differs from rank to rank, but for the buffers."""
        state = {"generators": point.generators, "epoch": point.epoch_generators, "opening": point.opening}
        loaders = point.loaders.as_state() if point.loaders else {"loaders": None, "place": (-1, 0, 0)}
        return {**state, **loaders, "totals": self.carried.as_state(point.totals)}

    def progress_of_row(self) -> tuple[int, int, int]:
        """The epoch, batches and phase of the first resume point that does not log the present row again."""
        position = self._position
        if position.in_new_epoch:
            return self._epoch, 0, BatchPhase.TRAINED
        if self._is_ending_epoch:
            return self._epoch, position.batches_begun, BatchPhase.EPOCH_ENDING
        return (
            self._epoch,
            position.batches_begun,
            BatchPhase.VALIDATED if position.owes_validation else BatchPhase.TRAINED,
        )

    def _take(self, phase: BatchPhase) -> ResumePoint:
        counts = self._position.counters(self._epoch)
        return ResumePoint(
            counts,
            phase,
            f"{counts.epoch} {counts.batches} {phase}",
            self.generators.take(self._position.loaders),
            self._epoch_generators,
            self.loaders.place(self._epoch) if self.loaders_have_states else None,
            self.opening.checksums,
            self.buffers.take(),
            self.callbacks.take(),
            self.totals.take() if phase < BatchPhase.EPOCH_ENDING else Totals(),
            streams.record_event(self.device) if self._is_asynchronous else None,
        )

    def _record(self, phase: BatchPhase) -> None:
        if not self.is_paused:
            self._points.append(self._take(phase))
            self._in_hooks = False

    def _note_generators(self, when: str) -> None:
        self._epoch_generators = {**self._epoch_generators, when: self.generators.take(self._position.loaders)}

    def _enter_hooks(self) -> None:
        self._weights = None
        with tolerating(RuntimeError, when="sampling the weights"):
            self._weights = WeightWatch(self._trainer.lightning_module)
        self._in_hooks = True

    # The events

    def starting_epoch(self) -> Span:
        self._epoch, self.has_stopped = self._trainer.current_epoch, False
        self._note_generators("hooks")
        self._enter_hooks()
        yield None
        self.totals.start_epoch()

    def starting_loaders(self, owner: Any) -> Span:
        if owner is self._position.fetcher:
            self._note_generators("loaders")
        yield None

    def training_batch(self, fetcher: Any) -> Span:
        if self._position.batches_begun == 0:
            self._note_generators("batch")
            self._record(BatchPhase.READY)
        if self.is_interrupted():
            self.interrupt()
        step = self._trainer.global_step
        yield None
        if self._trainer.global_step > step:
            self._record(BatchPhase.TRAINED)

    def following_batch(self) -> Span:
        self._has_validated = False
        yield None
        self._in_hooks = False
        if not self._points or (point := self._points[-1]).phase >= BatchPhase.READY:
            return  # gradients are being accumulated
        if self._has_validated:
            self._record(BatchPhase.READY)
        else:
            self._points[-1] = structs.replace(
                point, counts=self._position.counters(self._epoch), phase=BatchPhase.READY
            )

    def evaluating(self, owner: Any) -> Span:
        self._has_validated = True
        self._enter_hooks()
        yield None

    def ending_epoch(self) -> Span:
        """An epoch that ``max_steps`` or ``should_stop`` cuts short keeps the resume point of its last step."""
        with self._epoch_end():
            yield None
        if self._position.is_epoch_over:
            self._record(BatchPhase.EPOCH_ENDED)
        else:
            self.has_stopped, self._in_hooks = not self.is_paused, False

    @contextlib.contextmanager
    def _epoch_end(self) -> Iterator[None]:
        if self._points:
            self._points[-1] = structs.replace(self._points[-1], totals=self._points[-1].totals.frozen())
        self._enter_hooks()
        self._is_ending_epoch = True
        with self.carried.ending(has_trained=self._position.counters(self._epoch).total > self._resumed_at):
            yield
        self._is_ending_epoch = False

    def ending_training(self) -> Span:
        self._enter_hooks()
        yield None
