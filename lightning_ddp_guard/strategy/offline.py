"""The strategy's part of offline mode."""

from lightning_ddp_guard.strategy.base import StrategyMixin


class OfflineMixin(StrategyMixin):
    pass
