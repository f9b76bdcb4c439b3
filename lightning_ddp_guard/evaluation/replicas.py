"""Have the ranks' copies of the model drifted apart? They compare learning rates and a sample of the parameters."""

import math
from collections.abc import Iterator, Sequence

import torch
from msgspec import Struct
from torch import nn
from torch.nn.parallel import DistributedDataParallel

from lightning_ddp_guard.records import Finding, name_ranks

_MOST_PARAMETERS, _MOST_ELEMENTS = 32, 1024
_TOLERANCE = 1e-5  # of a parameter's magnitude: unlike devices may round an optimizer's step differently


class ReplicaSample(Struct, frozen=True):
    """What one rank sends to be compared."""

    rates: tuple[float, ...]
    sums: dict[str, tuple[float, float]]  # of some elements of some parameters, and of their absolute values


@torch.no_grad()
def sample_replica(model: DistributedDataParallel, optimizers: Sequence[torch.optim.Optimizer]) -> ReplicaSample:
    """A bounded sample of what DDP is meant to keep the same on every rank."""
    shared = [
        (name, parameter)
        for name, parameter in model.module.named_parameters()
        if type(parameter) is nn.Parameter and parameter.requires_grad and name not in model.parameters_to_ignore
        if parameter.is_floating_point() and not parameter.is_sparse
    ]
    sums = {}
    stride = max(1, math.ceil(len(shared) / _MOST_PARAMETERS))
    for name, parameter in shared[::-stride]:
        elements = parameter.flatten()[:: parameter.numel() // _MOST_ELEMENTS + 1].float()
        total, magnitude = torch.stack([elements.sum(), elements.abs().sum()]).tolist()
        sums[name] = total, magnitude
    groups = [group for optimizer in optimizers for group in optimizer.param_groups]
    return ReplicaSample(tuple(float(group["lr"]) for group in groups if group.get("lr") is not None), sums)


def replicas_differ(replicas: Sequence[ReplicaSample | None]) -> Iterator[Finding]:
    """Some rank's model is not rank 0's."""
    first = replicas[0]
    if first is None:
        return
    drifts = {rank: how for rank, other in enumerate(replicas) if other and (how := _drift(first, other))}
    if drifts:
        yield Finding(
            "replicas-differ",
            f"The model on {name_ranks(drifts)} is no longer rank 0's: {drifts[min(drifts)]}.",
            "Checkpoints hold rank 0's model alone. Look for a scheduler that is fed a local value, or a parameter "
            "or gradient that is changed with one, and sync that value first.",
            ranks=tuple(drifts),
        )


def _drift(first: ReplicaSample, other: ReplicaSample) -> str:
    """The first difference, in words; empty if there is none."""
    for ours, theirs in zip(first.rates, other.rates, strict=False):
        if abs(ours - theirs) > _TOLERANCE * abs(ours):
            return f"the learning rate is {theirs:.6g}, not {ours:.6g}"
    for name, (total, magnitude) in first.sums.items():
        if name in other.sums and math.dist((total, magnitude), other.sums[name]) > _TOLERANCE * magnitude:
            return f"the parameter {name!r} differs"
    return ""
