"""What DDP's reducer averages, and what it still waits for. It keeps both in C++, and shows little of them."""

import re
import weakref
from typing import Any

from lightning_ddp_guard.compat.features import Feature

REDUCER = Feature(
    "parameters that get no gradient are not named", ("torch.distributed:Reducer._check_reducer_finalized",)
)

_AWAITED = re.compile(r"indices which did not receive grad for rank \d+:([ \d]*)")
_averaged: weakref.WeakKeyDictionary[Any, list[str]] = weakref.WeakKeyDictionary()


def note_wrapped(ddp: Any) -> None:
    """Call it before anything freezes or unfreezes a parameter of a model that DDP has just wrapped."""
    if ddp not in _averaged:
        _averaged[ddp] = _trainable(ddp)


def unfrozen_since(ddp: Any) -> list[str]:
    """The trainable parameters whose gradients DDP does not average. Empty if the wrapping was not noted."""
    if ddp not in _averaged:
        return []
    averaged = set(_averaged[ddp])
    return [name for name in _trainable(ddp) if name not in averaged]


def awaited_parameters(ddp: Any) -> list[str]:
    """After a backward: those that have got no gradient, if DDP cannot finish without them. It reads no device."""
    try:
        ddp.reducer._check_reducer_finalized()
    except RuntimeError as error:
        names, found = _averaged.get(ddp, []), _AWAITED.search(str(error))
        indices = map(int, found[1].split() if found else ())
        return [names[index] for index in indices if index < len(names)]
    return []


def _trainable(ddp: Any) -> list[str]:
    """In the reducer's own order."""
    named = ddp.module.named_parameters()
    return [name for name, parameter in named if parameter.requires_grad and name not in ddp.parameters_to_ignore]
