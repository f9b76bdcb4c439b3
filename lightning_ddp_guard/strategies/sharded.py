"""The guarded strategies for sharded models, for ``lightning.pytorch``."""

from lightning.pytorch.strategies import DeepSpeedStrategy, FSDPStrategy, ModelParallelStrategy

from lightning_ddp_guard.strategies.guarded import GuardedStrategy


class GuardedFSDP(GuardedStrategy, FSDPStrategy):
    """``FSDPStrategy`` with the guard. It takes all of its parent's arguments, and those of ``GuardedDDP``."""


class GuardedModelParallel(GuardedStrategy, ModelParallelStrategy):
    """``ModelParallelStrategy`` with the guard. It takes all of its parent's arguments, and those of ``GuardedDDP``."""


class GuardedDeepSpeed(GuardedStrategy, DeepSpeedStrategy):
    """``DeepSpeedStrategy`` with the guard. It takes all of its parent's arguments, and those of ``GuardedDDP``."""
