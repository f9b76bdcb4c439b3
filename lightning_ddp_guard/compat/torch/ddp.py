"""How a rank with no loss takes part in a DDP step: the same collectives in the same order, and zero gradients."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.nn.parallel import DistributedDataParallel

from lightning_ddp_guard.compat.features import names_in

_DDP = "torch.nn.parallel:DistributedDataParallel"
NAMES = (
    *names_in(_DDP, "_pre_forward", "_post_forward", "_assign_modules_buffers", "_distributed_broadcast_coalesced"),
    "torch.distributed:Reducer.prepare_for_backward",
    "torch.autograd:Variable._execution_engine.queue_callback",
)


def start_forward(model: DistributedDataParallel) -> None:
    """DDP's work before the module's forward: it may broadcast the buffers, and the order of the gradient buckets."""
    model._pre_forward(None)


def end_forward(model: DistributedDataParallel) -> None:
    """DDP's work after it, which takes no collective."""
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


def replicated_tensors(model: DistributedDataParallel) -> list[Tensor]:
    """The parameters and buffers that DDP means to be the same on every rank."""
    ignored = model.parameters_to_ignore
    tensors: list[Tensor] = [parameter for name, parameter in model.module.named_parameters() if name not in ignored]
    if getattr(model, "forward_sync_buffers", model.broadcast_buffers):
        model._assign_modules_buffers()
        tensors += model.modules_buffers
    return tensors


def broadcast(model: DistributedDataParallel, tensors: list[Tensor], rank: int) -> None:
    """A collective, which sends them in a few large messages."""
    model._distributed_broadcast_coalesced(tensors, model.broadcast_bucket_size, rank)


def bypasses_reducer(model: DistributedDataParallel) -> bool:
    """Whether some gradients are averaged by other means than DDP's buckets."""
    return bool(getattr(model, "_use_python_reducer", False) or getattr(model, "_delay_all_reduce_params", None))


def has_communication_hook(model: DistributedDataParallel) -> bool:
    """One in Python may do anything with the gradients before backward ends, such as step the optimizer."""
    return bool(getattr(model, "_comm_hooks", True))


def after_own_backward(callback: Callable[[], Any]) -> None:
    """Call it as a backward begins. ``callback`` runs when that has ended, and before DDP waits for the other ranks."""
    torch.autograd.Variable._execution_engine.queue_callback(callback)


def after_reduction(callback: Callable[[], object]) -> None:
    """Call it as a backward begins. ``callback`` runs last of all, once DDP or FSDP has averaged the gradients."""
    after_own_backward(lambda: after_own_backward(callback))
