"""Which hooks a module, a datamodule or a callback has of its own."""

from typing import TYPE_CHECKING

from lightning_ddp_guard.compat.lightning.trees import TREES

if TYPE_CHECKING:
    import lightning.pytorch as pl

_BASES = (".callbacks.callback", ".core.hooks", ".core.datamodule")


def overrides(owner: object, hook: str) -> bool:
    classes = (cls for cls in type(owner).__mro__ if not cls.__module__.endswith(_BASES))
    return any(hook in getattr(each, "__dict__", ()) for each in (owner, *classes))


def is_users(callback: object) -> bool:
    """Whether its class is neither Lightning's nor the guard's."""
    return not type(callback).__module__.startswith((*TREES, "lightning_ddp_guard"))


def restores_own_state(trainer: "pl.Trainer") -> bool:
    """Whether the script is handed a checkpoint, from which it may take its place in the data."""
    datamodule = trainer.datamodule  # type: ignore[attr-defined]
    return overrides(trainer.lightning_module, "on_load_checkpoint") or overrides(datamodule, "load_state_dict")
