"""Join the ranks' shares of some output into one."""

import dataclasses
import itertools
from collections.abc import Mapping, Sequence
from copy import copy
from typing import Any, TypeVar

import numpy as np
import torch
from torch import Tensor

T = TypeVar("T")


def deal_back(parts: Sequence[Sequence[T]]) -> list[T]:
    """The first item of each part, then the second of each, and so on: the reverse of dealing cards."""
    return [part[n] for n in range(max(map(len, parts), default=0)) for part in parts if n < len(part)]


def join(parts: Sequence[Any], interleave: bool = False, path: str = "data") -> Any:
    """Join one part per rank. Tensors, arrays and lists hold samples; dicts, tuples and dataclasses hold fields."""
    held = {rank: part for rank, part in enumerate(parts) if not _is_nothing(part)}
    if not held:
        known = [part for part in parts if part is not None]
        return max(known, key=lambda part: getattr(part, "ndim", 0), default=None)
    first = next(iter(held.values()))
    _require_alike(held, path)
    if isinstance(first, Tensor | np.ndarray):
        return _join_arrays(list(held.values()), interleave)

    def field(read: Any, name: str) -> Any:
        return join([read(held[rank]) if rank in held else None for rank in range(len(parts))], interleave, path + name)

    if isinstance(first, Mapping):
        keys = dict.fromkeys(itertools.chain(*held.values()))
        return {key: field(lambda part, key=key: part.get(key), f"[{key!r}]") for key in keys}
    if isinstance(first, tuple):
        fields = [field(lambda part, n=n: part[n], f"[{n}]") for n in range(len(first))]
        return type(first)(*fields) if hasattr(first, "_fields") else tuple(fields)
    if dataclasses.is_dataclass(first):
        joined = copy(first)
        for name in (each.name for each in dataclasses.fields(first)):
            object.__setattr__(joined, name, field(lambda part, name=name: getattr(part, name), f".{name}"))
        return joined
    lists = [part if isinstance(part, list) else [part] for part in held.values()]
    return deal_back(lists) if interleave else list(itertools.chain(*lists))


def _is_nothing(part: Any) -> bool:
    if isinstance(part, Tensor | np.ndarray):
        return part.ndim > 0 and len(part) == 0
    return part is None or (isinstance(part, list | tuple | Mapping) and not part)


def _form(part: Any) -> str:
    """What two ranks must have in common for their parts to be joined."""
    if isinstance(part, Tensor | np.ndarray):
        return f"{'a tensor' if isinstance(part, Tensor) else 'an array'} with rows of shape {tuple(part.shape[1:])}"
    if isinstance(part, tuple):
        return f"a tuple of {len(part)}"
    if isinstance(part, Mapping):
        return "a dict"
    return f"a {type(part).__name__}" if dataclasses.is_dataclass(part) else "a list or a single value"


def _require_alike(held: Mapping[int, Any], path: str) -> None:
    (first, form), *others = ((rank, _form(part)) for rank, part in held.items())
    for rank, other in others:
        if other != form:
            raise ValueError(
                f"gather_all cannot join {path}: rank {first} has {form}, but rank {rank} has {other}. "
                "Only the length may differ between ranks. Put samples of different shapes in a list."
            )


def _join_arrays(parts: list[Any], interleave: bool) -> Any:
    parts = [part if part.ndim else part[None] for part in parts]
    if isinstance(parts[0], Tensor):
        joined: Any = torch.cat([part.detach().to(parts[0].device) for part in parts])
    else:
        joined = np.concatenate(parts)
    if not interleave:
        return joined
    return joined[np.concatenate([np.arange(len(part)) for part in parts]).argsort(kind="stable")]
