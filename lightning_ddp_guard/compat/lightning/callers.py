"""Recognises the library functions on a stack that say who made a collective, and for which value."""

import os
from collections.abc import Callable
from types import CodeType, FrameType
from typing import NamedTuple

from lightning_ddp_guard.records import Caller


class Role(NamedTuple):
    """What a library function on the stack says of a collective."""

    via: Caller
    key: Callable[[FrameType], str] | None = None  # reads the logged name
    metric: Callable[[FrameType], object] | None = None  # reads the torchmetrics object, or the sharded block


def _logged_name(frame: FrameType) -> str:
    return str(getattr(getattr(frame.f_locals.get("self"), "meta", None), "name", ""))


def _self(frame: FrameType) -> object:
    return frame.f_locals.get("self")


def _fsdp2_block(frame: FrameType) -> object:
    group = _self(frame)
    return getattr(group, "modules", [getattr(group, "module", None)])[0]


_FSDP1 = Role(Caller.SHARDED_BLOCK, metric=lambda frame: getattr(_self(frame), "_fully_sharded_module", None))
_FSDP2 = Role(Caller.SHARDED_BLOCK, metric=_fsdp2_block)
_ZERO3 = Role(Caller.SHARDED_BLOCK, metric=lambda frame: frame.f_locals.get("current_submodule"))
_FULL = Role(Caller.FULL_WEIGHTS)
_LOGGED = Role(Caller.LOG, key=_logged_name)
# By the end of a file's path, then by function. A function that moves only costs a detail of the message.
_ROLES: dict[str, dict[str, Role]] = {
    "logger_connector/result.py": {"update": _LOGGED, "compute": _LOGGED},
    "torchmetrics/metric.py": {"sync": Role(Caller.COMPUTE, metric=_self), "forward": Role(Caller.SYNC_ON_STEP)},
    "lightning_ddp_guard/evaluation/gather.py": {"gather_all": Role(Caller.GATHER_ALL)},
    "core/module.py": {"all_gather": Role(Caller.MODULE_ALL_GATHER)},
    "strategies/ddp.py": {name: Role(Caller(f"strategy.{name}")) for name in ("reduce", "broadcast", "barrier")},
    "strategies/parallel.py": {"all_gather": Role(Caller.STRATEGY_ALL_GATHER)},
    "trainer/trainer.py": {"save_checkpoint": Role(Caller.SAVE_CHECKPOINT), "log_dir": Role(Caller.LOG_DIR)},
    "callbacks/model_checkpoint.py": {"*": Role(Caller.MODEL_CHECKPOINT)},
    "callbacks/early_stopping.py": {"*": Role(Caller.EARLY_STOPPING)},
    "loops/training_epoch_loop.py": {"_broadcast_sigterm_tensor": Role(Caller.NEXT_BATCH)},
    "nn/parallel/distributed.py": {"_sync_buffers": Role(Caller.DDP), "__init__": Role(Caller.DDP)},
    "nn/modules/_functions.py": {"*": Role(Caller.SYNC_BATCH_NORM)},
    "optim/zero_redundancy_optimizer.py": {"*": Role(Caller.ZERO_OPTIMIZER)},
    "fsdp/_flat_param.py": {"_all_gather_flat_param": _FSDP1},
    "/_fsdp_param_group.py": {"unshard": _FSDP2, "post_backward": _FSDP2},
    "zero/partitioned_param_coordinator.py": {"fetch_sub_module": _ZERO3, "reset_step": Role(Caller.SHARDED_BLOCK)},
    "tensor/_api.py": {"full_tensor": _FULL},
    "fsdp/_unshard_param_utils.py": {"*": _FULL},
    "checkpoint/state_dict.py": {"*": _FULL},
    "zero/partition_parameters.py": {"__enter__": _FULL},
}


def role_of(code: CodeType) -> Role | None:
    path = code.co_filename.replace(os.sep, "/")
    for ending, functions in _ROLES.items():
        if path.endswith(ending):
            return functions.get(code.co_name) or functions.get("*")
    return None
