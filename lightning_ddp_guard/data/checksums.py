"""Checksums of a few samples that are on the CPU anyway. They are the same in every process."""

import os
import zlib
from collections.abc import Iterable, Iterator, Mapping
from typing import Any

import numpy as np
import torch
from torch import Tensor

_MOST_ELEMENTS = 1 << 13  # of one sample: a larger one is read at intervals
_MOST_FIELDS = 64
_PLAIN = (str, bytes, int, float, bool, type(None))


class Unreadable(Exception):
    """The data is on a device, or of a type whose content could be learnt only by running the user's code."""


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
        raise Unreadable


def _byte_rows(array: Any, most: int) -> Any:
    """The bytes of each of the first rows."""
    if isinstance(array, Tensor) and (not array.is_cpu or array.layout != torch.strided or array.is_nested):
        raise Unreadable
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
    raise Unreadable
