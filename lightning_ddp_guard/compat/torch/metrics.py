"""The private side of torchmetrics: states, their reductions, the cache of ``compute()``, and the sync."""

import dis
import inspect
import sys
from collections.abc import Callable, Mapping
from typing import Any

import torch
from torch import Tensor
from torchmetrics import Metric
from torchmetrics.utilities import data
from torchmetrics.utilities.distributed import gather_all_tensors

from lightning_ddp_guard._patching import Patches, Proceed
from lightning_ddp_guard.compat.features import names_in

# The names that ValSyncCheck needs to audit and to repair. They are checked together with those of Lightning's loops.
AUDIT = names_in("torchmetrics:Metric", "_defaults", "_to_sync")
REPAIR = names_in("torchmetrics:Metric", "_sync_dist", "_computed", "_reductions", "_should_unsync", "_update_count")

_REDUCTIONS = {getattr(data, f"dim_zero_{name}"): name for name in ("sum", "mean", "min", "max", "cat")}
_GATHERS_MASKS_ITSELF = ("torchmetrics.detection.mean_ap", "torchmetrics.detection._mean_ap")

Reduction = str | Callable[[Any], Any] | None  # a state's dist_reduce_fx


def metrics_in(module: torch.nn.Module) -> dict[str, Metric]:
    """Every metric in a module, by attribute. A metric counts as being in itself."""
    return {name: part for name, part in module.named_modules() if isinstance(part, Metric)}


def syncs_over_all_ranks(metric: Metric) -> bool:
    """Whether ``compute()`` makes torchmetrics' plain sync, in the metric or in those that it is made of."""
    parts = metrics_in(metric).values()
    stateful = [part for part in parts if part._defaults] or [metric]
    syncs = any(part._to_sync and part.distributed_available_fn() for part in stateful)
    return syncs and not any(syncs_its_own_way(part) or keeps_states_local(part) for part in parts)


def syncs_its_own_way(metric: Metric) -> bool:
    """Whether the user chose the group or the function, or wrote a sync, and that sync does anything."""
    is_own = bool(_users_syncs(metric)) or metric.process_group is not None
    return is_own and not _sync_does_nothing(metric)


def keeps_states_local(metric: Metric) -> bool:
    """Whether it has states that it is meant to sync, and a sync that does nothing.

    Such a sync does no harm in a metric that only wraps others, as those of pytorch-forecasting do.
    """
    return bool(metric._defaults) and bool(metric._to_sync) and _sync_does_nothing(metric)


def stays_local(metric: Metric) -> bool:
    """Whether ``compute()`` works on this rank's states alone."""
    return keeps_states_local(metric) or (bool(metric._defaults) and not metric._to_sync)


def _users_syncs(metric: Metric) -> list[Any]:
    """The user's functions along the way of a sync, outermost first."""
    users_classes = [cls for cls in type(metric).__mro__ if not cls.__module__.startswith("torchmetrics.")]
    methods = [vars(cls)[name] for name in ("sync", "_sync_dist") for cls in users_classes if name in vars(cls)]
    return methods if metric.dist_sync_fn is None else [*methods, metric.dist_sync_fn]


def _sync_does_nothing(metric: Metric) -> bool:
    """Whether the first of the user's functions that a sync reaches makes no call at all."""
    syncs = _users_syncs(metric)
    if not syncs or not inspect.isfunction(first := inspect.unwrap(syncs[0])):
        return False
    return not any("CALL" in step.opname for step in dis.Bytecode(first))


def inherits_compute(metric_class: type) -> bool:
    """Whether it builds on the ``compute`` of one of torchmetrics' own metrics."""
    stock = [cls for cls in metric_class.__mro__ if cls.__module__.startswith("torchmetrics.") and cls is not Metric]
    return any("compute" in vars(cls) for cls in stock)


def on_sync(patches: Patches, merge: Callable[[Metric], bool]) -> None:
    """Offer ``merge`` each sync over all ranks. Where it returns false, torchmetrics does the sync."""

    def is_plain(dist_sync_fn: Any = gather_all_tensors, process_group: Any = None) -> bool:
        return dist_sync_fn is gather_all_tensors and process_group is None

    def sync_dist(wrapped: Proceed, metric: Metric, args: Any, kwargs: Any) -> None:
        in_forward = not metric._should_unsync  # dist_sync_on_step, where gradients flow through the states
        if in_forward or not is_plain(*args, **kwargs) or syncs_its_own_way(metric) or not merge(metric):
            wrapped(*args, **kwargs)

    # These gather their masks a second time, and take every rank to have as many as rank 0.
    detectors = [sys.modules[name].MeanAveragePrecision for name in _GATHERS_MASKS_ITSELF if name in sys.modules]
    for cls in (Metric, *detectors):
        if "_sync_dist" in vars(cls):
            patches.wrap(cls, "_sync_dist", sync_dist)


def states(metric: Metric) -> dict[str, Any]:
    return {name: getattr(metric, name) for name in metric._defaults}


def set_states(metric: Metric, values: Mapping[str, Any], updates: int) -> None:
    """Replace the states and the count of updates."""
    for name, value in values.items():
        setattr(metric, name, value)
    metric._update_count = updates


def reduction(metric: Metric, state: str) -> Reduction:
    """``dist_reduce_fx`` as it was given to ``add_state``."""
    function = metric._reductions[state]
    return _REDUCTIONS.get(function, function)


def starts_empty(metric: Metric, state: str) -> bool:
    default = metric._defaults[state]
    return not isinstance(default, Tensor) or default.numel() == 0


def updates(metric: Metric) -> int:
    """How often it was updated. A state that was filled behind torchmetrics' back counts as one update."""
    return metric._update_count or int(not has_states(metric, metric._defaults))


def has_states(metric: Metric, values: Mapping[str, Any]) -> bool:
    """Whether its states are these: equal tensors, and lists of the same objects."""
    return all(_same(state, values[name]) for name, state in states(metric).items())


def is_default(metric: Metric, state: str, value: Any) -> bool:
    return _same(value, metric._defaults[state])


def _same(a: Any, b: Any) -> bool:
    if isinstance(a, Tensor) and isinstance(b, Tensor):
        return a.dtype == b.dtype and torch.equal(a, b.to(a.device))
    if isinstance(a, list) and isinstance(b, list):
        return len(a) == len(b) and all(x is y for x, y in zip(a, b, strict=True))
    return a is b


def has_unreduced_list(metric: Metric) -> bool:
    return any(isinstance(default, list) and not metric._reductions[name] for name, default in metric._defaults.items())


def is_cached(metric: Metric) -> bool:
    return metric._computed is not None


def clear_cache(*metrics: Metric) -> None:
    """Make the next ``compute()`` of each compute, and so sync."""
    for metric in metrics:
        metric._computed = None
