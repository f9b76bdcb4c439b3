"""What becomes of each loader's padding: the samples that a ``DistributedSampler`` repeats to make the ranks even.

A rank has at most one repeat, which is its sampler's last index. With ``padding="drop"`` the loader never gives it.
Otherwise the loader runs as it is, and a ``RepeatFinder`` tells which of its batches holds the repeat.
"""

import itertools
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import torch
from torch.utils.data import DataLoader

from lightning_ddp_guard._patching import Patches, Proceed
from lightning_ddp_guard.data.loaders import LoaderSpec, batcher_of, index_sampler
from lightning_ddp_guard.records import Name


class PaddingMode(Name):
    """The values of ``ValSyncCheck(padding=...)``."""

    AUTO = "auto"
    KEEP = "keep"
    DROP = "drop"


class Outcome(NamedTuple):
    """What became of one rank's repeat. The texts complete "The padding stayed because"."""

    trace: str = ""  # that the padded step left, so that the script may be dealing with the repeat by itself
    reason: str = ""  # why it stayed in any case
    is_withheld: bool = False
    has_lost_step: bool = False  # the repeat was its batch's only sample
    has_fed: bool = False  # it has gone into a logged value or a metric
    has_drawn: bool = False  # the step drew random numbers


class ShortBatch(NamedTuple):
    """A padded batch taken apart. For each loader in the step: that loader, the other indices, and the repeat's."""

    indices: Sequence[tuple[Any, list[Any], Any]]
    samples_before: int  # in the earlier batches

    @property
    def size(self) -> int:
        return len(self.indices[0][1])

    def load(self) -> list[list[Any]]:
        """Each loader's part of the batch without the repeat, and then of a batch of the repeat alone.

        A dataset that is read in workers may open files there, so it gets a worker here too.
        """
        parts = []
        for loader, others, repeat in self.indices:
            options = {name: getattr(loader, name) for name in ("collate_fn", "pin_memory", "worker_init_fn")}
            if loader.num_workers:
                options |= {"num_workers": 1, "multiprocessing_context": loader.multiprocessing_context}
            if loader.batch_sampler is None:
                options |= {"sampler": [others, [repeat]], "batch_size": None}
            else:
                options |= {"batch_sampler": [others, [repeat]]}
            parts.append(list(DataLoader(loader.dataset, generator=torch.Generator(), **options)))
        return list(map(list, zip(*parts, strict=True)))


class PaddingPlan:
    """The padding of this rank's loaders in one pass. ``outcomes`` has an item for each loader that is padded."""

    def __init__(self, loaders: Sequence[Any], specs: Sequence[LoaderSpec], mode: str) -> None:
        """``mode`` is that of the ``CombinedLoader``."""
        self.first_shortened: dict[int, int] = {}  # by loader: the first batch that ``drop`` has changed
        self._loaders, self._specs, self._mode = loaders, specs, mode
        self._finders: dict[int, RepeatFinder] = {}
        self.outcomes = {n: Outcome() for n, spec in enumerate(specs) if spec.reaches_padding}

    def drop(self, patches: Patches) -> None:
        """Withhold every repeat, whatever the script does."""
        firsts: dict[int, int] = {}  # a loader may be given twice
        for n in self.outcomes:
            loader = self._loaders[n]
            if id(loader) not in firsts:
                firsts[id(loader)] = withhold(patches, loader, self._specs[n])
            self.first_shortened[n], self.outcomes[n] = firsts[id(loader)], Outcome(is_withheld=True)

    def watch(self, patches: Patches, reason: str = "") -> None:
        """Look for the repeats. With a ``reason``, they stay in any case."""
        for n in self.outcomes:
            self._finders[n] = RepeatFinder(patches, self._loaders[n], self._specs[n])
            self.outcomes[n] = Outcome(reason=reason or self._obstacle(n))

    @property
    def watches(self) -> bool:
        return bool(self._finders)

    def short_batch(self, loader: int, index: int) -> ShortBatch | None:
        """None, unless the batch of this step holds a repeat."""
        found = {n: self._finders[n].without_repeat(index) for n in self._in_step(loader)}
        indices = [
            (self._loaders[n], short, self._finders[n].repeat) for n, short in found.items() if short is not None
        ]
        if not indices:
            return None
        return ShortBatch(indices, self._finders[self._in_step(loader)[0]].samples_before(index))

    def may_withhold(self, loader: int) -> bool:
        return not any(self.outcomes[n].reason for n in self._in_step(loader))

    def settle(self, loader: int, outcome: Outcome) -> None:
        for n in self._in_step(loader):
            self.outcomes[n] = outcome._replace(reason=self.outcomes[n].reason)

    def is_shortened(self, loader: int, batch: int) -> bool:
        """Whether ``drop`` may have changed this step's batch."""
        return any(batch >= self.first_shortened.get(n, batch + 1) for n in self._in_step(loader))

    def _in_step(self, loader: int) -> list[int]:
        return [n for n in self.outcomes if n == loader or self._mode != "sequential"]

    def _obstacle(self, n: int) -> str:
        spec = self._specs[n]
        if spec.drop_last:
            return "drop_last asks for full batches"
        if spec.own_loop or not getattr(self._loaders[n], "in_order", True):
            return "the loader has an __iter__ or an order of its own"
        is_paired = self._mode != "sequential" and len(self._specs) > 1
        if is_paired and (len(set(self._specs)) > 1 or not spec.batch_size):
            return f"CombinedLoader(mode={self._mode!r}) pairs the batches of loaders of different sizes"
        return ""


class RepeatFinder:
    """Notes the indices that a padded loader's samplers give, and changes none.

    A ``__len__``, or the script, may run through the samplers too. So every run is noted, and they must agree.
    """

    def __init__(self, patches: Patches, loader: Any, spec: LoaderSpec) -> None:
        self._spec, self._is_batched = spec, batcher_of(loader) is not None
        self._runs: list[list[Any]] = []
        self.repeat: object = None
        self._is_found = False
        if self._is_batched:
            patches.intercept(index_sampler(loader), "__iter__", lambda proceed: self._indices(proceed()))
            patches.intercept(batcher_of(loader), "__iter__", lambda proceed: self._batches(proceed()))

    def without_repeat(self, index: int) -> list[Any] | None:
        """The other indices of that batch, if it holds the repeat. Ask once for each batch."""
        is_last = index + 1 == self._spec.length
        if not self._is_batched:
            return [] if is_last else None
        batches = [run[index] for run in self._runs if len(run) > index]
        if self._is_found or not batches or batches.count(batches[0]) < len(batches):
            return None
        batch: list[Any] = batches[0][::-1]
        if self.repeat not in batch or (self._spec.batch_size and not is_last):
            return None
        self._is_found = True
        batch.remove(self.repeat)
        return batch[::-1]

    def samples_before(self, index: int) -> int:
        return sum(map(len, max(self._runs, key=len)[:index])) if self._runs else index

    def _indices(self, indices: Iterator[Any]) -> Iterator[Any]:
        for count, index in enumerate(indices, 1):
            if count == self._spec.size:
                self.repeat = index
            yield index

    def _batches(self, batches: Iterator[Any]) -> Iterator[Any]:
        self._runs.append(run := [])
        for batch in batches:
            is_plain = isinstance(batch, list) and all(type(index) is int for index in batch)
            run.append(list(batch) if is_plain else [])
            yield batch


def _new_ending(samples: int, batch_size: int) -> tuple[int, list[int]]:
    """For ``samples`` whose last is to go: how many batches stay as they are, and the sizes of those that follow.

    A batch of one breaks ``squeeze()``, so none is made where the batch before can lend a sample.
    """
    before, last = divmod(samples - 1, batch_size)
    if last == 1 and before and batch_size > 2:
        return before - 1, [batch_size - 1, 2]
    return before, [last] if last else []


def withhold(patches: Patches, loader: Any, spec: LoaderSpec) -> int:
    """Leave out the loader's last index while the patches last, and return the first batch that may change.

    The loader and its samplers stay the user's own objects, with the same ``len``.
    """
    size = spec.size
    assert size is not None
    if spec.batch_size is None:
        patches.intercept(index_sampler(loader), "__iter__", lambda proceed: itertools.islice(proceed(), size - 1))
        return (spec.length or 1) - 1
    unchanged, ending = _new_ending(size, spec.batch_size)

    def batches(proceed: Proceed) -> Iterator[list[int]]:
        stock = proceed()
        yield from itertools.islice(stock, unchanged)
        rest = iter([index for batch in stock for index in batch])
        yield from (list(itertools.islice(rest, count)) for count in ending)

    patches.intercept(batcher_of(loader), "__iter__", batches)
    return unchanged
