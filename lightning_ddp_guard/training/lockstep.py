"""When must every rank take every step? Zero gradients pair with DDP's all_reduce, but with no other collective.

Such a job is in *lockstep*: its epoch ends with the shortest stream, and a batch that one rank skips is dropped on all.
"""

import functools
import sys
from collections.abc import Callable
from threading import get_ident
from typing import TYPE_CHECKING, Any

import torch
import torch.distributed as dist
from torch import nn
from torch.nn.parallel import DistributedDataParallel

from lightning_ddp_guard.compat.lightning.evaluation import Loops
from lightning_ddp_guard.compat.lightning.strategy import StrategyKind, kind_of
from lightning_ddp_guard.compat.torch.c10d import methods, without_broadcasts
from lightning_ddp_guard.compat.torch.ddp import bypasses_reducer
from lightning_ddp_guard.compat.torch.execution import uncompiled
from lightning_ddp_guard.loop import LoopPosition, Order, Proceed, Scope, Span, Subscriber
from lightning_ddp_guard.monitor.guard import Callsites, Guard
from lightning_ddp_guard.records import Call, Caller, Location, Name
from lightning_ddp_guard.syncing.exchange import exchange
from lightning_ddp_guard.training.rules import Reason

if TYPE_CHECKING:
    import lightning.pytorch as pl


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


def watch_collectives(scope: Scope, is_watching: Callable[[], bool], seen: Callable[[Reason], None]) -> None:
    """Call ``seen`` for each collective that this thread makes while ``is_watching()``, other than DDP's."""
    callsites, thread = Callsites(model=scope.trainer.lightning_module), get_ident()

    def note(op: str, via: str, location: Location | None) -> None:
        if via != Caller.DDP:
            seen(Reason(f"training_step makes a collective of its own, {via or op}", location))

    def observe(call: Call) -> None:
        if is_watching():
            note(call.op, call.via, Location(call.site.file, call.site.line) if call.site else None)

    def intercept(op: str, wrapped: Proceed, _: object, args: Any, kwargs: Any) -> Any:
        if is_watching() and get_ident() == thread:
            via, _, site = callsites.origin(sys._getframe())
            note(op, via, Location(*site[:2]) if site else None)
        return wrapped(*args, **kwargs)

    if guard := Guard.current():
        guard.observe(scope.patches, observe)
        return
    for name, method in methods().items():
        scope.patches.wrap(dist.ProcessGroup, name, uncompiled(functools.partial(intercept, method.op)))
