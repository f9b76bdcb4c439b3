"""The check, as a guarded call starts, that the installed libraries have the private names that a feature leans on."""

import dis
import functools
import inspect
import pkgutil
from typing import Any

from msgspec import Struct

from lightning_ddp_guard._errors import warn_user
from lightning_ddp_guard.compat.lightning.trees import FABRICS, tree_of


class Feature(Struct, frozen=True):
    """Something that the guard does, and the upstream names without which it is turned off.

    A name is ``"module:attribute.path"``, where ``{tree}`` stands for ``lightning.pytorch`` or ``pytorch_lightning``
    and ``{fabric}`` for its Fabric, or
    ``"Trainer.attribute.path"`` for what hangs on the Trainer, or on another object that is given. A path that ends
    at an attribute of a class may also name one that only its instances have.
    """

    without: str  # completes "…, so": what the user loses
    names: tuple[str, ...]

    def is_available(self, trainer: object = None, *, warn: bool = True) -> bool:
        """Whether every name is there. If not, and if ``warn``, the user is told which are missing."""
        missing = [name for name in self.names if not exists(name, trainer)]
        if missing and warn:
            shown = ", ".join(name.rpartition(":")[2] for name in missing)
            remedy = "Use versions that this release of lightning-ddp-guard supports."
            warn_user(f"ddp-guard: an installed library lacks {shown}, so {self.without}. {remedy}")
        return not missing


def names_in(owner: str, *attributes: str) -> tuple[str, ...]:
    """The names of several attributes of one owner, for a ``Feature``."""
    return tuple(f"{owner}.{attribute}" for attribute in attributes)


def owner_of(name: str, trainer: object) -> tuple[Any, str]:
    """The object that has the name's last part, and that part. Raises ImportError or AttributeError."""
    module, _, path = name.rpartition(":")
    tree = tree_of(trainer)
    owner = pkgutil.resolve_name(module.format(tree=tree, fabric=FABRICS[tree])) if module else trainer
    *parents, last = path.split(".")[0 if module else 1 :]
    return functools.reduce(getattr, parents, owner), last


def exists(name: str, trainer: object) -> bool:
    try:
        owner, last = owner_of(name, trainer)
    except (ImportError, AttributeError):
        return False
    # The type first, so that no property is evaluated.
    return hasattr(type(owner), last) or hasattr(owner, last) or (isinstance(owner, type) and _assigns(owner, last))


@functools.cache
def _assigns(cls: type, attribute: str) -> bool:
    """Whether a method of the class assigns the attribute. At the start there is no instance to ask."""
    methods = [inspect.unwrap(method) for method in vars(cls).values() if inspect.isfunction(method)]
    steps = (step for method in methods if attribute in method.__code__.co_names for step in dis.Bytecode(method))
    return any(step.opname == "STORE_ATTR" and step.argval == attribute for step in steps)
