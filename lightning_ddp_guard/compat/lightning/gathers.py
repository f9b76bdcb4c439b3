"""Lets the callbacks see what ``LightningModule.all_gather`` is given, and what it returns."""

import dataclasses
import functools
from collections.abc import Callable, Iterator, Mapping
from typing import TYPE_CHECKING, Any

import torch

from lightning_ddp_guard._errors import tolerating
from lightning_ddp_guard._patching import Patches
from lightning_ddp_guard.compat.lightning.trees import lightning_module
from lightning_ddp_guard.compat.torch.execution import uncompiled

if TYPE_CHECKING:
    import lightning.pytorch as pl


def on_all_gather(patches: Patches, trainer: "pl.Trainer", observe: Callable[[Any, Any], None]) -> None:
    """Call ``observe(data, result)`` after each call. The patch is a plain function, which torch.compile can trace."""
    base = lightning_module(trainer, "core.module").LightningModule
    stock, own = base.all_gather, id(trainer.lightning_module)

    @uncompiled
    def tell(module: object, data: Any, result: Any) -> None:
        with tolerating(Exception, when="looking at the data of all_gather"):
            if id(module) == own:
                observe(data, result)

    @functools.wraps(stock)
    def all_gather(module: object, data: Any, *args: Any, **kwargs: Any) -> Any:
        result = stock(module, data, *args, **kwargs)
        if not torch.compiler.is_compiling():
            tell(module, data, result)
        return result

    patches.set(base, "all_gather", all_gather)


def leaves(data: Any, field: tuple[Any, ...] = ()) -> Iterator[tuple[tuple[Any, ...], Any]]:
    """What it takes one by one, each with its field. Like items of a sequence are samples, and share one."""
    if dataclasses.is_dataclass(type(data)):
        data = {each.name: getattr(data, each.name) for each in dataclasses.fields(data)}
    if isinstance(data, Mapping):
        for key, part in data.items():
            yield from leaves(part, (*field, key))
    elif isinstance(data, list | tuple):
        are_alike = len(set(map(type, data))) == 1
        for number, part in enumerate(data):
            yield from leaves(part, field if are_alike else (*field, number))
    else:
        yield field, data
