"""ValSyncCheck: audits each evaluation pass and, under a guarded strategy, makes it give the one-process number.

The work of each Trainer call is done by a ``PassChecker`` and an ``EpochChecker``.
"""

from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

from lightning_ddp_guard._errors import not_one_of
from lightning_ddp_guard._settings import parse_switch
from lightning_ddp_guard.callbacks.base import AROUND_LOOPS, Check, choose
from lightning_ddp_guard.compat.features import Feature
from lightning_ddp_guard.compat.lightning import evaluation, rerun
from lightning_ddp_guard.compat.lightning.strategy import StrategyKind, kind_of
from lightning_ddp_guard.compat.torch.sharding import blocks_of
from lightning_ddp_guard.data.evaluation_audit import find_copies
from lightning_ddp_guard.data.padding import PaddingMode
from lightning_ddp_guard.evaluation.context import EvaluationContext
from lightning_ddp_guard.evaluation.epochs import EpochChecker
from lightning_ddp_guard.evaluation.passes import AuditedPass, EmptyShards, PassChecker, RepairedBatches, RepairedPass
from lightning_ddp_guard.evaluation.predictions import PartialPredictions, PredictionChecker
from lightning_ddp_guard.evaluation.repeats import PaddedSteps
from lightning_ddp_guard.evaluation.sharded import PredictionServer
from lightning_ddp_guard.evaluation.shares import Shares
from lightning_ddp_guard.evaluation.texts import UngatheredTexts
from lightning_ddp_guard.loop import Scope, points_of
from lightning_ddp_guard.loop.position import COUNTING
from lightning_ddp_guard.loop.tracker import HOOK_CALLS
from lightning_ddp_guard.monitor.guard import Guard
from lightning_ddp_guard.records import Checking
from lightning_ddp_guard.syncing.exchange import is_distributed
from lightning_ddp_guard.syncing.logged_values import EpochEndSync

if TYPE_CHECKING:
    import lightning.pytorch as pl

_OPTIONS = ("repair", "padding", "strict", "ignore")
_AUDIT = Feature(
    "ValSyncCheck does nothing",
    (
        *AROUND_LOOPS,
        *points_of(PassChecker, AuditedPass, PaddedSteps, EpochChecker),
        *COUNTING,
        *HOOK_CALLS,
        *evaluation.AUDIT,
    ),
)
_REPAIR = Feature(
    "ValSyncCheck audits without repairing",
    (*points_of(EmptyShards, RepairedPass, RepairedBatches, EpochEndSync), *evaluation.REPAIR, *rerun.NAMES),
)
_PREDICTING = Feature("ValSyncCheck leaves predict alone", AROUND_LOOPS)
_SERVING = Feature("predict needs equal shards", points_of(PredictionServer))

_running: set[int] = set()  # the ids of the Trainers whose evaluation is being checked


class ValSyncCheck(Check):
    """Make validation and testing on any number of ranks give the number that one process gives, or say why not.

    With a guarded strategy it syncs logged values and torchmetrics by name, withholds the sampler's padding, and lets
    uneven shards run to their end. Under another strategy, or on one device, it only audits. What it finds is a
    ``GuardWarning`` on rank 0, once per Trainer call. ``report`` holds the last pass's counts and findings.

    Args:
        repair: ``False`` audits and changes no number.
        padding: What becomes of the samples that a ``DistributedSampler`` repeats. ``"auto"`` takes them out where the
            step leaves no trace but in ``self.log`` and torchmetrics; ``"keep"`` never does, and ``"drop"``
            always does.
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
        self.report = {"stage": None, "epoch": None, "loaders": [], "findings": []}

    def setup(self, trainer: "pl.Trainer", pl_module: "pl.LightningModule", stage: str) -> None:
        self._close_scope()
        if not self._is_in_charge(trainer, ValSyncCheck):
            return
        if stage == "predict":  # a script may gather the shares of several calls at once
            PartialPredictions.latest = None
        PartialPredictions.settle()
        if guard := Guard.current():
            guard.note(val_check=Checking.REPAIRS if self._repair else Checking.AUDITS)
        if stage != "predict":
            if id(trainer) not in _running and self._has(trainer, _AUDIT):  # a hook may call the Trainer again
                self._await_loops(trainer, self._check)
        elif is_distributed(trainer) and self._has(trainer, _PREDICTING):
            self._await_loops(trainer, self._join_predict)

    def _check(self, scope: Scope) -> None:
        trainer = scope.trainer
        may_repair = self._may_repair(trainer)
        blocks = blocks_of(trainer.strategy.model) if may_repair else None
        repairing = may_repair and self._has(trainer, _REPAIR)
        if blocks and not blocks.needs.is_available(blocks, warn=trainer.is_global_zero):
            blocks, repairing = None, False
        state = EvaluationContext(trainer, repairing, self._padding, self._reporter(trainer), blocks)
        Shares.current = Shares(trainer.world_size, state.copies) if repairing else Shares()
        _running.add(id(trainer))
        scope.callback(_running.remove, id(trainer))
        PassChecker(state).follow(scope)
        if state.distributed:
            UngatheredTexts(state.reporter).follow(scope)
        if trainer.state.fn == "fit":
            EpochChecker(state, scope.position).follow(scope)
        scope.push(state.even_out_lists)

    def _join_predict(self, scope: Scope) -> None:
        trainer = scope.trainer
        is_sharded = self._may_repair(trainer) and kind_of(type(trainer.strategy)) is not StrategyKind.DDP
        if is_sharded and self._has(trainer, _SERVING):
            blocks = blocks_of(trainer.strategy.model)
            if blocks is None or blocks.needs.is_available(blocks, warn=trainer.is_global_zero):
                PredictionServer(blocks).follow(scope)
        Shares.current = Shares(trainer.world_size, find_copies(trainer)) if self._may_repair(trainer) else Shares()
        UngatheredTexts(self._reporter(trainer)).follow(scope)
        if trainer.is_global_zero and "partial-value" not in self._ignore:
            PredictionChecker(scope).follow(scope)

    def _may_repair(self, trainer: "pl.Trainer") -> bool:
        return self._repair and getattr(trainer.strategy, "_guarded", False) and is_distributed(trainer)
