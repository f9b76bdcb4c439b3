"""Makes ``Trainer(strategy="guarded_ddp")`` work after ``import lightning_ddp_guard``, in either import order."""

import sys
from importlib import import_module
from types import ModuleType
from typing import Any

from lightning_ddp_guard._imports import ImportWatch

NAME = "guarded_ddp"
DESCRIPTION = "DDP that stops a hang in seconds and names the rank at fault"

# Lightning's registry, and the module whose strategy belongs in it.
_HOMES = {"lightning.pytorch.strategies": "lightning_ddp_guard.strategy"}


def register_when_imported() -> None:
    """This package imports no torch, so it waits for Lightning rather than importing it."""
    watch = ImportWatch()
    for registry in _HOMES:
        watch.after(registry, _register)
    if not all(registry in sys.modules for registry in _HOMES):
        sys.meta_path.insert(0, watch)


def _register(strategies: ModuleType) -> None:
    def build(**arguments: Any) -> Any:
        return import_module(_HOMES[strategies.__name__]).GuardedDDP(**arguments)

    if NAME not in strategies.StrategyRegistry:
        strategies.StrategyRegistry.register(NAME, build, description=DESCRIPTION)
