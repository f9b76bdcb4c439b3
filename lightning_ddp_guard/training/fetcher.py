"""A fetcher that stands in for Lightning's through one epoch, so that all ranks take the same number of steps.

A rank whose data has ended gets ``NO_BATCH`` for as long as the epoch goes on. Whether it does is known from each
step's exchange. Where that is too late or not sure, the ranks also make one more collective before each batch.
"""

from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Any

import numpy as np
from msgspec import Struct

from lightning_ddp_guard.data.loaders import LoaderSpec, describe_training_loader
from lightning_ddp_guard.loop import LoopPosition
from lightning_ddp_guard.loop.position import NO_BATCH
from lightning_ddp_guard.syncing.exchange import exchange
from lightning_ddp_guard.syncing.logged_values import Floats
from lightning_ddp_guard.training.lockstep import Uneven
from lightning_ddp_guard.training.rules import Reason
from lightning_ddp_guard.training.step_exchange import StepExchange, StepOutcome
from lightning_ddp_guard.training.stopwatch import Moment, Stopwatch

if TYPE_CHECKING:
    import lightning.pytorch as pl

Flags = Sequence[bool] | Floats  # one for each rank


class UnevenPolicy(Struct):
    """How one ``fit`` treats uneven data. It is the same on every rank."""

    uneven: Uneven
    lockstep: Reason | None = None  # once there is a reason, it stays
    needs_last_early: bool = False  # the script has been seen to ask in a step whether it is the last

    @property
    def stops_at_shortest(self) -> bool:
        return self.uneven is Uneven.STOP or self.lockstep is not None


class _Start(Struct, frozen=True):
    """What each rank tells the others as an epoch starts."""

    has_batch: bool
    is_last: bool
    length: int | None
    is_sure: bool  # it knows of each batch whether another follows
    lockstep: Reason | None


class UnevenFetcher:
    """Lightning takes ``next(batches)`` and reads ``done``.

    ``on_batch`` sees each batch before it goes to a device, and None where this rank has none. ``all_have_none`` is a
    collective, for a rank whose loader has given None.
    """

    def __init__(
        self,
        trainer: "pl.Trainer",
        position: LoopPosition,
        policy: UnevenPolicy,
        watch: Stopwatch,
        on_batch: Callable[[Any], None],
        all_have_none: Callable[[], bool],
    ) -> None:
        self.done = False  # as far as is known, this batch is the epoch's last
        self.absence: StepOutcome | None = None  # why this rank has no batch in this step
        self.knows_of_next = False  # the step's exchange has said whether another step follows
        self.lengths: list[int | None] = []  # of each rank's data, in batches
        self.outlasting: list[int] = []  # the ranks that had data left when the epoch ended with the shortest
        self.shows_batches = True  # to `on_batch`, which is told of a missing one in any case
        self.step_fetches = position.step_fetches  # then the loop keeps its own fetcher
        self._trainer, self._position, self._fetcher = trainer, position, position.fetcher
        self._policy, self._watch = policy, watch
        self._on_batch, self._all_have_none = on_batch, all_have_none
        self._has_ended = self._are_lengths_even = self._always_meets = False

    def __next__(self) -> Any:
        if self._watch.is_on:
            self._watch.mark(Moment.FETCH)
        item = self._fetch()
        if self._watch.is_on:
            self._watch.mark(Moment.FETCHED)
        if not self.lengths:
            self.start(has_batch=item is not None)
        elif self._always_meets or not self.knows_of_next:
            step_exchange = StepExchange(
                "the next batch", self._trainer.strategy.root_device, [item is None, self.is_last]
            )
            self._meet(*step_exchange.read().rows.T)
        elif self._are_lengths_even:
            self.done = item is not None and self._fetcher.done
        else:
            self.done = self._position.batches_begun + 1 == self._trainer.num_training_batches
        self.knows_of_next, self.absence = False, None
        if item is None or item[0] is None:
            return self._without_batch(item)
        if self.shows_batches:
            self._on_batch(item[0])
        return item

    @property
    def is_last(self) -> bool:
        """Whether this rank has no further batch."""
        return self._has_ended or self._fetcher.done

    def start(self, *, has_batch: bool) -> None:
        """A collective. Raises StopIteration if the epoch has no step."""
        policy, length = self._policy, self._fetcher.length
        specs = map(describe_training_loader, self._position.loaders)
        is_sure = length is None or all(map(_has_exact_length, specs))  # with no length, Lightning reads a batch ahead
        mine = _Start(has_batch, self.is_last, length, is_sure, policy.lockstep)
        starts = exchange("the start of the training epoch", mine)

        self.lengths = [each.length for each in starts]
        self._are_lengths_even = len(set(self.lengths)) == 1
        policy.lockstep = next(filter(None, (each.lockstep for each in starts)), None)
        self.fit_length()
        self._always_meets = not all(each.is_sure for each in starts)
        # Accumulated gradients are averaged in the last batch, and DDP must know that before its forward.
        if policy.needs_last_early or self._trainer.accumulate_grad_batches > 1:
            self.tell_last_early()
        self._meet([not each.has_batch for each in starts], [each.is_last for each in starts])

    def tell_last_early(self) -> None:
        """From now on know before each step whether it is the last, which with no length takes a collective."""
        self._always_meets |= None in self.lengths

    def fit_length(self) -> None:
        """Make Lightning's length of the epoch that of the longest data, or of the shortest."""
        if not self._are_lengths_even and None not in self.lengths:
            choose = min if self._policy.stops_at_shortest else max
            self._position.set_length(choose(length or 0 for length in self.lengths))

    def end_step(self, are_last: Flags) -> None:
        """Given for each rank whether it has no further batch, tell Lightning whether the epoch is over."""
        self.knows_of_next, self.done = True, len(are_last) > 0 and self._ends(are_last)
        self._position.is_last_batch = self.done
        if self.done and self.step_fetches:
            self._fetcher.done = True

    def _fetch(self) -> Any:
        """None at the end of this rank's data."""
        fetcher = self._fetcher
        # After a resume, a rank with short data may be past its end already.
        if fetcher.length is not None and fetcher.length < self._trainer.num_training_batches:
            self._has_ended |= fetcher.fetched >= fetcher.length
        item = None if self._has_ended else next(fetcher, None)
        self._has_ended = item is None
        return item

    def _meet(self, have_none: Flags, are_last: Flags) -> None:
        if self._ends(have_none):
            raise StopIteration
        self.done = self._ends(are_last)

    def _ends(self, have_ended: Flags) -> bool:
        """Whether the epoch ends, given for each rank whether its data does."""
        if not any(have_ended):
            return False
        if self._policy.stops_at_shortest:
            self.outlasting = np.flatnonzero(np.logical_not(have_ended)).tolist()
            return True
        return all(have_ended)

    def _without_batch(self, item: Any) -> Any:
        if self._policy.lockstep is not None:
            if item is None:
                raise StopIteration
            return item
        if item is not None and self._all_have_none():
            return item  # Lightning passes over it, and no rank waits for another
        self.absence = StepOutcome.IDLE if item is None else StepOutcome.GOT_NONE
        self._on_batch(None)
        return NO_BATCH, 0, 0


def _has_exact_length(spec: LoaderSpec) -> bool:
    """A stream's length, or that of a sampler of the user's own, is only a promise."""
    return not spec.stream and not spec.own_loop and spec.has_standard_split and spec.batch_size is not None
