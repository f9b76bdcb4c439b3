"""The layout of DDP's buckets, on which the last bits of a sum over three ranks or more depend.

DDP lays its buckets out anew after the first step, in the order in which the gradients came. A resumed run would take
its first step in the old layout. So the order is noted, and played to the new DDP with zero gradients.
"""

import functools
from collections.abc import Sequence
from typing import Any

import torch
from torch.nn.parallel import DistributedDataParallel


class GradientOrder:
    """Listens to the first backward that reaches each parameter."""

    def __init__(self, model: Any) -> None:
        self._model = model
        self._arrived: dict[str, None] = {}
        self._parameters = _parameters(model) if _rebuilds(model) else {}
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


def _parameters(model: Any) -> dict[str, Any]:
    named = model.module.named_parameters()
    return {name: each for name, each in named if each.requires_grad and name not in model.parameters_to_ignore}
