"""ValSyncCheck's work during one Trainer call. Nothing that it patches outlives ``run``."""

import warnings
from collections.abc import Callable
from typing import Any

from lightning_ddp_guard._errors import GuardWarning
from lightning_ddp_guard._patching import Patches
from lightning_ddp_guard.compat.lightning.results import skip_needless_moves
from lightning_ddp_guard.evaluation.context import Context
from lightning_ddp_guard.evaluation.data_audit import History
from lightning_ddp_guard.evaluation.epochs import Epochs
from lightning_ddp_guard.evaluation.passes import AuditedPass, RepairedPass

Proceed = Callable[..., Any]


class Session:
    def __init__(self, context: Context) -> None:
        self._context = context
        self._history = History()
        self._pass: AuditedPass | None = None
        self._evaluating = False
        self.epochs = Epochs(context) if context.trainer.state.fn == "fit" else None

    def run(self, loops: Callable[[], Any]) -> Any:
        context, patches = self._context, Patches()
        try:
            context.loops.intercept(patches, "pass", self._evaluate)
            if self.epochs:
                self.epochs.install(patches)
            if context.repairing:
                context.metrics.install(patches)
                context.loops.allow_empty_shards(patches)
                context.loops.drop_one_device_advice(patches)
                skip_needless_moves(patches, context.trainer)
            return loops()
        finally:
            patches.undo()

    def _evaluate(self, proceed: Proceed) -> Any:
        if self._evaluating:
            self._give_up()
            return proceed()
        if self.epochs and not self._context.trainer.sanity_checking:
            self.epochs.validated = True
        loading = Patches()

        def begin(load: Proceed) -> None:
            loading.undo()
            load()
            self._pass = (RepairedPass if self._context.repairing else AuditedPass)(self._context, self._history)
            self._pass.begin()

        self._evaluating = True
        try:
            self._context.loops.intercept(loading, "load", begin)
            outputs = proceed()
            if self._pass:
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

    def _give_up(self) -> None:
        """A hook runs the loop inside the loop, as BatchSizeFinder does, and changes the loaders under the pass."""
        if self._pass and self._context.trainer.is_global_zero:
            message = "ddp-guard: a hook has restarted the evaluation loop, so ValSyncCheck leaves this pass alone."
            warnings.warn(message, GuardWarning, stacklevel=2)
        self._leave_pass()
