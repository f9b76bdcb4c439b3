"""ValSyncCheck's work during one Trainer call: it starts and ends each pass."""

import warnings
from typing import Any

from lightning_ddp_guard._errors import GuardWarning
from lightning_ddp_guard._patching import Patches
from lightning_ddp_guard.compat.interception import Proceed
from lightning_ddp_guard.compat.lightning.evaluation import Point
from lightning_ddp_guard.compat.lightning.results import skip_needless_moves
from lightning_ddp_guard.evaluation.call_state import CallState
from lightning_ddp_guard.evaluation.data.audit import DataAudit, History
from lightning_ddp_guard.evaluation.epochs import EpochChecker
from lightning_ddp_guard.evaluation.passes import AuditedPass, RepairedPass


class EvaluationChecker:
    """Follows the loops of one Trainer call, on the thread that runs them. Nothing that it patches outlives ``run``."""

    def __init__(self, state: CallState) -> None:
        self._state = state
        self._history = History()
        self._pass: AuditedPass | None = None
        self._evaluating = False
        self.epochs = EpochChecker(state) if state.trainer.state.fn == "fit" else None

    def run(self, proceed: Proceed) -> Any:
        """Run the loops, which ``proceed`` starts."""
        state, patches = self._state, Patches()
        try:
            state.loops.intercept(patches, Point.PASS, self._evaluate)
            if self.epochs:
                self.epochs.install(patches)
            if state.repairing:
                state.metrics.install(patches)
                state.loops.allow_empty_shards(patches)
                state.loops.drop_one_device_advice(patches)
                skip_needless_moves(patches, state.trainer)
            return proceed()
        finally:
            patches.undo()

    def _evaluate(self, proceed: Proceed) -> Any:
        state, loading = self._state, Patches()
        if self._evaluating:  # a hook runs the loop inside the loop, as BatchSizeFinder does, and changes the loaders
            if self._pass and state.trainer.is_global_zero:
                message = "ddp-guard: a hook has restarted the evaluation loop, so ValSyncCheck leaves this pass alone."
                warnings.warn(message, GuardWarning, stacklevel=2)
            self._leave_pass()
            return proceed()
        if self.epochs and not state.trainer.sanity_checking:
            self.epochs.validated = True

        def begin(load: Proceed) -> None:
            """A pass begins once Lightning has made its loaders."""
            loading.undo()
            load()
            data = DataAudit(state, self._history)
            if state.repairing and any(data.ranks_with_batches):
                self._pass = RepairedPass(state, data)
            else:
                self._pass = AuditedPass(state, data)
            self._pass.begin()

        self._evaluating = True
        try:
            state.loops.intercept(loading, Point.LOAD, begin)
            outputs = proceed()
            if isinstance(self._pass, RepairedPass):
                self._pass.finish()
            return outputs
        finally:
            loading.undo()
            self._leave_pass()
            self._evaluating = False

    def _leave_pass(self) -> None:
        if self._pass:
            self._pass.undo()
        self._pass = None
