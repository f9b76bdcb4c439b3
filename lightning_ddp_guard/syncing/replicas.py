"""Have the ranks' copies of the model drifted apart? They compare learning rates and a sample of the parameters."""

import math
from collections.abc import Iterator, Sequence

import torch
from msgspec import Struct, structs
from torch import nn
from torch.nn.parallel import DistributedDataParallel

from lightning_ddp_guard.compat.torch.reducer import unfrozen_since
from lightning_ddp_guard.monitor.guard import Guard
from lightning_ddp_guard.records import Facts, Finding, Location, name_ranks, name_site

_MOST_PARAMETERS, _MOST_UNFROZEN, _MOST_ELEMENTS = 32, 4, 1024
_TOLERANCE = 1e-5  # of a parameter's magnitude: unlike devices may round an optimizer's step differently


class ReplicaSample(Struct, frozen=True):
    """The learning rates of one rank and a sample of its parameters, to be compared with rank 0's."""

    rates: tuple[float, ...]
    sums: dict[str, tuple[float, float]]  # of some elements of some parameters, and of their absolute values
    unfrozen: tuple[str, ...] = ()  # those among them that were not trainable when DDP wrapped the model
    facts: Facts = Facts()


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
    unfrozen = tuple(unfrozen_since(model)[-_MOST_UNFROZEN:])
    for name, parameter in [*(each for each in shared if each[0] in unfrozen), *shared[::-stride]]:
        elements = parameter.flatten()[:: parameter.numel() // _MOST_ELEMENTS + 1].float()
        total, magnitude = torch.stack([elements.sum(), elements.abs().sum()]).tolist()
        sums[name] = total, magnitude
    groups = [group for optimizer in optimizers for group in optimizer.param_groups]
    rates, guard = tuple(float(group["lr"]) for group in groups if group.get("lr") is not None), Guard.current()
    return ReplicaSample(rates, sums, unfrozen, guard.facts if guard else Facts())


def replicas_differ(replicas: Sequence[ReplicaSample | None]) -> Iterator[Finding]:
    """Some rank's model is not rank 0's."""
    first = replicas[0]
    if first is None:
        return
    drifted = {rank: other for rank, other in enumerate(replicas) if other and _drift(first, other)}
    if not drifted:
        return
    other = drifted[min(drifted)]
    cause, location = _cause(first, other)
    summary = f"The model on {name_ranks(drifted)} is no longer rank 0's: {_drift(first, other)}."
    fix = f"Checkpoints hold rank 0's model alone. {cause}"
    yield Finding("replicas-differ", summary, fix, ranks=tuple(drifted), location=location)


def _drift(first: ReplicaSample, other: ReplicaSample) -> str:
    """The first difference, in words; empty if there is none."""
    for ours, theirs in zip(first.rates, other.rates, strict=False):
        if abs(ours - theirs) > _TOLERANCE * abs(ours):
            return f"the learning rate is {theirs:.6g}, not {ours:.6g}"
    return next((f"the parameter {name!r} differs" for name in _differing(first, other)), "")


def _differing(first: ReplicaSample, other: ReplicaSample) -> list[str]:
    shared = ((name, sums) for name, sums in first.sums.items() if name in other.sums)
    return [name for name, sums in shared if math.dist(sums, other.sums[name]) > _TOLERANCE * sums[1]]


def _cause(first: ReplicaSample, other: ReplicaSample) -> tuple[str, Location | None]:
    differing = _differing(first, other)
    if any(name in first.unfrozen for name in differing):
        return (
            "Parameters were unfrozen after DDP had wrapped the model, as BackboneFinetuning does, and DDP averages "
            "only the gradients of those that were trainable then. Leave requires_grad on from the start and give "
            "them a learning rate of 0 until their time, or unfreeze them between two calls of fit."
        ), None
    if differing and (site := other.facts.plain_backward):
        return (
            f"The backward() at {name_site(site)} bypasses DDP, so those gradients are not averaged. If the optimizer "
            "uses them, call self.manual_backward(loss) in its place."
        ), Location(site.file, site.line)
    if first.facts.checkpoint != other.facts.checkpoint:
        return (
            f"The ranks resumed from different paths, {first.facts.checkpoint} and {other.facts.checkpoint}. Unless "
            "one is a copy of the other, their optimizers' states differ: give every rank the same checkpoint."
        ), None
    if _drift(structs.replace(first, sums={}), other):
        return "Look for a scheduler that is fed a local value, and sync that value first.", None
    return "The cause is unknown. Look for a parameter or gradient that is changed with a rank's own data.", None
