"""The Lightning callbacks. Each checks its options, hooks into a Trainer call, and leaves the work to a layer below."""

from lightning_ddp_guard.callbacks.train_sync_check import TrainSyncCheck
from lightning_ddp_guard.callbacks.val_sync_check import ValSyncCheck

__all__ = ["TrainSyncCheck", "ValSyncCheck"]
