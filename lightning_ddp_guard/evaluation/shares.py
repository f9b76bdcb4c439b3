"""Each rank's share of a logged value, and the one number that they make together."""

import math
import re
from collections.abc import Container, Mapping, Sequence
from dataclasses import dataclass
from typing import Literal

from lightning_ddp_guard.compat.lightning.results import Logged
from lightning_ddp_guard.records.incident import Location

Span = Literal[
    "steps",  # accumulated over batches
    "end",  # logged at the epoch's end, so presumably a summary of this rank's samples
    "start",  # logged before any batch
    "last",  # the latest training step's value, where that steers something
]

_NAMES_A_RANK = re.compile(r"(?:rank|gpu|cuda|device|process)\W?_?(\d+)", re.IGNORECASE)


@dataclass(frozen=True)
class Key:
    """What stays the same of a logged value from step to step."""

    logged: Logged
    span: Span
    training: bool = False
    steers: str = ""  # the callback or scheduler that monitors it
    location: Location | None = None

    @property
    def synced(self) -> bool:
        """Whether Lightning would make a collective to read it."""
        return self.logged.attribute is not None or (self.logged.sync_dist and not self.logged.rank_zero_only)

    @property
    def reducible(self) -> bool:
        """Whether it is reduced although it was logged without ``sync_dist``. A sum may have been summed already."""
        wanted = bool(self.steers) or not self.training
        return wanted and self.span in ("steps", "last") and self.logged.reduction != "sum"


@dataclass(frozen=True)
class Share:
    key: Key
    total: float = 0.0  # for a mean, still to be divided by the weight
    weight: float = 1.0
    weighed: bool = True  # false if the weight only counts calls: no batch was at hand, and no batch_size given
    double: bool = False

    @property
    def value(self) -> float:
        return self.total / self.weight if self.weight else math.nan


def reduce(reduction: str, values: Sequence[float], weights: Sequence[float] | None = None) -> float:
    if reduction == "sum":
        return sum(values)
    if reduction != "mean":
        return math.nan if any(map(math.isnan, values)) else {"min": min, "max": max}[reduction](values)
    if not weights or not any(weights):
        weights = [1.0] * len(values)
    # A rank without samples has no say, and its mean of nothing is often NaN.
    return sum(value * weight for value, weight in zip(values, weights, strict=True) if weight) / sum(weights)


def samples_behind(key: Key, names: Container[str], samples: Sequence[Sequence[int]]) -> list[int]:
    """Of each rank's ``samples`` per loader, how many a value from the epoch's end sums up.

    Lightning does not know its loader. But where ``names`` has ``loss_0`` and ``loss_1`` for two, it is plain.
    """
    name, loaders = key.logged.name, min(map(len, samples))
    for number in re.finditer(r"\d+", name) if key.span == "end" and loaders > 1 else ():
        siblings = [f"{name[: number.start()]}{n}{name[number.end() :]}" for n in range(loaders)]
        if name in siblings and all(sibling in names for sibling in siblings):
            return [mine[siblings.index(name)] for mine in samples]
    return [sum(mine) for mine in samples]


def merge(shares: Mapping[int, Share], samples: Sequence[int]) -> float | None:
    """The value for every rank, or None where each keeps its own. ``samples`` is how many each rank saw."""
    first = shares[min(shares)]
    key = first.key
    if key.logged.rank_zero_only:
        return first.value if 0 in shares else None
    if not key.synced and not key.reducible:
        return first.value if key.steers else None
    if not key.synced and not key.steers and _is_one_ranks_own(key, shares):
        return None
    by_samples = key.span == "end" and not any(share.weighed for share in shares.values())
    weights = [samples[rank] if by_samples else share.weight for rank, share in shares.items()]
    return reduce(key.logged.reduction, [share.value for share in shares.values()], weights)


def _is_one_ranks_own(key: Key, shares: Mapping[int, Share]) -> bool:
    """Whether it is a figure such as ``memory_rank_3``, of which the other ranks need not hear."""
    return [int(number) for number in _NAMES_A_RANK.findall(key.logged.name)] == list(shares)
