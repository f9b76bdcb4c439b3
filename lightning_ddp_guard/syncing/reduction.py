"""Each rank's part of a logged value, and the one number that the parts make together. All of it is pure."""

import math
import re
from collections.abc import Container, Mapping, Sequence

from msgspec import Struct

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

    @property
    def value(self) -> float:
        return self.total / self.weight if self.weight else math.nan


ByRank = Mapping[int, RankValue]  # one logged value, on the ranks that logged it


def reduce(reduction: str, values: Sequence[float], weights: Sequence[float] = ()) -> float:
    """The sum, min, max or weighted mean. NaN comes through as it does in torch."""
    if reduction == "sum":
        return sum(values)
    if reduction != "mean":
        return next(filter(math.isnan, values), {"min": min, "max": max}[reduction](values))
    if not any(weights):
        weights = [1.0] * len(values)
    # A rank without samples has no say, and its mean of nothing is often NaN.
    return sum(value * weight for value, weight in zip(values, weights, strict=True) if weight) / sum(weights)


def samples_behind(spec: ValueSpec, names: Container[str], samples: Sequence[Sequence[int]]) -> list[int]:
    """Of each rank's ``samples`` per loader, how many a value from the epoch's end sums up.

    Lightning does not know its loader. But where ``names`` has ``loss_0`` and ``loss_1`` for two, it is plain.
    """
    name, loaders = spec.call.name, min(map(len, samples))
    if spec.from_end and loaders > 1:
        for number in re.finditer(r"\d+", name):
            siblings = [f"{name[: number.start()]}{n}{name[number.end() :]}" for n in range(loaders)]
            if name in siblings and all(sibling in names for sibling in siblings):
                return [mine[siblings.index(name)] for mine in samples]
    return [sum(mine) for mine in samples]


def merge(by_rank: ByRank, samples: Sequence[int]) -> float | None:
    """The value for every rank, or None where each keeps its own. ``samples`` is how many each rank saw."""
    first = by_rank[min(by_rank)]
    spec = first.spec
    if spec.call.rank_zero_only:
        return first.value if 0 in by_rank else None
    if not spec.synced and not spec.reducible:
        return first.value if spec.monitor else None
    ranks_in_name = [int(number) for number in _NAMES_A_RANK.findall(spec.call.name)]
    if not spec.synced and not spec.monitor and ranks_in_name == list(by_rank):
        return None  # a figure such as memory_rank_3, of which the other ranks need not hear
    weights = [part.weight for part in by_rank.values()]
    if spec.from_end and not any(part.weighed for part in by_rank.values()):
        weights = [samples[rank] for rank in by_rank]
    return reduce(spec.call.reduction, [part.value for part in by_rank.values()], weights)
