"""All that it takes to serve both of Lightning's class trees with one import line.

``lightning.pytorch`` and ``pytorch_lightning`` are the same code under two names, but their classes are unrelated, and
each Trainer rejects a strategy or a callback of the other tree. So:

- **Each guarded strategy exists twice,** once in each tree. ``from lightning_ddp_guard import GuardedDDP`` gives the
  one that the importing code appears to use (``likely_tree``), and imports no other tree.
- **A wrong guess is put right.** A Trainer's first act on a strategy is ``strategy != "auto"``, just before it checks
  the class. ``EitherTree.__ne__`` takes that for the first sure sign of the tree, and swaps ``__class__`` for the twin.
- **A callback exists once.** Lightning's ``Callback`` holds only empty hooks, so one class can derive from that of
  every tree that the program imports (``in_each_tree``).
"""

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
FABRICS = {UNIFIED: "lightning.fabric", STANDALONE: "lightning_fabric"}
GUARDED = {f"{kind}Strategy": f"Guarded{kind}" for kind in ("DDP", "FSDP", "ModelParallel", "DeepSpeed")}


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
    loaded = [tree for tree in installed if tree in sys.modules]
    return (*loaded, *installed, UNIFIED)[0]


def guarded_strategy(name: str, tree: str) -> Any:
    """The guarded strategy of that name in ``tree``."""
    return getattr(import_module(_home(name, tree)), name)


def _home(name: str, tree: str) -> str:
    if tree == STANDALONE:
        return "lightning_ddp_guard.integrations.pytorch_lightning"
    return f"lightning_ddp_guard.strategies.{'ddp' if name == 'GuardedDDP' else 'sharded'}"


def stock_class_of(cls: type) -> type:
    """The nearest of Lightning's own classes that ``cls`` is or derives from."""
    return next(base for base in cls.__mro__ if _trees_named([base.__module__]))


class EitherTree:
    """A base of the guarded strategies, which moves an unused one to the tree of the Trainer that it is given to."""

    def __ne__(self, other: object) -> bool:
        caller = str(sys._getframe(1).f_globals.get("__name__"))
        tree = caller.removesuffix(".trainer.connectors.accelerator_connector")
        if tree in TREES and tree != tree_of(self):
            _move(self, tree)
        return super().__ne__(other)


def _move(strategy: Any, tree: str) -> None:
    cls, home = type(strategy), tree_of(strategy)
    if cls.__module__ != _home(cls.__name__, home):
        raise TypeError(
            f"{cls.__name__} derives from the {stock_class_of(cls).__name__} of {home}, but this Trainer is from "
            f"{tree}. Import {tree}, and not {home}, in the file that defines {cls.__name__}."
        )
    strategy.__class__ = twin = guarded_strategy(cls.__name__, tree)
    # Of its tree's objects the constructor has made only this one.
    if hasattr(strategy, "_forward_redirection"):
        strategy._forward_redirection = stock_class_of(twin)()._forward_redirection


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
