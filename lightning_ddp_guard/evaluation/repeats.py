"""Takes the sampler's repeat out of what was logged, where the step that scored it has left no other trace.

Every rank runs stock Lightning's batches. The one that holds the repeat is observed. If it has left a trace, the script
may rely on it, and it stands. Otherwise what it logged and gave to metrics is taken back, and the step runs again
without the repeat, unless it turns out to leave that row out by itself. Each rank decides alone, except that ranks
which share their batches decide together.
"""

import collections
import functools
from collections.abc import Callable
from typing import Any

import numpy as np
from torch import Tensor
from torchmetrics import Metric

from lightning_ddp_guard._errors import GuardError, log
from lightning_ddp_guard.compat.lightning import rerun
from lightning_ddp_guard.compat.torch import metrics as compat
from lightning_ddp_guard.compat.torch.c10d import collectives_made
from lightning_ddp_guard.data.evaluation_audit import EvaluationAudit
from lightning_ddp_guard.data.padding import Outcome, ShortBatch
from lightning_ddp_guard.evaluation.context import EvaluationContext, WithheldItems
from lightning_ddp_guard.evaluation.sharded import ShardServer
from lightning_ddp_guard.evaluation.step_rows import StepRows
from lightning_ddp_guard.evaluation.traces import ScriptState, bytes_written
from lightning_ddp_guard.loop import Order, Proceed, Scope, Subscriber
from lightning_ddp_guard.loop.snapshots import Generators, are_equal
from lightning_ddp_guard.syncing.exchange import to_floats
from lightning_ddp_guard.syncing.logged_values import LoggedValueSync

Amounts = collections.Counter[object]  # how much each metric and each logged mean has been fed in this loader
Totals = dict[object, list[float]]  # what each metric and each logged mean or sum has added up
Step = Callable[[list[Any]], None]  # runs on each loader's part of a batch


class PaddedSteps(Subscriber):
    """Observes the padded steps of one pass on this rank, and runs each again without its repeat where that is safe.

    Under a sharded model, the other ranks serve such a step through ``server``.
    """

    order = Order.EVALUATION

    def __init__(
        self,
        state: EvaluationContext,
        data: EvaluationAudit,
        values: LoggedValueSync,
        rows: StepRows,
        server: ShardServer | None,
    ) -> None:
        self._state, self._padding, self._results = state, data.padding, values.results
        self._rows, self._server = rows, server
        self._generators = Generators(state.trainer.strategy.root_device)
        self._fed: Amounts = collections.Counter()
        self._loader = 0

    def follow(self, scope: Scope) -> None:
        self._position = scope.position
        if self._padding.watches:
            scope.subscribe(self)
            for metric in compat.metrics_in(self._state.trainer.lightning_module).values():
                scope.patches.set(metric, "update", self._counting(metric))

    def run_evaluation_step(self, proceed: Proceed, batch: Any, index: int, loader: int) -> None:
        if loader != self._loader:
            self._loader, self._fed = loader, collections.Counter()
        short = self._padding.short_batch(loader, index)
        if short is None or self._state.loops.step_fetches:
            proceed(batch, index, loader)
            return
        script, before = ScriptState(self._state.trainer), self._amounts()
        undo = self._save(script.metrics, copy=True) if self._padding.may_withhold(loader) else None
        outcome = self._observe(script, functools.partial(proceed, batch, index, loader))
        outcome = outcome._replace(has_fed=self._has_fed(before))
        if undo is not None and self._state.agree(not outcome.trace):
            step = functools.partial(self._run_again, proceed, index, loader)
            outcome = self._withhold(script.metrics, undo, step, short, before)
        elif undo is not None and not outcome.trace:
            outcome = outcome._replace(trace="the step left a trace on a rank that shares its batch")
        self._padding.settle(loader, outcome)

    def _observe(self, script: ScriptState, step: Callable[[], None]) -> Outcome:
        """Run stock's step, and name the first trace that it has left."""
        states, count, written = self._generators.take([]), self._count_collectives(), bytes_written()
        step()
        has_written = bytes_written() != written
        has_drawn = not are_equal(self._generators.take([]), states)
        if self._count_collectives() != count:
            trace = "the step makes a collective"
        elif name := script.changed():
            trace = f"the step changes {name!r}"
        elif has_drawn:
            trace = "the step draws random numbers"
        elif has_written:
            trace = "the step prints, or writes to a file"
        elif any(self._results.log_call(key).own_group for key in self._results.keys):
            trace = "the step logs with sync_dist_group"
        elif written is None:
            trace = "this system does not show whether the step writes a file"
        elif self._state.repairing and not self._state.collectives.are_seen:
            trace = "the guard is off, and cannot see the step's collectives"
        else:
            trace = ""
        return Outcome(trace, has_drawn=has_drawn)

    def _count_collectives(self) -> int:
        """Where a forward makes none, the guard's own count too: it makes one for a step that reads a synced value."""
        state = self._state
        is_quiet = state.repairing and state.blocks is None
        return state.collectives.count + (collectives_made() if is_quiet else 0)

    def _withhold(
        self, metrics: list[Metric], undo: rerun.Restore, step: Step, short: ShortBatch, before: Amounts
    ) -> Outcome:
        """Replace the results of stock's step by those of the short one, or else put them back."""
        stock, redo = self._amounts(), self._save(metrics, copy=False)
        totals, lists = self._totals(metrics), [(metric, rerun.unreduced_lists(metric)) for metric in metrics]
        states = self._generators.take([])
        undo()
        try:
            if not short.size:
                rerun.count_step(self._state.trainer)
            elif self._run_short(metrics, step, short, totals) or cuts_last_row(before, stock, self._amounts(), short):
                redo()
                return Outcome("the step seems to leave it out by itself", has_fed=True)
        except GuardError:
            raise
        except Exception as error:
            log.debug("the step failed without its repeat", exc_info=True)
            redo()
            return Outcome(f"the step raised {type(error).__name__} without it", has_fed=True)
        finally:
            self._generators.put(states, [])  # a dataset may draw, from the generators that training uses next
        for metric, stocks in lists:
            for name, items in stocks.items():
                length = len(getattr(metric, name))
                self._state.withheld_items.append(WithheldItems(metric, name, length, items[length:]))
        return Outcome(is_withheld=True, has_lost_step=not short.size)

    def _run_short(self, metrics: list[Metric], step: Step, short: ShortBatch, stock: Totals) -> bool:
        """Run the short batch, after a trial with the repeat alone. Returns whether the step masks its last row."""
        others, repeat = short.load()
        before, undo, alone = self._totals(metrics), self._save(metrics, copy=True), None
        try:
            step(repeat)
            alone = self._totals(metrics)
        except GuardError:
            raise
        except Exception:
            log.debug("the step failed on a batch of one, which shows nothing", exc_info=True)
        undo()
        step(others)
        return alone is not None and masks_last_row(before, stock, self._totals(metrics), alone)

    def _run_again(self, proceed: Proceed, index: int, loader: int, parts: list[Any]) -> None:
        if self._server:
            self._server.before_batch(loader, index)
        proceed(rerun.combine(self._state.loops.combined_loader, parts), index, loader)

    def _save(self, metrics: list[Metric], *, copy: bool) -> rerun.Restore:
        """Returns a function that brings back what has been logged and updated so far."""
        fed, hook = self._fed.copy(), self._position.hook
        parts = rerun.save_metrics(metrics, copy=copy), rerun.save_loop(self._state.trainer), self._rows.save()

        def restore() -> None:
            self._fed, self._position.hook = fed, hook
            for restore_part in parts:
                restore_part()

        return restore

    def _has_fed(self, before: Amounts) -> bool:
        """Whether the steps have logged anything, or this one has updated a metric."""
        hooks = {self._results.log_call(key).hook for key in self._results.keys if self._results.holds(key)}
        return self._amounts() != before or any(hook.endswith("_step") or "batch" in hook for hook in hooks)

    def _totals(self, metrics: list[Metric]) -> Totals:
        totals: Totals = {id(metric): rerun.totals_of(metric) for metric in metrics}
        for key in filter(self._results.holds, self._results.keys):
            call = self._results.log_call(key)
            if call.attribute is None and call.on_epoch and call.reduction in ("mean", "sum"):
                totals[key] = to_floats(self._results.total(key, last_step=False))
        return totals

    def _amounts(self) -> Amounts:
        amounts = self._fed.copy()
        for key, (_, *weight) in self._totals([]).items():
            amounts[key] = int(sum(weight))
        return amounts

    def _counting(self, metric: Metric) -> Callable[..., None]:
        update = metric.update

        @functools.wraps(update)
        def counted(*args: Any, **kwargs: Any) -> None:
            first = next(iter((*args, *kwargs.values())), None)
            has_rows = isinstance(first, list) or (isinstance(first, Tensor) and first.ndim > 0)
            self._fed[id(metric), "rows"] += len(first) if has_rows else 1  # type: ignore[arg-type]
            self._fed[id(metric), "elements"] += first.numel() if isinstance(first, Tensor) else 1
            update(*args, **kwargs)

        return counted


def masks_last_row(before: Totals, stock: Totals, short: Totals, alone: Totals) -> bool:
    """Whether some total gains nothing from the repeat ``alone``, and yet differs without the batch's last row."""
    for name, total in stock.items():
        start = before.get(name, [0.0] * len(total))
        gains_nothing = alone.get(name, start) == start or np.isnan(alone[name]).any()
        if gains_nothing and not np.allclose(total, short.get(name, start), rtol=1e-5, atol=0, equal_nan=True):
            return True
    return False


def cuts_last_row(before: Amounts, stock: Amounts, short: Amounts, batch: ShortBatch) -> bool:
    """Whether something was fed in step with the samples until the padded batch, and there one sample less.

    The amounts are the totals before that batch, with it, and with the short one in its place.
    """
    for name in stock:
        per_sample = stock[name] - short[name]
        was_regular = before[name] == per_sample * batch.samples_before
        if batch.size and per_sample > 0 and was_regular and stock[name] - before[name] == per_sample * batch.size:
            return True
    return False
