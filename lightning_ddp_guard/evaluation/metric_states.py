"""Merge the ranks' values of one torchmetrics state into what one process would hold."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from lightning_ddp_guard.evaluation.joining import deal_back

Reduction = str | Callable[[Any], Any] | None

_OVER_RANKS: dict[str, Callable[[Tensor, int], Tensor]] = {"sum": torch.sum, "min": torch.amin, "max": torch.amax}


def concatenated(items: list[Any]) -> list[Any]:
    """The items as a list of one tensor, or unchanged if they are ragged or no tensors."""
    if not items or not all(isinstance(item, Tensor) for item in items):
        return items
    rows = [torch.atleast_1d(item) for item in items if item.numel()] or items[:1]
    return [torch.cat(rows)] if len({row.shape[1:] for row in rows}) == 1 else items


def merge_lists(parts: Sequence[list[Any]], reduction: Reduction, empty: Tensor) -> Any:
    """The types are those of torchmetrics' own sync, for which ``compute`` was written."""
    if reduction == "cat":
        items = concatenated([item for part in parts for item in part] or [empty])
        return items[0] if len(items) == 1 and isinstance(items[0], Tensor) else items
    items = deal_back(parts)
    if reduction is None or not items:
        return items
    return reduction(items) if callable(reduction) else merge_tensors(items, [1] * len(items), reduction)


def merge_tensors(parts: Sequence[Tensor], updates: Sequence[int], reduction: Reduction, grows: bool = False) -> Any:
    """``grows`` says that the state starts empty. A rank with no update still holds the default, in its shape."""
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
    stacked = torch.stack(used if grows else torch.broadcast_tensors(*parts))
    return reduction(stacked) if callable(reduction) else stacked
