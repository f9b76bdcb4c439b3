"""Scales gradients and keeps non-finite ones from an optimizer, on their device and with no wait for it."""

import collections
import contextlib
import functools
import math
from collections.abc import Iterable

import torch
from torch import Tensor
from torch.optim import Optimizer

from lightning_ddp_guard._patching import Patches

NAMES = ("torch:_foreach_norm", "torch:_foreach_mul_")

_INTEGERS = {
    torch.float16: torch.int16,
    torch.bfloat16: torch.int16,
    torch.float32: torch.int32,
    torch.float64: torch.int64,
}


@torch.no_grad()
def scale(parameters: Iterable[Tensor], factor: Tensor) -> None:
    for parameter in parameters:
        if (gradient := parameter.grad) is not None:
            gradient = gradient.to_local() if hasattr(gradient, "to_local") else gradient  # of a DTensor
            gradient.mul_(factor.to(gradient.device))


class Gradients:
    """Those of one optimizer. Use it under ``no_grad``."""

    def __init__(self, optimizer: Optimizer) -> None:
        # Torch takes each group in a few kernels.
        self._groups: dict[tuple[torch.device, torch.dtype], list[Tensor]] = collections.defaultdict(list)
        for group in optimizer.param_groups:
            for parameter in group["params"]:
                gradient = parameter.grad
                gradient = getattr(gradient, "_local_tensor", gradient)  # a DTensor's shard
                if type(gradient) is not Tensor:
                    continue
                if gradient.is_sparse:
                    gradient = gradient._values()
                if gradient.is_complex() and not gradient.is_conj():
                    gradient = torch.view_as_real(gradient)
                if gradient.dtype in _INTEGERS and gradient.layout == torch.strided and gradient.numel():
                    self._groups[gradient.device, gradient.dtype].append(gradient)

    def are_finite(self, device: torch.device) -> Tensor:
        answers = []
        for gradients in self._groups.values():
            answers.append((_sizes(gradients).max() < math.inf).to(device))
        return functools.reduce(Tensor.logical_and, answers) if answers else torch.full((), True, device=device)

    def zero_unless(self, are_finite: Tensor) -> None:
        """Otherwise no bit changes. NaN times zero is NaN, so it is their bits that are multiplied."""
        for (place, dtype), gradients in self._groups.items():
            bits = list(map(Tensor.view, gradients, [_INTEGERS[dtype]] * len(gradients)))
            with contextlib.suppress(RuntimeError):  # a gradient that the script has assigned may not be writable
                torch._foreach_mul_(bits, are_finite.to(place, _INTEGERS[dtype]))


def _sizes(gradients: list[Tensor]) -> Tensor:
    """For each, a number that is finite if the gradient is. They are of one dtype and device."""
    if gradients[0].dtype == torch.float16:  # a sum would overflow
        return torch.stack(torch._foreach_norm(gradients, math.inf))
    if gradients[0].is_cpu:  # where a norm takes ten times as long
        return torch.stack(list(map(Tensor.sum, gradients))).abs()
    return torch.stack(torch._foreach_norm(gradients, 1))


class StepSkipping(Patches):
    """Has an optimizer leave out its next step. It is to be undone after that step."""

    def on_host(self, optimizer: Optimizer) -> None:
        """It passes over a parameter with no gradient, so not even momentum or decay moves it. Hooks expect one."""
        for group in optimizer.param_groups:
            for parameter in group["params"]:
                self.callback(setattr, parameter, "grad", parameter.grad)
                parameter.grad = None

    def on_device(self, optimizer: Optimizer, are_finite: Tensor) -> bool:
        """A fused optimizer takes the flag that a gradient scaler would give it. Returns whether this one does."""
        if not getattr(optimizer, "_step_supports_amp_scaling", False):
            return False
        groups = [group for group in optimizer.param_groups if group["params"]]
        # SGD would be left with momentum buffers that it has allocated and not filled.
        is_ready = all(group.get("fused") and (optimizer.state or not group.get("momentum")) for group in groups)
        if not (is_ready and groups) or hasattr(first := groups[0]["params"][0], "_local_tensor"):
            return False
        self.set(optimizer, "found_inf", (~are_finite).to(first.device, torch.float32))
        return True

    def in_deepspeed(self, optimizer: Optimizer) -> None:
        """ZeRO looks at its gradients itself and sets ``overflow``, but in bfloat16 only if it is asked to."""
        if hasattr(optimizer, "check_grad_overflow"):
            self.set(optimizer, "check_grad_overflow", True)
