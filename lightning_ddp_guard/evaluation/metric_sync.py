"""Sync torchmetrics objects by name, each in one exchange, however much or little the ranks have fed them."""

import contextlib
import itertools
import weakref
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor
from torchmetrics import Metric, PearsonCorrCoef

from lightning_ddp_guard._patching import Patches
from lightning_ddp_guard.compat.torch import metrics as private
from lightning_ddp_guard.evaluation.exchange import exchange
from lightning_ddp_guard.evaluation.metric_states import concatenated, merge_lists, merge_tensors
from lightning_ddp_guard.evaluation.needs import gathers_in_compute

Snapshot = Mapping[int, tuple[dict[str, Any], int]]  # by the metric's id: its states and its number of updates


class MetricSync:
    """Takes over the sync of every metric in the process, and knows them by names on which the ranks agree."""

    def __init__(self, module: torch.nn.Module, leave_alone: Callable[[], bool], on_sync: Callable[[], None]) -> None:
        self._module, self._leave_alone, self._on_sync = module, leave_alone, on_sync
        self._attached: dict[str, Metric] = {}
        self._names: dict[int, str] = {}
        self._strays: weakref.WeakValueDictionary[str, Metric] = weakref.WeakValueDictionary()
        self._serials = itertools.count()
        self._alone = False

    def install(self, patches: Patches) -> None:
        private.on_sync(patches, self._merge)

    def attached(self) -> dict[str, Metric]:
        """The module's metrics, by attribute."""
        self._attached = private.metrics_in(self._module)
        self._names = {id(metric): name for name, metric in self._attached.items()}
        return self._attached

    def cached(self) -> set[str]:
        """The metrics whose ``compute()`` would answer without the other ranks."""
        return {name for name, metric in {**self.attached(), **self._strays}.items() if private.is_cached(metric)}

    def agree_on_caches(self, cached: Sequence[set[str]]) -> None:
        """A rank that had no update would answer from its cache and leave the others waiting."""
        everywhere = set.intersection(*cached)
        for name, metric in {**self._attached, **self._strays}.items():
            if name not in everywhere:
                private.forget(metric)

    def snapshot(self) -> Snapshot:
        def copied(state: Any) -> Any:
            return state.clone() if isinstance(state, Tensor) else list(state)

        return {
            id(metric): ({name: copied(state) for name, state in private.states(metric).items()}, metric.update_count)
            for metric in self.attached().values()
        }

    @contextlib.contextmanager
    def alone(self) -> Iterator[None]:
        """Let metrics compute from this rank's states."""
        self._alone = True
        try:
            yield
        finally:
            self._alone = False

    def _name(self, metric: Metric) -> str:
        if id(metric) not in self._names and not any(metric is stray for stray in self._strays.values()):
            self.attached()
            if id(metric) not in self._names:  # a callback's, say. Every rank meets them in the same order.
                self._strays[f"#{next(self._serials)}"] = metric
        return self._names.get(id(metric), type(metric).__name__)

    def _merge(self, metric: Metric) -> bool:
        if self._leave_alone():
            return False
        states = {name: state for name, state in private.states(metric).items() if _is_to_merge(metric, state)}
        if self._alone or not private.states(metric):
            return True
        self._on_sync()
        reductions = {name: private.reduction(metric, name) for name in states}
        for name, state in states.items():
            if reductions[name] == "cat" and isinstance(state, list):
                states[name] = concatenated(state)
        ranks = exchange(self._name(metric), (states, private.updates(metric)))
        if isinstance(metric, PearsonCorrCoef):  # older releases divide by zero if the first two ranks had no sample
            ranks.sort(key=lambda theirs: not theirs[1])
        everyone, updates = zip(*ranks, strict=True)
        for name, reduction in reductions.items():
            parts = [theirs.get(name, []) for theirs in everyone]
            if all(isinstance(part, Tensor) for part in parts):
                states[name] = merge_tensors(parts, updates, reduction, private.starts_empty(metric, name))
            else:
                lists = [[part] if isinstance(part, Tensor) else list(part) for part in parts]
                states[name] = merge_lists(lists, reduction, torch.empty(0, device=metric.device, dtype=metric.dtype))
        private.set_states(metric, states)
        return True


def _is_to_merge(metric: Metric, state: Any) -> bool:
    """torchmetrics syncs tensors only, so a ``compute`` with a gather of its own may be gathering the rest."""
    if isinstance(state, list):
        return not state or isinstance(state[0], Tensor) or not gathers_in_compute(metric)
    return isinstance(state, Tensor)


def has_moved_on(metric: Metric, snapshot: Snapshot) -> bool:
    """Whether the metric has changed since the snapshot."""
    return any(
        id(part) in snapshot and not private.same_states(private.states(part), snapshot[id(part)][0])
        for part in private.metrics_in(metric).values()
    )


def forget(metric: Metric) -> None:
    for part in private.metrics_in(metric).values():
        private.forget(part)


@contextlib.contextmanager
def rewound(metric: Metric, snapshot: Snapshot) -> Iterator[None]:
    """Put the metric back to the snapshot for a while."""
    parts = [part for part in private.metrics_in(metric).values() if id(part) in snapshot]
    present = {id(part): (private.states(part), part.update_count) for part in parts}

    def restore(source: Snapshot) -> None:
        for part in parts:
            states, updates = source[id(part)]
            private.set_states(part, states)
            private.set_updates(part, updates)
        forget(metric)

    restore(snapshot)
    try:
        yield
    finally:
        restore(present)
