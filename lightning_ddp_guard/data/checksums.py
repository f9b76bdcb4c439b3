"""Checksums of a few samples that are on the CPU anyway, and whether they show two readers to get the same data.

A checksum is the same in every process. A *reader* is one DataLoader worker of one rank. Data with few distinct values
looks alike however it is split, so such data is accused only if it also comes in the same irregular order. A *copy* is
a rank that is meant to read an earlier rank's data, as under tensor parallelism, and is never accused.
"""

import itertools
import math
import os
import zlib
from collections import Counter
from collections.abc import Collection, Hashable, Iterable, Iterator, Mapping, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

from lightning_ddp_guard._errors import tolerating
from lightning_ddp_guard.data.loaders import LoaderSpec

Checksums = tuple[tuple[int, ...], ...]  # of a loader's first samples, for each of its workers
Reader = tuple[int, int]  # the rank and the worker

_MOST_ELEMENTS = 1 << 13  # of one sample: a larger one is read at intervals
_MOST_FIELDS = 64
_MOST_PER_BATCH = 32
_PLAIN = (str, bytes, int, float, bool, type(None))

_VARIED = 0.9  # the part of a reader's samples that must be distinct, and then shared, for the two to be duplicates
_BEYOND_CHANCE = 16  # shared samples, where neither reader repeats one: real twins would turn up within a reader too
_CHANCE = 1e-4


class UnreadableData(Exception):
    """The data is on a device, or of a type whose content could be learnt only by running the user's code."""


class ChecksumSample:
    """Checksums of a loader's first samples, for each of its workers. It stops for good at a batch it cannot read."""

    def __init__(self, workers: int, most_batches: int, most: int) -> None:
        self._by_worker: list[list[int]] = [[] for _ in range(max(1, workers))]
        self._most_batches, self._most = most_batches, most
        self._batches, self.is_open = 0, True

    @property
    def checksums(self) -> Checksums:
        return tuple(map(tuple, self._by_worker))

    def add(self, batch: Any) -> None:
        if not self.is_open:
            return
        worker = self._batches % len(self._by_worker)  # a DataLoader asks its workers in turn
        self.is_open = False  # unless this batch is wanted and can be read
        if worker or (self._batches < self._most_batches and sum(map(len, self._by_worker)) < self._most):
            with tolerating(Exception, when="taking the checksums of a batch"):
                self._by_worker[worker] += batch_checksums(batch, _MOST_PER_BATCH)
                self._batches, self.is_open = self._batches + 1, True


def row_checksums(column: Any, most: int) -> list[int]:
    """One checksum for each of the first rows of a tensor, array or list."""
    if isinstance(column, Tensor | np.ndarray) and not _holds_objects(column):
        return [zlib.crc32(row) for row in _byte_rows(column, most)]
    return [_item_checksum(item) for item in column[:most]]


def batch_checksums(batch: Any, most: int) -> list[int]:
    """One checksum for each of the first samples; or one in all, if the batch does not divide into samples."""
    fields = list(_fields(batch))
    columns = [row_checksums(field, most) for field in fields]
    if len({len(field) for field in fields}) == 1:
        return [_combined(row) for row in zip(*columns, strict=True)]
    if not columns:
        return []
    return [_combined(map(_combined, columns))]


def batch_size(batch: Any, depth: int = 4) -> int | None:
    """The length of the first tensor, array or list of texts."""
    if isinstance(batch, Tensor | np.ndarray):
        return batch.shape[0] if batch.ndim else 1
    if isinstance(batch, list | tuple) and batch and isinstance(batch[0], str):
        return len(batch)
    if depth and isinstance(batch, list | tuple | Mapping):
        for field in _values(batch):
            if (size := batch_size(field, depth - 1)) is not None:
                return size
    return None


def _values(container: Any) -> Iterable[Any]:
    return container.values() if isinstance(container, Mapping) else container


def _combined(checksums: Iterable[int]) -> int:
    return hash(tuple(checksums)) & 0xFFFFFFFF  # unlike that of text, the hash of integers is not salted


def _holds_objects(array: Tensor | np.ndarray[Any, Any]) -> bool:
    return isinstance(array, np.ndarray) and array.dtype.hasobject


def _fields(batch: Any) -> Iterator[Any]:
    """The tensors, arrays and lists of plain values in a batch."""
    if isinstance(batch, Tensor | np.ndarray):
        yield batch if batch.ndim else batch[None]
    elif isinstance(batch, _PLAIN):
        yield [batch]
    elif isinstance(batch, list | tuple) and batch and isinstance(batch[0], _PLAIN) and isinstance(batch[-1], _PLAIN):
        yield batch
    elif isinstance(batch, list | tuple | Mapping) and len(batch) <= _MOST_FIELDS:
        for field in _values(batch):
            yield from _fields(field)
    else:
        raise UnreadableData


def _byte_rows(array: Any, most: int) -> Any:
    """The bytes of each of the first rows."""
    if isinstance(array, Tensor) and (not array.is_cpu or array.layout != torch.strided or array.is_nested):
        raise UnreadableData
    rows = array[:most]
    if 0 in rows.shape:
        return [b""] * len(rows)
    rows = rows.reshape(len(rows), -1)
    if rows.shape[1] > _MOST_ELEMENTS:
        rows = rows[:, :: (rows.shape[1] // _MOST_ELEMENTS) | 1]  # odd, so as not to keep step with the columns
    if isinstance(rows, Tensor):
        if rows.dtype == torch.bfloat16:  # which NumPy lacks
            rows = rows.float()
        rows = rows.numpy(force=True)
    return np.ascontiguousarray(rows).view(np.uint8)


def _item_checksum(item: Any) -> int:
    if isinstance(item, Tensor | np.ndarray | np.generic) and not _holds_objects(item):  # type: ignore[arg-type]
        return zlib.crc32(_byte_rows(item[None], 1)[0])  # type: ignore[index]
    if isinstance(item, os.PathLike):
        item = os.fspath(item)
    if isinstance(item, str | bytes):
        item = item[:_MOST_ELEMENTS]
    if isinstance(item, _PLAIN):
        return zlib.crc32(ascii(item).encode())
    if type(item) in (list, tuple, dict):
        return _combined(map(_item_checksum, list(_values(item))[:_MOST_FIELDS]))
    raise UnreadableData


def copies_among(shards: Sequence[Hashable]) -> dict[int, int]:
    """The ranks that have the shard of an earlier rank, each with the first that has it."""
    firsts = {shard: rank for rank, shard in reversed(list(enumerate(shards)))}
    return {rank: firsts[shard] for rank, shard in enumerate(shards) if firsts[shard] != rank}


def duplicate_ranks(
    specs: Sequence[LoaderSpec], checksums: Sequence[Checksums], copies: Collection[int]
) -> list[tuple[int, int]]:
    """Pairs of ranks that read the same data. A rank is paired with itself if two of its workers did."""
    pairs = []
    first_with_shard: dict[tuple[int, int], int] = {}
    for rank, spec in enumerate(specs):
        if spec.sharding and spec.has_standard_split:
            first = first_with_shard.setdefault((spec.sharding.rank, spec.sharding.replicas), rank)
            if first != rank:
                pairs.append((first, rank))
    readers = {(rank, worker): each for rank, workers in enumerate(checksums) for worker, each in enumerate(workers)}
    pairs += [(one, other) for (one, _), (other, _) in find_duplicates(readers)]
    return [(one, other) for one, other in pairs if one not in copies and other not in copies]


def find_duplicates(readers: Mapping[Reader, Sequence[int]]) -> list[tuple[Reader, Reader]]:
    """Pairs of an earlier reader and a later one that repeats it. The work is linear in the readers."""
    first_reader: dict[int, Reader] = {}
    pairs = []
    for reader, checksums in readers.items():
        shared = Counter(first_reader[sample] for sample in set(checksums) if sample in first_reader)
        pairs += [(other, reader) for other, count in shared.items() if _are_alike(readers[other], checksums, count)]
        for sample in checksums:
            first_reader.setdefault(sample, reader)
    return pairs


def overlapping(ranks: Mapping[int, Sequence[int]]) -> list[int]:
    """The ranks that share samples, if all together they share too many for chance and none repeats one of its own.

    Twins in the data would fall within a rank as they do across two, in proportion to the pairs of samples there are.
    """
    if any(len(set(checksums)) < len(checksums) for checksums in ranks.values()):
        return []
    seen = Counter(sample for checksums in ranks.values() for sample in checksums)
    repeats, within = seen.total() - len(seen), sum(math.comb(len(checksums), 2) for checksums in ranks.values())
    if repeats < _BEYOND_CHANCE or (1 - within / math.comb(seen.total(), 2)) ** repeats > _CHANCE:
        return []
    return [rank for rank, checksums in ranks.items() if any(seen[sample] > 1 for sample in checksums)]


def _are_alike(one: Sequence[int], other: Sequence[int], shared: int) -> bool:
    """``shared`` is how many distinct checksums the two have in common."""
    if shared < 2:
        return False
    if len(one) == len(other) and shared >= max(3, _VARIED * len(one)):
        return True
    if shared >= _BEYOND_CHANCE and len(set(one)) == len(one) and len(set(other)) == len(other):
        return True
    return list(one) == list(other) and _is_irregular(one)


def _is_irregular(checksums: Sequence[int]) -> bool:
    """Whether data of few values, such as labels, is too disorderly to come out the same twice by sharding."""
    runs = [value for value, _ in itertools.groupby(checksums)]
    periodic = any(runs[period:] == runs[:-period] for period in range(1, len(runs) // 2 + 1))
    lengths = [len(list(run)) for _, run in itertools.groupby(checksums)][1:-1]
    return len(checksums) >= 12 and len(runs) > len(set(runs)) + 3 and not (periodic and len(set(lengths)) <= 2)
