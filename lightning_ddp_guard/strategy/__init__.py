from lightning.pytorch.strategies import DDPStrategy

from lightning_ddp_guard._settings import Settings, disabled
from lightning_ddp_guard.strategy.base import StrategyMixin
from lightning_ddp_guard.strategy.offline import OfflineMixin
from lightning_ddp_guard.strategy.startup import StartupMixin


class GuardingMixin(StrategyMixin):
    pass


class GuardedDDP(GuardingMixin, OfflineMixin, StartupMixin, DDPStrategy):
    def __init__(
        self,
        *,
        stage_timeouts=None,
        warn_after=None,
        report_dir=None,
        rescue=None,
        offline=None,
        port_range=None,
        **kwargs,
    ):
        self._enabled = not disabled()
        self._settings = Settings.read(
            stage_timeouts=stage_timeouts,
            warn_after=warn_after,
            report_dir=report_dir,
            rescue=rescue,
            offline=offline,
            port_range=port_range,
        )
        super().__init__(**kwargs)
        self._default_limit = self._timeout.total_seconds()
        if self._enabled:
            self._constructed()
