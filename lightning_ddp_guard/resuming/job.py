"""What makes two runs the same job. Only digests are kept, since a command line may hold a secret."""

import argparse
import dataclasses
import enum
import functools
import hashlib
import itertools
import os
import sys
from collections.abc import Iterator, Mapping, Sequence
from typing import TYPE_CHECKING, Any

from torch.utils.data import Dataset

from lightning_ddp_guard._errors import tolerating

if TYPE_CHECKING:
    import lightning.pytorch as pl

# These programs get new arguments at every start, and none is the user's.
_HOSTS = ("default_worker.py", "ipykernel_launcher.py")
_VARIABLES = {"the seed": "PL_GLOBAL_SEED", "the array task": "SLURM_ARRAY_TASK_ID"}
_TRAINER_ARGUMENTS = ("accumulate_grad_batches", "gradient_clip_val", "precision", "limit_train_batches")
_DEEPEST, _LONGEST = 8, 1000


def describe(trainer: "pl.Trainer", earlier_fits: int) -> dict[str, str]:
    """A digest for each trait of the job, by a name that a message can show."""
    traits: dict[str, object] = {"the number of earlier fits": earlier_fits}
    if name := os.environ.get("DDP_GUARD_JOB", "").strip():
        traits["DDP_GUARD_JOB"] = name
    else:
        traits.update(_traits(trainer))
    return {trait: _digest_of(value) for trait, value in traits.items()}


def _digest_of(value: object) -> str:
    with tolerating(Exception, when="reading a hyperparameter, which a configuration library may have to resolve"):
        return digest(_plain(value, _DEEPEST))
    return digest(type(value).__qualname__)


def digest(value: object) -> str:
    return hashlib.sha256(ascii(value).encode()).hexdigest()[:12]


def _traits(trainer: "pl.Trainer") -> Iterator[tuple[str, object]]:
    script, *arguments = sys.argv or [""]
    if not script.endswith(_HOSTS):
        yield "the command line", [os.path.basename(script), *arguments]
    yield from ((trait, os.environ.get(variable)) for trait, variable in _VARIABLES.items())
    yield from ((f"Trainer({name})", getattr(trainer, name)) for name in _TRAINER_ARGUMENTS)
    owners = {"model": trainer.lightning_module, "datamodule": trainer.datamodule}  # type: ignore[attr-defined]
    for role, owner in owners.items():
        yield f"the {role}'s class", type(owner).__qualname__
        yield from ((f"the {role}'s {name}", value) for name, value in _arguments(owner).items())
    parameters = trainer.lightning_module.named_parameters()
    yield "the parameters' names", " ".join(name for name, _ in parameters)


def _arguments(owner: Any) -> dict[str, object]:
    """Its hyperparameters, and the attributes that are named like an argument of its constructor."""
    if owner is None:
        return {}
    constructors = (vars(cls).get("__init__") for cls in type(owner).__mro__)
    codes = [each.__code__ for each in constructors if hasattr(each, "__code__")]  # type: ignore[union-attr]
    names = {name for code in codes for name in code.co_varnames[1 : code.co_argcount + code.co_kwonlyargcount]}
    kept = {name: value for name, value in vars(owner).items() if name in names}
    return {**kept, **getattr(owner, "hparams", {})}


def _plain(value: Any, depth: int) -> object:
    """The same in every process: an object that is not plain data counts by its class, and never by its address."""
    if isinstance(value, str | int | float | bytes | enum.Enum | os.PathLike | None):
        return str(value)
    if depth and isinstance(value, functools.partial):
        return _plain([value.func, value.args, value.keywords], depth - 1)
    if depth and (isinstance(value, argparse.Namespace) or dataclasses.is_dataclass(type(value))):
        return _plain(getattr(value, "__dict__", {}), depth - 1)
    if depth and isinstance(value, Mapping):
        return sorted((str(key), _plain(each, depth - 1)) for key, each in value.items())
    if depth and isinstance(value, Sequence) and not isinstance(value, Dataset):
        return [_plain(each, depth - 1) for each in itertools.islice(value, _LONGEST)]
    return getattr(value, "__qualname__", type(value).__qualname__)
