"""Which ``GuardedDDP`` serves which Lightning tree, and the name ``"guarded_ddp"`` in each tree's registry."""

from importlib import import_module
from types import ModuleType
from typing import Any

from lightning_ddp_guard.compat.lightning.trees import STANDALONE, UNIFIED, in_each_tree

NAME = "guarded_ddp"
DESCRIPTION = "DDP that stops a hang in seconds and names the rank at fault"

_HOMES = {UNIFIED: "strategies.lightning_pytorch", STANDALONE: "integrations.pytorch_lightning"}


def strategy_class(tree: str) -> Any:
    return import_module(f"lightning_ddp_guard.{_HOMES[tree]}").GuardedDDP


def register_when_imported() -> None:
    """This package imports no torch, so it waits for Lightning rather than importing it."""
    in_each_tree("strategies", _register)


def _register(strategies: ModuleType) -> None:
    def build(**arguments: Any) -> Any:
        return strategy_class(strategies.__name__.removesuffix(".strategies"))(**arguments)

    if NAME not in strategies.StrategyRegistry:
        strategies.StrategyRegistry.register(NAME, build, description=DESCRIPTION)
