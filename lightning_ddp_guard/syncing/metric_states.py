"""Merge the ranks' values of one torchmetrics state into what one process would hold."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from lightning_ddp_guard.compat.torch.metrics import Reduction

_OVER_RANKS: dict[str, Callable[[Tensor, int], Tensor]] = {"sum": torch.sum, "min": torch.amin, "max": torch.amax}


def interleaved(parts: Sequence[Sequence[Any]]) -> list[Any]:
    """The first item of each part, then the second of each, and so on: the order before a sampler split them."""
    return [part[n] for n in range(max(map(len, parts), default=0)) for part in parts if n < len(part)]


def concatenated(items: list[Any]) -> list[Any]:
    """The items as a list of one tensor, or unchanged if they are ragged or no tensors."""
    if not items or not all(isinstance(item, Tensor) for item in items):
        return items
    rows = [torch.atleast_1d(item) for item in items if item.numel()] or items[:1]
    if len({row.shape[1:] for row in rows}) > 1:
        return items
    return [torch.cat(rows)]


def merge_lists(parts: Sequence[list[Any]], reduction: Reduction, empty: Tensor) -> Any:
    """Merge a list state. The types are those of torchmetrics' own sync, for which ``compute`` was written."""
    if reduction == "cat":
        items = concatenated([item for part in parts for item in part] or [empty])
        if len(items) == 1 and isinstance(items[0], Tensor):
            return items[0]
        return items
    items = interleaved(parts)
    if reduction is None or not items:
        return items
    if callable(reduction):
        return reduction(items)
    return merge_tensors(items, [1] * len(items), reduction)


def merge_tensors(parts: Sequence[Tensor], updates: Sequence[int], reduction: Reduction, grows: bool = False) -> Any:
    """Merge a tensor state. ``grows`` says that it starts empty.

    A rank with no update still holds the default, whose shape may differ from that of a state in use.
    """
    used = [part for part, count in zip(parts, updates, strict=True) if count] or list(parts)
    if reduction == "mean":
        counts = [count for count in updates if count]
        stacked = torch.stack(used)
        if len(set(counts)) < 2 or bool((stacked == stacked[0]).all()):
            return stacked.mean(0)
        weights = stacked.new_tensor(counts).reshape(-1, *[1] * used[0].ndim)
        return (stacked * weights).sum(0) / weights.sum()
    if isinstance(reduction, str) and reduction in _OVER_RANKS:
        return _OVER_RANKS[reduction](torch.stack(torch.broadcast_tensors(*used)), 0)
    ragged = len({part.numel() for part in used}) > 1
    if (reduction == "cat" and grows) or (ragged and not callable(reduction)):
        return merge_lists([[part] for part in used], "cat", parts[0])
    # One row for every rank, so that the rows of a metric's several states stay in step.
    if not grows:
        used = list(torch.broadcast_tensors(*parts))
    stacked = torch.stack(used)
    return reduction(stacked) if callable(reduction) else stacked
