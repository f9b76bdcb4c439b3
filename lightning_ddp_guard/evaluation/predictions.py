"""Each rank gets only its own share back from ``predict``. Does the script ever bring the shares together?

It may well do so after the call, when nothing of the guard's is in place. So the finding waits for the next Trainer
call or the end of the process, and Flight Recorder then tells what the ranks have sent each other since.
"""

import atexit
import time
from typing import Any, ClassVar

from msgspec import Struct

from lightning_ddp_guard.compat.lightning.evaluation import has_own_hook
from lightning_ddp_guard.compat.lightning.results import users_line
from lightning_ddp_guard.compat.lightning.trees import lightning_module
from lightning_ddp_guard.compat.torch.devices import collectives_since
from lightning_ddp_guard.data.loaders import describe_training_loader
from lightning_ddp_guard.evaluation.context import Collectives
from lightning_ddp_guard.evaluation.shares import Shares
from lightning_ddp_guard.loop import Order, Scope, Span, Subscriber
from lightning_ddp_guard.records import Finding
from lightning_ddp_guard.reporting import events
from lightning_ddp_guard.syncing.reporter import run_folder_of

_FIX = (
    "If the script saves or scores them as they are, the rest are lost. Call gather_all(predictions) on every rank, or "
    "write a file for each rank, as a BasePredictionWriter does. If you do so already, or do not use them, pass "
    "return_predictions=False or ignore this code."
)


class PartialPredictions(Struct):
    """The finding on the latest ``predict``, until it is known whether to give it. It keeps no Trainer alive."""

    latest: ClassVar["PartialPredictions | None"] = None

    finding: Finding
    folder: str
    shares: Shares
    since: int

    @classmethod
    def settle(cls) -> None:
        """Give it, unless the ranks have sent each other data since."""
        latest, cls.latest = cls.latest, None
        if latest is None or latest.shares.gathers:
            return
        if all("barrier" in name or "broadcast" in name for name in collectives_since(latest.since)):
            events.emit_finding(latest.finding, latest.folder)
            events.flush()


class PredictionChecker(Subscriber):
    """Follows one ``predict`` on rank 0. It makes no collective, since the ranks may end far apart."""

    order = Order.EVALUATION

    def __init__(self, scope: Scope) -> None:
        self._trainer, self._collectives = scope.trainer, Collectives(None)

    def follow(self, scope: Scope) -> None:
        self._collectives.follow(scope)
        scope.subscribe(self)

    def evaluating(self, owner: Any) -> Span:
        yield None
        trainer, collectives = self._trainer, self._collectives
        if owner is not trainer.predict_loop or collectives.has_gathered or not collectives.are_seen:
            return
        writer = lightning_module(trainer, "callbacks").BasePredictionWriter
        has_writer = any(isinstance(each, writer) for each in trainer.callbacks)  # type: ignore[attr-defined]
        is_taken_by_hook = any(has_own_hook(trainer, f"on_predict_{part}_end") for part in ("batch", "epoch"))
        if has_writer or is_taken_by_hook or not owner.return_predictions or _is_nothing(owner.predictions):
            return
        combine = lightning_module(trainer, "utilities").CombinedLoader
        specs = map(describe_training_loader, combine(trainer.predict_dataloaders).flattened)
        if split := next((spec.sharding for spec in specs if spec.is_sharded), None):
            summary = (
                f"trainer.predict() returned on each rank only its own share, {split.per_rank} of {split.size} "
                "samples on rank 0, and the ranks were not seen to gather them."
            )
            finding = Finding("partial-value", summary, _FIX, location=users_line(), certain=False)
            folder = run_folder_of(trainer)
            PartialPredictions.latest = PartialPredictions(finding, folder, Shares.current, time.time_ns())
            atexit.unregister(PartialPredictions.settle)
            atexit.register(PartialPredictions.settle)


def _is_nothing(predictions: Any) -> bool:
    return predictions is None or (isinstance(predictions, list) and all(map(_is_nothing, predictions)))
