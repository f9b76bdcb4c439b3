"""Stop distributed hangs in seconds, name the rank at fault, and make validation and training exact.

The names exported here are the whole public API; every submodule but ``integrations`` is private. They are imported
on first use, so that the command line and ``go_offline`` start without torch.
"""

import sys
from importlib import import_module
from typing import TYPE_CHECKING, Any

from lightning_ddp_guard import _registration
from lightning_ddp_guard.compat.lightning import trees as _trees

if TYPE_CHECKING:
    from lightning_ddp_guard._errors import GuardError, GuardWarning
    from lightning_ddp_guard.callbacks import TrainSyncCheck, ValSyncCheck
    from lightning_ddp_guard.evaluation.gather import gather_all
    from lightning_ddp_guard.monitor.stages import idle, stage
    from lightning_ddp_guard.offline import go_offline
    from lightning_ddp_guard.standalone import guard
    from lightning_ddp_guard.strategies.ddp import GuardedDDP
    from lightning_ddp_guard.strategies.sharded import GuardedDeepSpeed, GuardedFSDP, GuardedModelParallel

__all__ = [
    "GuardError",
    "GuardWarning",
    "GuardedDDP",
    "GuardedDeepSpeed",
    "GuardedFSDP",
    "GuardedModelParallel",
    "TrainSyncCheck",
    "ValSyncCheck",
    "gather_all",
    "go_offline",
    "guard",
    "idle",
    "stage",
]

_HOMES = {
    "GuardError": "_errors",
    "GuardWarning": "_errors",
    "TrainSyncCheck": "callbacks",
    "ValSyncCheck": "callbacks",
    "gather_all": "evaluation.gather",
    "go_offline": "offline",
    "guard": "standalone",
    "idle": "monitor.stages",
    "stage": "monitor.stages",
}


def __getattr__(name: str) -> Any:
    if name in _trees.GUARDED.values():
        return _trees.guarded_strategy(name, _trees.likely_tree(sys._getframe(1)))
    if name not in _HOMES:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(import_module(f"{__name__}.{_HOMES[name]}"), name)


def __dir__() -> list[str]:
    return list(__all__)


_registration.register_when_imported()
