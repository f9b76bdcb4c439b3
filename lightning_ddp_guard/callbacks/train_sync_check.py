"""TrainSyncCheck: trains on uneven streams, lets ranks skip a batch, keeps out a NaN and finds the slow rank."""

from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Any

from lightning_ddp_guard._errors import not_one_of
from lightning_ddp_guard.callbacks.base import AROUND_LOOPS, Check, choose
from lightning_ddp_guard.compat.features import Feature
from lightning_ddp_guard.loop import Order, Scope, Span, Subscriber, points_of
from lightning_ddp_guard.monitor.guard import Guard
from lightning_ddp_guard.records import CODES
from lightning_ddp_guard.syncing.exchange import is_distributed
from lightning_ddp_guard.syncing.reporter import Reporter
from lightning_ddp_guard.training.batch_weights import BatchSizeFn, BatchWeights
from lightning_ddp_guard.training.checker import NEEDS, TrainingChecker
from lightning_ddp_guard.training.lockstep import EarlyAgreement, SigtermInStep, Uneven

if TYPE_CHECKING:
    import lightning.pytorch as pl

_OPTIONS = ("uneven", "strict", "ignore", "batch_size_fn")

_running: set[int] = set()  # the ids of the Trainers whose `fit` is being checked


class TrainSyncCheck(Check):
    """Make training on uneven data take the steps that one process would take on the ranks' batches joined.

    Add it where the ranks read streams of their own, or where ``training_step`` may return ``None``. It keeps a
    non-finite step from the weights, and names the rank that brought it, a slow rank, and data that is used twice.
    Without ``batch_size_fn``, a step in which every rank has a batch is Lightning's own to the bit, and on one device
    the callback does nothing. What it finds is a ``GuardWarning`` on rank 0, once per ``fit``. ``report`` holds the
    last epoch's counts, and the findings so far.

    Args:
        uneven: ``"finish"`` trains on every sample; ``"stop"`` ends each epoch with the shortest stream.
        strict: Stop the job at a finding that was not repaired, unless it says that it is not certain.
        ignore: Codes of findings to silence, such as ``["batch-skipped"]``.
        batch_size_fn: Gives for a batch the number of samples or tokens that its loss is a mean over, as a number or a
            tensor. Batches are then weighted by it, over the ranks and over gradient accumulation.

    """

    def __init__(
        self,
        uneven: str = "finish",
        strict: bool = False,
        ignore: Sequence[str] | str = (),
        batch_size_fn: Callable[[Any], Any] | None = None,
        **unknown: Any,
    ) -> None:
        if unknown:
            raise TypeError(not_one_of("option of TrainSyncCheck", next(iter(unknown)), _OPTIONS))
        super().__init__(strict, ignore)
        self._uneven = Uneven(choose("value of uneven", uneven, list(Uneven)))
        if batch_size_fn is not None and not callable(batch_size_fn):
            raise TypeError(f"batch_size_fn must be a function from a batch to a count, and is {batch_size_fn!r}.")
        self._batch_size_fn: BatchSizeFn | None = batch_size_fn
        self.report = _blank_report()

    def setup(self, trainer: "pl.Trainer", pl_module: "pl.LightningModule", stage: str) -> None:
        self._close_scope()
        is_wanted = stage == "fit" and (is_distributed(trainer) or self._batch_size_fn is not None)
        if not is_wanted or not self._is_in_charge(trainer, TrainSyncCheck) or id(trainer) in _running:
            return
        if self._has(trainer, _TRAINING):
            scope = self._await_loops(trainer, self._check)
            scope.subscribe(_AroundTuning(self, trainer))
            if is_distributed(trainer):
                scope.subscribe(EarlyAgreement(trainer, scope.position, self._uneven), SigtermInStep())

    def _check(self, scope: Scope, trial: Reporter | None = None) -> None:
        trainer, self.report = scope.trainer, _blank_report()
        _running.add(id(trainer))
        scope.callback(_running.remove, id(trainer))
        if is_distributed(trainer):
            if guard := Guard.current():
                guard.note(train_check=True)
            checker = TrainingChecker(scope, self._uneven, self._batch_size_fn, trial or self._reporter(trainer))
            checker.follow(scope, is_trial=trial is not None)
        elif self._batch_size_fn is not None:
            scope.subscribe(BatchWeights(trainer, scope.position, self._batch_size_fn))


class _AroundTuning(Subscriber):
    """Checks the trial run of ``lr_find``, which comes before the loops. It reports nothing: its loss may diverge."""

    order = Order.TRAINING

    def __init__(self, callback: TrainSyncCheck, trainer: "pl.Trainer") -> None:
        self._callback, self._trainer = callback, trainer

    def fitting(self) -> Span:
        callback, trainer = self._callback, self._trainer
        if id(trainer) in _running:
            yield None
            return
        silent = Reporter(trainer, ignore=CODES, strict=False, callback=callback)
        with Scope(trainer) as scope:
            callback._check(scope, silent)
            yield None


_TRAINING = Feature("TrainSyncCheck does nothing", (*AROUND_LOOPS, *NEEDS, *points_of(_AroundTuning)))


def _blank_report() -> dict[str, Any]:
    return {"epoch": None, "batches": [], "skipped": [], "findings": []}
