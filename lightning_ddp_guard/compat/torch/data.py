"""What loaders, samplers and streams know of themselves but do not publish.

The attributes of the user's objects are read with a default, since only some kinds of sampler or dataset have them.
"""

import collections
import itertools
import pkgutil
import weakref
from collections.abc import Callable, Iterator
from typing import Any

from torch.utils.data import DataLoader, DistributedSampler

from lightning_ddp_guard._patching import Patches, Proceed, Wrapper
from lightning_ddp_guard.compat.features import Feature, names_in

_FETCHER = "torch.utils.data._utils.fetch:_IterableDatasetFetcher"
_COUNTING = Feature("ValSyncCheck cannot count what drop_last takes from a stream", names_in(_FETCHER, "dataset_iter"))
_ITERATOR = "torch.utils.data.dataloader:_BaseDataLoaderIter"
_INDICES = Feature("the samples behind a non-finite loss are not named", names_in(_ITERATOR, "_next_index"))
_MOST_AHEAD = 512  # batches that the workers of one loader may have been asked for
_BATCHES = Feature("a loader's batches do not count as progress", names_in(_ITERATOR, "__next__", "_num_yielded"))


def wrap_next_batch(patches: Patches, wrapper: Wrapper) -> None:
    """The method through which the iterator of any DataLoader gives a batch."""
    if _BATCHES.is_available():
        patches.wrap(pkgutil.resolve_name(_ITERATOR), "__next__", wrapper)


def batches_given(iterator: Any) -> int:
    return int(iterator._num_yielded)


def _is_lightnings_wrapper(cls: type) -> bool:
    package = cls.__module__.partition(".")[0]
    return cls.__name__ == "DistributedSamplerWrapper" and package in ("lightning", "pytorch_lightning")


def shards_like_torch(sampler: DistributedSampler[Any]) -> bool:
    """Whether rank r of n gets positions r, r + n, ... of a list whose end is padded."""
    author = next(cls for cls in type(sampler).__mro__ if "__iter__" in vars(cls))
    return author is DistributedSampler or _is_lightnings_wrapper(author)


def have_states(loaders: list[Any]) -> bool:
    """Whether each can save and load its own place."""
    return all(hasattr(loader, "state_dict") and hasattr(loader, "load_state_dict") for loader in loaders)


def wrapped_sampler(sampler: Any) -> object:
    """The user's own sampler, where Lightning has put a distributed one around it."""
    if _is_lightnings_wrapper(type(sampler)):
        return getattr(sampler.dataset, "_sampler", None)
    return None


def size_before_dropping(dataset: Any) -> int | None:
    """The whole size of a litdata stream that drops samples to make the ranks even. Its ``len`` is one rank's."""
    is_litdata = any(cls.__module__.startswith("litdata.") for cls in type(dataset).__mro__)
    if is_litdata and getattr(dataset, "drop_last", False) and getattr(dataset, "region_of_interest", None):
        return int(sum(end - start for start, end in dataset.region_of_interest))
    return None


def workers_inside(loader: object) -> int:
    """The workers of the DataLoader that a webdataset ``WebLoader`` wraps, unless it rearranges the batches."""
    match getattr(loader, "__dict__", {}).get("pipeline"):
        case [DataLoader() as inner]:
            return inner.num_workers
    return 0


def draws_shards_at_random(loader: object) -> bool:
    """Whether it reads a webdataset with ``resampled=True``, in which two ranks may draw one shard by design."""
    stages = getattr(loader, "__dict__", {}).get("pipeline")
    if isinstance(stages, list):
        return any("Resampled" in type(stage).__name__ or draws_shards_at_random(stage) for stage in stages)
    return isinstance(loader, DataLoader) and draws_shards_at_random(loader.dataset)


def count_stream_items(patches: Patches, dataset: object, *, warn: bool) -> Callable[[], int | None]:
    """Count what a DataLoader takes from ``dataset`` in this process, the batch that it drops included.

    Returns a function that gives the count, once, or None if the loader was not seen to start.
    """
    counters: list[Iterator[int]] = []

    def init(wrapped: Proceed, fetcher: Any, args: Any, kwargs: Any) -> None:
        wrapped(*args, **kwargs)
        if fetcher.dataset is dataset and not counters:
            counters.append(itertools.count())
            fetcher.dataset_iter = (item for item, _ in zip(fetcher.dataset_iter, counters[0], strict=False))

    if _COUNTING.is_available(warn=warn):
        patches.wrap(pkgutil.resolve_name(_FETCHER), "__init__", init)
    return lambda: next(itertools.chain(*counters), None)


class RecentIndices:
    """Remembers the latest indices of every DataLoader iterator, which hands them to its dataset and keeps none."""

    def __init__(self) -> None:
        self._recent: weakref.WeakKeyDictionary[Any, collections.deque[Any]] = weakref.WeakKeyDictionary()

    def install(self, patches: Patches, *, warn: bool) -> None:
        def next_index(wrapped: Proceed, iterator: Any, args: Any, kwargs: Any) -> Any:
            indices = wrapped(*args, **kwargs)
            if (recent := self._recent.get(iterator)) is None:
                recent = self._recent[iterator] = collections.deque(maxlen=_MOST_AHEAD)
            recent.append(indices)
            return indices

        if _INDICES.is_available(warn=warn):
            patches.wrap(pkgutil.resolve_name(_ITERATOR), "_next_index", next_index)

    def of_last_batch(self, iterator: Any, read_ahead: int) -> list[Any]:
        """Not counting those that its reader has read ahead. Empty where they are unknown, as for a stream."""
        recent = next((each for known, each in self._recent.items() if known is iterator), ())
        ahead = read_ahead + getattr(iterator, "_send_idx", 0) - getattr(iterator, "_rcvd_idx", 0)
        if ahead >= len(recent) or not getattr(iterator, "_in_order", True):
            return []
        indices = recent[-1 - ahead]
        if hasattr(indices, "tolist"):
            indices = indices.tolist()
        return [index for index in (indices if isinstance(indices, list | range) else [indices]) if index is not None]
