"""``lightning.pytorch`` and ``pytorch_lightning`` are separate class trees, and each rejects the other's classes."""

import sys
import traceback
from collections.abc import Callable, Iterable
from importlib import import_module
from importlib.util import find_spec
from types import FrameType, ModuleType
from typing import Any

from lightning_ddp_guard._imports import ImportWatch

UNIFIED, STANDALONE = TREES = ("lightning.pytorch", "pytorch_lightning")

_BY_PACKAGE = {"lightning": UNIFIED, "pytorch_lightning": STANDALONE}


def tree_of(member: object) -> str:
    """The tree of a Trainer or a strategy."""
    return STANDALONE if STANDALONE in _trees_named(base.__module__ for base in type(member).__mro__) else UNIFIED


def lightning_module(member: object, path: str) -> ModuleType:
    """Import ``path``, such as ``"loops.fetchers"``, from the tree of a Trainer or a strategy."""
    return import_module(f"{tree_of(member)}.{path}")


def in_each_tree(path: str, action: Callable[[ModuleType], None]) -> None:
    """Call ``action`` with each tree's module ``path``, now or whenever somebody else imports it."""
    watch, names = ImportWatch(), [f"{tree}.{path}" for tree in TREES]
    for name in names:
        watch.after(name, action)
    if not all(name in sys.modules for name in names):
        sys.meta_path.insert(0, watch)


def likely_tree(caller: FrameType) -> str:
    """The tree that the nearest caller to show a preference uses; else the one that is loaded, or installed."""
    installed = [tree for package, tree in _BY_PACKAGE.items() if _is_installed(package)]
    for frame, _ in traceback.walk_stack(caller):
        # A file's code names its imports before they have run, and sorted imports put ours above pytorch_lightning.
        for names in ([str(frame.f_globals.get("__name__"))], frame.f_code.co_names, _origins(frame.f_globals)):
            if len(trees := _trees_named(names).intersection(installed)) == 1:
                return trees.pop()
    return next((tree for tree in installed if tree in sys.modules), installed[0] if installed else UNIFIED)


def tree_checking_strategy(caller: FrameType) -> str | None:
    """The tree whose Trainer is, in ``caller``, about to check the class of the strategy that it was given."""
    tree = str(caller.f_globals.get("__name__")).removesuffix(".trainer.connectors.accelerator_connector")
    return tree if tree in TREES else None


def move_strategy(strategy: Any, twin: type) -> None:
    """Make an unused DDP strategy one of the other tree. Of its tree's objects the constructor has made only one."""
    strategy.__class__ = twin
    strategy._forward_redirection = lightning_module(strategy, "strategies").DDPStrategy()._forward_redirection


def _trees_named(modules: Iterable[str]) -> set[str]:
    return {tree for module in modules if (tree := _BY_PACKAGE.get(str(module).partition(".")[0]))}


def _origins(variables: dict[str, Any]) -> Iterable[str]:
    """Where modules and classes come from. It asks no value for its class, which would wake a lazy proxy."""
    for value in list(variables.values()):
        if type(value) is ModuleType:
            yield vars(value).get("__name__", "")
        elif issubclass(type(value), type):
            yield from (getattr(base, "__module__", "") for base in value.__mro__)


def _is_installed(package: str) -> bool:
    """A folder of the user's that happens to be called ``lightning`` does not count."""
    if package in sys.modules:
        return _BY_PACKAGE[package] in sys.modules
    spec = find_spec(package)
    return spec is not None and spec.origin is not None and spec.submodule_search_locations is not None
