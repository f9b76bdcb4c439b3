"""What makes two runs the same job. Only digests are kept, since a command line may hold a secret.

Its *traits* are known as ``fit`` begins, and name its index. The rest of its *set-up* becomes known bit by bit, some of
it only after Lightning has loaded a checkpoint.
"""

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

import torch
from torch.utils.data import Dataset

from lightning_ddp_guard._errors import tolerating
from lightning_ddp_guard.compat.lightning import checkpoint as private
from lightning_ddp_guard.compat.lightning.hooks import restores_own_state
from lightning_ddp_guard.data.fingerprint import fingerprint, sources_of
from lightning_ddp_guard.reporting.remote import is_url
from lightning_ddp_guard.syncing.exchange import exchange, world_size

if TYPE_CHECKING:
    import lightning.pytorch as pl

# These programs get new arguments at every start, and none is the user's.
_HOSTS = ("default_worker.py", "ipykernel_launcher.py")
_VARIABLES = {"the seed": "PL_GLOBAL_SEED", "the array task": "SLURM_ARRAY_TASK_ID"}
_TRAINER_ARGUMENTS = ("accumulate_grad_batches", "gradient_clip_val", "precision", "limit_train_batches")
_DEEPEST, _LONGEST = 8, 1000
_DATA = "the training data ("


def describe(trainer: "pl.Trainer", earlier_fits: int) -> tuple[dict[str, str], str]:
    """A digest for each trait, by a name that a message can show; and one of them all that holds in any folder."""
    traits: dict[str, object] = {"the number of earlier fits": earlier_fits}
    if name := given_name():
        traits["DDP_GUARD_JOB"] = name
    else:
        traits.update(_traits(trainer))
    plain = {trait: _as_plain(value) for trait, value in traits.items()}
    anywhere, root = ascii(sorted(plain.items())), trainer.default_root_dir
    for folder in (root,) if is_url(root) else (os.path.abspath(root), os.path.relpath(root)):
        anywhere = anywhere if folder == os.curdir else anywhere.replace(ascii(folder)[1:-1], "")
    return {trait: digest(value) for trait, value in plain.items()}, digest(anywhere)


def given_name() -> str:
    """It takes the place of the traits and the set-up."""
    return os.environ.get("DDP_GUARD_JOB", "").strip()


def is_hosted() -> bool:
    """Whether the user's code runs in a program that goes on without it."""
    return hasattr(sys, "ps1") or (sys.argv or [""])[0].endswith(_HOSTS)


def shapes_of(module: torch.nn.Module) -> dict[str, object]:
    """Take them before a strategy shards the model, by the number of ranks."""
    parameters = (each for each in module.parameters() if not torch.nn.parameter.is_lazy(each))
    return {"the parameters' shapes": digest([tuple(getattr(each, "ds_shape", each.shape)) for each in parameters])}


def settings_of(trainer: "pl.Trainer") -> dict[str, object]:
    """Those of the optimizers, which must be as ``configure_optimizers`` made them."""
    schedulers = [type(config.scheduler).__qualname__ for config in trainer.lr_scheduler_configs]
    groups = [group for optimizer in trainer.optimizers for group in optimizer.param_groups]
    settings: dict[str, object] = {
        "the optimizers' classes": [type(optimizer).__qualname__ for optimizer in trainer.optimizers],
        "the schedulers' classes": schedulers,
    }
    for name in sorted({name for group in groups for name in group} - {"params", "param_names"}):
        values = [group.get(name) for group in groups]
        settings[f"the optimizers' {name}"] = [each.tolist() if torch.is_tensor(each) else each for each in values]
    return settings


class EarlyData:
    """The training data as far as it can be seen before a checkpoint is loaded, and without calling the script.

    That is the loaders given to ``fit``, or else every dataset that the module or the datamodule holds.
    """

    def __init__(self, trainer: "pl.Trainer") -> None:
        given, owner = private.training_source(trainer)
        self._held = {name: each for name, each in getattr(owner, "__dict__", {}).items() if isinstance(each, Dataset)}
        # Loaders that are made from the checkpoint, or for each epoch, may differ from start to start of one run.
        self._are_known = bool(given) or restores_own_state(trainer) or trainer.reload_dataloaders_every_n_epochs  # type: ignore[attr-defined]
        self.parts = _of_loaders(given) | _of_data(self._held)

    def without_unused(self, setup: dict[str, str], loaders: Sequence[Any]) -> dict[str, str]:
        """Once the loaders are made, it shows which of the held datasets are for training."""
        datasets = [getattr(loader, "dataset", None) for loader in loaders]
        used = set(map(id, [*datasets, *(getattr(each, "dataset", None) for each in datasets)]))
        unused = [name for name, dataset in self._held.items() if id(dataset) not in used]
        prefixes = tuple(f"{_DATA}{name}{end}" for name in unused for end in ".)")
        self._held = {}
        return {name: value for name, value in setup.items() if not name.startswith(prefixes)}

    def further_parts(self, loaders: Sequence[Any]) -> dict[str, object]:
        return {} if self._are_known else _of_loaders(loaders)


def _of_loaders(loaders: Sequence[Any]) -> dict[str, object]:
    parts: dict[str, object] = {}
    for number, loader in enumerate(loaders):
        name = f"loader {number}" if number else "loader"
        parts |= _of_data({f"{name}.{role}": source for role, source in sources_of(loader).items()})
        parts[f"the {name}'s batch size (1 of {world_size()})"] = getattr(loader, "batch_size", None)
    return parts


def _of_data(sources: Mapping[str, object]) -> dict[str, object]:
    return {f"{_DATA}{path})": part for name, source in sources.items() for path, part in fingerprint(source, name)}


def agree_on(setup: Mapping[str, object]) -> dict[str, str]:
    """A collective that gives every rank the same digests. If they differ, they hold for this many ranks only."""
    everyone = exchange("the job's set-up", {name: digest(_as_plain(value)) for name, value in setup.items()})
    if all(theirs == everyone[0] for theirs in everyone):
        return everyone[0]
    return {f"{name} on {len(everyone)} ranks": digest([each.get(name) for each in everyone]) for name in everyone[0]}


def _as_plain(value: object) -> object:
    with tolerating(Exception, when="reading a hyperparameter, which a configuration library may have to resolve"):
        return _plain(value, _DEEPEST)
    return type(value).__qualname__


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
