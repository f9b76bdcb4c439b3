"""ValSyncCheck: audits each evaluation pass and, under a guarded strategy, makes it give the one-process number.

The work of each Trainer call is done by a ``PassChecker`` and an ``EpochChecker``.
"""

from collections.abc import Sequence
from typing import Any

from lightning_ddp_guard._errors import not_one_of
from lightning_ddp_guard._patching import Patches, Proceed
from lightning_ddp_guard._settings import parse_switch
from lightning_ddp_guard.callbacks.base import Check, choose
from lightning_ddp_guard.compat.lightning.evaluation import AUDIT, REPAIR, around_loops
from lightning_ddp_guard.compat.lightning.prediction import PREDICTING, SERVING
from lightning_ddp_guard.compat.lightning.strategy import Kind, kind_of
from lightning_ddp_guard.compat.torch.sharding import blocks_of
from lightning_ddp_guard.data.padding import PaddingMode
from lightning_ddp_guard.data.requirements import Requirements
from lightning_ddp_guard.evaluation.context import EvaluationContext
from lightning_ddp_guard.evaluation.epochs import EpochChecker
from lightning_ddp_guard.evaluation.passes import PassChecker
from lightning_ddp_guard.evaluation.scoring.audit import ScoringAudit, after_predict
from lightning_ddp_guard.evaluation.sharded import serve_predictions
from lightning_ddp_guard.monitor.guard import Guard
from lightning_ddp_guard.records import Checking, Stage
from lightning_ddp_guard.syncing.exchange import is_distributed

_OPTIONS = ("repair", "padding", "strict", "ignore")

_checkers: dict[int, EpochChecker] = {}  # of the Trainer calls in progress, by the Trainer's id


class ValSyncCheck(Check):
    """Make validation and testing on any number of ranks give the number that one process gives, or say why not.

    With a guarded strategy it syncs logged values and torchmetrics by name, withholds the sampler's padding, and lets
    uneven shards run to their end. Under another strategy, or on one device, it only audits. What it finds is a
    ``GuardWarning`` on rank 0, once per Trainer call. ``report`` holds the last pass's counts and findings.

    Args:
        repair: ``False`` audits and changes no number.
        padding: What becomes of the samples that a ``DistributedSampler`` repeats. ``"auto"`` withholds them unless the
            script appears to need equal batches; ``"keep"`` never does, and ``"drop"`` always does.
        strict: Stop the job at a finding that was not repaired, unless it says that it is not certain.
        ignore: Codes of findings to silence, such as ``["uneven-batches"]``.

    """

    def __init__(
        self,
        repair: bool = True,
        padding: str = "auto",
        strict: bool = False,
        ignore: Sequence[str] | str = (),
        **unknown: Any,
    ) -> None:
        if unknown:
            raise TypeError(not_one_of("option of ValSyncCheck", next(iter(unknown)), _OPTIONS))
        super().__init__(strict, ignore)
        self._repair = parse_switch(repair, "repair")
        self._padding = PaddingMode(choose("padding", padding, list(PaddingMode)))
        self._observed: dict[str, dict[str, Requirements]] = {}  # by the module's class, for later Trainer calls
        self.report = {"stage": None, "epoch": None, "loaders": [], "findings": []}

    def setup(self, trainer: Any, pl_module: Any, stage: str) -> None:
        self._entry.undo()
        if not self._is_in_charge(trainer, ValSyncCheck):
            return
        if guard := Guard.current():
            guard.note(val_check=Checking.REPAIRS if self._repair else Checking.AUDITS)
        if stage != "predict":
            if self._has(trainer, AUDIT):
                around_loops(self._entry, trainer, self._run)
        elif is_distributed(trainer) and self._has(trainer, PREDICTING):
            around_loops(self._entry, trainer, self._predict)

    def on_train_batch_start(self, trainer: Any, pl_module: Any, batch: Any, batch_idx: int) -> None:
        if batch is not None and (epochs := _checkers.get(id(trainer))):
            epochs.count(batch)

    def _run(self, trainer: Any, proceed: Proceed) -> Any:
        """Run the loops, which ``proceed`` starts. Nothing that the checkers patch outlives them."""
        self._entry.undo()
        if id(trainer) in _checkers:  # a hook has called the Trainer again
            return proceed()
        may_repair = self._may_repair(trainer)
        blocks = blocks_of(trainer.strategy.model) if may_repair else None
        repairing = may_repair and self._has(trainer, REPAIR)
        if blocks and not blocks.needs.is_available(blocks, warn=trainer.is_global_zero):
            blocks, repairing = None, False
        reporter = self._reporter(trainer)
        observed = self._observed.setdefault(type(trainer.lightning_module).__qualname__, {})
        state, patches = EvaluationContext(trainer, repairing, self._padding, reporter, observed, blocks), Patches()
        scoring = ScoringAudit(state)
        _checkers[id(trainer)] = epochs = EpochChecker(state, scoring)
        try:
            PassChecker(state, scoring).install(patches)
            if trainer.state.fn == "fit":
                epochs.install(patches)
            return proceed()
        finally:
            patches.undo()
            del _checkers[id(trainer)]

    def _predict(self, trainer: Any, proceed: Proceed) -> Any:
        self._entry.undo()
        is_sharded = self._may_repair(trainer) and kind_of(type(trainer.strategy)) is not Kind.DDP
        serves = is_sharded and self._has(trainer, SERVING)
        blocks, patches = blocks_of(trainer.strategy.model) if serves else None, Patches()
        try:
            if serves and (blocks is None or blocks.needs.is_available(blocks, warn=trainer.is_global_zero)):
                serve_predictions(patches, trainer, blocks)
            predictions = proceed()
        finally:
            patches.undo()
        self._reporter(trainer).findings(Stage.PREDICT, after_predict(trainer))
        return predictions

    def _may_repair(self, trainer: Any) -> bool:
        return self._repair and getattr(trainer.strategy, "_guarded", False) and is_distributed(trainer)
