"""When must every rank take every step? Zero gradients pair with DDP's all_reduce, but with no other collective.

Such a job is in *lockstep*: its epoch ends with the shortest stream, and a batch that one rank skips is dropped on all.
"""

from typing import TYPE_CHECKING, Any

import torch
import torch.distributed as dist
from torch import nn
from torch.nn.parallel import DistributedDataParallel

from lightning_ddp_guard.compat.lightning.evaluation import Loops
from lightning_ddp_guard.compat.lightning.strategy import StrategyKind, kind_of
from lightning_ddp_guard.compat.torch.c10d import without_broadcasts
from lightning_ddp_guard.compat.torch.ddp import bypasses_reducer
from lightning_ddp_guard.compat.torch.metrics import metrics_in
from lightning_ddp_guard.data.requirements import Reason
from lightning_ddp_guard.loop import LoopPosition, Order, Proceed, Span, Subscriber
from lightning_ddp_guard.records import Call, Location, Name
from lightning_ddp_guard.syncing.code_scan import reachable_uses
from lightning_ddp_guard.syncing.exchange import exchange

if TYPE_CHECKING:
    import lightning.pytorch as pl

_WAITING = ("barrier", "broadcast", "broadcast_object_list", "reduce_boolean_decision", "gather_all", "save_checkpoint")


class Uneven(Name):
    """The values of ``TrainSyncCheck(uneven=...)``."""

    FINISH = "finish"
    STOP = "stop"


class EarlyAgreement(Subscriber):
    """Agrees on the epoch's length from ``setup`` on, since ``estimated_stepping_batches`` loads the data early."""

    order = Order.TRAINING

    def __init__(self, trainer: "pl.Trainer", position: LoopPosition, uneven: Uneven) -> None:
        self._trainer, self._position, self._uneven = trainer, position, uneven

    def count_batches(self, proceed: Proceed, loader: Any) -> int | None:
        """Give ``num_training_batches``, and all that Lightning works out from it, one value on every rank."""
        length: int | None = proceed(loader)
        if length is None or not self._position.is_training_data(loader):
            return length
        stops = self._uneven is Uneven.STOP or reason_in_setup(self._trainer) is not None
        lengths, stopping = zip(*exchange("the lengths of the training data", (length, stops)), strict=True)
        return int(min(lengths) if any(stopping) else max(lengths))

    def check_training_length(self, proceed: Proceed, loader: Any, strategy: Any, may_be_empty: bool) -> Any:
        return proceed(loader, strategy, may_be_empty or strategy is self._trainer.strategy)


class SigtermInStep(Subscriber):
    """The step's exchange carries the SIGTERM flag, so neither of Lightning's two broadcasts of it is made."""

    order = Order.TRAINING

    def broadcast_sigterm(self, proceed: Proceed) -> None:
        pass

    def noting_sigterm(self) -> Span:
        with without_broadcasts():
            yield None


def reason_in_setup(trainer: "pl.Trainer") -> Reason | None:
    """From the strategy, the module and the optimizers, as far as they have been set up."""
    module, model = trainer.lightning_module, trainer.strategy.model
    reasons = {
        "the model is not under DDP": kind_of(type(trainer.strategy)) is None,
        "the model is sharded": kind_of(type(trainer.strategy)) is not StrategyKind.DDP,
        "the module uses manual optimization": not module.automatic_optimization,
        "the model has SyncBatchNorm": any(isinstance(part, nn.SyncBatchNorm) for part in module.modules()),
        "the model has sparse gradients": any(map(_is_sparse, module.modules())),
        "LBFGS decides by each rank's own loss": any(
            isinstance(each, torch.optim.LBFGS) for each in trainer.optimizers
        ),
    }
    if isinstance(model, DistributedDataParallel):
        reasons |= {
            "DDP has static_graph=True": model.static_graph,
            "DDP has a process group of its own": model.process_group is not dist.group.WORLD,
            "DDP's reducer does not average all gradients": bypasses_reducer(model) or Loops(trainer).averages_models,
        }
    return next((Reason(text) for text, holds in reasons.items() if holds), None)


def _is_sparse(part: nn.Module) -> bool:
    return isinstance(part, nn.Embedding | nn.EmbeddingBag) and part.sparse


def reason_in_call(call: Call) -> Reason:
    """From a collective that ``training_step`` was seen to make."""
    location = Location(call.site.file, call.site.line) if call.site else None
    return Reason(f"training_step makes a collective of its own, {call.via or call.op}", location)


def reason_in_code(module: Any, syncs_values_itself: bool) -> Reason | None:
    """From the names that ``training_step`` uses, for where no step can be watched first."""
    names = (*_WAITING, "sync_dist=") if syncs_values_itself else _WAITING
    for use in reachable_uses([(module, "training_step")], module, later=False):
        if use.carries_data() or use.names[-1] in names:
            return Reason(f"training_step uses {use.names[-1].rstrip('=')}", use.location)
    syncing = [name for name, metric in metrics_in(module).items() if metric.dist_sync_on_step]
    return Reason(f"the metric {syncing[0]!r} syncs in every step") if syncing else None
