"""Do the ranks set out to train the same model? Each runs the script anew, and so may draw a trial of its own.

Much may differ by design, such as a rank's number, its seed, a folder or a time. So the ranks compare what is seen to
shape the training, in the optimizers and the layers, and of the other hyperparameters only the fractions.
"""

import argparse
import dataclasses
import itertools
from collections.abc import Iterator, Mapping, Sequence
from typing import TYPE_CHECKING, Any

from msgspec import Struct
from torch import nn

from lightning_ddp_guard._errors import tolerating
from lightning_ddp_guard.records import Finding, name_ranks
from lightning_ddp_guard.syncing.rules import listing

if TYPE_CHECKING:
    import lightning.pytorch as pl

_MOST_VALUES = 256  # of one list or dict
_LARGEST_FRACTION = 1e4  # beyond which a float is more likely the reading of a clock

Numbers = dict[str, float]  # by name
Difference = tuple[str, str, str]  # the name, rank 0's value and another rank's


class TrainingSettings(Struct, frozen=True):
    """One rank's, as training begins."""

    hyperparameters: Numbers
    optimizers: Numbers
    parts: dict[str, str]  # the optimizers' classes, and torch's layers with no parameters, which DDP does not compare


def settings_of(trainer: "pl.Trainer") -> TrainingSettings:
    """Whatever cannot be read is left out."""
    module, datamodule = trainer.lightning_module, trainer.datamodule  # type: ignore[attr-defined]
    settings = TrainingSettings({}, {}, {})
    with tolerating(Exception, when="reading the settings of the training"):
        for number, optimizer in enumerate(trainer.optimizers):
            settings.parts[f"optimizers[{number}]"] = type(optimizer).__name__
            settings.optimizers.update(_numbers_in(f"optimizers[{number}].param_groups", optimizer.param_groups))
        for name, layer in module.named_modules():
            if type(layer).__module__.startswith(nn.modules.__name__) and not [*layer.children(), *layer.parameters()]:
                settings.parts[f"self.{name}"] = repr(layer)
        settings.hyperparameters.update(_numbers_in("hparams", module.hparams))
        settings.hyperparameters.update(_numbers_in("datamodule.hparams", getattr(datamodule, "hparams", None)))
    return settings


def _numbers_in(name: str, value: Any, depth: int = 5) -> Numbers:
    if isinstance(value, float):  # NumPy's too
        return {name: float(value)}
    if type(value) is int:
        return {name: value}
    if isinstance(value, argparse.Namespace) or dataclasses.is_dataclass(type(value)):
        value = getattr(value, "__dict__", None)
    elif type(value) in (list, tuple):
        value = dict(enumerate(value[:_MOST_VALUES]))
    numbers: Numbers = {}
    for key, part in itertools.islice(value.items(), _MOST_VALUES) if depth and isinstance(value, Mapping) else ():
        numbers |= _numbers_in(f"{name}[{key!r}]", part, depth - 1)
    return numbers


def settings_differ(everyone: Sequence[TrainingSettings]) -> Iterator[Finding]:
    """Some ranks' are not rank 0's. Only with other optimizer settings are the weights sure to drift apart."""
    first = everyone[0]
    differences = {rank: _differences(first, other) for rank, other in enumerate(everyone)}
    if ranks := [rank for rank in differences if differences[rank]]:
        summary = f"The hyperparameters of {name_ranks(ranks)} are not rank 0's, so the ranks train different models."
        lines = [
            f"{name}: {ours} on rank 0, {theirs} on rank {ranks[0]}" for name, ours, theirs in differences[ranks[0]]
        ]
        fix = (
            "Each rank runs the script anew, so a search in it draws a trial for each. Draw the trial once and pass it "
            "to every rank, or give the search one seed."
        )
        is_certain = any(_fractions_that_differ(first.optimizers, other.optimizers) for other in everyone)
        yield Finding("replicas-differ", summary, fix, listing(lines), ranks=tuple(ranks), certain=is_certain)


def _differences(first: TrainingSettings, other: TrainingSettings) -> list[Difference]:
    parts = [
        (name, ours, other.parts[name]) for name, ours in first.parts.items() if other.parts.get(name, ours) != ours
    ]
    numbers = (settings.hyperparameters | settings.optimizers for settings in (first, other))
    return _fractions_that_differ(*numbers) + parts


def _fractions_that_differ(ours: Numbers, theirs: Numbers) -> list[Difference]:
    """They are compared as they are shown, so that neither rounding nor NaN differs."""
    pairs = {name: (value, theirs[name]) for name, value in ours.items() if name in theirs}
    shown = [(name, f"{pair[0]:.5g}", f"{pair[1]:.5g}") for name, pair in pairs.items() if any(map(_is_fraction, pair))]
    return [(name, one, other) for name, one, other in shown if one != other]


def _is_fraction(value: float) -> bool:
    return isinstance(value, float) and abs(value) < _LARGEST_FRACTION
