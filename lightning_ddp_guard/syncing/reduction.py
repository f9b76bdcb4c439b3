"""Each rank's part of a logged value, and the one number that the parts make together. All of it is pure."""

import re
from collections.abc import Collection, Container, Sequence

import numpy as np
from msgspec import Struct
from numpy.typing import NDArray

from lightning_ddp_guard.compat.lightning.results import LogCall
from lightning_ddp_guard.records import Location

_NAMES_A_RANK = re.compile(r"(?:rank|gpu|cuda|device|process)\W?_?(\d+)", re.IGNORECASE)


class ValueSpec(Struct, frozen=True):
    """What stays the same of a logged value from step to step.

    Most values accumulate over the batches. One without ``on_epoch`` has a spec only if something monitors it in
    training, and then stands for the last step.
    """

    call: LogCall
    training: bool = False
    monitor: str = ""  # the class of the callback or scheduler that monitors it
    location: Location | None = None

    @property
    def from_start(self) -> bool:
        """Whether it was logged before any batch."""
        return self.call.on_epoch and self.call.hook.endswith("_start") and "batch" not in self.call.hook

    @property
    def from_end(self) -> bool:
        """Whether it was logged at the epoch's end, and so presumably sums up this rank's samples."""
        return self.call.on_epoch and self.call.hook.endswith("_epoch_end")

    @property
    def synced(self) -> bool:
        """Whether Lightning would make a collective to read it."""
        return self.call.attribute is not None or (self.call.sync_dist and not self.call.rank_zero_only)

    @property
    def reducible(self) -> bool:
        """Whether it is reduced although it was logged without ``sync_dist``. A sum may have been summed already."""
        wanted = bool(self.monitor) or not self.training
        return wanted and not (self.from_start or self.from_end) and self.call.reduction != "sum"


class RankValue(Struct, frozen=True):
    """What one rank has accumulated of a logged value. For a metric object, only that it was logged."""

    spec: ValueSpec
    total: float = 0.0  # for a mean, still to be divided by the weight
    weight: float = 1.0
    weighed: bool = True  # false if the weight only counts calls: no batch was at hand, and no batch_size given
    double: bool = False


class ByRank(Struct, frozen=True):
    """One logged value on the ranks that logged it: the fields of their ``RankValue``, as arrays in rank order."""

    spec: ValueSpec  # the lowest rank's
    ranks: NDArray[np.int64]
    parts: NDArray[np.float64]  # a row for each rank: total, weight, weighed, double
    is_synced_anywhere: bool  # by the spec of some rank

    @property
    def values(self) -> NDArray[np.float64]:
        total, weight = self.parts[:, 0], self.parts[:, 1]
        with np.errstate(all="ignore"):
            return np.where(weight != 0, total / weight, np.nan)

    @property
    def weighed(self) -> bool:
        """Whether some rank had a batch at hand, or gave a ``batch_size``."""
        return bool(self.parts[:, 2].any())

    @property
    def agree(self) -> bool:
        """Whether all the ranks have the same value."""
        return np.allclose(self.values, self.values[0], rtol=1e-6, atol=0, equal_nan=True)

    @property
    def double(self) -> bool:
        return bool(self.parts[0, 3])

    def without(self, copies: Collection[int]) -> "ByRank":
        """Less the ranks that have the same data as another, unless only those have logged the value."""
        counts = ~np.isin(self.ranks, list(copies))
        return (
            ByRank(self.spec, self.ranks[counts], self.parts[counts], self.is_synced_anywhere) if counts.any() else self
        )

    def updated(self, newer: "ByRank") -> "ByRank":
        """With the parts of ``newer`` in place of those that the same ranks sent before."""
        ranks, rows = np.unique(np.concatenate([newer.ranks, self.ranks]), return_index=True)
        spec = newer.spec if newer.ranks[0] == ranks[0] else self.spec
        parts = np.concatenate([newer.parts, self.parts])[rows]
        return ByRank(spec, ranks, parts, self.is_synced_anywhere or newer.is_synced_anywhere)


class Samples:
    """How many samples each rank has seen, from each rank's counts per loader."""

    def __init__(self, counts: Sequence[Sequence[int]]) -> None:
        self._counts, self._loaders = counts, min(map(len, counts))
        self._totals = np.array(list(map(sum, counts)))

    def loader_of(self, spec: ValueSpec, names: Container[str]) -> int | None:
        """The loader that a value from the epoch's end is taken to sum up, or None for all of them.

        Lightning does not know it. But where ``names`` has ``loss_0`` and ``loss_1`` for two, that is the best guess.
        """
        name = spec.call.name
        if spec.from_end and self._loaders > 1:
            for number in re.finditer(r"\d+", name):
                siblings = [f"{name[: number.start()]}{n}{name[number.end() :]}" for n in range(self._loaders)]
                if name in siblings and all(sibling in names for sibling in siblings):
                    return siblings.index(name)
        return None

    def of(self, loader: int | None) -> NDArray[np.int64]:
        """Each rank's samples of that loader, or for None of all."""
        return self._totals if loader is None else np.array([mine[loader] for mine in self._counts])


def merge(by_rank: ByRank, samples: NDArray[np.int64]) -> float | None:
    """The value for every rank, or None where each keeps its own. ``samples`` is how many each rank saw."""
    spec, values = by_rank.spec, by_rank.values
    if spec.call.rank_zero_only:
        return float(values[0]) if by_rank.ranks[0] == 0 else None
    if not spec.synced and not spec.reducible:
        return float(values[0]) if spec.monitor else None
    ranks_in_name = [int(number) for number in _NAMES_A_RANK.findall(spec.call.name)]
    if not spec.synced and not spec.monitor and np.array_equal(ranks_in_name, by_rank.ranks):
        return None  # a figure such as memory_rank_3, of which the other ranks need not hear
    weights = by_rank.parts[:, 1]
    if spec.from_end and not by_rank.weighed:
        weights = samples[by_rank.ranks].astype(np.float64)
    with np.errstate(all="ignore"):
        return _reduce(spec.call.reduction, values, weights)


def _reduce(reduction: str, values: NDArray[np.float64], weights: NDArray[np.float64]) -> float:
    """The sum, min, max or weighted mean. NaN comes through as it does in torch."""
    if reduction != "mean":
        return float(getattr(values, reduction)())
    if not weights.any():
        return float(values.mean())
    has_say = weights != 0  # a rank without samples has none, and its mean of nothing is often NaN
    return float((values[has_say] * weights[has_say]).sum() / weights.sum())
