"""Each evaluation pass, from the moment its loaders are known until its last hook has run.

Lightning assumes that all ranks take the same steps, and syncs along the way. A ``RepairedPass`` puts off every such
sync until the batches have ended, so that each rank can run through its own shard alone, however short. An
``AuditedPass`` only watches. The ``PassChecker`` starts one or the other whenever the evaluation loop runs.
"""

from collections.abc import Sequence
from typing import Any

from lightning_ddp_guard._errors import GuardError, GuardWarning, tolerating, warn_user
from lightning_ddp_guard.compat.torch.metrics import on_sync
from lightning_ddp_guard.data.evaluation_audit import EvaluationAudit, PassHistory
from lightning_ddp_guard.data.padding import PaddingMode
from lightning_ddp_guard.data.requirements import Reason, Requirements, requirements_of_call
from lightning_ddp_guard.evaluation.context import EvaluationContext
from lightning_ddp_guard.evaluation.scoring.audit import ScoringAudit
from lightning_ddp_guard.evaluation.sharded import ShardServer
from lightning_ddp_guard.evaluation.step_rows import StepRows
from lightning_ddp_guard.loop import Order, Proceed, Scope, Span, Subscriber
from lightning_ddp_guard.monitor.guard import Guard
from lightning_ddp_guard.records import Call, Caller, name_site
from lightning_ddp_guard.syncing.copies import Copies
from lightning_ddp_guard.syncing.logged_values import LoggedValueSync
from lightning_ddp_guard.syncing.rules import order_differs


class PassChecker(Subscriber):
    """Starts and ends the passes of one Trainer call."""

    order = Order.EVALUATION

    def __init__(self, state: EvaluationContext, scoring: ScoringAudit) -> None:
        self._state, self._scoring = state, scoring
        self._history = PassHistory()
        self._pass: AuditedPass | None = None
        self._is_evaluating = self._awaits_loaders = False

    def follow(self, scope: Scope) -> None:
        scope.subscribe(self)
        if self._state.repairing:
            on_sync(scope.patches, self._state.metrics.merge)
            scope.subscribe(EmptyShards(), _NoAdviceOnOneDevice())

    def evaluating(self, owner: Any) -> Span:
        state = self._state
        if not state.loops.is_own(owner):
            yield None
            return
        if self._is_evaluating:  # a hook runs the loop inside the loop, as BatchSizeFinder does, on other loaders
            if self._pass and state.trainer.is_global_zero:
                cause = "a hook has restarted the evaluation loop"
                warn_user(f"ddp-guard: {cause}, so ValSyncCheck leaves this pass alone.")
            self._leave_pass()
            yield None
            return
        state.validated |= not state.trainer.sanity_checking
        self._is_evaluating = self._awaits_loaders = True
        try:
            yield None
            if isinstance(self._pass, RepairedPass):
                self._pass.finish()
        finally:
            self._leave_pass()
            self._is_evaluating = self._awaits_loaders = False

    def making_loaders(self) -> Span:
        """A pass begins once Lightning has made its loaders."""
        begins, self._awaits_loaders = self._awaits_loaders, False
        yield None
        if begins:
            data = EvaluationAudit(self._state, self._history)
            data.report_start()
            kind = RepairedPass if self._state.repairing and any(data.ranks_with_batches) else AuditedPass
            self._pass = kind(self._state, data, self._scoring)
            self._pass.begin()

    def _leave_pass(self) -> None:
        if self._pass:
            self._pass.close()
        self._pass = None


class EmptyShards(Subscriber):
    """Lightning refuses a rank whose loader has length 0, because that rank would skip the pass alone."""

    order = Order.EVALUATION

    def check_evaluation_length(self, proceed: Proceed, loader: Any, strategy: Any, may_be_empty: bool) -> Any:
        return proceed(loader, strategy, True)


class _NoAdviceOnOneDevice(Subscriber):
    """Lightning advises testing on one device because of the padding, which ValSyncCheck withholds or reports."""

    order = Order.EVALUATION

    def warn_about_loader(self, proceed: Proceed, message: Any) -> None:
        if not str(message).startswith("Using `DistributedSampler` with the dataloaders"):
            proceed(message, stacklevel=7)  # Lightning's own 4, and the frames in between


class AuditedPass(Subscriber):
    """Counts and compares, and changes nothing.

    Its exchanges come before the pass and after Lightning's own syncs, where they cannot get between the script's.
    """

    order = Order.EVALUATION

    def __init__(self, state: EvaluationContext, data: EvaluationAudit, scoring: ScoringAudit) -> None:
        self._state, self._loops, self._data, self._stage = state, state.loops, data, data.stage
        self._scoring, self._values = scoring, state.value_sync(data.stage, training=False)
        self._scope, self._during_batches = Scope(state.trainer), Scope(state.trainer)

    def begin(self) -> None:
        """Step into the loop."""
        if all(self._data.ranks_with_batches):
            self._follow()
        elif self._loops.combined_loader is not None:  # Lightning skips the pass on some ranks
            self._data.conclude(self._data.expected_counts())

    def close(self) -> None:
        self._during_batches.close()
        self._scope.close()

    def _follow(self) -> None:
        self._data.follow(self._during_batches)
        self._values.follow(self._scope)
        self._scope.subscribe(self)

    def reading_epoch_values(self) -> Span:
        yield None
        counts, orders = self._values.sync(self._data.counts(), self._values.synced_order())
        self._data.conclude(counts)
        self._report_values(orders)

    def _report_values(self, orders: Sequence[list[str]] = ()) -> None:
        if not self._data.sanity:
            self._state.reporter.findings(self._stage, self._scoring.after_pass(self._values, self._data))
            self._state.reporter.findings(self._stage, order_differs(orders))


class RepairedBatches(Subscriber):
    """Takes one rank through its batches with no sync, and holds back what would need one."""

    order = Order.EVALUATION

    def __init__(self, state: EvaluationContext, data: EvaluationAudit, values: LoggedValueSync) -> None:
        self.rows = StepRows()
        self.outputs: dict[int | None, dict[str, Any]] = {}  # what each loader gave on this rank, before any sync
        self.in_step = False
        self.server = state.blocks and ShardServer(state.blocks, data.common_batches())
        self._state, self._data, self._values = state, data, values
        self._loader, self._ddp_model = 0, state.loops.ddp_model

    def evaluation_batch(self, batch: Any, index: int, loader: int) -> Span:
        if self.server:
            self.server.before_batch(loader, index)
        if loader != self._loader:
            ended = range(self._loader, loader)
            self._values.snapshots.update(dict.fromkeys(ended, self._state.metrics.snapshot()))
            self._loader = loader
        if self._ddp_model is not None and self._ddp_model.require_forward_param_sync:  # a step turned gradients on
            self._ddp_model.require_forward_param_sync = False
        self.in_step = True
        try:
            yield None
        except Exception as error:
            if not isinstance(error, StopIteration | GuardError) and self._data.padding.is_shortened(loader, index):
                _advise(
                    f"{self._data.stage}_step raised on a batch that ValSyncCheck had shortened to withhold padding"
                )
            raise
        finally:
            self.in_step = False

    def log_evaluation_step(self, proceed: Proceed, step: int) -> None:
        """Hold back a row for the logger if it has a value whose sync was put off."""
        deferred = self._values.step_reductions.keys()
        if deferred and not deferred.isdisjoint(row := self._state.loops.step_row()):
            self.rows.hold((self._loader, step), row, only_last=not self._state.trainer.loggers)
        else:
            proceed(step)

    def ending_loader(self) -> Span:
        yield None  # quietly: the ranks get here at different times, and some never do
        self.outputs |= self._state.loops.take_output()


class RepairedPass(AuditedPass):
    """Lets each rank run through its batches alone, and brings the ranks together afterwards."""

    def begin(self) -> None:
        self._batches = RepairedBatches(self._state, self._data, self._values)
        self._ddp_model = self._loops.ddp_model
        self._follow()
        self._during_batches.subscribe(self._batches)
        self._scope.patches.set(self._state.metrics, "before_sync", self._observe_metric_sync)
        self._state.metrics.check_results(self._scope)
        if guard := Guard.current():
            guard.observe(self._scope.patches, self._observe_call)
        if self._batches.server:
            self._batches.server.follow(self._during_batches)

    def finish(self) -> None:
        """Called if the pass ended without an error."""
        if self._state.trainer.state.fn == "fit":
            self._values.sync()  # for a `should_stop` set in on_validation_end
        if not self._data.sanity:  # that hook may also have computed metrics
            self._state.reporter.findings(self._stage, self._state.metrics.take_findings())
        self._values.close()

    def skips_pass(self, proceed: Proceed) -> bool:
        return False  # a rank without batches takes part too

    def starting_pass(self) -> Span:
        yield None
        self._loops.sync_buffers()
        self._values.quiet = True

    def read_for_progress_bar(self, proceed: Proceed) -> Any:
        return self._values.read_quietly(proceed)

    def ending_pass(self) -> Span:
        """Bring the ranks together, before the epoch-end hooks run."""
        if self._batches.server:
            self._batches.server.after_batches()
        self._during_batches.close()
        loops, values, counts = self._loops, self._values, self._data.counts()
        metrics, my_columns = self._state.metrics, self._batches.rows.columns(values.step_reductions)
        if self._state.copies:  # a script may split its data more finely than the mesh says, and then all ranks count
            self._scope.patches.set(metrics, "copies", Copies(self._state.find_copies(self._data.fingerprint())))
            metrics.copies.compare_by_name(self._state.exchange("the copies' scores", metrics.digests() | my_columns))
        values.quiet = False
        # The ranks also tell each other whether DDP would broadcast the buffers in its next forward.
        syncs_buffers = self._ddp_model is not None and self._ddp_model.require_forward_param_sync
        mine = counts, my_columns, dict(loops.step_numbers), syncs_buffers
        all_counts, columns, step_numbers, buffer_syncs = values.sync(*mine, after_batches=True)
        values.snapshots.clear()
        if self._ddp_model is not None:
            self._ddp_model.require_forward_param_sync = any(buffer_syncs)
        for of_one_rank in step_numbers:
            for loader, step in of_one_rank.items():
                loops.step_numbers[loader] = max(loops.step_numbers[loader], step)
        for step, row in self._batches.rows.merged(columns, metrics.copies):
            loops.log_row(row, step)
        self._data.conclude(all_counts)
        self._rebuild_outputs()
        try:
            yield None
        except Exception as error:
            if self._data.padding.first_shortened and not isinstance(error, GuardError):
                _advise(f"a hook raised after a {self._stage} pass in which ValSyncCheck had withheld the padding")
            raise

    def _rebuild_outputs(self) -> None:
        """Give the pass the dicts that one process would have: the first loader's, and each other's with a batch."""
        loaders: list[int | None] = [n for n, read in enumerate(self._data.passes) if any(read.batches)]
        if loaders and not self._data.sanity:
            self._loops.mark_as_run()
        if not self._data.separate:
            loaders = [None]
        elif 0 not in loaders:
            loaders.insert(0, None)
        for loader in loaders:
            self._loops.add_output(loader, self._batches.outputs.get(loader, {}))
            self._values.publish()

    def reading_epoch_values(self) -> Span:
        self._values.sync()
        self._report_values()
        yield None

    def _observe_call(self, call: Call) -> None:
        """Idle ranks serve the gathers of blocks, and ranks that share a batch run out of data together."""
        if call.via != Caller.SHARDED_BLOCK and not (call.group and self._state.copies):
            self._observe(requirements_of_call(call, self._batches.in_step))

    def _observe_metric_sync(self) -> None:
        if self._batches.in_step:
            self._observe(Requirements(equal_steps=Reason("the script calls compute() in the step")))

    def _observe(self, seen: Requirements) -> None:
        """Remember what a collective shows for later passes, and warn if it comes too late for this one."""
        state, padding = self._state, self._data.padding
        before = state.observed.get(self._stage, Requirements())
        state.observed[self._stage] = before | seen
        if seen.equal_batches and not before.equal_batches and padding.withholds:
            reason = seen.equal_batches
        elif seen.equal_steps and not before.equal_steps and padding.loses_steps:
            reason = seen.equal_steps
        else:
            return
        if state.padding is PaddingMode.AUTO and state.trainer.is_global_zero:
            place = f" ({name_site(reason.location)})" if reason.location else ""
            _advise(f"ValSyncCheck has withheld the sampler's padding in this pass, but {reason.text}{place}")


def _advise(what: str) -> None:
    message = f'ddp-guard: {what}. If the script needs equal batches on all ranks, pass ValSyncCheck(padding="keep").'
    # Where warnings are errors, this one must not take the real error's place.
    with tolerating(GuardWarning, when="advising on the padding"):
        warn_user(message)
