"""What tells one training set from another, such as two folds. It reads what is in memory, and loads no sample.

Only the last part of a local path counts, since the same data is often copied to a new folder for each launch.
"""

import os
import zlib
from collections.abc import Iterator
from typing import Any

import numpy as np
from torch import Tensor
from torch.utils.data import Dataset, IterableDataset

from lightning_ddp_guard._errors import tolerating
from lightning_ddp_guard.compat.torch.data import wrapped_sampler
from lightning_ddp_guard.data.checksums import row_checksums

_MOST_NUMBERS, _MOST_ROWS, _MOST_PARTS, _DEEPEST = 1 << 20, 256, 16, 5
_TABLES = (Tensor, np.ndarray, list, tuple, range)  # exactly these: a subclass may load what it is asked for


def sources_of(loader: object) -> dict[str, object]:
    """Its dataset, and a sampler that may choose from it. A rank's share is no part of the data."""
    sampler = getattr(getattr(loader, "batch_sampler", None), "sampler", None)
    sampler = wrapped_sampler(sampler) if wrapped_sampler(sampler) is not None else sampler
    chooses = hasattr(sampler, "__len__") and not hasattr(sampler, "num_replicas")
    return {"dataset": getattr(loader, "dataset", loader), **({"sampler": sampler} if chooses else {})}


def fingerprint(source: Any, name: str, depth: int = _DEEPEST) -> Iterator[tuple[str, object]]:
    """Plain values, each under its path from ``name``, such as ``dataset.indices``."""
    with tolerating(Exception, when=f"reading {name}"):  # whatever the user's objects do
        if _is_table(source):
            yield name, _checksums(source)
            return
        size = len(source) if hasattr(source, "__len__") and not isinstance(source, IterableDataset) else None
        yield name, (type(source).__qualname__, size)
        inner = dict(_inner_data(source, size)) if depth else {}
        for attribute, value in inner.items():
            yield from fingerprint(value, f"{name}.{attribute}", depth - 1)
        if not inner:
            yield from ((f"{name}.{argument}", value) for argument, value in _arguments(source))


def _is_table(value: object) -> bool:
    return (type(value) in _TABLES and getattr(value, "ndim", 1) > 0) or hasattr(type(value), "iloc")


def _inner_data(source: Any, size: int | None) -> Iterator[tuple[str, Any]]:
    """The datasets in ``source``, and its tables that have a row for each sample."""
    for attribute, value in getattr(source, "__dict__", {}).items():
        if attribute in ("tensors", "datasets") and isinstance(value, list | tuple):  # as torch's own classes have
            yield from ((f"{attribute}[{n}]", part) for n, part in enumerate(value[:_MOST_PARTS]))
        elif attribute == "_indices" and hasattr(value, "column"):  # the rows that Hugging Face's `select` chose
            yield "indices", value.column(0).to_numpy()
        elif attribute != "data_source" and (isinstance(value, Dataset) or (_is_table(value) and len(value) == size)):
            yield attribute, value


def _arguments(source: Any) -> Iterator[tuple[str, object]]:
    """Of data that is not in memory: the plain attributes that are named like an argument of the constructor."""
    code = getattr(type(source).__init__, "__code__", None)
    for name in code.co_varnames[1 : code.co_argcount + code.co_kwonlyargcount] if code else ():
        if isinstance(value := getattr(source, "__dict__", {}).get(name), str | int | float | os.PathLike):
            yield name, _without_folders(value)


def _checksums(table: Any) -> object:
    """Of up to a million whole numbers, since two folds may differ in one index; and of some rows of anything else."""
    rows = getattr(table, "iloc", table)
    step = len(table) // _MOST_ROWS + 1
    sample = rows[::step].to_numpy().tolist() if rows is not table else rows[::step]
    if len(sample) and (isinstance(sample[0], int) or getattr(sample[0], "ndim", None) == 0):
        numbers = np.asarray(rows[:: len(table) // _MOST_NUMBERS + 1])
        if numbers.dtype.kind in "iub":
            return len(table), zlib.crc32(numbers.tobytes())
    if not isinstance(sample, Tensor):
        if any(row is None for row in sample):
            raise ValueError("it is a cache that has yet to be filled")
        sample = list(map(_without_folders, sample))
    return len(table), row_checksums(sample, _MOST_ROWS)


def _without_folders(value: Any) -> Any:
    if isinstance(value, str | os.PathLike):
        text = str(value)
        return text.partition("?")[0] if "://" in text else os.path.basename(text.rstrip("/"))
    if type(value) in (list, tuple, dict):
        return [_without_folders(each) for each in (value.values() if isinstance(value, dict) else value)]
    return value
