"""Sync torchmetrics objects by name, each in one exchange, however much or little the ranks have fed them.

torchmetrics gathers each state in a collective of its own, and some list states element by element, so ranks with
uneven data make different numbers of calls. ``MetricSync`` takes the place of that step inside ``compute()``.
"""

import functools
import itertools
import weakref
from collections.abc import Callable, Mapping, Sequence
from typing import Any, TypeVar

import torch
from torch import Tensor
from torchmetrics import Metric, PearsonCorrCoef

from lightning_ddp_guard.compat.lightning.results import users_line
from lightning_ddp_guard.compat.torch import metrics as compat
from lightning_ddp_guard.compat.torch.metrics import Reduction
from lightning_ddp_guard.loop import Scope
from lightning_ddp_guard.records import Finding
from lightning_ddp_guard.syncing import rules
from lightning_ddp_guard.syncing.columns import ValueSpec
from lightning_ddp_guard.syncing.copies import Copies
from lightning_ddp_guard.syncing.exchange import digest, exchange, interleaved
from lightning_ddp_guard.syncing.logged_values import reduce_ranks

T = TypeVar("T")
Snapshot = Mapping[int, tuple[dict[str, Any], int]]  # by the metric's id: its states and its number of updates


class MetricSync:
    """Takes over the sync of every metric in the process, and knows them by names on which the ranks agree.

    ``merge`` is to be offered each sync. While ``leave_alone()`` is true, torchmetrics syncs as it does by itself.
    """

    def __init__(self, module: torch.nn.Module, leave_alone: Callable[[], bool]) -> None:
        self.copies = Copies()  # of the pass in progress
        self.before_sync: Callable[[], bool] = lambda: False  # says whether the script has gathered in this pass
        # For evaluation (False) and training (True): the metrics that only other ranks have logged, by their id.
        self.logged_elsewhere: dict[bool, dict[int, Metric]] = {False: {}, True: {}}
        self._findings: dict[Finding, None] = {}  # an ordered set, the same on every rank
        self._module, self._leave_alone = module, leave_alone
        self._attached: dict[str, Metric] = {}
        self._names: dict[int, str] = {}
        self._unattached: weakref.WeakValueDictionary[str, Metric] = weakref.WeakValueDictionary()
        self._serials = itertools.count()
        self._local = False
        self._gathers_itself: dict[str, bool] = {}  # by name, of the metrics that have had a list of objects
        self._tried_alone: set[str] = set()
        self._result_checks: dict[int, Callable[[Any], None]] = {}  # by the id of a metric that is computing

    def check_results(self, scope: Scope) -> None:
        """Until the scope ends, look at what ``compute()`` makes of states that have no ``dist_reduce_fx``."""
        self._result_checks.clear()
        compat.on_result(scope.patches, self._result_checks)

    def attached(self) -> dict[str, Metric]:
        """The module's metrics, by attribute. It looks afresh, since a hook may have made more."""
        self._attached = compat.metrics_in(self._module)
        self._names = {id(metric): name for name, metric in self._attached.items()}
        return self._attached

    def cached(self) -> set[str]:
        """The metrics whose ``compute()`` would answer without the other ranks."""
        return {name for name, metric in {**self.attached(), **self._unattached}.items() if compat.is_cached(metric)}

    def agree_on_caches(self, cached: Sequence[set[str]]) -> None:
        """A rank that had no update would answer from its cache and leave the others waiting."""
        everywhere, known = set.intersection(*cached), {**self._attached, **self._unattached}
        compat.clear_cache(*(metric for name, metric in known.items() if name not in everywhere))

    def digests(self) -> dict[str, bytes]:
        """Of the states of the module's metrics that this rank has updated."""
        synced = {name: metric for name, metric in self.attached().items() if compat.syncs_over_all_ranks(metric)}
        return {f"self.{name}": digest(compat.states(each)) for name, each in synced.items() if compat.updates(each)}

    def snapshot(self) -> Snapshot:
        """A copy of the states of the module's metrics."""
        return {
            id(metric): ({name: _copy(state) for name, state in compat.states(metric).items()}, metric.update_count)
            for metric in self.attached().values()
        }

    def compute_logged(
        self,
        name: str,
        specs: Mapping[str, ValueSpec],
        logged: Callable[[str], Metric | None],
        snapshots: Mapping[int | None, Snapshot],
    ) -> tuple[dict[str, Any], list[Finding]]:
        """Compute the logged metric objects on every rank, in one order, also on ranks that did not log them.

        ``logged(key)`` is the one that this rank logged, and ``snapshots`` has the states as each loader left them.
        Returns the values by key, and a finding for each metric that some rank lacks.
        """
        attached, found, mine = self.attached(), {}, {}
        for key, spec in specs.items():
            metric = logged(key)
            if metric is None and (metric := attached.get(spec.call.attribute or "")) is not None:
                self.logged_elsewhere[spec.training][id(metric)] = metric
            if metric is not None:
                found[key] = metric
                mine[key] = compat.is_cached(metric), _has_changed(metric, snapshots.get(spec.call.dataloader_idx, {}))
        everyone = exchange(f"{name}: metrics", mine)

        values, findings = {}, []
        for key, spec in specs.items():
            if absent := [rank for rank, theirs in enumerate(everyone) if key not in theirs]:
                findings.append(rules.metric_absent(spec, absent))
                local = self._locally(found[key].compute) if key in found else None
                values[key] = next((value for value in exchange(key, local) if value is not None), None)
                continue
            cached, changed = zip(*(theirs[key] for theirs in everyone), strict=True)
            if not all(cached):
                compat.clear_cache(*compat.metrics_in(found[key]).values())
            if any(changed):  # the next loader has updated it too
                values[key] = _compute_from(found[key], snapshots.get(spec.call.dataloader_idx, {}))
            else:
                values[key] = found[key].compute()
        return values, findings

    def _locally(self, compute: Callable[[], T]) -> T:
        """Call it while no metric syncs."""
        self._local = True
        try:
            return compute()
        finally:
            self._local = False

    def take_findings(self) -> list[Finding]:
        """What the syncs have shown since the last call."""
        findings, self._findings = list(self._findings), {}
        return findings

    def _name(self, metric: Metric) -> str:
        if id(metric) not in self._names and not any(metric is other for other in self._unattached.values()):
            self.attached()
            if id(metric) not in self._names:  # a callback's, say. Every rank meets them in the same order.
                self._unattached[f"#{next(self._serials)}"] = metric
        return self._names.get(id(metric), type(metric).__name__)

    def merge(self, metric: Metric) -> bool:
        """Give the metric the states of all ranks together. Returns false to leave the sync to torchmetrics."""
        if self._leave_alone():
            return False
        if self._local or not compat.states(metric):
            return True
        has_gathered = self.before_sync()
        name = self._name(metric)
        own = {state: value for state, value in compat.states(metric).items() if isinstance(value, Tensor | list)}
        everyone, updates = self._gather(name, metric, dict(own))
        self._check_reductions(name, metric, everyone, updates)
        if has_gathered and name not in self._tried_alone and _are_copies(everyone):
            self._check_copies(name, metric)
        list_device = _unite_lists(everyone) if metric.compute_on_cpu else metric.device
        for state in own:
            parts, reduction = [theirs.get(state, []) for theirs in everyone], compat.reduction(metric, state)
            if all(isinstance(part, Tensor) for part in parts):
                merged = merge_tensors(parts, updates, reduction, compat.starts_empty(metric, state))
            else:
                lists = [[part] if isinstance(part, Tensor) else list(part) for part in parts]
                merged = merge_lists(lists, reduction, torch.empty(0, device=list_device, dtype=metric.dtype))
            setattr(metric, state, merged)
        # torchmetrics syncs tensors only, so a compute() with a gather of its own may be gathering the rest.
        objects = [state for state in own if _holds_objects(getattr(metric, state))]
        if objects and name not in self._gathers_itself:
            self._gathers_itself[name] = self._locally(functools.partial(compat.gathers_in_compute, metric))
        for state in objects if self._gathers_itself.get(name) else ():
            setattr(metric, state, own[state])
        return True

    def _gather(self, name: str, metric: Metric, states: dict[str, Any]) -> tuple[list[dict[str, Any]], list[int]]:
        """The states of the ranks that count, and how often each has updated them."""
        for state, value in states.items():
            if compat.reduction(metric, state) == "cat" and isinstance(value, list):
                states[state] = _concatenated(value)
        ranks = exchange(name, (states, compat.updates(metric)))
        if self.copies:
            fed = [rank for rank, (_, updates) in enumerate(ranks) if updates]
            self.copies.compare((rank, digest(ranks[rank][0])) for rank in fed)
            ranks = [ranks[rank] for rank in self.copies.counted([*fed, *range(len(ranks))])]
        if isinstance(metric, PearsonCorrCoef):  # older releases divide by zero if the first two ranks had no sample
            ranks.sort(key=lambda theirs: not theirs[1])
        return [states for states, _ in ranks], [updates for _, updates in ranks]

    def _check_reductions(
        self, name: str, metric: Metric, everyone: Sequence[dict[str, Any]], updates: Sequence[int]
    ) -> None:
        """Note the tensor states whose ``dist_reduce_fx`` may not give what one process would have."""
        if len(everyone) < 2 or compat.inherits_compute(type(metric)):
            return
        unreduced, location = {}, compat.line_of_compute(metric)
        for state, first in everyone[0].items():
            parts, reduction = [theirs.get(state) for theirs in everyone], compat.reduction(metric, state)
            if reduction not in (None, "mean") or compat.starts_empty(metric, state):
                continue
            if reduction is None and not all(compat.is_default(metric, state, part) for part in parts):
                unreduced[state] = getattr(first, "shape", None)
            elif len(set(updates)) > 1 and not all(compat.is_same(first, part) for part in parts):
                self._findings[rules.mean_of_unequal_shares(name, state, location)] = None
        if unreduced:
            finding = rules.unreduced_state(name, unreduced, location)
            check = functools.partial(self._check_rows, finding, len(everyone), set(unreduced.values()))
            self._result_checks[id(metric)] = check

    def _check_copies(self, name: str, metric: Metric) -> None:
        """Every rank has fed it the same. That changes no ratio, so see whether this result changes."""
        self._tried_alone.add(name)
        alone = compat.tensors_in(self._locally(functools.partial(compat.compute_on_copy, metric)))

        def check(result: Any) -> None:
            if alone and not all(map(_are_close, alone, compat.tensors_in(result))):
                self._findings[rules.gathered_twice(name, users_line())] = None

        self._result_checks.setdefault(id(metric), check)

    def _check_rows(self, finding: Finding, ranks: int, state_shapes: set[Any], result: Any) -> None:
        """A result in the shape of one rank's state has been merged, even if it has as many rows as there are ranks."""
        shapes = {tensor.shape for tensor in compat.tensors_in(result)}
        if any(shape[:1] == (ranks,) for shape in shapes - state_shapes):
            self._findings[finding] = None


def merge_tensors(parts: Sequence[Tensor], updates: Sequence[int], reduction: Reduction, grows: bool = False) -> Any:
    """Merge a tensor state. ``grows`` says that it starts empty.

    A rank with no update still holds the default, whose shape may differ from that of a state in use.
    """
    used = [part for part, count in zip(parts, updates, strict=True) if count] or list(parts)
    if reduction == "mean":  # over every rank, as in torchmetrics: nothing says what the state is a mean over
        return reduce_ranks("mean", torch.stack(torch.broadcast_tensors(*parts)))
    if isinstance(reduction, str) and reduction in ("sum", "min", "max"):
        return reduce_ranks(reduction, torch.stack(torch.broadcast_tensors(*used)))
    ragged = len({part.numel() for part in used}) > 1
    if (reduction == "cat" and grows) or (ragged and not callable(reduction)):
        return merge_lists([[part] for part in used], "cat", parts[0])
    # One row for every rank, so that the rows of a metric's several states stay in step.
    if not grows:
        used = list(torch.broadcast_tensors(*parts))
    stacked = torch.stack(used)
    return reduction(stacked) if callable(reduction) else stacked


def merge_lists(parts: Sequence[list[Any]], reduction: Reduction, empty: Tensor) -> Any:
    """Merge a list state. The types are those of torchmetrics' own sync, for which ``compute`` was written."""
    if reduction == "cat":
        items = _concatenated([item for part in parts for item in part] or [empty])
        if len(items) == 1 and isinstance(items[0], Tensor):
            return items[0]
        return items
    items = interleaved(parts)
    if reduction is None or not items:
        return items
    if callable(reduction):
        return reduction(items)
    return merge_tensors(items, [1] * len(items), reduction)


def _concatenated(items: list[Any]) -> list[Any]:
    """The items as a list of one tensor, or unchanged if they are ragged or no tensors."""
    if not items or not all(isinstance(item, Tensor) for item in items):
        return items
    rows = [torch.atleast_1d(item) for item in items if item.numel()] or items[:1]
    if len({row.shape[1:] for row in rows}) > 1:
        return items
    return [torch.cat(rows)]


def _copy(state: Any) -> Any:
    return state.clone() if isinstance(state, Tensor) else list(state)


def _unite_lists(by_rank: Sequence[Mapping[str, Any]]) -> torch.device:
    """Move the ranks' list states of a ``compute_on_cpu`` metric to one device, and return it.

    Each update moves them to the CPU, and each ``self.log`` but the first moves them back. So a rank with one batch
    holds them on the CPU and a rank with two on its device, where one process would hold them too.
    """
    lists = [state for states in by_rank for state in states.values() if isinstance(state, list)]
    devices = (item.device for state in lists for item in state if isinstance(item, Tensor))
    target = next((device for device in devices if device.type != "cpu"), torch.device("cpu"))
    for state in lists:
        state[:] = [item.to(target) if isinstance(item, Tensor) else item for item in state]
    return target


def _are_copies(by_rank: Sequence[Mapping[str, Any]]) -> bool:
    """Whether all ranks' states are equal, and hold more than a count or two, which even shards would have alike."""
    if len(by_rank) < 2 or any(digest(states) != digest(by_rank[0]) for states in by_rank[1:]):
        return False
    tensors = [tensor for tensor in compat.tensors_in(by_rank[0]) if tensor.layout == torch.strided]
    values = {value for tensor in tensors for value in tensor.flatten()[:1024].tolist()}
    return len(values) > 2 or any(isinstance(value, float) and value % 1 > 0 for value in values)


def _are_close(one: Tensor, other: Tensor) -> bool:
    one, other = (each.detach().squeeze().cpu().double() for each in (one, other))
    return one.shape == other.shape and torch.allclose(one, other, rtol=1e-3, equal_nan=True)


def _holds_objects(state: Any) -> bool:
    return isinstance(state, list) and bool(state) and not isinstance(state[0], Tensor)


def _has_changed(metric: Metric, snapshot: Snapshot) -> bool:
    """Whether the metric, or one inside it, has changed since the snapshot."""
    parts = compat.metrics_in(metric).values()
    return any(id(part) in snapshot and not compat.has_states(part, snapshot[id(part)][0]) for part in parts)


def _compute_from(metric: Metric, snapshot: Snapshot) -> Any:
    """Compute from the states in the snapshot, and leave the metric with its present ones."""
    parts = compat.metrics_in(metric).values()
    present = {id(part): (compat.states(part), part.update_count) for part in parts if id(part) in snapshot}

    def restore(source: Snapshot) -> None:
        for part in parts:
            if id(part) in source:
                compat.set_states(part, *source[id(part)])
        compat.clear_cache(*parts)

    restore(snapshot)
    try:
        return metric.compute()
    finally:
        restore(present)
