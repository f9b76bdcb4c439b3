"""Copies of what a batch changes before its optimizer step, and a resume point must therefore keep.

Those are the random generators, the buffers and the callbacks' states, as data that ``weights_only=True`` accepts.
"""

import copy
import random
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np
import torch
from lightning_utilities.core.apply_func import apply_to_collection
from torch import Tensor, nn

from lightning_ddp_guard._errors import log, tolerating
from lightning_ddp_guard.compat.torch import streams
from lightning_ddp_guard.compat.torch.data import wrapped_sampler
from lightning_ddp_guard.compat.torch.weights import saved_buffers
from lightning_ddp_guard.records import group_by

if TYPE_CHECKING:
    import lightning.pytorch as pl

_MOST_BUFFER_BYTES = 1 << 22  # the smallest come first: running statistics are small, and large buffers constant
_LARGEST_CALLBACK_STATE = 1024  # in elements of its tensors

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


class BufferCopy(NamedTuple):
    """The buffers at one moment, on their device: a flat tensor for each dtype."""

    flat: list[Tensor]
    made: streams.Event | None = None  # until the device gets there, the tensors hold nothing

    @property
    def is_ready(self) -> bool:
        return self.made is None or self.made.query()


class Buffers:
    """The buffers that checkpoints hold, such as batch norm's. A copy is one kernel for each dtype, and no wait."""

    def __init__(self, model: nn.Module, device: torch.device) -> None:
        self._model, self._device = model, device
        self._groups: list[_Group] | None = None

    @torch.no_grad()
    def take(self) -> BufferCopy:
        if self._groups == []:
            return BufferCopy([])
        try:
            flat = [torch.cat([getattr(*slot).flatten() for slot in group.values()]) for group in self._found()]
            return BufferCopy(flat, streams.record_event(self._device) if flat else None)
        except (RuntimeError, AttributeError):
            log.debug("The model has moved or dropped a buffer", exc_info=True)
            self._groups = []
            return BufferCopy([])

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
        return self._groups


class CallbackStates:
    """Those that are small. ModelCheckpoint's is left out, since the files that it lists are not taken back."""

    def __init__(self, trainer: "pl.Trainer") -> None:
        self._trainer = trainer
        self._left_out: set[str] = set()

    def take(self) -> dict[str, Any]:
        states = {}
        for callback in self._trainer.callbacks:  # type: ignore[attr-defined]
            if callback in self._trainer.checkpoint_callbacks or callback.state_key in self._left_out:
                continue
            try:
                state = callback.state_dict() or {}
                state = state and _copy_if_small(state)
            except Exception:
                log.debug("A callback's state cannot be copied", exc_info=True)
                state = None
            if state is None:
                self._left_out.add(callback.state_key)
            elif state:
                states[callback.state_key] = state
        return states

    def put(self, states: dict[str, Any]) -> None:
        for callback in self._trainer.callbacks:  # type: ignore[attr-defined]
            if callback.state_key in states:
                callback.load_state_dict(states[callback.state_key])


def _copy_if_small(state: dict[str, Any]) -> dict[str, Any] | None:
    sizes: list[int] = []
    apply_to_collection(state, Tensor, lambda tensor: sizes.append(tensor.numel()))
    return copy.deepcopy(state) if sum(sizes) <= _LARGEST_CALLBACK_STATE else None
