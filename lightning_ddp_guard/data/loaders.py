"""What can be told of a loader without taking a batch from it."""

import math
from collections.abc import Iterator
from dataclasses import dataclass, field, replace
from typing import TYPE_CHECKING, Any

from torch.utils.data import BatchSampler, DataLoader, DistributedSampler, IterableDataset

from lightning_ddp_guard._errors import tolerating
from lightning_ddp_guard.compat.torch.data import shards_like_torch, size_before_dropping, workers_inside

if TYPE_CHECKING:
    import lightning.pytorch as pl


@dataclass(frozen=True)
class Sharding:
    """How a ``DistributedSampler`` splits a dataset."""

    size: int  # of the dataset
    replicas: int
    rank: int
    per_rank: int  # indices, padding included
    standard: bool = True  # false if a subclass or a wrapper splits in its own way
    seed: int | None = field(default=None, compare=False)  # None: not shuffled. It has no bearing on the sizes

    @property
    def last(self) -> int:
        """Where this rank's last index lies in the padded list. Beyond ``size``, that list starts over."""
        return self.rank + (self.per_rank - 1) * self.replicas

    @property
    def padded(self) -> bool:
        """Whether this rank's last index repeats a sample. No rank gets more than one such."""
        return self.standard and self.per_rank > 0 and self.last >= self.size


@dataclass(frozen=True)
class LoaderSpec:
    """The length, batching and sharding of one loader on one rank."""

    length: int | None  # in batches
    limit: float  # the most batches that the pass will take
    size: int | None = None  # in samples: of this rank's indices, or as a stream states it
    batch_size: int | None = None  # None: the batches are made by the user's code
    drop_last: bool = False
    stream: bool = False
    workers: int = 0
    sharding: Sharding | None = None
    one_shot: bool = False  # an iterator, which a second pass does not start afresh
    own_loop: bool = False  # a subclass's __iter__, which may count on len() batches
    whole: int | None = None  # the samples of all ranks, where the dataset itself drops some
    dataset_size: int | None = None  # of a dataset that is read by index

    @property
    def is_sharded(self) -> bool:
        return self.sharding is not None and self.sharding.replicas > 1

    @property
    def has_standard_split(self) -> bool:
        return self.is_sharded and self.sharding is not None and self.sharding.standard

    @property
    def limited(self) -> bool:
        return self.length is not None and self.limit < self.length

    @property
    def remainder(self) -> int:
        """The samples that the loader's ``drop_last`` leaves out, where that can be told in advance."""
        if self.drop_last and self.size and self.batch_size:
            return self.size % self.batch_size
        return 0

    @property
    def reaches_padding(self) -> bool:
        """Whether the pass would score a repeated sample on this rank."""
        return self.sharding is not None and self.sharding.padded and not self.limited and not self.remainder


def shard_of(trainer: "pl.Trainer") -> tuple[int, int]:
    """This rank's data-parallel rank, and how many there are. Under tensor parallelism several ranks have the same."""
    sampler = getattr(trainer.strategy, "distributed_sampler_kwargs", None) or {}
    return sampler.get("rank", trainer.global_rank), sampler.get("num_replicas", trainer.world_size)


def batcher_of(loader: Any) -> Any:
    """What groups the indices into batches, or None. A dataset that is indexed by lists gets it as ``sampler``."""
    batcher, sampler = getattr(loader, "batch_sampler", None), getattr(loader, "sampler", None)
    return sampler if batcher is None and isinstance(sampler, BatchSampler) else batcher


def index_sampler(loader: Any) -> Any:
    """The sampler of single indices that is in use. With a ``batch_sampler``, ``loader.sampler`` is a dummy."""
    batcher = batcher_of(loader)
    return getattr(loader if batcher is None else batcher, "sampler", None)


def describe_loader(loader: Any, limit: float) -> LoaderSpec:
    """Describe any kind of loader. One that cannot be looked into counts as a stream."""
    return _describe(loader, _length(loader), limit)


def describe_training_loader(loader: Any) -> LoaderSpec:
    """With no length: a batch sampler may shuffle in order to count its batches, which would change the training."""
    return _describe(loader, None, math.inf)


def _describe(loader: Any, length: int | None, limit: float) -> LoaderSpec:
    opaque = LoaderSpec(length, limit, stream=True, one_shot=isinstance(loader, Iterator))
    with tolerating(Exception, when="looking into a loader"):
        if isinstance(loader, DataLoader):
            return _describe_data_loader(loader, opaque)
        if sharding := _sharding(index_sampler(loader)):  # a wrapper, which may do anything with the batches
            return replace(opaque, stream=False, size=sharding.per_rank, sharding=replace(sharding, standard=False))
        return replace(opaque, workers=workers_inside(loader), whole=size_before_dropping(loader))
    return opaque


def _describe_data_loader(loader: DataLoader[Any], opaque: LoaderSpec) -> LoaderSpec:
    batcher, sampler = batcher_of(loader), index_sampler(loader)
    spec = replace(opaque, drop_last=bool(getattr(batcher, "drop_last", False)))
    if isinstance(loader.dataset, IterableDataset):
        size, whole = _length(loader.dataset), size_before_dropping(loader.dataset)
        return replace(spec, size=size, batch_size=loader.batch_size, workers=loader.num_workers, whole=whole)
    if isinstance(batcher, BatchSampler) and type(batcher).__iter__ == BatchSampler.__iter__:
        spec = replace(spec, batch_size=batcher.batch_size)
    own_loop = type(loader).__iter__ is not DataLoader.__iter__
    spec = replace(spec, stream=False, own_loop=own_loop, dataset_size=_length(loader.dataset))
    return replace(spec, size=_length(sampler), sharding=_sharding(sampler))


def _length(sized: Any) -> int | None:
    try:
        return len(sized)
    except (TypeError, NotImplementedError):
        return None


def _sharding(sampler: Any) -> Sharding | None:
    if isinstance(sampler, DistributedSampler):
        # A subclass that only wants Lightning to leave it in place has none of these attributes.
        with tolerating(AttributeError, TypeError, when="looking into a DistributedSampler"):
            size, per_rank = len(sampler.dataset), len(sampler)  # type: ignore[arg-type]
            standard = shards_like_torch(sampler) and per_rank * sampler.num_replicas == sampler.total_size
            seed = sampler.seed if sampler.shuffle else None
            return Sharding(size, sampler.num_replicas, sampler.rank, per_rank, standard, seed)
    return None
