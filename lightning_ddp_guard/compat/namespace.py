"""``lightning.pytorch`` and ``pytorch_lightning`` are separate class trees: find the one an object belongs to."""

from importlib import import_module
from types import ModuleType


def lightning_module(member: object, path: str) -> ModuleType:
    """Import ``path``, such as ``"loops.fetchers"``, from the tree of a Trainer, strategy or callback."""
    standalone = any(base.__module__.startswith("pytorch_lightning.") for base in type(member).__mro__)
    return import_module(f"{'pytorch_lightning' if standalone else 'lightning.pytorch'}.{path}")
