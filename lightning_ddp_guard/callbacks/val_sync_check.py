"""ValSyncCheck: audits each evaluation pass and, under a guarded strategy, makes it give the one-process number.

The callback holds only its options and its report, so it can be pickled or copied at any moment. The work of each
Trainer call is done by a ``PassChecker`` and an ``EpochChecker``.
"""

from collections.abc import Collection, Sequence
from types import ModuleType
from typing import TYPE_CHECKING, Any

from lightning_ddp_guard._errors import not_one_of
from lightning_ddp_guard._patching import Patches, Proceed
from lightning_ddp_guard._settings import disabled, parse_switch
from lightning_ddp_guard.compat.features import Feature
from lightning_ddp_guard.compat.lightning.evaluation import AUDIT, REPAIR, around_loops
from lightning_ddp_guard.compat.lightning.prediction import PREDICTING, SERVING
from lightning_ddp_guard.compat.lightning.strategy import Kind, kind_of
from lightning_ddp_guard.compat.lightning.trees import in_each_tree
from lightning_ddp_guard.compat.torch.sharding import blocks_of
from lightning_ddp_guard.evaluation.call_state import CallState
from lightning_ddp_guard.evaluation.epochs import EpochChecker
from lightning_ddp_guard.evaluation.padding.plan import PaddingMode
from lightning_ddp_guard.evaluation.padding.requirements import Requirements
from lightning_ddp_guard.evaluation.passes import PassChecker
from lightning_ddp_guard.evaluation.reporter import Reporter
from lightning_ddp_guard.evaluation.scoring.audit import ScoringAudit, after_predict
from lightning_ddp_guard.evaluation.sharded import serve_predictions
from lightning_ddp_guard.monitor.guard import Guard
from lightning_ddp_guard.records import CODES, Checking, Stage
from lightning_ddp_guard.syncing.exchange import is_distributed

if TYPE_CHECKING:
    from lightning.pytorch import Callback as _Base
else:

    class _Base:
        """Python lets a class gain bases only if it has one besides ``object``: see ``_derive_from``."""


_OPTIONS = ("repair", "padding", "strict", "ignore")

_checkers: dict[int, EpochChecker] = {}  # of the Trainer calls in progress, by the Trainer's id


class ValSyncCheck(_Base):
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
        super().__init__()
        if unknown:
            raise TypeError(not_one_of("option of ValSyncCheck", next(iter(unknown)), _OPTIONS))
        if ignore and isinstance(ignore, str):
            ignore = ignore.split(",")
        self._repair = parse_switch(repair, "repair")
        self._padding = PaddingMode(_choose("padding", padding, list(PaddingMode)))
        self._strict = parse_switch(strict, "strict")
        self._ignore = frozenset(_choose("finding code", code, CODES) for code in ignore or ())
        self._entry = Patches()  # the way into the loops: it lasts from `setup` until they start
        self._observed: dict[str, dict[str, Requirements]] = {}  # by the module's class, for later Trainer calls
        self._warned_of_missing = False
        self.report: dict[str, Any] = {"stage": None, "epoch": None, "loaders": [], "findings": []}

    def __getstate__(self) -> dict[str, Any]:
        return {**vars(self), "_entry": Patches()}

    def setup(self, trainer: Any, pl_module: Any, stage: str) -> None:
        self._entry.undo()
        first = next((callback for callback in trainer.callbacks if isinstance(callback, ValSyncCheck)), self)
        if disabled() or first is not self:
            return
        if guard := Guard.current():
            guard.note(val_check=Checking.REPAIRS if self._repair else Checking.AUDITS)
        # Lightning has no hook that is sure to run after an error, so all patching happens around the loops.
        if stage != "predict":
            if self._has(trainer, AUDIT):
                around_loops(self._entry, trainer, self._run)
        elif is_distributed(trainer) and self._has(trainer, PREDICTING):
            around_loops(self._entry, trainer, self._predict)

    def on_train_batch_start(self, trainer: Any, pl_module: Any, batch: Any, batch_idx: int) -> None:
        if epochs := _checkers.get(id(trainer)):
            epochs.count(batch)

    def on_exception(self, trainer: Any, pl_module: Any, exception: BaseException) -> None:
        self._entry.undo()

    def teardown(self, trainer: Any, pl_module: Any, stage: str) -> None:
        self._entry.undo()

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
        reporter = Reporter(trainer, self._ignore, self._strict, self)
        observed = self._observed.setdefault(type(trainer.lightning_module).__qualname__, {})
        state, patches = CallState(trainer, repairing, self._padding, reporter, observed, blocks), Patches()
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
        blocks = blocks_of(trainer.strategy.model) if is_sharded and self._has(trainer, SERVING) else None
        patches = Patches()
        try:
            if blocks and blocks.needs.is_available(blocks, warn=trainer.is_global_zero):
                serve_predictions(patches, trainer, blocks)
            predictions = proceed()
        finally:
            patches.undo()
        Reporter(trainer, self._ignore, self._strict, self).findings(Stage.PREDICT, after_predict(trainer))
        return predictions

    def _may_repair(self, trainer: Any) -> bool:
        return self._repair and getattr(trainer.strategy, "_guarded", False) and is_distributed(trainer)

    def _has(self, trainer: Any, feature: Feature) -> bool:
        """Whether the installed libraries allow the feature. Rank 0 is told once if they do not."""
        available = feature.is_available(trainer, warn=trainer.is_global_zero and not self._warned_of_missing)
        self._warned_of_missing |= not available
        return available


def _choose(what: str, given: object, valid: Collection[str]) -> str:
    choice = str(given).strip().lower()
    if choice not in valid:
        raise ValueError(not_one_of(what, given, valid))
    return choice


def _derive_from(module: ModuleType) -> None:
    ValSyncCheck.__bases__ += (module.Callback,)


# Callback holds only empty hooks, so one class can be a Callback of whichever trees the program imports.
in_each_tree("callbacks.callback", _derive_from)
