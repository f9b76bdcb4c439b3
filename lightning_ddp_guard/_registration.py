"""A guarded twin of each of Lightning's strategy names, such as ``"guarded_ddp"``, in each tree's registry."""

import functools
from types import ModuleType
from typing import Any

from lightning_ddp_guard.compat.lightning.trees import GUARDED, guarded_strategy, in_each_tree

DESCRIPTION = "Stops a hang in seconds and names the rank at fault"


def register_when_imported() -> None:
    """This package imports no torch, so it waits for Lightning rather than importing it."""
    in_each_tree("strategies", _register)


def _register(strategies: ModuleType) -> None:
    tree, registry = strategies.__name__.removesuffix(".strategies"), strategies.StrategyRegistry
    twins: dict[str, tuple[str, dict[str, Any]]] = {"model_parallel": ("GuardedModelParallel", {})}  # it has no name
    for name, entry in registry.items():
        if guarded := GUARDED.get(getattr(entry["strategy"], "__name__", "")):
            twins[name] = guarded, entry["init_params"]
    for name, (guarded, arguments) in twins.items():
        if f"guarded_{name}" not in registry:
            build = functools.partial(_build, guarded, tree)
            registry.register(f"guarded_{name}", build, description=DESCRIPTION, **arguments)


def _build(guarded: str, tree: str, **arguments: Any) -> Any:
    return guarded_strategy(guarded, tree)(**arguments)
