"""Sync what one loop has logged by name, in one exchange, instead of key by key and by position.

At points that every rank passes, the ranks *meet*: they exchange what they have logged since the last time. A read of
a value that is not synced yet starts an exchange too, but one that is not final. Ranks at a meeting repeat theirs until
everybody's is final, so a read on one rank alone is served by the others, wherever they wait.
"""

import contextlib
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any, TypeVar

import torch

from lightning_ddp_guard._patching import Patches
from lightning_ddp_guard.compat.lightning.results import Logged, Results
from lightning_ddp_guard.compat.torch import metrics as eval_metrics
from lightning_ddp_guard.evaluation import metric_sync, value_rules
from lightning_ddp_guard.evaluation.code_scan import users_frames
from lightning_ddp_guard.evaluation.context import Context
from lightning_ddp_guard.evaluation.exchange import exchange
from lightning_ddp_guard.evaluation.shares import Key, Share, Span, merge, samples_behind
from lightning_ddp_guard.evaluation.step_rows import to_floats
from lightning_ddp_guard.records.findings import Finding
from lightning_ddp_guard.records.incident import Location

T = TypeVar("T")


@dataclass(frozen=True)
class _Message:
    shares: dict[str, Share]
    samples: list[int]
    final: bool
    should_stop: bool
    cached: set[str] | None  # the metrics that would not sync again, at the first meeting after the batches
    news: Any  # whatever else the caller has to tell


class Ledger:
    """The values that one evaluation pass or training epoch logs. Without repair it only compares them."""

    def __init__(self, context: Context, name: str, *, training: bool) -> None:
        self.results = Results(context.trainer, training=training)
        self.samples = [0]  # that this rank has seen, per loader
        self.quiet = False  # reads leave out what is not synced yet, and never start an exchange
        self.step_reductions: dict[str, str] = {}  # the synced per-step values of an evaluation, by their name
        self.snapshots: dict[int, metric_sync.Snapshot] = {}  # of the metrics, as each loader left them
        self._context, self._name = context, name
        self._monitors = context.monitors()
        self._keys: dict[str, Key] = {}
        self._held_back: dict[str, bool] = {}  # for every key seen: whether its per-step sync is
        self._foreign: set[str] = set()  # left to Lightning
        self._calls: dict[str, int] = {}
        self._logged: dict[str, None] = {}  # since the last `collect`, in order
        self._outbox: dict[str, Share] = {}
        self._shares: dict[str, dict[int, Share]] = {}
        self._unsettled: dict[str, None] = {}
        self._stand_ins: dict[str, object] = {}
        self._faults: list[Finding] = []

    def install(self, patches: Patches) -> None:
        self.results.on_log(patches, self._note)
        if self._context.repairing:
            self.results.on_read(patches, self._read)

    def meet(self, news: T, *, after_batches: bool = False) -> list[T]:
        """Sync everything, together with every other rank, and return each rank's ``news``."""
        while True:
            messages = self._exchange(True, news, self._context.metrics.cached() if after_batches else None)
            if all(message.final for message in messages):
                break
        if self._context.repairing:
            if any(message.should_stop for message in messages):
                self._context.trainer.should_stop = True
            self.publish()
        return [message.news for message in messages]

    def publish(self) -> None:
        if self._stand_ins and not self.results:
            self._context.loops.publish(self._read())

    def findings(self, active: Callable[[int | None], set[int]]) -> Iterator[Finding]:
        """What the values exchanged so far show. ``active(loader)`` is the ranks that had batches of it."""
        repairing = self._context.repairing
        yield from self._faults
        yield from value_rules.keys_differ(self._shares.values(), active, repairing)
        yield from value_rules.unsynced_values(self._shares.values(), repairing)

    def synced_order(self) -> list[str]:
        """The names in the order in which Lightning syncs them."""
        return [key.logged.label() for name in self.results if (key := self._keys.get(name)) and key.synced]

    def close(self) -> None:
        """Start afresh, as Lightning does. It resets the metrics that this rank logged, but not the other ranks'."""
        for metric in self._context.adopted[self.results.training].values():
            metric.reset()
        for record in (self._calls, self._logged, self._outbox, self._shares, self._unsettled, self._stand_ins):
            record.clear()
        self._faults.clear()
        self.samples = [0]

    def read_quietly(self, read: Callable[[], T]) -> T:
        """For the progress bar, which reads on rank 0 alone and can do without a value."""
        before, self.quiet = self.quiet, True
        try:
            return read()
        finally:
            self.quiet = before

    # Logging

    def _note(self, name: str) -> bool:
        if name not in self._held_back:
            self._describe(name)
        self._logged[name] = None
        self._calls[name] = self._calls.get(name, 0) + 1
        return self._held_back[name]

    def _describe(self, name: str) -> None:
        logged, training = self.results.logged(name), self.results.training
        synced_here = logged.sync_dist and not (logged.rank_zero_only or logged.own_group) and logged.attribute is None
        self._held_back[name] = self._context.repairing and not training and logged.on_step and synced_here
        if self._held_back[name]:
            self.step_reductions[logged.label(on_step=True)] = logged.reduction
        location = next((Location(frame.f_code.co_filename, frame.f_lineno) for frame in users_frames()), None)
        steers = self._monitors.get(logged.label()) or self._monitors.get(logged.label(on_step=False), "")
        if logged.own_group:
            self._foreign.add(name)
        elif logged.on_epoch:
            self._keys[name] = Key(logged, _span(logged), training, steers, location)
        elif training and steers and not logged.sync_dist and logged.attribute is None:
            self._keys[name] = Key(logged, "last", training, steers, location)

    def collect(self) -> None:
        """Take this rank's shares out of Lightning's entries, which it may reset when the next loader starts."""
        names = [name for name in self._logged if name in self._keys and self.results.holds(name)]
        self._logged.clear()
        totals = {}
        for name in names:
            key = self._keys[name]
            if key.logged.attribute is None:
                totals[name] = (self.results.last(name), None) if key.span == "last" else self.results.total(name)
            elif _syncs_over_all_ranks(self.results.metric(name)):
                self._outbox[name] = Share(key)
            else:
                self._foreign.add(name)
        numbers = iter(to_floats([scalar for pair in totals.values() for scalar in pair if scalar is not None]))
        for name, (tensor, weight) in totals.items():
            total, count = next(numbers), 1.0 if weight is None else next(numbers)
            weighed, double = count != self._calls[name], tensor.dtype == torch.float64
            self._outbox[name] = Share(self._keys[name], total, count, weighed, double)

    # Reading

    def _read(self) -> Mapping[str, Any]:
        self.collect()
        if not self.quiet and any(share.key.synced for share in self._outbox.values()):
            self._exchange(final=False)
        waiting = {
            name for name, share in self._outbox.items() if share.key.synced or (self.quiet and share.key.reducible)
        }
        return self.results.read(waiting, self._stand_ins)

    def _exchange(self, final: bool, news: Any = None, cached: set[str] | None = None) -> list[_Message]:
        self.collect()
        if self._foreign and self._context.repairing:
            self.results.compute(self._foreign)  # first, so that a rank that reads alone makes its calls in this order
        mine = _Message(self._outbox, self.samples, final, bool(self._context.trainer.should_stop), cached, news)
        messages = exchange(self._name, mine)
        self._outbox = {}
        for rank, message in enumerate(messages):
            for name, share in message.shares.items():
                self._shares.setdefault(name, {})[rank] = share
                self._unsettled[name] = None
        if self._context.repairing:
            readers = [message for message in messages if not message.final]
            if cached is not None and not readers:
                self._context.metrics.agree_on_caches([message.cached or set() for message in messages])
            wanted = {name for reader in readers for name, share in reader.shares.items() if share.key.synced}
            self._settle([name for name in self._unsettled if name in wanted or not readers], messages)
        return messages

    def _settle(self, names: list[str], messages: Sequence[_Message]) -> None:
        samples = [message.samples for message in messages]
        labels = {share.key.logged.name for shares in self._shares.values() for share in shares.values()}
        device = self._context.trainer.strategy.root_device
        metrics = {}
        for name in names:
            del self._unsettled[name]
            shares = self._shares[name] = dict(sorted(self._shares[name].items()))
            first = next(iter(shares.values()))
            if first.key.logged.attribute is not None:
                metrics[name] = first.key
            elif (value := merge(shares, samples_behind(first.key, labels, samples))) is not None:
                dtype = torch.float64 if first.double else torch.float32
                self._give(name, first.key, torch.tensor(value, dtype=dtype, device=device))
        if metrics:
            self._compute(metrics)

    def _give(self, name: str, key: Key, value: object) -> None:
        if key.span == "last":
            logged = replace(key.logged, on_step=False, logger=False, prog_bar=False)
            self._stand_ins[name] = self.results.stand_in(logged, value)
        elif name in self._keys and self.results.holds(name):
            self._stand_ins.pop(name, None)
            self.results.settle(name, value)
        else:
            self._stand_ins[name] = self.results.stand_in(key.logged, value)

    def _compute(self, keys: Mapping[str, Key]) -> None:
        """Compute the logged metric objects on every rank, in one order, also on ranks that did not log them."""
        sync = self._context.metrics
        attached = sync.attached()
        found = {}
        for name, key in keys.items():
            metric = self.results.metric(name)
            if metric is None and (metric := attached.get(key.logged.attribute or "")) is not None:
                self._context.adopted[self.results.training][id(metric)] = metric
            if metric is not None:
                found[name] = metric, self.snapshots.get(-1 if key.logged.loader is None else key.logged.loader, {})
        mine = {
            name: (eval_metrics.is_cached(metric), metric_sync.has_moved_on(metric, snapshot))
            for name, (metric, snapshot) in found.items()
        }
        everyone = exchange(f"{self._name}: metrics", mine)
        for name, key in keys.items():
            absent = [rank for rank, theirs in enumerate(everyone) if name not in theirs]
            if absent:
                self._faults.append(value_rules.metric_absent(key, absent))
                with sync.alone():
                    values = exchange(name, found[name][0].compute() if name in found else None)
                self._give(name, key, next((value for value in values if value is not None), None))
                continue
            metric, snapshot = found[name]
            if not all(theirs[name][0] for theirs in everyone):
                metric_sync.forget(metric)
            moved_on = any(theirs[name][1] for theirs in everyone)  # the next loader has updated it too
            with metric_sync.rewound(metric, snapshot) if moved_on else contextlib.nullcontext():
                self._give(name, key, metric.compute())


def _span(logged: Logged) -> Span:
    if logged.hook.endswith("_epoch_end"):
        return "end"
    return "start" if logged.hook.endswith("_start") and "batch" not in logged.hook else "steps"


def _syncs_over_all_ranks(metric: Any) -> bool:
    parts = eval_metrics.metrics_in(metric).values()
    stateful = [part for part in parts if eval_metrics.states(part)] or [metric]
    return any(map(eval_metrics.syncs_on_compute, stateful)) and not any(map(eval_metrics.syncs_its_own_way, parts))
