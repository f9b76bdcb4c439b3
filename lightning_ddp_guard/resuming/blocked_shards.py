"""The checkpoint of a sharded model whose ranks are all alive, but blocked in the job's own process groups.

``ModelParallelStrategy`` gets its own format. FSDP and DeepSpeed cannot make theirs then, so they get one that only
``resume=True`` reads: Lightning's part in ``meta.pt``, and each rank's raw shards in ``rank-N.pt``.
"""

import contextlib
import os
from collections.abc import Iterator
from typing import TYPE_CHECKING, Any

import torch

from lightning_ddp_guard.compat.lightning import checkpoint as private
from lightning_ddp_guard.compat.lightning.strategy import StrategyKind, kind_of
from lightning_ddp_guard.compat.torch import raw_shards
from lightning_ddp_guard.loop import Order, Proceed, Scope, Subscriber

if TYPE_CHECKING:
    import lightning.pytorch as pl

RAW_FILE = "rank-{}.pt"


def is_possible(trainer: "pl.Trainer") -> bool:
    """As far as can be told before the model is sharded."""
    return is_raw(trainer) or private.has_local_shards(trainer)


def is_raw(trainer: "pl.Trainer") -> bool:
    return kind_of(type(trainer.strategy)) in (StrategyKind.FSDP, StrategyKind.DEEPSPEED)


@contextlib.contextmanager
def dumping(trainer: "pl.Trainer") -> Iterator[None]:
    """In the block, Lightning's dump makes no collective."""
    strategy, model = trainer.strategy, trainer.strategy.model
    with Scope(trainer) as scope:
        if is_raw(trainer):
            if not raw_shards.is_supported(model):
                raise RuntimeError("this model can be saved only while every rank waits at a gate")
            scope.patches.intercept(strategy, "lightning_module_state_dict", lambda _: raw_shards.weights_of(model))
            scope.patches.intercept(strategy, "optimizer_state", lambda _, each: raw_shards.state_of(model, each))
        yield


def write(trainer: "pl.Trainer", checkpoint: dict[str, Any], path: str, group: Any) -> None:
    """Every rank calls it. They meet in ``group``."""
    if is_raw(trainer):
        own = {part: checkpoint.pop(part) for part in ("state_dict", "optimizer_states")}
        if raw_shards.is_replicated(trainer.strategy.model) and not trainer.is_global_zero:
            del own["state_dict"]
        os.makedirs(path, exist_ok=True)
        torch.save(own, os.path.join(path, RAW_FILE.format(trainer.global_rank)))
    else:
        private.write_shards(checkpoint, path, group)
    if trainer.is_global_zero:
        torch.save(checkpoint, os.path.join(path, "meta.pt"))


def fits(sizes: dict[str, int], ranks: int) -> bool:
    """Whether a checkpoint with these files can be loaded on that many ranks."""
    is_any = RAW_FILE.format(0) in sizes
    return not is_any or (RAW_FILE.format(ranks - 1) in sizes and RAW_FILE.format(ranks) not in sizes)


class RawLoader(Subscriber):
    """Loads raw shards in the strategy's place."""

    order = Order.RESUMING

    def __init__(self, trainer: "pl.Trainer") -> None:
        self._trainer = trainer

    def read_checkpoint(self, proceed: Proceed, path: Any) -> Any:
        trainer = self._trainer
        if not os.path.exists(os.path.join(path, RAW_FILE.format(0))):
            return proceed(path)
        if not fits(dict.fromkeys(os.listdir(path), 0), trainer.world_size):
            raise ValueError(f"{path} holds raw shards, which fit only the number of ranks that saved them.")
        own = self._read(path, RAW_FILE.format(trainer.global_rank))
        weights = own["state_dict"] if "state_dict" in own else self._read(path, RAW_FILE.format(0))["state_dict"]
        raw_shards.load(trainer.strategy.model, trainer.optimizers, weights, own["optimizer_states"])
        return self._read(path, "meta.pt")

    def _read(self, path: Any, name: str) -> dict[str, Any]:
        allowed = raw_shards.classes_in_states(self._trainer.strategy.model)
        with torch.serialization.safe_globals(allowed):
            return dict(torch.load(os.path.join(path, name), map_location="cpu", weights_only=True))
