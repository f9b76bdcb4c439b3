"""What DDP's reducer averages, in which order, and what it still waits for. It keeps all that in C++."""

import functools
import re
import weakref
from collections.abc import Sequence
from typing import Any

import torch
import torch.distributed as dist
from torch.nn.parallel import DistributedDataParallel

from lightning_ddp_guard._patching import Patches, Wrapper
from lightning_ddp_guard.compat.features import Feature

REDUCER = Feature(
    "parameters that get no gradient are not named", ("torch.distributed:Reducer._check_reducer_finalized",)
)
_OWN_CALLS = Feature(
    "DDP's collectives before a step are not compared",
    ("torch.distributed:_verify_params_across_processes", "torch.distributed:Reducer._rebuild_buckets"),
)

_AWAITED = re.compile(r"indices which did not receive grad for rank \d+:([ \d]*)")
_averaged: weakref.WeakKeyDictionary[Any, list[str]] = weakref.WeakKeyDictionary()


def wrap_own_calls(patches: Patches, *, check: Wrapper, order: Wrapper) -> None:
    """``check`` compares the ranks' parameters, and takes the group first. ``order`` may lay the buckets out anew."""
    if dist.is_initialized() and _OWN_CALLS.is_available(warn=dist.get_rank() == 0):
        patches.wrap(dist, "_verify_params_across_processes", check)
        patches.wrap(dist.Reducer, "_rebuild_buckets", order)


def note_wrapped(ddp: Any) -> None:
    """Call it before anything freezes or unfreezes a parameter of a model that DDP has just wrapped."""
    if ddp not in _averaged:
        _averaged[ddp] = list(_trainable(ddp))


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


class GradientOrder:
    """The order in which the first backward reaches the parameters.

    DDP lays its buckets out anew in that order, and the last bits of a sum over three ranks or more depend on the
    layout. A resumed run would take its first step in the old one, so the order is played to it with zero gradients.
    """

    def __init__(self, model: Any) -> None:
        self._model = model
        self._arrived: dict[str, None] = {}
        self._parameters = _trainable(model) if _rebuilds(model) else {}
        self._handles = [
            parameter.register_post_accumulate_grad_hook(functools.partial(self._note, name))
            for name, parameter in self._parameters.items()
        ]

    @property
    def names(self) -> list[str]:
        return list(self._arrived)

    def stop(self) -> None:
        while self._handles:
            self._handles.pop().remove()

    def replay(self, names: Sequence[str]) -> None:
        """Every rank must call it, before its first step. It makes DDP's collectives, and leaves no gradient."""
        if not names or sorted(names) != sorted(self._parameters):
            return
        self._model.reducer.prepare_for_backward([])
        for name in names:
            self._parameters[name].backward(torch.zeros_like(self._parameters[name]))
        for parameter in self._parameters.values():
            parameter.grad = None

    def _note(self, name: str, _: torch.Tensor) -> None:
        self._arrived[name] = None
        if len(self._arrived) == len(self._parameters):
            self.stop()


def _rebuilds(model: Any) -> bool:
    """A hook of the user's for the buckets may keep state, which zero gradients would change."""
    if not isinstance(model, DistributedDataParallel) or model.process_group.size() < 3:
        return False
    is_plain = not model.static_graph and not model.find_unused_parameters and not getattr(model, "_comm_hooks", True)
    is_sparse = any(getattr(module, "sparse", False) is True for module in model.modules())
    return is_plain and not is_sparse and not model.gradient_as_bucket_view


def _trainable(ddp: Any) -> dict[str, Any]:
    """By name, in the reducer's own order."""
    named = ddp.module.named_parameters()
    return {name: each for name, each in named if each.requires_grad and name not in ddp.parameters_to_ignore}
