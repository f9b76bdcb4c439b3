"""TrainSyncCheck: trains on uneven streams, lets ranks skip a batch, and finds the NaN and the slow rank."""

import contextlib
from collections.abc import Iterator, Sequence
from typing import TYPE_CHECKING, Any

from lightning_ddp_guard._errors import not_one_of
from lightning_ddp_guard.callbacks.base import AROUND_LOOPS, Check, choose
from lightning_ddp_guard.compat.features import Feature
from lightning_ddp_guard.loop import Scope
from lightning_ddp_guard.monitor.guard import Guard
from lightning_ddp_guard.syncing.exchange import is_distributed
from lightning_ddp_guard.training.checker import NEEDS, TrainingChecker
from lightning_ddp_guard.training.lockstep import EarlyAgreement, SigtermInStep, Uneven

if TYPE_CHECKING:
    import lightning.pytorch as pl

_OPTIONS = ("uneven", "strict", "ignore")
_TRAINING = Feature("TrainSyncCheck does nothing", (*AROUND_LOOPS, *NEEDS))

_running: set[int] = set()  # the ids of the Trainers whose `fit` is being checked


class TrainSyncCheck(Check):
    """Make training on uneven data take the steps that one process would take on the ranks' batches joined.

    Add it where the ranks read streams of their own, or where ``training_step`` may return ``None``. It also names the
    rank whose loss first turned non-finite, a rank that slows the others, and data that several ranks train on. On
    even, healthy data it changes no weight, and on one device it does nothing. What it finds is a ``GuardWarning`` on
    rank 0, once per ``fit``. ``report`` holds the last epoch's counts, and the findings so far.

    Args:
        uneven: ``"finish"`` trains on every sample; ``"stop"`` ends each epoch with the shortest stream.
        strict: Stop the job at a finding that was not repaired, unless it says that it is not certain.
        ignore: Codes of findings to silence, such as ``["batch-skipped"]``.

    """

    def __init__(
        self, uneven: str = "finish", strict: bool = False, ignore: Sequence[str] | str = (), **unknown: Any
    ) -> None:
        if unknown:
            raise TypeError(not_one_of("option of TrainSyncCheck", next(iter(unknown)), _OPTIONS))
        super().__init__(strict, ignore)
        self._uneven = Uneven(choose("value of uneven", uneven, list(Uneven)))
        self.report = _blank_report()

    def setup(self, trainer: "pl.Trainer", pl_module: "pl.LightningModule", stage: str) -> None:
        self._close_scope()
        is_wanted = stage == "fit" and is_distributed(trainer) and self._is_in_charge(trainer, TrainSyncCheck)
        if is_wanted and id(trainer) not in _running and self._has(trainer, _TRAINING):
            scope = self._await_loops(trainer, self._checking)
            scope.subscribe(EarlyAgreement(trainer, scope.position, self._uneven), SigtermInStep())

    @contextlib.contextmanager
    def _checking(self, trainer: "pl.Trainer", scope: Scope) -> Iterator[None]:
        self.report = _blank_report()
        if guard := Guard.current():
            guard.note(train_check=True)
        _running.add(id(trainer))
        try:
            TrainingChecker(scope, self._uneven, self._reporter(trainer)).follow(scope)
            yield
        finally:
            _running.remove(id(trainer))


def _blank_report() -> dict[str, Any]:
    return {"epoch": None, "batches": [], "skipped": [], "findings": []}
