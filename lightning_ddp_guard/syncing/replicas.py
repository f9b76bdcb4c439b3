"""Have the ranks' copies of the model drifted apart? They compare learning rates and a sample of the parameters."""

import math
from collections.abc import Container, Iterator, Sequence
from typing import TYPE_CHECKING

import torch
from msgspec import Struct, structs
from torch import nn
from torch.nn.parallel import DistributedDataParallel
from torch.optim.lr_scheduler import ReduceLROnPlateau

from lightning_ddp_guard.compat.torch.reducer import unfrozen_since
from lightning_ddp_guard.compat.torch.weights import is_dense_float
from lightning_ddp_guard.monitor.guard import Guard
from lightning_ddp_guard.records import Facts, Finding, Location, name_ranks, name_site

if TYPE_CHECKING:
    import lightning.pytorch as pl

_MOST_PARAMETERS, _MOST_UNFROZEN, _MOST_ELEMENTS = 32, 4, 1024
_TOLERANCE = 1e-5  # of a parameter's magnitude: unlike devices may round an optimizer's step differently

Sums = dict[str, tuple[float, float]]  # by parameter: of some of its elements, and of their absolute values


class ReplicaSample(Struct, frozen=True):
    """The learning rates of one rank and a sample of its parameters, to be compared with rank 0's."""

    rates: tuple[float, ...]
    sums: Sums  # of trainable parameters
    frozen: Sums = {}  # of the others, which may well differ as long as only one rank uses them
    unfrozen: tuple[str, ...] = ()  # those in `sums` that were not trainable when DDP wrapped the model
    facts: Facts = Facts()
    has_plateau_scheduler: bool = False


def sample_replica(trainer: "pl.Trainer") -> ReplicaSample:
    """A bounded sample of what DDP is meant to keep the same on every rank."""
    model, module = trainer.strategy.model, trainer.lightning_module
    ignored = set(getattr(module, "_ddp_params_and_buffers_to_ignore", ()))
    shared = [(name, each) for name, each in module.named_parameters() if is_dense_float(each) and name not in ignored]
    unfrozen = tuple(unfrozen_since(model)[-_MOST_UNFROZEN:]) if isinstance(model, DistributedDataParallel) else ()
    trainable = _sums([each for each in shared if each[1].requires_grad], unfrozen)
    frozen = _sums([each for each in shared if not each[1].requires_grad])

    groups = [group for optimizer in trainer.optimizers for group in optimizer.param_groups]
    rates, guard = tuple(float(group["lr"]) for group in groups if group.get("lr") is not None), Guard.current()
    has_plateau = any(isinstance(config.scheduler, ReduceLROnPlateau) for config in trainer.lr_scheduler_configs)
    return ReplicaSample(rates, trainable, frozen, unfrozen, guard.facts if guard else Facts(), has_plateau)


@torch.no_grad()
def _sums(parameters: list[tuple[str, nn.Parameter]], wanted: Container[str] = ()) -> Sums:
    sums, stride = {}, max(1, math.ceil(len(parameters) / _MOST_PARAMETERS))
    for name, parameter in [*(each for each in parameters if each[0] in wanted), *parameters[::-stride]]:
        elements = parameter.flatten()[:: parameter.numel() // _MOST_ELEMENTS + 1].float()
        total, magnitude = torch.stack([elements.sum(), elements.abs().sum()]).tolist()
        sums[name] = total, magnitude
    return sums


def differing(ours: Sums, theirs: Sums) -> list[str]:
    """The names of the parameters that do."""
    shared = ((name, sums) for name, sums in ours.items() if name in theirs)
    return [name for name, sums in shared if math.dist(sums, theirs[name]) > _TOLERANCE * sums[1]]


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
    return next((f"the parameter {name!r} differs" for name in differing(first.sums, other.sums)), "")


def _cause(first: ReplicaSample, other: ReplicaSample) -> tuple[str, Location | None]:
    names = differing(first.sums, other.sums)
    if any(name in first.unfrozen for name in names):
        return (
            "Parameters were unfrozen after DDP had wrapped the model, as BackboneFinetuning does, and DDP averages "
            "only the gradients of those that were trainable then. Leave requires_grad on from the start and give "
            "them a learning rate of 0 until their time, or unfreeze them between two calls of fit."
        ), None
    if names and (site := other.facts.plain_backward):
        return (
            f"The backward() at {name_site(site)} bypasses DDP, so those gradients are not averaged. If the optimizer "
            "uses them, call self.manual_backward(loss) in its place."
        ), Location(site.file, site.line)
    if first.facts.checkpoint != other.facts.checkpoint:
        return (
            f"The ranks resumed from different paths, {first.facts.checkpoint} and {other.facts.checkpoint}. Unless "
            "one is a copy of the other, their optimizers' states differ: give every rank the same checkpoint."
        ), None
    if not _drift(structs.replace(first, sums={}), other):
        return "The learning rates are equal. Look for code that changes that parameter on only some ranks.", None
    if first.has_plateau_scheduler:
        return "A plateau scheduler may be fed each rank's own value. If so, sync that value first.", None
    return "Look for code that sets the learning rate on only some ranks, or from a rank's own values.", None
