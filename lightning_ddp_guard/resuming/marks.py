"""Marks: the places from which training could go on exactly, noted as the loop passes them.

Gradients that are half accumulated cannot be saved, since each rank has its own. But until the next optimizer step the
weights stay as they are. So a checkpoint from any moment pairs the weights of that moment with the latest mark, and
the resumed run repeats the batches since, from the same random state.
"""

import collections
import copy
from enum import IntEnum
from typing import Any

from msgspec import Struct, structs

from lightning_ddp_guard._errors import tolerating
from lightning_ddp_guard._patching import Patches, Proceed
from lightning_ddp_guard.compat.lightning import position
from lightning_ddp_guard.compat.lightning.position import Counts
from lightning_ddp_guard.resuming.generators import Generators, States
from lightning_ddp_guard.resuming.snapshots import BufferCopy, Buffers, CallbackStates

_KEPT = 4  # the rank that writes a rescue may be a mark or two behind this one


class Phase(IntEnum):
    """How far the loop is with what follows a batch. The numbers are stored."""

    TRAINED = 0  # a validation may be due
    VALIDATED = 1  # plateau schedulers that step with the optimizer are due
    READY = 2  # the next batch, or the hooks that end the epoch
    EPOCH_ENDING = 3  # plateau schedulers that step with the epoch are due
    EPOCH_ENDED = 4


class Mark(Struct, frozen=True):
    counts: Counts
    phase: Phase
    moment: str  # the same on ranks whose generators have had the same things to do
    generators: States
    epoch_generators: dict[str, States]  # as the epoch's hooks, its loaders and its first batch began
    loader_states: list[Any] | None
    buffers: BufferCopy
    callbacks: dict[str, Any]

    def own_state(self) -> dict[str, Any]:
        """What differs from rank to rank, but for the buffers."""
        return {"generators": self.generators, "epoch": self.epoch_generators, "loaders": self.loader_states}


def after_batches(counts: Counts) -> str:
    """A moment for any time between one batch and the next."""
    return f"after {counts.total}"


class Marker:
    """It works on the main thread. Once the job is halted, other threads may call ``for_checkpoint`` and ``recent``."""

    def __init__(self, trainer: Any) -> None:
        self.is_paused = True  # until the loops start, and while a resumed run gets back to its place
        self.generators = Generators(trainer.strategy.root_device)
        self.buffers = Buffers(trainer.lightning_module, trainer.strategy.root_device)
        self.callbacks = CallbackStates(trainer)
        self._trainer = trainer
        self._marks: collections.deque[Mark] = collections.deque(maxlen=_KEPT)
        self._epoch = 0
        self._epoch_generators: dict[str, States] = {}
        self._loader_states: dict[int, list[Any] | None] = {}  # by the number of batches fetched
        self._has_validated = self._is_ending_epoch = False

    def install(self, patches: Patches) -> None:
        fit_loop, epoch_loop = self._trainer.fit_loop, self._trainer.fit_loop.epoch_loop
        position.wrap_fetchers(patches, self._trainer, start=self._start_loaders, fetch=self._fetch)
        patches.intercept(fit_loop, "on_advance_start", self._start_epoch)
        patches.intercept(fit_loop, "on_advance_end", self._end_epoch)
        patches.intercept(epoch_loop, "advance", self._run_batch)
        patches.intercept(epoch_loop, "on_advance_end", self._follow_batch)
        patches.intercept(epoch_loop.val_loop, "run", self._validate)

    def start_at(self, epoch: int, phase: Phase, moment: str, epoch_generators: dict[str, States]) -> None:
        """A resumed run is back at its mark."""
        self._epoch, self.is_paused = epoch, False
        self._epoch_generators = {**self._epoch_generators, **epoch_generators}
        self._marks.append(structs.replace(self._take(phase), moment=moment))

    def for_checkpoint(self, hook: str) -> Mark | None:
        """The mark that goes with the weights as they are. ``hook`` is the one that saves, and empty for a rescue."""
        if not self._marks:
            return None
        mark = self._marks[-1]
        if self._trainer.global_step > mark.counts.step:
            return self._take(Phase.TRAINED)
        if hook and self._is_ending_epoch and position.is_epoch_over(self._trainer):
            return self._take(Phase.EPOCH_ENDING)
        if hook == "on_validation_end" and mark.phase is Phase.TRAINED:
            return self._take(Phase.VALIDATED)
        return mark

    def recent(self) -> dict[str, Mark]:
        """By moment. The rank that writes a rescue may have got further, so the present is among them too."""
        marks = {mark.moment: mark for mark in list(self._marks)}
        if marks:
            last = self._marks[-1]
            is_between_epochs = last.phase is Phase.EPOCH_ENDED
            present = last if is_between_epochs else self._take(Phase.TRAINED)
            marks[after_batches(present.counts)] = present
        return marks

    def loader_states(self) -> list[Any] | None:
        """None unless every training loader can save and load its own."""
        loaders = position.loaders_of(self._trainer)
        if not all(hasattr(loader, "state_dict") and hasattr(loader, "load_state_dict") for loader in loaders):
            return None
        with tolerating(Exception, when="taking a loader's state"):
            return [copy.deepcopy(loader.state_dict()) for loader in loaders]
        return None

    def _take(self, phase: Phase) -> Mark:
        counts = position.counts_of(self._trainer, self._epoch)
        moment = f"{counts.epoch} {counts.batches} {phase}"
        states = self._loader_states.get(position.batches_fetched(self._trainer))
        buffers, callbacks = self.buffers.take(), self.callbacks.take()
        return Mark(counts, phase, moment, self._random(), self._epoch_generators, states, buffers, callbacks)

    def _mark(self, phase: Phase) -> None:
        if not self.is_paused:
            self._marks.append(self._take(phase))

    def _random(self) -> States:
        return self.generators.take(position.loaders_of(self._trainer))

    def _note_generators(self, when: str) -> None:
        self._epoch_generators = {**self._epoch_generators, when: self._random()}

    # The wrappers

    def _start_loaders(self, wrapped: Proceed, fetcher: Any, args: Any, kwargs: Any) -> Any:
        if fetcher is not position.fetcher_of(self._trainer):
            return wrapped(*args, **kwargs)
        self._note_generators("loaders")
        result = wrapped(*args, **kwargs)
        self._loader_states = {0: self.loader_states()}
        return result

    def _fetch(self, wrapped: Proceed, fetcher: Any, args: Any, kwargs: Any) -> Any:
        batch = wrapped(*args, **kwargs)
        if fetcher is position.fetcher_of(self._trainer):
            self._loader_states[fetcher.fetched] = self.loader_states()
            self._loader_states.pop(fetcher.fetched - 3, None)
        return batch

    def note_fetched(self, count: int, states: list[Any] | None) -> None:
        """The loaders have been moved to that batch, and may have read one ahead."""
        self._loader_states = {count + fetched: each for fetched, each in self._loader_states.items()} | {count: states}

    def _start_epoch(self, proceed: Proceed) -> None:
        self._epoch = self._trainer.current_epoch
        self._note_generators("hooks")
        proceed()

    def _run_batch(self, proceed: Proceed, fetcher: Any) -> None:
        if position.batches_begun(self._trainer) == 0:
            self._note_generators("batch")
            self._mark(Phase.READY)
        step = self._trainer.global_step
        proceed(fetcher)
        if self._trainer.global_step > step:
            self._mark(Phase.TRAINED)

    def _validate(self, proceed: Proceed) -> Any:
        self._has_validated = True
        return proceed()

    def _follow_batch(self, proceed: Proceed, fetcher: Any) -> None:
        self._has_validated = False
        proceed(fetcher)
        if not self._marks or (mark := self._marks[-1]).phase >= Phase.READY:
            return  # gradients are being accumulated
        if self._has_validated:
            self._mark(Phase.READY)
        else:
            counts = position.counts_of(self._trainer, self._epoch)
            self._marks[-1] = structs.replace(mark, counts=counts, phase=Phase.READY)

    def _end_epoch(self, proceed: Proceed) -> None:
        """An epoch that ``max_steps`` or ``should_stop`` cuts short keeps the mark of its last step."""
        self._is_ending_epoch = True
        proceed()
        self._is_ending_epoch = False
        if position.is_epoch_over(self._trainer):
            self._mark(Phase.EPOCH_ENDED)
