"""The whole callback but for its base class, so that it fits either Lightning tree."""

import functools
import warnings
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Any

from lightning_ddp_guard._errors import GuardWarning, not_one_of
from lightning_ddp_guard._patching import Patches
from lightning_ddp_guard._settings import disabled, parse_switch
from lightning_ddp_guard.callbacks.reporter import Reporter, empty_report
from lightning_ddp_guard.compat.lightning import evaluation as eval_loops
from lightning_ddp_guard.compat.lightning import results as eval_results
from lightning_ddp_guard.compat.torch import metrics as eval_metrics
from lightning_ddp_guard.evaluation.context import Context, is_distributed
from lightning_ddp_guard.evaluation.needs import Needs
from lightning_ddp_guard.evaluation.padding import MODES
from lightning_ddp_guard.evaluation.session import Session
from lightning_ddp_guard.records.findings import CODES

if TYPE_CHECKING:
    from lightning.pytorch import Callback as _Base
else:
    _Base = object

_OPTIONS = ("repair", "padding", "strict", "ignore")

# By the Trainer's id. They are kept apart from the callback, which may be pickled or copied at any moment.
_sessions: dict[int, Session] = {}


class ValSyncMixin(_Base):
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
        self._repair = parse_switch(repair, "repair")
        self._padding = _choose("padding", padding, MODES)
        self._strict = parse_switch(strict, "strict")
        codes = ignore.split(",") if isinstance(ignore, str) and ignore else ignore or ()
        self._ignore = frozenset(_choose("finding code", code, CODES) for code in codes)
        self._entry = Patches()
        self._needs_seen: dict[str, dict[str, Needs]] = {}
        self._told_of_missing = False
        self.report: dict[str, Any] = empty_report()

    def __getstate__(self) -> dict[str, Any]:
        return {**vars(self), "_entry": Patches()}

    def setup(self, trainer: Any, pl_module: Any, stage: str) -> None:
        self._entry.undo()
        first = next((callback for callback in trainer.callbacks if isinstance(callback, ValSyncMixin)), self)
        if disabled() or stage == "predict" or first is not self:
            return
        if missing := eval_loops.missing_for_audit(trainer):
            self._tell_of(trainer, missing, "does nothing")
            return
        # Lightning has no hook that is sure to run after an error, so all patching happens around the loops.
        eval_loops.around_stage(self._entry, trainer, lambda loops: functools.partial(self._run, trainer, loops))

    def on_train_batch_start(self, trainer: Any, pl_module: Any, batch: Any, batch_idx: int) -> None:
        session = _sessions.get(id(trainer))
        if session and session.epochs:
            session.epochs.count(batch)

    def on_exception(self, trainer: Any, pl_module: Any, exception: BaseException) -> None:
        self._entry.undo()

    def teardown(self, trainer: Any, pl_module: Any, stage: str) -> None:
        self._entry.undo()

    def _run(self, trainer: Any, loops: Callable[[], Any]) -> Any:
        self._entry.undo()
        if id(trainer) in _sessions:
            return loops()
        reporter = Reporter(trainer, self._ignore, self._strict, self)
        needs = self._needs_seen.setdefault(type(trainer.lightning_module).__qualname__, {})
        context = Context(eval_loops.Loops(trainer), self._can_repair(trainer), self._padding, reporter, needs)
        _sessions[id(trainer)] = session = Session(context)
        try:
            return session.run(loops)
        finally:
            del _sessions[id(trainer)]

    def _can_repair(self, trainer: Any) -> bool:
        if not (self._repair and getattr(trainer.strategy, "_guarded", False) and is_distributed(trainer)):
            return False
        missing = (
            eval_loops.missing_for_repair(trainer)
            + eval_results.missing_for_repair(trainer)
            + eval_metrics.missing_for_repair()
        )
        if missing:
            self._tell_of(trainer, missing, "audits without repairing")
        return not missing

    def _tell_of(self, trainer: Any, missing: list[str], outcome: str) -> None:
        if trainer.is_global_zero and not self._told_of_missing:
            warnings.warn(
                f"ddp-guard: the installed Lightning, torch or torchmetrics lacks {', '.join(missing)}, so "
                f"ValSyncCheck {outcome}. Use versions that this release of lightning-ddp-guard supports.",
                GuardWarning,
                stacklevel=2,
            )
        self._told_of_missing = True


def _choose(what: str, given: object, valid: Sequence[str]) -> str:
    choice = str(given).strip().lower()
    if choice not in valid:
        raise ValueError(not_one_of(what, given, valid))
    return choice
