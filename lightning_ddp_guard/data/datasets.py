"""Do the ranks hold one dataset? Compare the indices and tables that it keeps in memory, and never call it."""

from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import numpy as np
from msgspec import Struct
from torch import Tensor
from torch.utils.data import ConcatDataset, Dataset, TensorDataset

from lightning_ddp_guard._errors import tolerating
from lightning_ddp_guard.compat.torch.data import wrapped_sampler
from lightning_ddp_guard.data import rules
from lightning_ddp_guard.data.checksums import row_checksums
from lightning_ddp_guard.data.loaders import LoaderSpec, index_sampler
from lightning_ddp_guard.records import Finding, Stage
from lightning_ddp_guard.syncing.exchange import exchange

_FEW_ROWS, _MANY_ROWS = 16, 4096  # many are compared only if the ranks differ in the first few

_TABLES = (Tensor, np.ndarray, list, tuple, range)  # exactly these: a subclass may load what it is asked for


class DatasetColumn(Struct, frozen=True):
    """The first rows of a tensor, array or list that has one row for each sample."""

    checksums: tuple[int, ...]
    whole_numbers: bool = False  # indices or identifiers, as opposed to measurements or texts


def compare_datasets(stage: Stage, loaders: Sequence[Any], specs: Sequence[Sequence[LoaderSpec]]) -> list[Finding]:
    """The findings on datasets that differ. ``specs`` are every rank's. It is a collective."""
    findings: list[Finding] = []
    for n, by_rank in enumerate(zip(*specs, strict=False)):
        if not all(spec.is_sharded for spec in by_rank):
            continue
        few, column = exchange("the datasets", _read_columns(loaders[n], _FEW_ROWS)), None
        if any(theirs != few[0] for theirs in few):
            column = _differing_column(exchange("the datasets", _read_columns(loaders[n], _MANY_ROWS)))
        name = rules.name_loader(stage, n, max(map(len, specs)))
        findings += rules.datasets_differ(stage, name, by_rank, column)
    return findings


def _read_columns(loader: Any, rows: int) -> dict[str, DatasetColumn]:
    """The columns that decide which sample an index stands for, in a loader with a ``DistributedSampler``."""
    sampler, columns = index_sampler(loader), {}
    sources = {"dataset": getattr(loader, "dataset", sampler.dataset), "sampler": wrapped_sampler(sampler)}
    for root, source in sources.items():
        # Whatever the user's objects do, the audit must not stop the job.
        with tolerating(Exception, when="looking into a dataset"):
            for name, table in _tables(source, root):
                with tolerating(Exception, when=f"reading {name}"):
                    checksums = tuple(row_checksums(table, rows))
                    columns[name] = DatasetColumn(checksums, _holds_whole_numbers(table[:_FEW_ROWS]))
    return columns


def _tables(source: Any, name: str, depth: int = 4) -> Iterator[tuple[str, Any]]:
    """The tables in a dataset and in those that it wraps, each with its path."""
    if type(source) in _TABLES:
        yield name, source
    elif depth and isinstance(source, TensorDataset | ConcatDataset):
        parts = source.tensors if isinstance(source, TensorDataset) else source.datasets
        for n, part in enumerate(parts[:8]):
            yield from _tables(part, f"{name}[{n}]", depth - 1)
    elif depth and hasattr(source, "__len__"):
        size = len(source)
        for attribute, value in getattr(source, "__dict__", {}).items():
            is_table = type(value) in _TABLES and getattr(value, "ndim", None) != 0 and len(value) == size
            if (is_table or isinstance(value, Dataset)) and "cache" not in attribute:
                yield from _tables(value, f"{name}.{attribute}", depth - 1)


def _holds_whole_numbers(rows: Any) -> bool:
    if isinstance(rows, Tensor | np.ndarray):
        return all(size == 1 for size in rows.shape[1:]) and _holds_whole_numbers(rows.flatten().tolist())
    return all(isinstance(row, int | float) and float(row).is_integer() for row in rows)


def _differing_column(everyone: Sequence[Mapping[str, DatasetColumn]]) -> tuple[str, list[int]] | None:
    """A column that shows some ranks to hold another dataset than rank 0, and those ranks."""
    for name, ours in everyone[0].items():
        if ranks := [rank for rank, theirs in enumerate(everyone) if name in theirs and _differ(ours, theirs[name])]:
            return name, ranks
    return None


def _differ(one: DatasetColumn, other: DatasetColumn) -> bool:
    """Columns of few values may be counters. Ones with no row in common may be noise, or paths on a local disk."""
    if one.checksums == other.checksums:
        return False
    unique = [{row for row, count in Counter(column.checksums).items() if count == 1} for column in (one, other)]
    if any(len(rows) * 2 <= len(column.checksums) for rows, column in zip(unique, (one, other), strict=True)):
        return False
    return (one.whole_numbers and other.whole_numbers) or bool(unique[0] & unique[1])
