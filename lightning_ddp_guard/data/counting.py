"""What an evaluation loader gave during a pass: batches, samples, and checksums of the first few."""

import inspect
from collections.abc import Callable, Iterator, Sized
from typing import Any

from msgspec import Struct
from torch.utils.data import DataLoader

from lightning_ddp_guard._errors import tolerating
from lightning_ddp_guard._patching import Patches
from lightning_ddp_guard.compat.torch.data import count_stream_items
from lightning_ddp_guard.data.checksums import batch_checksums, batch_size
from lightning_ddp_guard.data.loaders import LoaderSpec

_MOST_BATCHES, _MOST_PER_BATCH, _MOST_CHECKSUMS = 64, 32, 256  # bounds of the sample in which duplicates are sought


class LoaderCounts(Struct, frozen=True):
    """What one loader gave one rank."""

    batches: int
    samples: int
    checksums: tuple[tuple[int, ...], ...] = ()  # of the first samples, per worker
    dropped: int | None = None  # by a stream's drop_last, where they could be counted
    counted: bool = True  # false if `samples` is a guess from the shapes of the batches
    indices: tuple[int, int] | None = None  # that a sampler of the user's own gave: in all, and in the largest batch


class ChecksumSample:
    """Checksums of a loader's first samples, for each of its workers. It stops for good at a batch it cannot read."""

    def __init__(self, workers: int, most_batches: int, most: int) -> None:
        self._by_worker: list[list[int]] = [[] for _ in range(max(1, workers))]
        self._most_batches, self._most = most_batches, most
        self._batches, self._is_open = 0, True

    @property
    def checksums(self) -> tuple[tuple[int, ...], ...]:
        return tuple(map(tuple, self._by_worker))

    def add(self, batch: Any) -> None:
        if not self._is_open:
            return
        worker = self._batches % len(self._by_worker)  # a DataLoader asks its workers in turn
        self._is_open = False  # unless this batch is wanted and can be read
        if worker or (self._batches < self._most_batches and sum(map(len, self._by_worker)) < self._most):
            with tolerating(Exception, when="taking the checksums of a batch"):
                self._by_worker[worker] += batch_checksums(batch, _MOST_PER_BATCH)
                self._batches, self._is_open = self._batches + 1, True


class BatchCounter:
    """Counts one loader's batches as they go by. ``seek_duplicates`` also takes checksums of the first few."""

    def __init__(self, spec: LoaderSpec, seek_duplicates: bool) -> None:
        self._spec, self._seek_duplicates = spec, seek_duplicates
        self._batches, self._samples, self._counted = 0, 0, True
        self._sample = ChecksumSample(spec.workers, _MOST_BATCHES, _MOST_CHECKSUMS)
        self._taken: Callable[[], int | None] = lambda: None  # the samples that the loader took from its stream
        self._index_counts: list[int] = []  # for each batch

    def count_stream(self, patches: Patches, loader: Any, *, warn: bool) -> None:
        """Also count what ``drop_last`` drops from a stream, if the loader reads it in this process."""
        if self._spec.stream and self._spec.drop_last and not self._spec.workers and type(loader) is DataLoader:
            self._taken = count_stream_items(patches, loader.dataset, warn=warn)

    def count_indices(self, patches: Patches, loader: Any) -> None:
        """Also count the indices from a sampler that splits in its own way. Its ``len`` may count batches."""
        spec = self._spec
        if spec.dataset_size is None or spec.batch_size is not None or spec.own_loop or spec.has_standard_split:
            return
        is_batcher = loader.batch_sampler is not None
        sampler = loader.batch_sampler if is_batcher else loader.sampler

        def size(item: Any) -> int:
            if isinstance(item, slice):
                return len(range(spec.dataset_size or 0)[item])
            is_array = getattr(item, "ndim", 0) > 0
            if isinstance(item, list | range) or is_array or (is_batcher and isinstance(item, Sized)):
                return len(item)
            return 1

        def counted(items: Iterator[Any]) -> Iterator[Any]:
            """A ``__len__`` may run through the sampler too, so each run has a count of its own."""
            counts: list[int] = []
            for item in items:
                counts.append(size(item))
                if len(counts) >= len(self._index_counts):
                    self._index_counts = counts
                yield item

        if type(sampler) in (list, tuple):
            self._index_counts = list(map(size, sampler))
        elif inspect.isfunction(getattr(type(sampler), "__iter__", None)):
            patches.intercept(sampler, "__iter__", lambda proceed: counted(proceed()))

    def add(self, batch: Any) -> None:
        full = self._spec.batch_size
        if self._spec.stream or full is None:  # otherwise the sampler tells the size of each batch
            size = batch_size(batch)
            if not self._batches:
                self._counted = size is not None and size == full
            if size is None or (full and size > full):
                size = full or 1
            self._samples += size
        if self._seek_duplicates:
            self._sample.add(batch)
        self._batches += 1

    def counts(self, withheld: bool) -> LoaderCounts:
        """The result, once the batches have ended. ``withheld`` says that this rank's padding was."""
        spec, samples, dropped = self._spec, self._samples, None
        if not spec.stream and spec.batch_size is not None:
            samples = self._batches * spec.batch_size
            if spec.size is not None:
                samples = spec.size - 1 if withheld else min(samples, spec.size)
        if spec.batch_size and (taken := self._taken()) is not None:
            dropped = taken % spec.batch_size
        indices = None
        if sizes := self._index_counts[: self._batches]:
            indices = sum(sizes), max(sizes)
        return LoaderCounts(self._batches, samples, self._sample.checksums, dropped, self._counted, indices)
