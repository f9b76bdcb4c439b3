"""The private side of torchmetrics: states, their reductions, the cache of ``compute()``, and the sync."""

import sys
from collections.abc import Callable, Mapping
from typing import Any

import torch
from torch import Tensor
from torchmetrics import Metric
from torchmetrics.utilities import data
from torchmetrics.utilities.distributed import gather_all_tensors

from lightning_ddp_guard._patching import Patches

_INSTANCE_NAMES = ("_computed", "_defaults", "_reductions", "_should_unsync", "_to_sync", "_update_count")
_REDUCTIONS = {getattr(data, f"dim_zero_{name}"): name for name in ("sum", "mean", "min", "max", "cat")}
_GATHERS_MASKS_ITSELF = ("torchmetrics.detection.mean_ap", "torchmetrics.detection._mean_ap")


class _Probe(Metric):
    def update(self) -> None: ...

    def compute(self) -> None: ...


def missing_for_repair() -> list[str]:
    probe = _Probe()
    return [f"torchmetrics.Metric.{name}" for name in ("_sync_dist", *_INSTANCE_NAMES) if not hasattr(probe, name)]


def metrics_in(module: torch.nn.Module) -> dict[str, Metric]:
    return {name: part for name, part in module.named_modules() if isinstance(part, Metric)}


def syncs_on_compute(metric: Metric) -> bool:
    return bool(metric._to_sync and metric.distributed_available_fn())


def syncs_its_own_way(metric: Metric) -> bool:
    """Whether the user chose the group or the function, or wrote the sync."""
    return (
        metric.process_group is not None
        or metric.dist_sync_fn is not None
        or any(
            name in vars(cls) and not cls.__module__.startswith("torchmetrics.")
            for cls in type(metric).__mro__
            for name in ("sync", "_sync_dist")
        )
    )


def on_sync(patches: Patches, merge: Callable[[Metric], bool]) -> None:
    """Offer ``merge`` each sync over all ranks. Where it returns false, torchmetrics does the sync."""

    def offered(original: Callable[..., None]) -> Callable[..., None]:
        def sync_dist(metric: Metric, dist_sync_fn: Any = gather_all_tensors, process_group: Any = None) -> None:
            plain = dist_sync_fn is gather_all_tensors and process_group is None and not syncs_its_own_way(metric)
            in_forward = not metric._should_unsync  # dist_sync_on_step, where gradients flow through the states
            if not plain or in_forward or not merge(metric):
                original(metric, dist_sync_fn, process_group=process_group)

        return sync_dist

    # These gather their masks a second time, and take every rank to have as many as rank 0.
    detectors = [sys.modules[name].MeanAveragePrecision for name in _GATHERS_MASKS_ITSELF if name in sys.modules]
    for cls in (Metric, *(cls for cls in detectors if "_sync_dist" in vars(cls))):
        patches.replace(cls, "_sync_dist", offered)


def states(metric: Metric) -> dict[str, Any]:
    return {name: getattr(metric, name) for name in metric._defaults}


def set_states(metric: Metric, values: Mapping[str, Any]) -> None:
    for name, value in values.items():
        setattr(metric, name, value)


def reduction(metric: Metric, state: str) -> str | Callable[[Any], Any] | None:
    """``dist_reduce_fx`` as it was given to ``add_state``."""
    function = metric._reductions[state]
    return _REDUCTIONS.get(function, function)


def starts_empty(metric: Metric, state: str) -> bool:
    default = metric._defaults[state]
    return not isinstance(default, Tensor) or default.numel() == 0


def updates(metric: Metric) -> int:
    """How often it was updated. A state that was filled behind torchmetrics' back counts as one update."""
    return metric._update_count or int(not same_states(states(metric), metric._defaults))


def set_updates(metric: Metric, count: int) -> None:
    metric._update_count = count


def same_states(one: Mapping[str, Any], other: Mapping[str, Any]) -> bool:
    def same(a: Any, b: Any) -> bool:
        if isinstance(a, Tensor) and isinstance(b, Tensor):
            return a.dtype == b.dtype and torch.equal(a, b.to(a.device))
        if isinstance(a, list) and isinstance(b, list):
            return len(a) == len(b) and all(x is y for x, y in zip(a, b, strict=True))
        return a is b

    return all(same(value, other[name]) for name, value in one.items())


def has_unreduced_list(metric: Metric) -> bool:
    return any(isinstance(default, list) and not metric._reductions[name] for name, default in metric._defaults.items())


def is_cached(metric: Metric) -> bool:
    return metric._computed is not None


def forget(metric: Metric) -> None:
    """Make the next ``compute()`` compute, and so sync."""
    metric._computed = None
