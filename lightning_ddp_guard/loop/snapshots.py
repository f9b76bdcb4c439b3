"""Copies of what a batch changes before its optimizer step, and a resume point must therefore keep.

Those are the random generators, the buffers, the callbacks' states and the epoch's totals.
"""

import copy
import itertools
import math
import operator
import random
from collections.abc import Collection, Mapping, Sequence
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np
import torch
from lightning_utilities.core.apply_func import apply_to_collection
from msgspec import Struct, structs
from torch import Tensor, nn

from lightning_ddp_guard._errors import log, tolerating
from lightning_ddp_guard.compat.lightning.hooks import is_users, overrides
from lightning_ddp_guard.compat.lightning.results import Results
from lightning_ddp_guard.compat.torch import metrics
from lightning_ddp_guard.compat.torch.data import wrapped_sampler
from lightning_ddp_guard.compat.torch.weights import saved_buffers
from lightning_ddp_guard.records import group_by

if TYPE_CHECKING:
    import lightning.pytorch as pl

_MOST_BUFFER_BYTES = 1 << 22  # the smallest come first: running statistics are small, and large buffers constant
_MOST_ITEMS, _MOST_ELEMENTS = 128, 1024  # of a callback's state: in its containers, and in its tensors and arrays
_LARGEST_METRIC_STATE = 1 << 20  # in bytes, since it is copied in every step

_Group = dict[str, tuple[nn.Module, str]]  # of one dtype and device, by name: the owner and the attribute
States = dict[str, Any]  # of the generators


class Generators:
    """Python's, NumPy's, torch's on the CPU and on the rank's GPU, and those of the training loaders.

    Reading a GPU's state does not wait for the device.
    """

    def __init__(self, device: torch.device) -> None:
        self._gpu = device if device.type == "cuda" else None
        self._loaders: Sequence[Any] = ()
        self._owners: list[Any] = []  # those loaders and their samplers

    def take(self, loaders: Sequence[Any]) -> States:
        numpy: Any = np.random.get_state(legacy=False)
        states: States = {"python": random.getstate(), "torch": torch.get_rng_state()}
        if numpy["bit_generator"] == "MT19937":
            numpy["state"]["key"] = torch.from_numpy(numpy["state"]["key"].view(np.int32))
            states["numpy"] = numpy
        if self._gpu is not None:
            states["gpu"] = torch.cuda.get_rng_state(self._gpu)
        states["loaders"] = list(map(torch.Generator.get_state, self._of_loaders(loaders)))
        return states

    def put(self, states: States | None, loaders: Sequence[Any]) -> None:
        if states is None:
            return
        version, words, gauss = states["python"]
        random.setstate((version, tuple(words), gauss))
        torch.set_rng_state(states["torch"].cpu())
        if numpy := states.get("numpy"):
            key = numpy["state"]["key"].cpu().numpy().view(np.uint32)
            np.random.set_state({**numpy, "state": {**numpy["state"], "key": key}})
        if self._gpu is not None and "gpu" in states:
            torch.cuda.set_rng_state(states["gpu"].cpu(), self._gpu)
        for generator, state in zip(self._of_loaders(loaders), states["loaders"], strict=False):
            generator.set_state(state.cpu())

    def _of_loaders(self, loaders: Sequence[Any]) -> list[torch.Generator]:
        if list(map(id, loaders)) != list(map(id, self._loaders)):
            self._loaders, self._owners = loaders, []
            for loader in loaders:
                sampler = getattr(getattr(loader, "batch_sampler", None), "sampler", getattr(loader, "sampler", None))
                self._owners += [loader, sampler, wrapped_sampler(sampler)]
        return [
            each.generator for each in self._owners if isinstance(getattr(each, "generator", None), torch.Generator)
        ]


def are_equal(one: States, other: States) -> bool:
    return bool(apply_to_collection(one, Tensor, Tensor.tolist) == apply_to_collection(other, Tensor, Tensor.tolist))


def torch_seed(states: States) -> bytes:
    """Equal on ranks that were seeded alike."""
    return b"".join(states[name].numpy().tobytes() for name in ("torch", "gpu") if name in states)


class Buffers:
    """The buffers that checkpoints hold, such as batch norm's. A copy is one kernel for each dtype, and no wait."""

    def __init__(self, model: nn.Module) -> None:
        self._model = model
        self._groups: list[_Group] | None = None
        self._owners: list[Mapping[str, Any]] = []  # for each buffer: its module's table, and its name there
        self._names: list[str] = []
        self._addresses: list[int] = []
        self._views: list[list[Tensor]] = []  # flat ones, which take far longer to make than to copy

    def take(self) -> list[Tensor]:
        """A flat tensor for each dtype, on its device."""
        if self._groups == []:
            return []
        try:
            self._found()
            buffers = list(map(operator.getitem, self._owners, self._names))
            addresses = list(map(Tensor.data_ptr, buffers))
            if addresses != self._addresses:
                self._views = [[getattr(*slot).detach().flatten() for slot in each.values()] for each in self._found()]
                self._addresses = addresses if all(map(Tensor.is_contiguous, buffers)) else []
            return list(map(torch.cat, self._views))
        except (RuntimeError, KeyError, TypeError):
            log.debug("The model has moved or dropped a buffer", exc_info=True)
            self._groups = []
            return []

    def by_name(self, taken: list[Tensor]) -> dict[str, Tensor]:
        named: dict[str, Tensor] = {}
        for group, flat in zip(self._found(), taken, strict=False):
            with tolerating(RuntimeError, AttributeError, when="naming buffers whose sizes have since changed"):
                named.update(zip(group, flat.split([getattr(*slot).numel() for slot in group.values()]), strict=True))
        return named

    @torch.no_grad()
    def put(self, named: dict[str, Tensor]) -> None:
        for name, buffer in self._model.named_buffers():
            if name in named and named[name].numel() == buffer.numel():
                buffer.copy_(named[name].view(buffer.shape))

    def _found(self) -> list[_Group]:
        if self._groups is None:
            found = [
                (buffer, (f"{prefix}.{attribute}".lstrip("."), (owner, attribute)))
                for prefix, owner in self._model.named_modules()
                for attribute, buffer in saved_buffers(owner).items()
                if type(buffer) is Tensor and not buffer.is_sparse
            ]
            kept, room = [], _MOST_BUFFER_BYTES
            for buffer, slot in sorted(found, key=lambda each: each[0].nbytes):
                if (room := room - buffer.nbytes) >= 0:
                    kept.append((buffer, slot))
            alike = group_by(kept, lambda each: (each[0].dtype, each[0].device))
            self._groups = [dict(slot for _, slot in group) for group in alike.values()]
            slots = [slot for group in self._groups for slot in group.values()]
            self._owners, self._names = [owner._buffers for owner, _ in slots], [name for _, name in slots]
        return self._groups


class CallbackStates:
    """Those that are small. ModelCheckpoint's is left out, since the files that it lists are not taken back."""

    def __init__(self, trainer: "pl.Trainer") -> None:
        self._trainer = trainer
        self.left_out: set[str] = set()

    def take(self) -> dict[str, Any]:
        states = {}
        for callback in self._trainer.callbacks:  # type: ignore[attr-defined]
            if callback in self._trainer.checkpoint_callbacks or callback.state_key in self.left_out:
                continue
            try:
                state = callback.state_dict() or {}
                state = state and _copy_if_small(state)
            except Exception:
                log.debug("A callback's state cannot be copied", exc_info=True)
                state = None
            if state is None:
                self.left_out.add(callback.state_key)
            elif state:
                states[callback.state_key] = state
        return states

    def put(self, states: dict[str, Any]) -> None:
        for callback in self._trainer.callbacks:  # type: ignore[attr-defined]
            if callback.state_key in states:
                callback.load_state_dict(states[callback.state_key])


def _copy_if_small(state: dict[str, Any]) -> dict[str, Any] | None:
    items, elements, unseen = 0, 0, [state]
    while unseen and items <= _MOST_ITEMS:
        value: Any = unseen.pop()
        if isinstance(value, Tensor | np.ndarray):
            elements += math.prod(value.shape)
        elif isinstance(value, Collection) and not isinstance(value, str):
            items += len(value)
            unseen += itertools.islice(value.values() if isinstance(value, Mapping) else value, _MOST_ITEMS)
    return copy.deepcopy(state) if items <= _MOST_ITEMS and elements <= _MOST_ELEMENTS else None


class Grown(NamedTuple):
    """A list as it was when it had that length."""

    items: list[Any]
    length: int


class _Listed(NamedTuple):
    """A list, without a reference to it."""

    address: int
    length: int


class Totals(Struct, frozen=True):
    """At one moment. It refers to the script's own tensors and lists, and copies only what changes in place."""

    logged: dict[str, list[Tensor]] = {}
    metrics: dict[str, dict[str, Any]] = {}
    attributes: dict[tuple[str, str], Any] = {}  # by the owner's name and their own

    def frozen(self) -> "Totals":
        """For hooks that may clear the lists."""
        copies = {
            name: Grown(each.items[:], each.length) for name, each in self.attributes.items() if type(each) is Grown
        }
        return structs.replace(self, attributes=self.attributes | copies)


class EpochTotals:
    """What an epoch's steps add up for its end: logged averages, torchmetrics states, and the script's own lists."""

    def __init__(self, trainer: "pl.Trainer") -> None:
        self.results = Results(trainer, training=True)
        self.metrics: dict[str, Any] = {}
        self.owners: dict[str, dict[str, Any]] = {}  # the attributes of those who have an on_train_epoch_end
        self.at_start: dict[tuple[str, str], Any] = {}
        self._trainer = trainer

    def start_epoch(self) -> None:
        module = self._trainer.lightning_module
        callbacks = {each.state_key: each for each in self._trainer.callbacks if is_users(each)}  # type: ignore[attr-defined]
        owners = {"": module, **callbacks}
        self.metrics = metrics.metrics_in(module)
        self.owners = {name: vars(owner) for name, owner in owners.items() if overrides(owner, "on_train_epoch_end")}
        self.at_start = {
            (owner, name): _Listed(id(value), len(value)) if type(value) is list else value
            for owner, values in self.owners.items()
            for name, value in values.items()
            if type(value) in (list, int, float) or (type(value) is Tensor and not value.ndim)
        }

    def is_blank(self, name: tuple[str, str]) -> bool:
        """Whether the attribute began the epoch as a number or an empty list."""
        value = self.at_start.get(name)
        return value is not None and not (type(value) is _Listed and value.length)

    def take(self) -> Totals:
        """It waits for no device, and keeps nothing large alive that the script would have let go of."""
        states: dict[str, dict[str, Any]] = {}
        attributes: dict[tuple[str, str], Any] = {}
        for name, metric in self.metrics.items():
            if metric.update_called:
                states[name] = {key: _kept(state) for key, state in metrics.progress_of(metric).items()}
        for (owner, name), before in self.at_start.items():
            value = self.owners[owner].get(name)
            if type(value) is list and type(before) is _Listed and before.address == id(value):
                if len(value) != before.length:
                    attributes[owner, name] = Grown(value, len(value))
            elif type(value) is Tensor and not value.ndim:
                attributes[owner, name] = value.detach()
            elif type(value) in (int, float) and value is not before:
                attributes[owner, name] = value
        return Totals(self.results.running_totals(), states, attributes)


def _kept(state: Any) -> Any:
    """What is too large becomes something that no checkpoint takes, so that it is reported as lost."""
    if isinstance(state, list):
        return Grown(state, len(state))
    if isinstance(state, Tensor):
        return state.detach().clone() if state.nbytes <= _LARGEST_METRIC_STATE else NotImplemented
    return state
