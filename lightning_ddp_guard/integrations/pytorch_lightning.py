"""The guard for scripts that import ``pytorch_lightning``.

``from lightning_ddp_guard import GuardedDDP`` finds this class by itself. Name it here to derive from it in a file that
does not mention ``pytorch_lightning``, or for a type checker.
"""

from pytorch_lightning.strategies import DDPStrategy

from lightning_ddp_guard.callbacks import ValSyncCheck
from lightning_ddp_guard.strategies.guarded import GuardedStrategy

__all__ = ["GuardedDDP", "ValSyncCheck"]


class GuardedDDP(GuardedStrategy, DDPStrategy):  # type: ignore[misc]
    """``lightning_ddp_guard.GuardedDDP`` on the ``DDPStrategy`` of ``pytorch_lightning``, with the same arguments."""
