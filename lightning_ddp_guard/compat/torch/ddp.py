"""How a rank with no loss takes part in a DDP step: the same collectives in the same order, and zero gradients."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.nn.parallel import DistributedDataParallel

from lightning_ddp_guard.compat.features import names_in

_DDP = "torch.nn.parallel:DistributedDataParallel"
NAMES = (
    *names_in(_DDP, "_pre_forward", "_post_forward", "_assign_modules_buffers", "_sync_module_buffers"),
    "torch.distributed:Reducer.prepare_for_backward",
    "torch.autograd:Variable._execution_engine.queue_callback",
)


def forward_without_batch(model: DistributedDataParallel) -> None:
    """All of DDP's forward but the module's: it may broadcast the buffers, and the order of the gradient buckets."""
    model._pre_forward(None)
    model._post_forward(None)


def zero_loss(model: DistributedDataParallel, device: torch.device) -> Tensor:
    """A loss whose backward adds nothing to any gradient. Call it after a forward, whose own loss it replaces."""
    parameters = [parameter for parameter in model.parameters() if parameter.requires_grad]
    loss: Tensor = _Zero.apply(device, model.find_unused_parameters, *parameters)  # type: ignore[no-untyped-call]
    if model.find_unused_parameters and model.require_backward_grad_sync:
        model.reducer.prepare_for_backward([loss])
    return loss


class _Zero(torch.autograd.Function):
    """A zero that depends on all parameters. Unlike ``0 * parameter.sum()``, it is no NaN if one is infinite."""

    @staticmethod
    def forward(context: Any, device: torch.device, finds_unused: bool, *parameters: Tensor) -> Tensor:
        context.finds_unused, context.parameters = finds_unused, parameters
        return torch.zeros((), device=device)

    @staticmethod
    def backward(context: Any, *_: Tensor) -> tuple[Tensor | None, ...]:
        def gradient(parameter: Tensor) -> Tensor | None:
            # A parameter that no rank has used must keep no gradient, or weight decay would move it. But a hook of
            # the user's expects a tensor.
            if context.finds_unused and not getattr(parameter, "_backward_hooks", None):
                return None
            return torch.zeros_like(parameter)

        return None, None, *map(gradient, context.parameters)


def take_buffers_from(model: Any, rank: int) -> None:
    """A collective. Its next forward would give every rank those of rank 0."""
    if getattr(model, "forward_sync_buffers", model.broadcast_buffers):
        model._assign_modules_buffers()
        if model.modules_buffers:
            with torch.no_grad():
                model._sync_module_buffers(rank)


def bypasses_reducer(model: DistributedDataParallel) -> bool:
    """Whether some gradients are averaged by other means than DDP's buckets."""
    return bool(getattr(model, "_use_python_reducer", False) or getattr(model, "_delay_all_reduce_params", None))


def after_own_backward(callback: Callable[[], None]) -> None:
    """Call it as a backward begins. ``callback`` runs when that has ended, and before DDP waits for the other ranks."""
    torch.autograd.Variable._execution_engine.queue_callback(callback)
