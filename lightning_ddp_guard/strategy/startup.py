"""The strategy's part of the start-up checks."""

from lightning_ddp_guard.strategy.base import StrategyMixin


class StartupMixin(StrategyMixin):
    pass
