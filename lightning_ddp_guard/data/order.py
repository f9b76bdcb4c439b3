"""Does the training data come in the same order in two epochs, because a ``set_epoch`` is never called?

Lightning calls it on a loader's sampler and on its batch sampler's, and on nothing else. A fixed order may be meant, so
it counts only if the loader has such a method, and its indices are not simply in order.
"""

from collections.abc import Iterator, Sequence
from typing import Any

from msgspec import Struct
from torch import Tensor
from torch.utils.data import DataLoader, IterableDataset

from lightning_ddp_guard._errors import tolerating
from lightning_ddp_guard.data.checksums import batch_checksums
from lightning_ddp_guard.records import Finding

_BATCHES, _MOST_PER_BATCH = 4, 32


class EpochStart(Struct):
    """How one loader began an epoch."""

    epoch: int
    is_stream: bool
    has_persistent_workers: bool
    counters: dict[str, list[int]]  # the whole numbers that each part with a `set_epoch` holds, by its class
    samples: list[Any]  # their indices, or a stream's checksums


def order_repeats(first: EpochStart, second: EpochStart) -> Iterator[Finding]:
    """A part whose counters have moved has been told the epoch, unless workers read an old copy of it."""
    samples = first.samples
    if samples != second.samples or len(set(samples)) < 3:
        return
    if not first.is_stream and samples in (sorted(samples), sorted(samples, reverse=True)):
        return
    untold = [name for name, counters in first.counters.items() if second.counters.get(name) == counters]
    summary = f"Training epochs {first.epoch} and {second.epoch} began with the same samples in the same order."
    if untold:
        fix = (
            f"Lightning does not call {untold[0]}.set_epoch. If the data should be shuffled anew, call it in "
            "on_train_epoch_start, with self.current_epoch."
        )
        yield Finding("order-repeats", summary, fix, certain=False)
    elif first.counters and first.is_stream and first.has_persistent_workers:
        fix = "Persistent workers keep their own copy of the stream, which set_epoch does not reach. Turn them off."
        yield Finding("order-repeats", summary, fix, certain=False)


class OrderAudit:
    """Compares the first batches of the first two whole epochs of a ``fit``."""

    def __init__(self) -> None:
        self.batches_wanted = 0  # of this epoch
        self._epochs: list[list[EpochStart]] = []  # each with one item for each loader

    def start_epoch(self, epoch: int, loaders: Sequence[Any]) -> None:
        self.batches_wanted = 0
        with tolerating(Exception, when="looking into a loader"):
            if len(self._epochs) < 2:
                self._epochs.append([_start_of(epoch, loader) for loader in loaders])
                self.batches_wanted = _BATCHES * any(start.counters for start in self._epochs[-1])

    def add(self, batch: Any, indices: Sequence[list[Any]]) -> None:
        """``indices`` are each loader's."""
        self.batches_wanted -= 1
        with tolerating(Exception, when="noting the order of the samples"):
            for start, own in zip(self._epochs[-1], indices, strict=True):
                start.samples += batch_checksums(batch, _MOST_PER_BATCH) if start.is_stream else own

    def findings(self) -> list[Finding]:
        """At the end of an epoch. Each rank judges by its own data."""
        with tolerating(TypeError, when="comparing indices that are no numbers"):
            if len(self._epochs) == 2:
                pairs, self._epochs = zip(*self._epochs, strict=False), [[], []]
                return [finding for pair in pairs for finding in order_repeats(*pair)]
        return []


def _start_of(epoch: int, loader: Any) -> EpochStart:
    is_stream = not isinstance(loader, DataLoader) or isinstance(loader.dataset, IterableDataset)
    roots = [getattr(loader, "dataset", loader)] if is_stream else [loader.batch_sampler, loader.sampler]
    counters = {type(part).__name__: _counters(part) for root in roots for part in _taking_epoch(root)}
    return EpochStart(epoch, is_stream, bool(getattr(loader, "persistent_workers", False)), counters, [])


def _taking_epoch(part: object, depth: int = 3) -> Iterator[object]:
    """Those among a sampler or a stream, and the ones that it wraps, that have ``set_epoch`` and may shuffle."""
    attributes = getattr(part, "__dict__", {})
    if hasattr(type(part), "set_epoch") and attributes.get("shuffle") is not False:
        yield part
    for inner in attributes.values() if depth else ():
        if hasattr(type(inner), "__iter__"):
            yield from _taking_epoch(inner, depth - 1)


def _counters(part: object) -> list[int]:
    values = vars(part).values()
    return [int(each) for each in values if isinstance(each, int) or (isinstance(each, Tensor) and not each.ndim)]
