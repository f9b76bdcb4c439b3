"""Each evaluation pass, from the moment its loaders are known until its last hook has run.

Lightning assumes that all ranks take the same steps, and syncs along the way. A ``RepairedPass`` puts off every such
sync until the batches have ended, so that each rank can run through its own shard alone, however short. An
``AuditedPass`` only watches. The ``PassChecker`` starts one or the other whenever the evaluation loop runs.
"""

from collections.abc import Sequence
from typing import Any

from lightning_ddp_guard._errors import GuardError, GuardWarning, tolerating, warn_user
from lightning_ddp_guard.compat.lightning.evaluation import has_own_hook
from lightning_ddp_guard.compat.torch.metrics import on_sync
from lightning_ddp_guard.data.evaluation_audit import EvaluationAudit, PassHistory, find_copies
from lightning_ddp_guard.data.padding import PaddingMode
from lightning_ddp_guard.evaluation import rules
from lightning_ddp_guard.evaluation.context import EvaluationContext
from lightning_ddp_guard.evaluation.repeats import PaddedSteps
from lightning_ddp_guard.evaluation.sharded import ShardServer
from lightning_ddp_guard.evaluation.shares import Shares, layout_of, layout_of_step
from lightning_ddp_guard.evaluation.step_rows import StepRows
from lightning_ddp_guard.evaluation.traces import ScriptState, bytes_written
from lightning_ddp_guard.evaluation.weights import EvaluatedWeights
from lightning_ddp_guard.loop import Order, Proceed, Scope, Span, Subscriber
from lightning_ddp_guard.syncing.copies import Copies
from lightning_ddp_guard.syncing.logged_values import LoggedValueSync
from lightning_ddp_guard.syncing.replicas import Sums
from lightning_ddp_guard.syncing.rules import order_differs


class PassChecker(Subscriber):
    """Starts and ends the passes of one Trainer call."""

    order = Order.EVALUATION

    def __init__(self, state: EvaluationContext) -> None:
        self._state = state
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
            if self._pass:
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
            kind = RepairedPass if self._state.repairing and any(data.ranks_with_batches) else AuditedPass
            self._pass = kind(self._state, data)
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

    def __init__(self, state: EvaluationContext, data: EvaluationAudit) -> None:
        self._state, self._loops, self._data, self._stage = state, state.loops, data, data.stage
        self._values, self._rows = state.value_sync(data.stage, training=False), StepRows()
        self._script: ScriptState | None = None  # before the first step
        self._has_kept = False
        self._weights = EvaluatedWeights(state, data.replicas)
        self._scope, self._during_batches = Scope(state.trainer), Scope(state.trainer)

    def begin(self) -> None:
        """Step into the loop."""
        if all(self._data.ranks_with_batches):
            self._follow()
        elif self._loops.combined_loader is not None:  # Lightning skips the pass on some ranks
            self._data.conclude(self._data.expected_counts())

    def finish(self) -> None:
        """Called if the pass ended without an error."""
        self._state.reporter.findings(self._stage, self._data.doubts)

    def close(self) -> None:
        self._during_batches.close()
        self._scope.close()
        Shares.current.is_random = False  # from now on a part may have nothing to do with this pass

    def _follow(self, server: ShardServer | None = None) -> None:
        Shares.current.expect([])
        self._data.follow(self._during_batches)
        self._values.follow(self._scope)
        self._state.collectives.follow(self._scope)
        PaddedSteps(self._state, self._data, self._values, self._rows, server).follow(self._during_batches)
        self._scope.subscribe(self)
        self._weights.follow(self._during_batches)

    def starting_pass(self) -> Span:
        yield None
        self._look_at_script()

    def _look_at_script(self) -> None:
        """What the steps keep matters only for the epoch's end, and for padding that cannot be watched."""
        state, data = self._state, self._data
        matters = data.has_own_split or has_own_hook(state.trainer, f"on_{self._stage}_epoch_end")
        if matters and state.distributed and not data.sanity and self._stage not in state.keeping:
            self._script = ScriptState(state.trainer)

    def evaluation_batch(self, batch: Any, index: int, loader: int) -> Span:
        """A step may keep its outputs in a file. The second step tells best, since warnings print in the first."""
        trainer = self._state.trainer
        if index > 1 or self._script is None or (trainer.is_global_zero and self._loops.writes_in_steps):
            yield None
            return
        written = bytes_written()
        yield None
        self._has_kept = bytes_written() != written

    def ending_pass(self) -> Span:
        self._weights.stop()
        self._note_what_steps_kept()
        yield None

    def _note_what_steps_kept(self) -> None:
        if self._script is not None and (self._has_kept or self._script.changed()):
            self._state.keeping.add(self._stage)
        self._script, self._has_kept = None, self._stage in self._state.keeping

    def reading_epoch_values(self) -> Span:
        yield None
        mine = self._data.counts(), self._values.synced_order(), self._has_kept, self._weights.sums
        counts, orders, has_kept, weights = self._values.sync(*mine)
        self._has_kept = any(has_kept)
        self._data.conclude(counts, self._has_kept or self._state.collectives.has_gathered)
        self._report_values(weights, orders)

    def _report_values(self, weights: Sequence[Sums], orders: Sequence[list[str]] = ()) -> None:
        state, data = self._state, self._data
        if data.sanity:
            return
        seen = rules.Evidence(
            is_split=any(read.is_split for read in data.passes),
            shards=state.trainer.world_size - len(state.copies),
            has_copies=bool(state.copies),
            has_kept=self._has_kept,
            has_gathered=state.collectives.has_gathered or not state.collectives.are_seen,
        )
        shares = rules.shares_among(self._values.received, data.active_ranks, seen)
        findings = list(self._weights.findings(weights)) if seen.is_split else []
        findings += self._values.findings(data.active_ranks, lambda value: rules.is_whole(value, seen), shares)
        state.reporter.findings(self._stage, [*findings, *rules.partial_value(shares), *order_differs(orders)])


class RepairedBatches(Subscriber):
    """Takes one rank through its batches with no sync, and holds back what would need one."""

    order = Order.EVALUATION

    def __init__(
        self, state: EvaluationContext, data: EvaluationAudit, values: LoggedValueSync, rows: StepRows
    ) -> None:
        self.rows = rows
        self.outputs: dict[int | None, dict[str, Any]] = {}  # what each loader gave on this rank, before any sync
        self.server = ShardServer(state.blocks, data.common_batches()) if state.blocks else None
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
        if self._state.padding is PaddingMode.AUTO:
            Shares.current.expect([layout_of_step(self._data.specs_of(loader), index)])
        try:
            yield None
        except Exception as error:
            if not isinstance(error, StopIteration | GuardError) and self._data.padding.is_shortened(loader, index):
                _advise(
                    f"{self._data.stage}_step raised on a batch that ValSyncCheck had shortened to withhold padding"
                )
            raise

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
        self._batches = RepairedBatches(self._state, self._data, self._values, self._rows)
        self._ddp_model = self._loops.ddp_model
        self._follow(self._batches.server)
        self._during_batches.subscribe(self._batches)
        self._scope.patches.set(self._state.metrics, "before_sync", self._state.collectives.note_metric_sync)
        self._state.metrics.check_results(self._scope)
        self._state.withheld_items.clear()
        if self._batches.server:
            self._batches.server.follow(self._during_batches)

    def finish(self) -> None:
        if not self._are_repeats_dropped():
            super().finish()
        if self._state.trainer.state.fn == "fit":
            self._values.sync()  # for a `should_stop` set in on_validation_end
        if not self._data.sanity:  # that hook may also have computed metrics
            self._state.reporter.findings(self._stage, self._state.metrics.take_findings())
        self._values.close()

    def _are_repeats_dropped(self) -> bool:
        """Whether all that was seen to become of the repeats is that ``gather_all`` left them out."""
        shares, counts = Shares.current, [each for read in self._data.passes for each in read.counts]
        is_used = self._state.collectives.has_own_gather or any(each.padding.has_fed or each.inner for each in counts)
        return shares.has_dropped and not shares.has_kept and not is_used and not self._data.has_own_split

    def skips_pass(self, proceed: Proceed) -> bool:
        return False  # a rank without batches takes part too

    def starting_pass(self) -> Span:
        yield None
        self._loops.sync_buffers()
        self._values.quiet = True
        self._look_at_script()

    def read_for_progress_bar(self, proceed: Proceed) -> Any:
        return self._values.read_quietly(proceed)

    def ending_pass(self) -> Span:
        """Bring the ranks together, before the epoch-end hooks run."""
        if self._batches.server:
            self._batches.server.after_batches()
        self._during_batches.close()
        self._note_what_steps_kept()
        loops, values, counts = self._loops, self._values, self._data.counts()
        metrics, my_columns = self._state.metrics, self._batches.rows.columns(values.step_reductions)
        if self._state.copies:  # a script may split its data more finely than the mesh says, and then all ranks count
            copies = find_copies(self._state.trainer, self._data.fingerprint())
            self._scope.patches.set(metrics, "copies", Copies(copies))
            metrics.copies.compare_by_name(self._state.exchange("the copies' scores", metrics.digests() | my_columns))
        values.quiet = False
        # The ranks also tell each other whether DDP would broadcast the buffers in its next forward.
        syncs_buffers = self._ddp_model is not None and self._ddp_model.require_forward_param_sync
        mine = counts, my_columns, dict(loops.step_numbers), syncs_buffers, self._has_kept
        all_counts, columns, step_numbers, buffer_syncs, has_kept = values.sync(*mine, after_batches=True)
        values.snapshots.clear()
        if self._ddp_model is not None:
            self._ddp_model.require_forward_param_sync = any(buffer_syncs)
        for of_one_rank in step_numbers:
            for loader, step in of_one_rank.items():
                loops.step_numbers[loader] = max(loops.step_numbers[loader], step)
        for step, row in self._batches.rows.merged(columns, metrics.copies):
            loops.log_row(row, step)
        self._has_kept = any(has_kept)
        self._data.conclude(all_counts, self._has_kept or self._state.collectives.has_gathered)
        self._tell_gather_all()
        self._rebuild_outputs()
        try:
            yield None
        except Exception as error:
            if self._data.padding.first_shortened and not isinstance(error, GuardError):
                _advise(f"a hook raised after a {self._stage} pass in which ValSyncCheck had withheld the padding")
            raise

    def _tell_gather_all(self) -> None:
        """A script may keep the outputs of each loader apart, or those of all together."""
        state, passes = self._state, self._data.passes
        state.has_withheld = state.padding is PaddingMode.AUTO and any(read.withheld for read in passes)
        if state.padding is PaddingMode.AUTO:
            groups = [[read] for read in passes] + [passes] * self._data.separate
            is_random = any(counts.padding.has_drawn for read in passes for counts in read.counts)
            Shares.current.expect(list(map(layout_of, groups)), is_random=is_random)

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
        (weights,) = self._values.sync(self._weights.sums)
        self._report_values(weights)
        yield None


def _advise(what: str) -> None:
    message = f'ddp-guard: {what}. If the script needs equal batches on all ranks, pass ValSyncCheck(padding="keep").'
    # Where warnings are errors, this one must not take the real error's place.
    with tolerating(GuardWarning, when="advising on the padding"):
        warn_user(message)
