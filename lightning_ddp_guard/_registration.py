"""The name ``"guarded_ddp"`` in the strategy registry of each of Lightning's class trees."""

from types import ModuleType
from typing import Any

from lightning_ddp_guard.compat.lightning.trees import guarded_strategy, in_each_tree

NAME = "guarded_ddp"
DESCRIPTION = "DDP that stops a hang in seconds and names the rank at fault"


def register_when_imported() -> None:
    """This package imports no torch, so it waits for Lightning rather than importing it."""
    in_each_tree("strategies", _register)


def _register(strategies: ModuleType) -> None:
    def build(**arguments: Any) -> Any:
        return guarded_strategy("GuardedDDP", strategies.__name__.removesuffix(".strategies"))(**arguments)

    if NAME not in strategies.StrategyRegistry:
        strategies.StrategyRegistry.register(NAME, build, description=DESCRIPTION)
