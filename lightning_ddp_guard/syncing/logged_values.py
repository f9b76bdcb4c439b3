"""The way of a logged value, from ``self.log`` to the one number that every rank gets.

Lightning makes two collectives for each synced value, and pairs them by position. Here values go by name, all at once:
``LoggedValueSync`` syncs those of an epoch or an evaluation pass, and the step exchange those of a training step. Both
end in ``reduce_ranks``. A *key* is Lightning's key for a logged value: see ``Results``.
"""

from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import TYPE_CHECKING, Any, NamedTuple, TypeVar

import numpy as np
import torch
from msgspec import structs
from numpy.typing import NDArray
from torch import Tensor

from lightning_ddp_guard.compat.lightning.evaluation import Loops
from lightning_ddp_guard.compat.lightning.results import Results, users_line
from lightning_ddp_guard.compat.lightning.strategy import StrategyKind, kind_of
from lightning_ddp_guard.compat.torch.metrics import result_of_own_sync, syncs_over_all_ranks
from lightning_ddp_guard.loop import Order, Proceed, Scope, Subscriber
from lightning_ddp_guard.records import Finding
from lightning_ddp_guard.syncing import rules
from lightning_ddp_guard.syncing.columns import Columns, GatheredValue, Packed, RankValue, ValueSpec
from lightning_ddp_guard.syncing.exchange import exchange, is_distributed, to_floats
from lightning_ddp_guard.syncing.step_reads import Question, StepReads

if TYPE_CHECKING:
    import lightning.pytorch as pl

    from lightning_ddp_guard.syncing.metrics import MetricSync, Snapshot

Floats = NDArray[np.float64]
Array = TypeVar("Array", Floats, Tensor)

ABSENT = -(2.0**1000)  # in the cell of a rank that has not logged the value: NaN and infinity are values like others
# For each reduction: its name in both NumPy and torch, and the value that does not change its result.
_REDUCTIONS = {"mean": ("mean", 0), "sum": ("sum", 0), "min": ("amin", np.inf), "max": ("amax", -np.inf)}


def reduce_ranks(reduction: str, values: Array, weights: Array | None = None) -> Array:
    """The mean, sum, min or max over the first dimension, which has one item for each rank.

    Every logged value and metric state is reduced here. A tensor is reduced by torch, on its device and in its own
    precision. ``weights`` weigh a mean, and a weight of 0 leaves a rank out of any reduction, whatever its value.
    Otherwise NaN comes through, as it does on one process.
    """
    library: Any = torch if isinstance(values, Tensor) else np
    function, neutral = _REDUCTIONS[reduction]
    if weights is not None:
        values = library.where(weights != 0, values, neutral)
    with np.errstate(all="ignore"):
        if reduction == "mean" and weights is not None:
            reduced: Array = (values * weights).sum(0) / weights.sum(0)
        else:
            reduced = getattr(library, function)(values, 0)
    return reduced


def reduce_columns(cells: Floats, weights: Floats, reductions: Iterable[str]) -> list[float]:
    """Each column's value over the ranks that have logged it, or ``ABSENT``. The ``weights`` are whole numbers.

    A mean counts each rank by the weight of its batch, and one that logged and then skipped its batch in full.
    """
    present = cells != ABSENT
    shares = weights / max(weights.max(), 1)
    shares[weights == 0] = 1
    shares, is_logged = shares[:, None] * present, present.any(0).tolist()
    tables: dict[str, list[float]] = {}  # all columns at once, for each reduction in use
    values = []
    for column, reduction in enumerate(reductions):
        if reduction not in tables:
            tables[reduction] = reduce_ranks(reduction, cells, shares).tolist()
        values.append(tables[reduction][column] if is_logged[column] else ABSENT)
    return values


class _Messages(NamedTuple):
    """What the ranks send in an exchange. Each field has one item for each rank, which sends them as a plain tuple."""

    values: Sequence[Packed]
    own_results: Sequence[dict[ValueSpec, str]]  # of the logged metrics with a sync of their own
    final: Sequence[bool]  # false if the rank only wants to read, and will exchange again
    should_stop: Sequence[bool]
    cached: Sequence[set[str]]  # the metrics that would not sync again; sent in the first `sync` after the batches
    payloads: Sequence[tuple[Any, ...]]

    @property
    def questions(self) -> list[Question]:
        """Those of the ranks that read a step's values."""
        return [payload[0] for payload, final in zip(self.payloads, self.final, strict=True) if payload and not final]


class LoggedValueSync:
    """Syncs the epoch values that one evaluation pass or training epoch logs. Without repair it only compares them.

    At points that every rank passes, the ranks call ``sync`` and exchange what they have logged since the last time. A
    read of a value that is not synced yet starts an exchange too, but marks its message as not final. The ranks in
    ``sync`` repeat their exchange until every message is final, so a read on one rank alone is served by the others,
    wherever they wait. ``name`` is what the ranks call their exchanges.
    """

    def __init__(
        self,
        trainer: "pl.Trainer",
        metrics: "MetricSync",
        columns: Columns,
        name: str,
        *,
        training: bool,
        repairing: bool,
    ) -> None:
        self.results = Results(trainer, training=training)
        self.quiet = False  # reads leave out what is not synced yet, and never start an exchange
        self.step_reductions: dict[str, str] = {}  # the synced per-step values of an evaluation, by their label
        self.snapshots: dict[int | None, Snapshot] = {}  # of the metrics, as each loader left them
        self._trainer, self._metrics, self._name, self._repairing = trainer, metrics, name, repairing
        self._columns, self._monitors = columns, _monitors(trainer)
        self._specs: dict[str, ValueSpec] = {}  # of the keys that have an epoch value
        self._defers_step_sync: dict[str, bool] = {}  # for every key seen
        self._step_reads: StepReads | None = None
        self._from_end: set[str] = set()
        self._left_to_lightning: set[str] = set()  # keys with a group or a sync of the user's own
        self._reset()

    def _reset(self) -> None:
        # A key goes from _logged to _outbox when it is collected, to _received in an exchange, and is then resolved.
        self._logged: dict[str, bool] = {}  # whether it has a `batch_size` at the epoch's end
        self._outbox: dict[str, RankValue] = {}
        self._received: dict[str, GatheredValue] = {}
        self._unresolved: dict[str, None] = {}  # an ordered set
        self._extra_entries: dict[str, object] = {}  # resolved values for which Lightning has no entry on this rank
        self._absent_metrics: list[Finding] = []
        self._own_results: Sequence[dict[ValueSpec, str]] = ()

    def follow(self, scope: Scope) -> None:
        """Follow ``self.log`` and, with repair, answer all reads of the epoch's values. One device needs neither."""
        if is_distributed(self._trainer):
            scope.on_log(self.results, self._note)
        if self._repairing:
            scope.on_read(self.results, self._read)
        is_replicated = is_distributed(self._trainer) and kind_of(type(self._trainer.strategy)) is StrategyKind.DDP
        if self._repairing and is_replicated and not self.results.training:  # a sharded model's steps are collectives
            scope.patches.set(self, "_step_reads", step_reads := StepReads(self.results, reduce_ranks))
            step_reads.follow(scope, self._ask_for_step)

    def catch_up(self) -> None:
        """Take in what was logged before ``follow``."""
        for key in self.results.keys:
            self._note(key)

    def sync(self, *payload: Any, after_batches: bool = False) -> list[tuple[Any, ...]]:
        """Sync everything, together with every other rank.

        The ``payload`` travels along. For each of its items, the result has a tuple of what every rank gave.
        """
        if not is_distributed(self._trainer):
            return [(item,) for item in payload]
        while True:
            messages = self._exchange(final=True, payload=payload, after_batches=after_batches)
            if all(messages.final):
                break
        if self._repairing:
            if any(messages.should_stop):
                self._trainer.should_stop = True
            self.publish()
        return list(zip(*messages.payloads, strict=True))

    def publish(self) -> None:
        """Show the other ranks' values on a rank that has logged nothing."""
        if self._extra_entries:
            self.results.publish_if_empty(self._read)

    @property
    def received(self) -> list[GatheredValue]:
        """The values exchanged so far."""
        return list(self._received.values())

    def findings(
        self,
        active: rules.ActiveRanks,
        is_whole: Callable[[GatheredValue], bool],
        reported: Sequence[GatheredValue] = (),
    ) -> Iterator[Finding]:
        """What the values and metrics exchanged so far show. Those ``reported`` have a finding of their own."""
        others = [value for value in self.received if not any(value is each for each in reported)]
        yield from self._absent_metrics
        yield from self._metrics.take_findings()
        yield from rules.keys_differ(others, active, self._repairing, is_whole)
        yield from rules.unsynced_values([*others, *(each for each in reported if each.spec.monitor)], self._repairing)
        yield from rules.own_sync_differs(self._own_results)

    def synced_order(self) -> list[str]:
        """The labels in the order in which Lightning syncs them."""
        return [spec.call.label() for key in self.results.keys if (spec := self._specs.get(key)) and spec.synced]

    def close(self) -> None:
        """Start afresh, as Lightning does. It resets the metrics that this rank logged, but not the other ranks'."""
        for metric in self._metrics.logged_elsewhere[self.results.training].values():
            metric.reset()
        self._reset()

    def read_quietly(self, read: Callable[[], Any]) -> Any:
        """For the progress bar, which reads on rank 0 alone and can do without a value."""
        before, self.quiet = self.quiet, True
        try:
            return read()
        finally:
            self.quiet = before

    # Logging

    def _note(self, key: str) -> bool:
        """Called in every ``self.log``. Returns whether the step's sync waits for the end of the pass."""
        if key not in self._defers_step_sync:
            self._register(key)
        self._logged[key] = key in self._from_end and self.results.is_given_batch_size()
        if self._step_reads and self._defers_step_sync[key]:
            self._step_reads.just_logged = key
        return self._defers_step_sync[key]

    def _register(self, key: str) -> None:
        call, training = self.results.log_call(key), self.results.training
        self._defers_step_sync[key] = self._repairing and not training and call.on_step and call.is_plainly_synced
        if self._defers_step_sync[key]:
            self.step_reductions[call.label("_step")] = call.reduction
        monitor = self._monitors.get(call.label()) or self._monitors.get(call.label("_epoch"), "")
        if call.own_group:
            self._left_to_lightning.add(key)
        elif call.on_epoch or (training and monitor and not call.sync_dist and call.attribute is None):
            self._specs[key] = ValueSpec(call, training, monitor, users_line())
            if self._specs[key].from_end:
                self._from_end.add(key)

    def _collect(self) -> None:
        """Take this rank's values out of Lightning's entries, which it may reset when the next loader starts."""
        specs = {key: self._specs[key] for key in self._logged if key in self._specs and self.results.holds(key)}
        has_batch_size, self._logged = self._logged, {}
        totals = {}
        for key, spec in specs.items():
            if spec.call.attribute is None:
                totals[key] = self.results.total(key, last_step=not spec.call.on_epoch)
            elif syncs_over_all_ranks(self.results.metric(key)):
                self._outbox[key] = RankValue(spec)
            else:
                self._left_to_lightning.add(key)
        numbers = iter(to_floats([scalar for scalars in totals.values() for scalar in scalars]))
        for key, (tensor, *has_weight) in totals.items():
            total = next(numbers)
            weight = next(numbers) if has_weight else 1.0
            self._outbox[key] = RankValue(specs[key], total, weight, has_batch_size[key], tensor.dtype == torch.float64)

    # Reading

    def _read(self) -> Mapping[str, Any]:
        self._collect()
        if not self.quiet and any(mine.spec.synced for mine in self._outbox.values()):
            self._exchange(final=False)
        waiting = {
            key for key, mine in self._outbox.items() if mine.spec.synced or (self.quiet and mine.spec.reducible)
        }
        return self.results.read(waiting, self._extra_entries)

    def _ask_for_step(self, question: Question) -> list[Question] | None:
        """An exchange with none of this rank's epoch values, which are not complete."""
        if self._left_to_lightning:  # each exchange would sync those
            return None
        held, self._logged, self._outbox = (self._logged, self._outbox), {}, {}
        messages = self._exchange(final=False, payload=(question,))
        self._logged, self._outbox = held
        return messages.questions

    def _exchange(self, *, final: bool, payload: tuple[Any, ...] = (), after_batches: bool = False) -> _Messages:
        cached = self._metrics.cached() if after_batches else set()
        self._collect()
        if self._left_to_lightning and self._repairing:
            # Lightning's own collectives go first, so that a rank that reads alone makes its calls in the same order.
            self.results.read(self.results.keys - self._left_to_lightning, {})
        should_stop = bool(self._trainer.should_stop)
        mine = self._columns.pack(self._outbox), self._results_of_own_syncs(), final, should_stop, cached, payload
        messages = _Messages(*zip(*exchange(self._name, mine), strict=True))
        self._outbox, self._own_results = {}, messages.own_results
        if self._step_reads and not all(messages.final) and messages.questions:
            self._step_reads.answer(messages.questions)
        arrived = self._columns.unpack(messages.values)
        for key, by_rank in arrived.items():
            self._received[key] = self._received[key].updated(by_rank) if key in self._received else by_rank
            self._unresolved[key] = None
        if not self._repairing:
            return messages
        if self._metrics.copies:
            self._compare_copies(arrived.values())
        keys = list(self._unresolved)
        if not all(messages.final):  # the other keys wait for the final exchange
            is_reader = ~np.array(messages.final)
            wanted = {key for key, each in arrived.items() if each.is_synced_anywhere and is_reader[each.ranks].any()}
            keys = [key for key in keys if key in wanted]
        elif after_batches:
            self._metrics.agree_on_caches(messages.cached)
        self._resolve(keys)
        return messages

    def _results_of_own_syncs(self) -> dict[ValueSpec, str]:
        keys = sorted(self._left_to_lightning & self._specs.keys())
        results = {self._specs[key]: result_of_own_sync(self.results.metric(key)) for key in keys}
        return {spec: f"{result:.6g}" for spec, result in results.items() if result is not None}

    def _compare_copies(self, arrived: Iterable[GatheredValue]) -> None:
        """If the ranks turn out to be no copies, the numbers that were resolved without them are resolved again."""
        copies = self._metrics.copies
        for by_rank in arrived:
            copies.compare(zip(by_rank.ranks.tolist(), map("{:.6g}".format, by_rank.values), strict=True))
        if not copies:
            self._unresolved |= {key: None for key, each in self._received.items() if each.spec.call.attribute is None}

    def _resolve(self, keys: list[str]) -> None:
        """Work out the epoch value of each key, from what has been received."""
        metrics = {}
        for key in keys:
            del self._unresolved[key]
            by_rank = self._received[key]
            if self._metrics.copies:
                by_rank = by_rank.without(self._metrics.copies)
            spec = by_rank.spec
            if spec.call.attribute is not None:
                metrics[key] = spec
            elif (value := epoch_value(by_rank)) is not None:
                dtype = torch.float64 if by_rank.double else torch.float32
                self._set(key, spec, torch.tensor(value, dtype=dtype, device=self._trainer.strategy.root_device))
        if metrics:
            values, absent = self._metrics.compute_logged(self._name, metrics, self.results.metric, self.snapshots)
            self._absent_metrics += absent
            for key, spec in metrics.items():
                self._set(key, spec, values[key])

    def _set(self, key: str, spec: ValueSpec, value: object) -> None:
        if not spec.call.on_epoch:  # the last step's value is for the callbacks alone: the logger has had it
            call = structs.replace(spec.call, on_step=False, logger=False, prog_bar=False)
            self._extra_entries[key] = self.results.extra_entry(call, value)
        elif key in self._specs and self.results.holds(key):
            self._extra_entries.pop(key, None)
            self.results.set_epoch_value(key, value)
        else:
            self._extra_entries[key] = self.results.extra_entry(spec.call, value)


def epoch_value(by_rank: GatheredValue) -> float | None:
    """The value for every rank, or None where each keeps its own.

    A mean has Lightning's weights: the batch sizes, or at the epoch's end 1 unless the user gave ``batch_size=``.
    """
    spec, values, weights = by_rank.spec, by_rank.values, by_rank.parts[:, 1]
    if spec.call.rank_zero_only:
        return float(values[0]) if by_rank.ranks[0] == 0 else None
    if not spec.synced and not spec.reducible:
        return float(values[0]) if spec.monitor and not spec.call.declines_sync else None
    # A rank with a batch size of 0 has no say, and its mean of nothing is often NaN.
    return float(reduce_ranks(spec.call.reduction, values, weights if spec.call.reduction == "mean" else None))


def _monitors(trainer: "pl.Trainer") -> dict[str, str]:
    """The labels that a plateau scheduler or a callback monitors, each with the class of the first that does."""
    if trainer.state.fn != "fit":
        return {}
    plateaus = [config for config in trainer.lr_scheduler_configs if config.reduce_on_plateau]
    pairs: list[tuple[object, object]] = [(config.monitor, config.scheduler) for config in plateaus]
    callbacks = trainer.callbacks  # type: ignore[attr-defined]
    pairs += [(getattr(callback, "monitor", None), callback) for callback in callbacks]
    return {label: type(monitor).__name__ for label, monitor in reversed(pairs) if isinstance(label, str)}


class EpochEndSync(Subscriber):
    """Syncs a training epoch's values at once, and again before the callbacks that monitor one."""

    order = Order.EVALUATION

    def __init__(self, loops: Loops, values: LoggedValueSync) -> None:
        self._values = values
        loops.end_training_batches()
        values.sync(after_batches=True)

    def read_for_progress_bar(self, proceed: Proceed) -> Any:
        """It reads on rank 0 alone, before the module's hook and whatever that gathers."""
        return self._values.read_quietly(proceed)

    def before_monitoring_callbacks(self) -> None:
        self._values.sync()
