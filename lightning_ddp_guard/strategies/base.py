"""What the strategy's mixins share. They are mixins so that they fit any Lightning tree's DDP strategy, and Ray's."""

import contextlib
import os
from typing import TYPE_CHECKING

from lightning_ddp_guard._settings import Settings
from lightning_ddp_guard.records.incident import Incident

if TYPE_CHECKING:
    from lightning.pytorch.strategies import DDPStrategy as _Base
else:
    _Base = object


class StrategyMixin(_Base):
    _settings: Settings
    _enabled: bool  # false under DDP_GUARD_DISABLE: every override must then do what stock does
    _default_limit: float  # the user's `timeout` in seconds; `_timeout` itself is the later backstop

    def _constructed(self) -> None:
        """Called at the end of the constructor, if enabled. Overrides call ``super()``."""

    def _on_incident(self, incident: Incident) -> None:
        """Called for the job once, on the rank that wrote the report, off the main thread and under a deadline."""

    def _report_dir(self) -> str:
        """Where reports go. A strategy that is set up by hand may have no model, or a model with no Trainer."""
        root = os.getcwd()
        if self.lightning_module is not None:
            with contextlib.suppress(RuntimeError):
                root = self.lightning_module.trainer.default_root_dir
        return self._settings.report_dir or os.path.join(root, "ddp_guard")
