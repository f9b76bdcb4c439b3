"""The place of the training loaders: how it is noted as they are read, and how a resumed run gets them back to it."""

import collections
import copy
import itertools
import pickle
from collections.abc import Callable
from typing import TYPE_CHECKING, Any, NamedTuple

from lightning_ddp_guard._errors import tolerating
from lightning_ddp_guard.compat.lightning.hooks import restores_own_state
from lightning_ddp_guard.compat.torch import skipping
from lightning_ddp_guard.compat.torch.data import have_states, wrapped_sampler
from lightning_ddp_guard.data.checksums import UnreadableData, batch_checksums, row_checksums
from lightning_ddp_guard.loop import LoopPosition, Order, Proceed, Scope, Span, Subscriber
from lightning_ddp_guard.syncing.exchange import exchange

if TYPE_CHECKING:
    import lightning.pytorch as pl

_BYTES_A_BATCH = 2000  # of state: a larger one is taken less often, so that a step's cost does not grow with it


class LoaderPlace(NamedTuple):
    """Load the states, which were taken after ``at`` batches of the epoch, and read on until ``fetched``."""

    epoch: int
    at: int
    fetched: int
    pickled: bytes  # by this process, as the quickest deep copy

    def as_state(self) -> dict[str, Any]:
        return {"loaders": pickle.loads(self.pickled), "place": self[:3]}


class LoaderStates(Subscriber):
    """Takes the states of loaders that have ``state_dict`` and ``load_state_dict``.

    Only after a batch: until its first, a lazy loader gives the state of the last epoch, and may spoil a loaded one.
    """

    order = Order.RESUMING

    def __init__(self, position: LoopPosition) -> None:
        self.is_paused = False
        self._position = position
        self._taken: collections.deque[tuple[int, bytes]] = collections.deque(maxlen=3)  # in this epoch
        self._latest: LoaderPlace | None = None

    def place(self, epoch: int) -> LoaderPlace | None:
        """It is in the last epoch until this one has a state. It leaves a batch to read, to wake a lazy loader."""
        fetched = self._position.batches_fetched
        usable = [each for each in self._taken if each[0] < fetched] or [
            each for each in self._taken if each[0] == fetched
        ]
        if usable:
            self._latest = LoaderPlace(epoch, usable[-1][0], fetched, usable[-1][1])
        return self._latest

    def go_on_from(self, place: LoaderPlace) -> None:
        self._latest = place
        self._taken.append((place.at, place.pickled))

    def starting_loaders(self, owner: Any) -> Span:
        if owner is self._position.fetcher:
            self._taken.clear()
        yield None

    def reading_loaders(self, owner: Any) -> Span:
        yield None
        if self.is_paused or owner is not self._position.fetcher:
            return
        if self._taken and owner.fetched <= self._taken[-1][0] + len(self._taken[-1][1]) // _BYTES_A_BATCH:
            return
        if (states := states_of(self._position.loaders)) is not None:
            with tolerating(Exception, when="copying a loader's state"):
                self._taken.append((owner.fetched, pickle.dumps(states)))


class EpochOpening(Subscriber):
    """Notes how each epoch's data begins, for a script that restores a state of its own.

    If the data begins otherwise after a restart, the script has moved it on, and it must not be moved on again.
    """

    order = Order.RESUMING

    def __init__(self, trainer: "pl.Trainer", position: LoopPosition) -> None:
        self.checksums: list[int] | None = None  # of the first indices or, for a stream, of the first batch
        self._trainer, self._position = trainer, position
        self._samplers: list[skipping.Skip] | None = None  # until the first batch has come

    def starting_loaders(self, owner: Any) -> Span:
        with Scope(self._trainer) as scope:
            if owner is self._position.fetcher and not self._position.step_fetches:
                loaders, self.checksums = self._position.loaders, None
                is_indexed = all(skipping.can_skip(loader, 0) for loader in loaders)
                self._samplers = [skipping.Skip(scope.patches, loader, 0) for loader in loaders if is_indexed]
            yield None

    def receiving_batch(self, batch: Any) -> Span:
        if self._samplers is not None and self._trainer.training:
            self.note(batch)
        yield None

    def note(self, batch: Any) -> None:
        samplers, self._samplers = self._samplers, None
        with tolerating(UnreadableData, when="noting an epoch's first batch"):
            firsts = [[len(each), each.first] for each in samplers or ()]
            self.checksums = row_checksums(firsts, len(firsts)) if firsts else batch_checksums(batch, 4)

    def keep(self, checksums: list[int] | None) -> None:
        """Those of the epoch as it first began."""
        self.checksums, self._samplers = checksums, None


class LoaderMover:
    """Takes the loaders to a resume point. ``own`` is this rank's state there."""

    def __init__(
        self, trainer: "pl.Trainer", position: LoopPosition, recorder: LoaderStates, own: dict[str, Any]
    ) -> None:
        self._trainer, self._position, self._recorder = trainer, position, recorder
        self._states, self._opening = own.get("loaders"), own.get("opening")
        self._epoch, self._at, self._fetched = own.get("place", (-1, 0, 0))

    def end_last_epoch(self, epoch: int) -> None:
        """A loader with a state is taken through the end of the epoch before, and goes on from there by itself."""
        period = self._trainer.reload_dataloaders_every_n_epochs  # type: ignore[attr-defined]
        if self._states and self._epoch < epoch and not (period and epoch % period == 0):
            self._replay(lambda: iter(self._position.fetcher))
            self.end_resumed_epoch()

    def end_resumed_epoch(self) -> None:
        """litdata keeps to a loaded state until it is asked for a batch too many, and Lightning stops at its length."""
        for loader in self._position.loaders if self._states else ():
            if getattr(loader, "restore", None) is True:
                loader.restore = False

    def move_within_epoch(self, restart: Callable[[], None], epoch: int, fetched: int, opening: EpochOpening) -> str:
        """``restart`` makes the epoch's iterators, from the random state that they had. Returns what is not exact."""
        loaders, fetcher = self._position.loaders, self._position.fetcher
        if self._states and self._epoch == epoch:
            self._replay_in_same_order(restart)
            return ""
        if fetched and restores_own_state(self._trainer) and self._has_moved_itself(restart, opening):
            fetcher.fetched += fetched
            return "the place in the data, which the script restores by itself"
        can_skip = not have_states(loaders) and all(skipping.can_skip(loader, fetched) for loader in loaders)
        with Scope(self._trainer) as scope:
            skips = [skipping.Skip(scope.patches, loader, fetched) for loader in loaders if can_skip]
            restart()
        for skip in skips:
            skip.now()
        if can_skip:
            fetcher.fetched += fetched
        else:
            _drop(fetcher, fetched)
        if fetched:
            opening.keep(self._opening)
        if can_skip or not fetched or (have_states(loaders) and (self._states or epoch == 0)):
            return ""
        return f"a loader has no state to restore, so its first {fetched} batches were read again and dropped"

    def _replay(self, restart: Callable[[], object]) -> None:
        fetcher, self._recorder.is_paused = self._position.fetcher, True
        for loader, state in zip(self._position.loaders, self._states or (), strict=False):
            loader.load_state_dict(copy.deepcopy(state))
        restart()
        fetcher.fetched += self._at
        _drop(fetcher, self._fetched - self._at)
        self._recorder.is_paused = False
        self._recorder.go_on_from(LoaderPlace(self._epoch, self._at, self._fetched, pickle.dumps(self._states)))

    def _replay_in_same_order(self, restart: Callable[[], None]) -> None:
        """Lightning's wrapper of a sampler draws an order at each ``iter``, and torchdata calls that again to load."""
        samplers = [getattr(getattr(each, "batch_sampler", each), "sampler", None) for each in self._position.loaders]
        wrappers: list[Any] = [sampler for sampler in samplers if wrapped_sampler(sampler) is not None]
        with Scope(self._trainer) as scope:
            if wrappers:
                restart()
            for wrapper in wrappers:
                scope.patches.intercept(wrapper.dataset, "reset", lambda _: None)
            self._replay(restart)

    def _has_moved_itself(self, restart: Callable[[], None], opening: EpochOpening) -> bool:
        """A collective, since a rank that died may not know how its epoch began. The first batch is put back."""
        restart()
        fetcher, has_moved = self._position.fetcher, False
        if self._opening is not None:
            first = fetcher.batches[:1] or list(itertools.islice(iter(fetcher.iterator.__next__, None), 1))
            if not fetcher.batches:
                fetcher.iterator = itertools.chain(first, iter(fetcher.iterator.__next__, None))
            opening.note(first[0][0] if first else None)
            has_moved = opening.checksums != self._opening
        opening.keep(self._opening)
        return any(exchange("the place in the data", has_moved))


class OwnOrder(Subscriber):
    """For an epoch after a plain checkpoint. Lightning has started the workers before it told the sampler the epoch."""

    order = Order.RESTORING

    def __init__(self, position: LoopPosition) -> None:
        self._position, self._is_due = position, True

    def start_batches(self, proceed: Proceed, fetcher: Any) -> None:
        loaders, is_due, self._is_due = self._position.loaders, self._is_due, False
        is_indexed = not have_states(loaders) and all(skipping.can_skip(loader, 0) for loader in loaders)
        if is_due and is_indexed and not self._position.batches_begun and any(each.num_workers for each in loaders):
            iter(fetcher)
        proceed(fetcher)


def states_of(loaders: list[Any]) -> list[Any] | None:
    """None unless every one can save and load its own."""
    with tolerating(Exception, when="taking a loader's state"):
        return [loader.state_dict() for loader in loaders] if have_states(loaders) else None
    return None


def workers_shortfall(loaders: list[Any], epoch: int, fetched: int) -> str:
    """A worker's generators cannot be read or set. It is seeded as it starts: in each epoch, unless it persists."""
    with_workers = [loader for loader in loaders if getattr(loader, "num_workers", 0)]
    if any(getattr(loader, "persistent_workers", False) for loader in with_workers) and (epoch or fetched):
        return "any random draws in DataLoader workers, which persist"
    return "any random draws in DataLoader workers, for the rest of this epoch" if with_workers and fetched else ""


def _drop(fetcher: Any, batches: int) -> None:
    source = getattr(fetcher, "iterator_wrapper", fetcher)  # the former where a step takes `dataloader_iter`
    for _ in range(batches):
        if next(source, None) is None:
            return
