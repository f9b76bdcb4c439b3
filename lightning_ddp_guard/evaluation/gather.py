"""``gather_all``: a gather that does not need the ranks to hold equally much."""

import dataclasses
import functools
import itertools
import operator
from collections.abc import Callable, Mapping, Sequence
from copy import copy
from typing import Any

import numpy as np
import torch
from torch import Tensor

from lightning_ddp_guard.evaluation.shares import NotARepeat, Parts, Shares
from lightning_ddp_guard.syncing.exchange import Arrivals, exchange, interleaved, world_size


def gather_all(data: Any, interleave: bool = False) -> Any:
    """Join what each rank holds, and return the whole on every rank. Every rank must call it.

    Tensors and arrays are joined along dim 0 and lists end to end, whatever their lengths. Dicts, tuples and
    dataclasses are joined field by field. Any other value gives a list with one item per rank. A rank that has nothing
    passes ``None`` or something empty. Parts of different dtypes get one that holds all their values. No gradient
    flows through the result. On one process it joins that one part.

    After an evaluation under ``ValSyncCheck``, it leaves out the sampler's repeats from parts that have one row for
    each of the rank's samples, joined or batch by batch. It also leaves out the equal parts of ranks that share data.

    Args:
        data: This rank's part.
        interleave: Take one sample from each rank in turn, which restores the dataset's order for data that an
            unshuffled ``DistributedSampler`` split. The default is rank 0's samples, then rank 1's, and so on.

    Raises:
        ValueError: On every rank, if the parts differ in more than their length, or no dtype holds them all.

    """
    if world_size() == 1:
        return join([data], interleave)
    # The parts are joined on the CPU, so that a device holds the result and nothing beside it.
    arrivals: Arrivals = {}
    joined = _join_once_each(exchange("gather_all", data, arrivals), interleave, arrivals)
    # Those that are still alive are in the result as they came, as the items of a list are.
    left = [(alive(), device) for alive, device in arrivals.values()]
    arrivals.clear()  # a tensor cannot be swapped while a weak reference points to it
    for tensor, device in left:
        if tensor is not None:
            torch.utils.swap_tensors(tensor, tensor.to(device))
    return joined


def _join_once_each(parts: Sequence[Any], interleave: bool, arrivals: Arrivals) -> Any:
    """The fields of a part must stay in step, so the repeats go from all that have them or from none."""
    shares = Shares.current
    shares.gathers += 1
    parts = shares.without_copies(parts)
    try:
        return join(parts, interleave, arrivals=arrivals, trim=shares.without_repeats if shares.layouts else dict)
    except NotARepeat:
        shares.has_kept = True
    return join(parts, interleave, arrivals=arrivals)


def join(
    parts: Sequence[Any],
    interleave: bool = False,
    path: str = "data",
    arrivals: Arrivals | None = None,
    trim: Callable[[Parts], Parts] = dict,
) -> Any:
    """Join one part per rank. Tensors, arrays and lists hold samples; dicts, tuples and dataclasses hold fields."""
    held = {rank: part for rank, part in enumerate(parts) if not _is_nothing(part)}
    if not held:
        known = [part for part in parts if part is not None]
        return max(known, key=lambda part: getattr(part, "ndim", 0), default=None)
    first = next(iter(held.values()))
    _require_alike(held, path)
    if isinstance(first, Tensor | np.ndarray):
        array = _join_arrays(_in_one_dtype(trim(held), path), interleave)
        homes = [arrivals[id(part)][1] for part in held.values() if arrivals and id(part) in arrivals]
        return array.to(homes[0]) if homes else array

    def field(read: Callable[[Any, Any], Any], key: object, name: str) -> Any:
        fields = {rank: read(part, key) for rank, part in held.items()}
        return join([fields.get(rank) for rank in range(len(parts))], interleave, path + name, arrivals, trim)

    if isinstance(first, Mapping):
        keys = dict.fromkeys(itertools.chain(*held.values()))
        return {key: field(lambda part, key: part.get(key), key, f"[{key!r}]") for key in keys}
    if isinstance(first, tuple):
        fields = [field(operator.getitem, n, f"[{n}]") for n in range(len(first))]
        return type(first)(*fields) if hasattr(first, "_fields") else tuple(fields)
    if dataclasses.is_dataclass(first):
        joined = copy(first)
        for each in dataclasses.fields(first):
            object.__setattr__(joined, each.name, field(getattr, each.name, f".{each.name}"))  # it may be frozen
        return joined
    lists = [part if isinstance(part, list) else [part] for part in trim(held).values()]
    return interleaved(lists) if interleave else list(itertools.chain(*lists))


def _is_nothing(part: Any) -> bool:
    if isinstance(part, Tensor | np.ndarray):
        return part.ndim > 0 and len(part) == 0
    return part is None or (isinstance(part, list | tuple | Mapping) and not part)


def _form(part: Any) -> str:
    """What two ranks must have in common for their parts to be joined."""
    if isinstance(part, Tensor):
        return f"a tensor with rows of shape {tuple(part.shape[1:])}"
    if isinstance(part, np.ndarray):
        return f"an array with rows of shape {part.shape[1:]}"
    if isinstance(part, tuple):
        return f"a tuple of {len(part)}"
    if isinstance(part, Mapping):
        return "a dict"
    if dataclasses.is_dataclass(part):
        return f"a {type(part).__name__}"
    return "a list or a single value"


def _require_alike(held: Mapping[int, Any], path: str) -> None:
    (first, form), *others = ((rank, _form(part)) for rank, part in held.items())
    for rank, other in others:
        if other != form:
            raise ValueError(
                f"gather_all cannot join {path}: rank {first} has {form}, but rank {rank} has {other}. "
                "Only the length may differ between ranks. Put samples of different shapes in a list."
            )


def _in_one_dtype(held: Mapping[int, Any], path: str) -> list[Any]:
    """The parts, in a dtype that changes no value. By itself ``cat`` would round large integers to join floats."""
    parts = list(held.values())
    dtypes = {part.dtype: rank for rank, part in reversed([*held.items()])}  # each with the first rank that has it
    if len(dtypes) == 1:
        return parts
    for dtype in _common_dtypes(list(dtypes)):
        if all(_holds(dtype, part) for part in parts):
            return [_cast(part, dtype) for part in parts]
    listed = " and ".join(f"{dtype} on rank {dtypes[dtype]}" for dtype in sorted(dtypes, key=dtypes.__getitem__))
    raise ValueError(
        f"gather_all cannot join {path}: it is {listed}, and no dtype holds all the values. "
        "Give it the same dtype on every rank."
    )


def _common_dtypes(dtypes: list[Any]) -> list[Any]:
    """Those to try, the narrowest first."""
    if isinstance(dtypes[0], torch.dtype):
        promoted = functools.reduce(torch.promote_types, dtypes)
        return [promoted, torch.promote_types(promoted, torch.float64)]
    is_text = {dtype.kind in "SU" for dtype in dtypes if dtype.kind != "O"}
    return [np.result_type(*dtypes)] if len(is_text) < 2 else []  # NumPy would turn the numbers into text


def _holds(dtype: Any, part: Any) -> bool:
    """Whether the values come back unchanged from ``dtype``. Promotion can round only whole numbers."""
    if isinstance(part, Tensor):
        is_whole = not (part.is_floating_point() or part.is_complex())
    else:
        is_whole = part.dtype.kind in "iu"
    return not is_whole or _cast(part, dtype).tolist() == part.tolist()


def _cast(part: Any, dtype: Any) -> Any:
    return part.to(dtype) if isinstance(part, Tensor) else part.astype(dtype)


def _join_arrays(parts: list[Any], interleave: bool) -> Any:
    parts = [part if part.ndim else part[None] for part in parts]
    if isinstance(parts[0], Tensor):
        joined: Any = torch.cat([part.detach().to(parts[0].device) for part in parts])
    else:
        joined = np.concatenate(parts)
    if not interleave:
        return joined
    return joined[np.concatenate([np.arange(len(part)) for part in parts]).argsort(kind="stable")]
