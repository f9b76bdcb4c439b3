"""Recognises the library functions on a stack that say who made a collective, and for which value."""

import os
from collections.abc import Callable
from types import CodeType, FrameType
from typing import NamedTuple

LOG = "self.log"
WRAPPER_FILE = "eval_frame.py"  # of the frame that torch.compiler.disable adds


class Caller(NamedTuple):
    via: str
    key: Callable[[FrameType], str] | None = None  # reads the logged name
    metric: Callable[[FrameType], object] | None = None  # reads the torchmetrics object


def _logged_name(frame: FrameType) -> str:
    return str(getattr(getattr(frame.f_locals.get("self"), "meta", None), "name", ""))


def _self(frame: FrameType) -> object:
    return frame.f_locals.get("self")


_LOGGED = Caller(LOG, key=_logged_name)
_CALLERS: dict[str, dict[str, Caller]] = {
    "logger_connector/result.py": {"update": _LOGGED, "compute": _LOGGED},
    "torchmetrics/metric.py": {"sync": Caller("compute()", metric=_self), "forward": Caller("dist_sync_on_step")},
    "core/module.py": {"all_gather": Caller("self.all_gather")},
    "strategies/ddp.py": {name: Caller(f"strategy.{name}") for name in ("reduce", "broadcast", "barrier")},
    "strategies/parallel.py": {"all_gather": Caller("strategy.all_gather")},
    "trainer/trainer.py": {"save_checkpoint": Caller("save_checkpoint"), "log_dir": Caller("trainer.log_dir")},
    "callbacks/model_checkpoint.py": {"*": Caller("ModelCheckpoint")},
    "callbacks/early_stopping.py": {"*": Caller("EarlyStopping")},
    "loops/training_epoch_loop.py": {"_broadcast_sigterm_tensor": Caller("the next training batch")},
    "nn/parallel/distributed.py": {"_sync_buffers": Caller("DDP"), "__init__": Caller("DDP")},
    "nn/modules/_functions.py": {"*": Caller("SyncBatchNorm")},
    "optim/zero_redundancy_optimizer.py": {"*": Caller("ZeroRedundancyOptimizer")},
}


def caller_of(code: CodeType) -> Caller | None:
    path = code.co_filename.replace(os.sep, "/")
    functions = next((functions for ending, functions in _CALLERS.items() if path.endswith(ending)), {})
    return functions.get(code.co_name) or functions.get("*")
