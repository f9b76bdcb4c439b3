"""Starts a DataLoader in the middle of its epoch, by dropping indices before any sample is loaded."""

import itertools
from collections.abc import Iterator
from typing import Any

from torch.utils.data import DataLoader, IterableDataset

from lightning_ddp_guard._patching import Patches


def can_skip(loader: object, batches: int) -> bool:
    if not isinstance(loader, DataLoader) or type(loader).__iter__ is not DataLoader.__iter__:
        return False
    is_indexed = hasattr(DataLoader, "_index_sampler") and not isinstance(loader.dataset, IterableDataset)
    return is_indexed and hasattr(loader._index_sampler, "__len__") and batches <= len(loader)


def end_workers(loader: Any) -> None:
    """Those that persist between epochs, so that the next iterator is seeded as a first one is."""
    if isinstance(loader, DataLoader):
        loader._iterator = None


class Skip:
    """Stands in for the sampler in the loader's next iterator. It skips in one epoch, however long it is kept."""

    def __init__(self, patches: Patches, loader: Any, batches: int) -> None:
        self._sampler, self._batches = loader._index_sampler, batches
        self.first: object = None  # of the indices that it has handed out
        self._indices: Iterator[Any] = iter(())
        patches.intercept(loader, "_index_sampler", lambda _: self)
        if loader._iterator is not None:
            loader._iterator._index_sampler = self

    def __len__(self) -> int:
        return len(self._sampler)

    def __iter__(self) -> Iterator[Any]:
        self._indices = iter(self._sampler)
        return self._after_skipping(self._indices)

    def now(self) -> None:
        """A sampler may draw its order at the first index, which a loader with no workers asks for late."""
        batches, self._batches = self._batches, 0
        next(itertools.islice(self._indices, batches, batches), None)

    def _after_skipping(self, indices: Iterator[Any]) -> Iterator[Any]:
        self.now()
        for self.first in itertools.islice(indices, 1):
            yield self.first
        yield from indices
