"""Which hooks a module, a datamodule or a callback has of its own."""

from typing import TYPE_CHECKING

from lightning_ddp_guard.compat.lightning.trees import TREES

if TYPE_CHECKING:
    import lightning.pytorch as pl

_PLACES = ("callbacks.callback", "core.hooks", "core.module", "core.datamodule")
_BASES = frozenset(f"{tree}.{place}" for tree in TREES for place in _PLACES)


def overrides(owner: object, hook: str) -> bool:
    if type(owner).__name__ == "_SignalHandlerCallback":  # Lightning's: it takes every hook, only to look for signals
        return False
    classes = (cls for cls in type(owner).__mro__ if cls.__module__ not in _BASES)
    return any(hook in getattr(each, "__dict__", ()) for each in (owner, *classes))


def is_users(callback: object) -> bool:
    """Whether its class is neither Lightning's nor the guard's."""
    return not type(callback).__module__.startswith((*TREES, "lightning_ddp_guard"))


def restores_own_state(trainer: "pl.Trainer") -> bool:
    """Whether the script is handed a checkpoint, from which it may take its place in the data."""
    datamodule = trainer.datamodule  # type: ignore[attr-defined]
    return overrides(trainer.lightning_module, "on_load_checkpoint") or overrides(datamodule, "load_state_dict")
