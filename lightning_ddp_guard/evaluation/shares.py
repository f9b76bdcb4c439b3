"""Which rows of the ranks' outputs are there twice: the sampler's repeats, and the copies of ranks that share data."""

import contextlib
import dataclasses
from collections.abc import Callable, Mapping, Sequence
from typing import Any, ClassVar, NamedTuple

import numpy as np
from torch import Tensor

from lightning_ddp_guard.data.loaders import LoaderSpec
from lightning_ddp_guard.data.rules import LoaderPass

Parts = Mapping[int, Any]  # by rank: a tensor, an array or a list
_RELATIVE, _ABSOLUTE = 0.05, 0.02  # within which two batches give one sample the same output, even in bfloat16


class NotARepeat(Exception):
    """A part has one row for each sample, but the last is not the repeated sample's, as after a sort."""


class Repeat(NamedTuple):
    """Where the padded rank and the rank with the original have a sample: as a row, and as a batch and row in it."""

    row: int
    batch: int
    size: int  # of that batch. The repeat is its last row
    original: tuple[int, int, int, int] | None  # its rank, row, batch and row in that batch


class Layout(NamedTuple):
    """The outputs that a script has if it keeps one for each sample, or each batch, of some loaders."""

    samples: Sequence[int]  # by rank
    batches: Sequence[int]
    repeats: Sequence[tuple[int, Repeat]]  # each with its rank, the latest first


def layout_of(passes: Sequence[LoaderPass]) -> Layout:
    """Of these loaders, one after the other."""
    samples, batches = np.zeros((2, len(passes[0].specs)), int)
    repeats = []
    for read in passes:
        holders = {spec.sharding.rank: rank for rank, spec in reversed(list(enumerate(read.specs))) if spec.sharding}
        for rank in read.repeating:
            spec, split = read.specs[rank], read.specs[rank].sharding
            size = spec.batch_size or 1
            if split is None or -(-split.per_rank // size) != spec.length:
                continue  # the script makes the batches in its own way
            row, shard = divmod(split.last % split.size, split.replicas)
            holder, last = holders.get(shard, rank), split.per_rank - 1
            original = holder, int(samples[holder]) + row, int(batches[holder]) + row // size, row % size
            repeat = Repeat(int(samples[rank]) + last, int(batches[rank]) + last // size, last % size + 1, original)
            repeats.append((rank, repeat))
        samples, batches = samples + read.samples, batches + read.batches
    return Layout(samples.tolist(), batches.tolist(), repeats[::-1])


def layout_of_step(specs: Sequence[LoaderSpec], index: int) -> Layout:
    """Of one step's outputs. The originals of its repeats are in an earlier step."""
    first = specs[0]
    if index + 1 != first.length or not (first.size and first.batch_size and first.has_standard_split):
        return Layout((), (), ())
    size = (first.size - 1) % first.batch_size + 1
    repeats = [(rank, Repeat(size - 1, 0, size, None)) for rank, spec in enumerate(specs) if spec.reaches_padding]
    return Layout([size] * len(specs), [1] * len(specs), repeats)


@dataclasses.dataclass
class Shares:
    """How the latest evaluation dealt its samples to the ranks. Every rank holds the same.

    It outlasts the Trainer call, since a script may gather after that, and so it holds plain numbers only.
    """

    current: ClassVar["Shares"]

    world_size: int = 0
    copies: Mapping[int, int] = dataclasses.field(default_factory=dict)  # each with the first rank that has its data
    layouts: Sequence[Layout] = ()
    is_random: bool = False  # the steps draw random numbers, so that a repeat's output is not its original's
    gathers: int = 0  # since the pass began
    has_dropped: bool = False  # since the layouts were set
    has_kept: bool = False  # some part fitted no layout, and may hold a repeat

    def expect(self, layouts: Sequence[Layout], *, is_random: bool = False) -> None:
        self.layouts = layouts if any(layout.repeats for layout in layouts) else ()
        self.is_random, self.has_dropped, self.has_kept = is_random, False, False

    def without_copies(self, parts: Sequence[Any]) -> list[Any]:
        """With None for each rank that has the same data as an earlier one, and an equal part."""
        copies = self.copies if len(parts) == self.world_size else {}
        equal = {rank for rank, first in copies.items() if _alike(parts[rank], parts[first], 0)}
        return [None if rank in equal else part for rank, part in enumerate(parts)]

    def without_repeats(self, parts: Parts) -> Parts:
        """One field of the ranks' parts. Raises NotARepeat."""
        for by_batch in (False, True):
            fitting = [layout for layout in self.layouts if _fits(parts, layout, by_batch)]
            if fitting and any(layout.repeats != fitting[0].repeats for layout in fitting):
                raise NotARepeat  # it may be from either loader
            if fitting and (cut := self._cut(parts, fitting[0], by_batch)) is not None:
                self.has_dropped = True
                return cut
        self.has_kept = True
        return parts

    def _cut(self, parts: Parts, layout: Layout, by_batch: bool) -> Parts | None:
        cut = dict(parts)
        for rank, repeat in layout.repeats:
            if rank not in parts:
                continue
            if by_batch and not _rows(parts[rank][repeat.batch], repeat.size):
                return None  # one figure for each batch
            if repeat.original and not self.is_random and not _has_original(parts, rank, repeat, by_batch):
                raise NotARepeat
            if not by_batch:
                cut[rank] = _without(cut[rank], repeat.row)
                continue
            short = _map_rows(cut[rank][repeat.batch], repeat.size, lambda rows: rows[:-1])
            cut[rank] = [*cut[rank][: repeat.batch], *[short] * (repeat.size > 1), *cut[rank][repeat.batch + 1 :]]
        return cut


Shares.current = Shares()


def _fits(parts: Parts, layout: Layout, by_batch: bool) -> bool:
    counts = layout.batches if by_batch else layout.samples
    if len(parts) < 2 or max(parts) >= len(counts):
        return False
    kinds = list if by_batch else list | Tensor | np.ndarray
    has_rows = all(isinstance(part, kinds) and getattr(part, "ndim", 1) for part in parts.values())
    return has_rows and all(len(part) == counts[rank] for rank, part in parts.items())


def _has_original(parts: Parts, rank: int, repeat: Repeat, by_batch: bool) -> bool:
    assert repeat.original
    holder, row, batch, offset = repeat.original
    if holder not in parts:
        return False
    if not by_batch:
        return _alike(parts[rank][repeat.row], parts[holder][row], 1)
    mine, theirs = _rows(parts[rank][repeat.batch], repeat.size), _rows(parts[holder][batch], None)
    return all(any(len(other) > offset and _alike(rows[-1], other[offset], 1) for other in theirs) for rows in mine)


def _without(part: Any, row: int) -> Any:
    if isinstance(part, list):
        return part[:row] + part[row + 1 :]
    return part[:row] if row == len(part) - 1 else part[np.delete(np.arange(len(part)), row)]


def _map_rows(output: Any, size: int | None, change: Callable[[Any], Any]) -> Any:
    """One batch's output, with ``change`` made to each field that has ``size`` rows, or for None any."""
    if isinstance(output, Mapping):
        return {key: _map_rows(field, size, change) for key, field in output.items()}
    is_fields = isinstance(output, list) and all(getattr(field, "ndim", 0) for field in output)  # as torch collates
    if isinstance(output, tuple) or is_fields:
        fields = [_map_rows(field, size, change) for field in output]
        return type(output)(*fields) if hasattr(output, "_fields") else type(output)(fields)
    has_rows = isinstance(output, list) or (isinstance(output, Tensor | np.ndarray) and output.ndim)
    return change(output) if has_rows and size in (len(output), None) else output


def _rows(output: Any, size: int | None) -> list[Any]:
    found: list[Any] = []
    _map_rows(output, size, found.append)
    return found


def _alike(one: Any, other: Any, slack: int) -> bool:
    """Whether they are equal. With a ``slack`` of 1, floats need only be close."""
    with contextlib.suppress(Exception):  # whatever cannot be compared is different
        if isinstance(one, Tensor | np.ndarray | np.generic | float) and np.ndim(one) == np.ndim(other):
            first, second = _as_array(one), _as_array(other)
            if first.dtype.kind != "f" or first.shape != second.shape:
                return np.array_equal(first, second)
            return np.allclose(first, second, slack * _RELATIVE, slack * _ABSOLUTE, equal_nan=True)
        if isinstance(one, Mapping):
            return one.keys() == other.keys() and all(_alike(one[key], other[key], slack) for key in one)
        if isinstance(one, list | tuple):
            return all(_alike(mine, theirs, slack) for mine, theirs in zip(one, other, strict=True))
        return _alike(vars(one), vars(other), slack) if hasattr(one, "__dict__") else bool(one == other)
    return False


def _as_array(value: object) -> Any:
    """NumPy has no bfloat16."""
    return np.asarray(value.double() if isinstance(value, Tensor) and value.is_floating_point() else value)
