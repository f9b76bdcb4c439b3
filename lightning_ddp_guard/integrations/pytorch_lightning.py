"""The guard for scripts that import ``pytorch_lightning``.

``from lightning_ddp_guard import GuardedDDP`` finds the class here by itself. Name it to derive from it in a file that
does not mention ``pytorch_lightning``, or for a type checker.
"""

from pytorch_lightning.strategies import DDPStrategy, DeepSpeedStrategy, FSDPStrategy, ModelParallelStrategy

from lightning_ddp_guard.callbacks import TrainSyncCheck, ValSyncCheck
from lightning_ddp_guard.strategies.guarded import GuardedStrategy

__all__ = ["GuardedDDP", "GuardedDeepSpeed", "GuardedFSDP", "GuardedModelParallel", "TrainSyncCheck", "ValSyncCheck"]


class GuardedDDP(GuardedStrategy, DDPStrategy):  # type: ignore[misc]
    """``lightning_ddp_guard.GuardedDDP`` on the ``DDPStrategy`` of ``pytorch_lightning``, with the same arguments."""


class GuardedFSDP(GuardedStrategy, FSDPStrategy):  # type: ignore[misc]
    """``lightning_ddp_guard.GuardedFSDP`` for ``pytorch_lightning``."""


class GuardedModelParallel(GuardedStrategy, ModelParallelStrategy):  # type: ignore[misc]
    """``lightning_ddp_guard.GuardedModelParallel`` for ``pytorch_lightning``."""


class GuardedDeepSpeed(GuardedStrategy, DeepSpeedStrategy):  # type: ignore[misc]
    """``lightning_ddp_guard.GuardedDeepSpeed`` for ``pytorch_lightning``."""
