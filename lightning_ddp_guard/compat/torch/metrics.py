"""The private side of torchmetrics: states, their reductions, the cache of ``compute()``, and the sync."""

import copy
import inspect
import sys
from collections.abc import Callable, Mapping
from typing import Any

import torch
import torchmetrics.metric
from torch import Tensor
from torchmetrics import Metric
from torchmetrics.utilities import data
from torchmetrics.utilities.distributed import gather_all_tensors

from lightning_ddp_guard._errors import tolerating
from lightning_ddp_guard._patching import Patches, Proceed
from lightning_ddp_guard.compat.features import names_in
from lightning_ddp_guard.compat.torch.c10d import starts_collective
from lightning_ddp_guard.records import Location

# The names that ValSyncCheck needs to audit and to repair. They are checked together with those of Lightning's loops.
AUDIT = names_in("torchmetrics:Metric", "_defaults", "_to_sync")
REPAIR = names_in("torchmetrics:Metric", "_sync_dist", "_computed", "_reductions", "_should_unsync", "_update_count")

_REDUCTIONS = {getattr(data, f"dim_zero_{name}"): name for name in ("sum", "mean", "min", "max", "cat")}
_GATHERS_MASKS_ITSELF = ("torchmetrics.detection.mean_ap", "torchmetrics.detection._mean_ap")

Reduction = str | Callable[[Any], Any] | None  # a state's dist_reduce_fx


def metrics_in(module: torch.nn.Module) -> dict[str, Metric]:
    """Every metric in a module, by attribute. A metric counts as being in itself."""
    return {name: part for name, part in module.named_modules() if isinstance(part, Metric)}


def progress_of(metric: Metric) -> dict[str, Any]:
    """Its own states, and its count of updates."""
    return {name: vars(metric)[name] for name in (*metric._defaults, "_update_count") if name in vars(metric)}


def set_progress(metric: Metric, progress: Mapping[str, Any]) -> None:
    vars(metric).update(progress, _computed=None)


def syncs_over_all_ranks(metric: Metric) -> bool:
    """Whether ``compute()`` makes torchmetrics' plain sync, in the metric or in those that it is made of."""
    parts = metrics_in(metric).values()
    stateful = [part for part in parts if part._defaults] or [metric]
    syncs = any(part._to_sync and part.distributed_available_fn() for part in stateful)
    return syncs and not any(syncs_its_own_way(part) for part in parts)


def syncs_its_own_way(metric: Metric) -> bool:
    """Whether it has states, and the user chose their group or wrote their sync.

    One without states only wraps others, which sync for themselves, as those of pytorch-forecasting do.
    """
    return bool(metric._defaults) and (metric.process_group is not None or _has_users_sync(metric))


def _has_users_sync(metric: Metric) -> bool:
    users_classes = [cls for cls in type(metric).__mro__ if not cls.__module__.startswith("torchmetrics.")]
    return metric.dist_sync_fn is not None or any({"sync", "_sync_dist"} & vars(cls).keys() for cls in users_classes)


def result_of_own_sync(metric: Metric) -> float | None:
    """What it has computed, if that came after a sync of the user's that is meant to cover all ranks."""
    is_meant = metric._to_sync and metric.process_group is None and syncs_its_own_way(metric)
    result = metric._computed
    return float(result) if is_meant and isinstance(result, Tensor) and result.numel() == 1 else None


def gathers_in_compute(metric: Metric) -> bool:
    """Try the user's ``compute`` on a copy, up to its first collective. One that fails may need its local states."""
    if type(metric).compute.__module__.startswith("torchmetrics."):
        return False
    try:
        return starts_collective(_twin(metric).compute)
    except Exception:
        return True
    finally:
        clear_cache(*metrics_in(metric).values())


def compute_on_copy(metric: Metric) -> Any:
    """What this rank's own states give. None if ``compute`` fails, makes a collective or draws random numbers."""
    results, generator = [None], torch.get_rng_state()
    with tolerating(Exception, when="computing a copy of a metric"), torch.random.fork_rng(devices=[]):
        starts_collective(lambda: results.append(_twin(metric).compute()))
        if not torch.equal(generator, torch.get_rng_state()):
            results.append(None)
    clear_cache(*metrics_in(metric).values())
    return results[-1]


def _twin(metric: Metric) -> Metric:
    """It has states of its own, and lacks the instance's wrappers, which would sync the original."""
    twin = object.__new__(type(metric))
    vars(twin).update((name, value) for name, value in vars(metric).items() if name not in ("update", "compute"))
    vars(twin).update(copy.deepcopy(states(metric)))
    return twin


def line_of_compute(metric: Metric) -> Location | None:
    code = getattr(inspect.unwrap(type(metric).compute), "__code__", None)
    return Location(code.co_filename, code.co_firstlineno) if code else None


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


def on_result(patches: Patches, checks: dict[int, Callable[[Any], None]]) -> None:
    """When a ``compute()`` has its result, take the metric's id out of ``checks`` and pass the result to that check.

    Each instance has wrapped its own ``compute``. This function is the one place that all their results pass.
    """

    def squeeze(result: Any) -> Any:
        if checks and (check := checks.pop(id(sys._getframe(1).f_locals.get("self")), None)):
            check(result)
        return data._squeeze_if_scalar(result)

    if hasattr(torchmetrics.metric, "_squeeze_if_scalar"):
        patches.set(torchmetrics.metric, "_squeeze_if_scalar", squeeze)


def tensors_in(result: Any) -> list[Tensor]:
    if isinstance(result, Mapping):
        result = list(result.values())
    if isinstance(result, list | tuple):
        return [tensor for part in result for tensor in tensors_in(part)]
    return [result] if isinstance(result, Tensor) else []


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
    return all(is_same(state, values[name]) for name, state in states(metric).items())


def is_default(metric: Metric, state: str, value: Any) -> bool:
    return is_same(value, metric._defaults[state])


def is_same(a: Any, b: Any) -> bool:
    if isinstance(a, Tensor) and isinstance(b, Tensor):
        return a.dtype == b.dtype and torch.equal(a, b.to(a.device))
    if isinstance(a, list) and isinstance(b, list):
        return len(a) == len(b) and all(x is y for x, y in zip(a, b, strict=True))
    return a is b


def is_cached(metric: Metric) -> bool:
    return metric._computed is not None


def clear_cache(*metrics: Metric) -> None:
    """Make the next ``compute()`` of each compute, and so sync."""
    for metric in metrics:
        metric._computed = None
