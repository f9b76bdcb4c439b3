"""What an evaluation loader promises before a pass, and what it gave during it."""

import contextlib
from collections.abc import Iterator
from dataclasses import dataclass, field, replace
from typing import Any

from torch.utils.data import BatchSampler, DataLoader, DistributedSampler, IterableDataset

from lightning_ddp_guard.compat.torch import data as eval_data
from lightning_ddp_guard.evaluation.fingerprints import batch_prints, batch_size

_MOST_BATCHES, _MOST_PER_BATCH, _MOST_PRINTS = 64, 32, 256  # bounds of the sample in which duplicates are sought


@dataclass(frozen=True)
class Deal:
    """How a ``DistributedSampler`` shares out a dataset."""

    size: int  # of the dataset
    replicas: int
    rank: int
    each: int  # indices per rank, padding included
    standard: bool = True  # false if a subclass deals in its own way
    seed: int | None = None  # None: not shuffled

    @property
    def padded(self) -> bool:
        """Whether this rank's last index repeats a sample. No rank gets more than one such."""
        return self.standard and self.each > 0 and self.rank + (self.each - 1) * self.replicas >= self.size


@dataclass(frozen=True)
class Promise:
    """One loader on one rank."""

    length: int | None  # in batches
    limit: float  # the most batches that the pass will take
    size: int | None = None  # in samples: of this rank's indices, or as a stream states it
    batch_size: int | None = None  # None: the batches are made by the user's code
    drop_last: bool = False
    stream: bool = False
    workers: int = 0
    deal: Deal | None = None
    one_shot: bool = False  # an iterator, which a second pass does not start afresh
    own_loop: bool = False  # a subclass's __iter__, which may count on len() batches
    whole: int | None = None  # the samples of all ranks, where the dataset itself drops some

    @property
    def limited(self) -> bool:
        return self.length is not None and self.limit < self.length

    @property
    def remainder(self) -> int:
        """The samples that the loader's ``drop_last`` leaves out, where that can be told in advance."""
        return self.size % self.batch_size if self.drop_last and self.size and self.batch_size else 0

    @property
    def reaches_padding(self) -> bool:
        return self.deal is not None and self.deal.padded and not self.limited and not self.remainder


@dataclass(frozen=True)
class Reading:
    """What one loader gave one rank."""

    batches: int
    samples: int
    prints: tuple[tuple[int, ...], ...] = ()  # checksums of the first samples, per worker
    dropped: int | None = None  # by a stream's drop_last, where they could be counted
    counted: bool = True  # false if `samples` is a guess from the shapes of the batches


def _length(sized: Any) -> int | None:
    try:
        return len(sized)
    except (TypeError, NotImplementedError):
        return None


def index_sampler(loader: Any) -> Any:
    """The sampler of single indices that is in use. With a ``batch_sampler``, ``loader.sampler`` is a dummy."""
    batcher = getattr(loader, "batch_sampler", None)
    return getattr(loader if batcher is None else batcher, "sampler", None)


def dataset_sources(loader: Any) -> dict[str, object]:
    """The objects that decide which sample an index stands for, in a loader that has a ``Deal``."""
    sampler = index_sampler(loader)
    return {"dataset": getattr(loader, "dataset", sampler.dataset), "sampler": eval_data.wrapped_sampler(sampler)}


def read_promise(loader: Any, limit: float) -> Promise:
    opaque = Promise(_length(loader), limit, stream=True, one_shot=isinstance(loader, Iterator))
    with contextlib.suppress(Exception):  # whatever kind of loader it is, the audit must not stop the job
        return _read_data_loader(loader, opaque) if isinstance(loader, DataLoader) else _read_other(loader, opaque)
    return opaque


def _read_data_loader(loader: DataLoader[Any], opaque: Promise) -> Promise:
    batcher: Any = loader.batch_sampler
    known = replace(opaque, drop_last=bool(getattr(batcher, "drop_last", False)))
    if isinstance(loader.dataset, IterableDataset):
        size, whole = _length(loader.dataset), eval_data.size_before_dropping(loader.dataset)
        return replace(known, size=size, batch_size=loader.batch_size, workers=loader.num_workers, whole=whole)
    sampler = index_sampler(loader)
    return replace(
        known,
        stream=False,
        size=_length(sampler),
        batch_size=batcher.batch_size if _batches_like_torch(batcher) else None,
        deal=_read_deal(sampler),
        own_loop=type(loader).__iter__ is not DataLoader.__iter__,
    )


def _read_other(loader: Any, opaque: Promise) -> Promise:
    if deal := _read_deal(index_sampler(loader)):  # a wrapper, which may do anything with the batches
        return replace(opaque, stream=False, size=deal.each, deal=replace(deal, standard=False))
    return replace(opaque, workers=eval_data.workers_inside(loader), whole=eval_data.size_before_dropping(loader))


def _batches_like_torch(batcher: object) -> bool:
    return isinstance(batcher, BatchSampler) and type(batcher).__iter__ is BatchSampler.__iter__


def _read_deal(sampler: Any) -> Deal | None:
    if not isinstance(sampler, DistributedSampler):
        return None
    try:
        size, each = len(sampler.dataset), len(sampler)  # type: ignore[arg-type]
        standard = eval_data.deals_like_torch(sampler) and each * sampler.num_replicas == sampler.total_size
        return Deal(size, sampler.num_replicas, sampler.rank, each, standard, sampler.seed if sampler.shuffle else None)
    except (AttributeError, TypeError):  # a subclass that only wants Lightning to leave it in place
        return None


@dataclass
class Tally:
    """Counts one loader's batches as they go by. ``seek_duplicates`` also takes checksums of the first few."""

    promise: Promise
    seek_duplicates: bool
    batches: int = 0
    _samples: int = 0
    _counted: bool = True
    _prints: list[list[int]] = field(default_factory=list)

    def __post_init__(self) -> None:
        self._prints = [[] for _ in range(max(1, self.promise.workers))]
        self._by_index = not self.promise.stream and self.promise.batch_size is not None

    def add(self, batch: Any) -> None:
        if not self._by_index:
            size, most = batch_size(batch), self.promise.batch_size
            if not self.batches:
                self._counted = size is not None and size == most
            self._samples += (most or 1) if size is None or (most and size > most) else size
        if self.seek_duplicates:
            self._take_prints(batch)
        self.batches += 1

    def _take_prints(self, batch: Any) -> None:
        turn = self.batches % len(self._prints)  # a DataLoader asks its workers in turn
        self.seek_duplicates = False
        if turn or (self.batches < _MOST_BATCHES and sum(map(len, self._prints)) < _MOST_PRINTS):
            with contextlib.suppress(Exception):  # whatever a batch holds, the audit must not stop the job
                self._prints[turn] += batch_prints(batch, _MOST_PER_BATCH)
                self.seek_duplicates = True

    def reading(self, withheld: bool, taken: int | None) -> Reading:
        """``taken`` is how many samples the loader took from its stream, if they were counted."""
        promise, samples = self.promise, self._samples
        if self._by_index:
            assert promise.batch_size is not None
            samples = self.batches * promise.batch_size
            if promise.size is not None:
                samples = promise.size - 1 if withheld else min(samples, promise.size)
        dropped = taken % promise.batch_size if taken is not None and promise.batch_size else None
        return Reading(self.batches, samples, tuple(map(tuple, self._prints)), dropped, self._counted)
