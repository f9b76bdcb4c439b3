"""One evaluation pass, from the moment its loaders are known until its last hook has run."""

import contextlib
import warnings
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from lightning_ddp_guard._errors import GuardError, GuardWarning
from lightning_ddp_guard._patching import Patches
from lightning_ddp_guard.evaluation import value_rules
from lightning_ddp_guard.evaluation.context import Context
from lightning_ddp_guard.evaluation.data_audit import DataAudit, History
from lightning_ddp_guard.evaluation.data_rules import LoaderPass
from lightning_ddp_guard.evaluation.ledger import Ledger
from lightning_ddp_guard.evaluation.loaders import Reading
from lightning_ddp_guard.evaluation.needs import Need, Needs, needs_of_call
from lightning_ddp_guard.evaluation.step_rows import Columns, StepRows
from lightning_ddp_guard.monitor.current import observe
from lightning_ddp_guard.records.state import Call
from lightning_ddp_guard.records.wording import name_site

Proceed = Callable[..., Any]


class AuditedPass:
    """Counts and compares, and changes nothing.

    Its exchanges come before the pass and after Lightning's own syncs, where they cannot get between the script's.
    """

    def __init__(self, context: Context, history: History) -> None:
        self._context, self._loops = context, context.loops
        self._stage = "test" if context.trainer.testing else "validation"
        self._sanity = bool(context.trainer.sanity_checking)
        self._data = DataAudit(context, history, self._stage)
        self._passes: list[LoaderPass] = []
        self._early = self._data.findings_at_start()
        self._patches = Patches()
        self._batch_patches = Patches()  # those that end with the batches
        self._ledger = Ledger(context, f"the values logged in {self._stage}", training=False)

    def begin(self) -> None:
        self._context.listener.findings(self._stage, self._early)
        starting = self._data.ranks_with_batches
        if all(starting):
            self._data.install(self._batch_patches)
            if self._context.distributed:
                self._ledger.install(self._patches)
            self._loops.intercept(self._patches, "results_end", self._end_results)
        elif self._loops.combined_loader is not None:
            self._judge_data(self._data.promised_readings())

    def finish(self) -> None:
        """Called if the pass ended without an error."""

    def undo(self) -> None:
        self._batch_patches.undo()
        self._patches.undo()

    def _end_results(self, proceed: Proceed) -> None:
        proceed()
        mine = self._data.readings(), self._ledger.synced_order()
        readings, orders = zip(*(self._ledger.meet(mine) if self._context.distributed else [mine]), strict=True)
        self._judge_data(readings)
        self._judge_values()
        if not self._sanity:
            self._context.listener.findings(self._stage, value_rules.order_differs(list(orders)))

    def _judge_data(self, readings: Any) -> None:
        self._passes = self._data.conclude(readings)
        if self._sanity:  # two batches say nothing of the whole
            return
        counts = [
            {"batches": read.batches, "samples": read.samples, "padding_withheld": read.withheld}
            for read in self._passes
        ]
        self._context.listener.counts(self._stage, counts)
        self._context.listener.findings(self._stage, [*self._early, *self._data.findings(self._passes)])

    def _judge_values(self) -> None:
        def active(loader: int | None) -> set[int]:
            passes = self._passes if loader is None else self._passes[loader : loader + 1]
            return {rank for read in passes for rank, batches in enumerate(read.batches) if batches}

        if not self._sanity:
            self._context.listener.findings(self._stage, self._ledger.findings(active))


@dataclass(frozen=True)
class _Closing:
    readings: list[Reading]
    columns: Columns
    step_numbers: dict[int, int]
    syncs_buffers: bool


class RepairedPass(AuditedPass):
    """Lets each rank run through its batches alone, and brings the ranks together afterwards."""

    def begin(self) -> None:
        self._running = any(self._data.ranks_with_batches)
        if not self._running:
            super().begin()
            return
        self._context.listener.findings(self._stage, self._early)
        self._rows = StepRows()
        self._outputs: dict[int | None, dict[str, Any]] = {}
        self._loader, self._in_step = 0, False
        self._replica = self._loops.replica
        self._data.install(self._batch_patches)
        self._ledger.install(self._patches)
        for point, handler in (("step", self._step), ("step_row", self._log_step), ("loader_end", self._end_loader)):
            self._loops.intercept(self._batch_patches, point, handler)
        self._loops.intercept(self._patches, "skip", lambda _: False)
        self._loops.intercept(self._patches, "start", self._start)
        self._loops.intercept(self._patches, "batches_end", self._end_batches)
        self._loops.intercept(self._patches, "results_end", self._end_results)
        self._loops.intercept(self._patches, "bar", self._ledger.read_quietly)
        self._patches.set(self._context, "on_metric_sync", self._see_metric_sync)
        observe(self._see_call)

    def finish(self) -> None:
        if self._running:
            if self._context.trainer.state.fn == "fit":
                self._ledger.meet(None)  # for a `should_stop` set in on_validation_end
            self._ledger.close()

    def undo(self) -> None:
        observe(None)
        super().undo()

    def _start(self, proceed: Proceed) -> None:
        proceed()
        self._loops.sync_buffers()
        self._ledger.quiet = True

    def _step(self, proceed: Proceed, batch: Any, index: int, loader: int, *args: Any, **kwargs: Any) -> None:
        if loader != self._loader:
            ended = range(self._loader, loader)
            self._ledger.snapshots.update(dict.fromkeys(ended, self._context.metrics.snapshot()))
            self._loader = loader
        if self._replica is not None and self._replica.require_forward_param_sync:  # a step has turned gradients on
            self._replica.require_forward_param_sync = False
        self._in_step = True
        try:
            proceed(batch, index, loader, *args, **kwargs)
        except Exception as error:
            if not isinstance(error, StopIteration | GuardError) and self._data.is_shortened(loader, index):
                _advise(f"{self._stage}_step raised on a batch that ValSyncCheck had shortened to withhold padding")
            raise
        finally:
            self._in_step = False

    def _log_step(self, proceed: Proceed, step: int) -> None:
        if not self._ledger.step_reductions:
            proceed(step)
            return
        row = self._loops.step_row()
        if self._ledger.step_reductions.keys().isdisjoint(row):
            proceed(step)
        else:
            self._rows.hold((self._loader, step), row, only_last=not self._context.trainer.loggers)

    def _end_loader(self, proceed: Proceed) -> None:
        proceed()  # quietly: the ranks get here at different times, and some never do
        self._outputs[self._ledger.results.loader] = self._loops.outputs.pop()

    def _end_batches(self, proceed: Proceed) -> Any:
        self._batch_patches.undo()
        loops, ledger, readings = self._loops, self._ledger, self._data.readings()
        ledger.samples = [reading.samples for reading in readings]
        ledger.quiet = False
        columns = self._rows.columns(ledger.step_reductions)
        syncs_buffers = self._replica is not None and self._replica.require_forward_param_sync
        closings = ledger.meet(_Closing(readings, columns, dict(loops.step_numbers), syncs_buffers), after_batches=True)
        ledger.snapshots.clear()
        if self._replica is not None:
            self._replica.require_forward_param_sync = any(closing.syncs_buffers for closing in closings)
        for closing in closings:
            for loader, step in closing.step_numbers.items():
                loops.step_numbers[loader] = max(loops.step_numbers[loader], step)
        for step, row in self._rows.merged([closing.columns for closing in closings]):
            loops.log_row(row, step)
        self._judge_data([closing.readings for closing in closings])
        self._rebuild_outputs()
        try:
            return proceed()
        except Exception as error:
            if self._data.shortens_here and not isinstance(error, GuardError):
                _advise(f"a hook raised after a {self._stage} pass in which ValSyncCheck had withheld the padding")
            raise

    def _rebuild_outputs(self) -> None:
        """Give the pass the dicts that one process would have: the first loader's, and each other's with a batch."""
        ran = [n for n, read in enumerate(self._passes) if any(read.batches)]
        if ran and not self._sanity:
            self._loops.mark_as_run()
        for loader in [0 if 0 in ran else None, *filter(None, ran)] if self._data.separate else [None]:
            self._ledger.results.loader = loader
            self._loops.end_loader()
            self._loops.outputs[-1] = self._outputs.get(loader, {}) | self._loops.outputs[-1]
            self._ledger.publish()

    def _end_results(self, proceed: Proceed) -> None:
        self._ledger.meet(None)
        self._judge_values()
        proceed()

    def _see_call(self, call: Call) -> None:
        self._see(needs_of_call(call, self._in_step))

    def _see_metric_sync(self) -> None:
        if self._in_step:
            self._see(Needs(equal_steps=Need("the script calls compute() in the step")))

    def _see(self, needs: Needs) -> None:
        before = self._context.needs_seen.get(self._stage, Needs())
        if (after := before | needs) == before:
            return
        self._context.needs_seen[self._stage] = after
        need = needs.equal_batches if not before.equal_batches else None
        if not before.equal_steps and self._data.loses_steps:
            need = need or needs.equal_steps
        if need and self._data.withholds and self._context.padding == "auto" and self._context.trainer.is_global_zero:
            place = f" ({name_site(need.location)})" if need.location else ""
            _advise(f"ValSyncCheck has withheld the sampler's padding in this pass, but {need.reason}{place}")


def _advise(what: str) -> None:
    with contextlib.suppress(GuardWarning):  # where warnings are errors, this must not take the real one's place
        warnings.warn(
            f'ddp-guard: {what}. If the script needs equal batches on all ranks, pass ValSyncCheck(padding="keep").',
            GuardWarning,
            stacklevel=2,
        )
