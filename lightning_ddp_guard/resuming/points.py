"""Resume points: the places from which training could go on exactly, noted as the loop passes them.

Gradients that are half accumulated cannot be saved, since each rank has its own. But until the next optimizer step the
weights stay as they are. So a checkpoint from any moment pairs the weights of that moment with the latest resume
point, and the resumed run repeats the batches since, from the same random state.
"""

import collections
import copy
from enum import IntEnum
from typing import TYPE_CHECKING, Any

from msgspec import Struct, structs

from lightning_ddp_guard._errors import tolerating
from lightning_ddp_guard.loop import LoopPosition, Order, Span, Subscriber
from lightning_ddp_guard.loop.position import Counters
from lightning_ddp_guard.loop.snapshots import BufferCopy, Buffers, CallbackStates, Generators, States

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
    loader_states: list[Any] | None
    buffers: BufferCopy
    callbacks: dict[str, Any]

    def own_state(self) -> dict[str, Any]:
        """What differs from rank to rank, but for the buffers."""
        return {"generators": self.generators, "epoch": self.epoch_generators, "loaders": self.loader_states}


def after_batches(counts: Counters) -> str:
    """A moment for any time between one batch and the next."""
    return f"after {counts.total}"


class ResumePointRecorder(Subscriber):
    """Notes the resume points of one ``fit``.

    Once the job is halted, other threads may call ``for_checkpoint`` and ``recent``.
    """

    order = Order.RESUMING

    def __init__(self, trainer: "pl.Trainer", position: LoopPosition) -> None:
        self.is_paused = True  # until the loops start, and while a resumed run gets back to its place
        self.generators = Generators(trainer.strategy.root_device)
        self.buffers = Buffers(trainer.lightning_module, trainer.strategy.root_device)
        self.callbacks = CallbackStates(trainer)
        self._trainer, self._position = trainer, position
        self._points: collections.deque[ResumePoint] = collections.deque(maxlen=_KEPT)
        self._epoch = 0
        self._epoch_generators: dict[str, States] = {}
        self._loader_states: dict[int, list[Any] | None] = {}  # by the number of batches fetched
        self._has_validated = self._is_ending_epoch = self._loaders_have_state = False

    def start_at(self, epoch: int, phase: BatchPhase, moment: str, epoch_generators: dict[str, States]) -> None:
        """A resumed run is back at its resume point."""
        self._epoch, self.is_paused = epoch, False
        self._epoch_generators = {**self._epoch_generators, **epoch_generators}
        self._points.append(structs.replace(self._take(phase), moment=moment))

    def for_checkpoint(self, hook: str) -> ResumePoint | None:
        """The point that goes with the weights as they are. ``hook`` is the one that saves, and empty for a rescue."""
        if not self._points:
            return None
        point = self._points[-1]
        if self._trainer.global_step > point.counts.step:
            return self._take(BatchPhase.TRAINED)
        if hook and self._is_ending_epoch and self._position.is_epoch_over:
            return self._take(BatchPhase.EPOCH_ENDING)
        if hook == "on_validation_end" and point.phase is BatchPhase.TRAINED:
            return self._take(BatchPhase.VALIDATED)
        return point

    def recent(self) -> dict[str, ResumePoint]:
        """By moment. The rank that writes a rescue may have got further, so the present is among them too."""
        points = {point.moment: point for point in list(self._points)}
        if points:
            last = self._points[-1]
            is_between_epochs = last.phase is BatchPhase.EPOCH_ENDED
            present = last if is_between_epochs else self._take(BatchPhase.TRAINED)
            points[after_batches(present.counts)] = present
        return points

    def loader_states(self) -> list[Any] | None:
        """None unless every training loader can save and load its own."""
        loaders = self._position.loaders
        if not all(map(_has_state, loaders)):
            return None
        with tolerating(Exception, when="taking a loader's state"):
            return [copy.deepcopy(loader.state_dict()) for loader in loaders]
        return None

    def _take(self, phase: BatchPhase) -> ResumePoint:
        counts = self._position.counters(self._epoch)
        moment = f"{counts.epoch} {counts.batches} {phase}"
        states = self._loader_states.get(self._position.batches_fetched)
        buffers, callbacks = self.buffers.take(), self.callbacks.take()
        generators = self.generators.take(self._position.loaders)
        return ResumePoint(counts, phase, moment, generators, self._epoch_generators, states, buffers, callbacks)

    def _record(self, phase: BatchPhase) -> None:
        if not self.is_paused:
            self._points.append(self._take(phase))

    def _note_generators(self, when: str) -> None:
        self._epoch_generators = {**self._epoch_generators, when: self.generators.take(self._position.loaders)}

    def note_fetched(self, count: int, states: list[Any] | None) -> None:
        """The loaders have been moved to that batch, and may have read one ahead."""
        self._loader_states = {count + fetched: each for fetched, each in self._loader_states.items()} | {count: states}

    # The events

    def starting_epoch(self) -> Span:
        self._epoch = self._trainer.current_epoch
        self._note_generators("hooks")
        yield None

    def starting_loaders(self, owner: Any) -> Span:
        is_training = owner is self._position.fetcher
        if is_training:
            self._note_generators("loaders")
            self._loaders_have_state = all(map(_has_state, self._position.loaders))
        yield None
        if is_training:
            self._loader_states = {0: self.loader_states()}

    def reading_loaders(self, owner: Any) -> Span:
        yield None
        if self._loaders_have_state and owner is self._position.fetcher:
            self._loader_states[owner.fetched] = self.loader_states()
            self._loader_states.pop(owner.fetched - 3, None)

    def training_batch(self, fetcher: Any) -> Span:
        if self._position.batches_begun == 0:
            self._note_generators("batch")
            self._record(BatchPhase.READY)
        step = self._trainer.global_step
        yield None
        if self._trainer.global_step > step:
            self._record(BatchPhase.TRAINED)

    def following_batch(self) -> Span:
        self._has_validated = False
        yield None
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
        yield None

    def ending_epoch(self) -> Span:
        """An epoch that ``max_steps`` or ``should_stop`` cuts short keeps the resume point of its last step."""
        self._is_ending_epoch = True
        yield None
        self._is_ending_epoch = False
        if self._position.is_epoch_over:
            self._record(BatchPhase.EPOCH_ENDED)


def _has_state(loader: object) -> bool:
    return hasattr(loader, "state_dict") and hasattr(loader, "load_state_dict")
