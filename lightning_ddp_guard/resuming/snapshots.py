"""Copies of what a batch changes before its optimizer step, and a resume point must therefore keep.

Beside the random generators, those are the buffers and the callbacks' states,
as data that ``weights_only=True`` accepts.
"""

import copy
from typing import TYPE_CHECKING, Any, NamedTuple

import torch
from lightning_utilities.core.apply_func import apply_to_collection
from torch import Tensor, nn

from lightning_ddp_guard._errors import log, tolerating
from lightning_ddp_guard.compat.torch import streams
from lightning_ddp_guard.compat.torch.weights import saved_buffers
from lightning_ddp_guard.records import group_by

if TYPE_CHECKING:
    import lightning.pytorch as pl

_MOST_BUFFER_BYTES = 1 << 22  # the smallest come first: running statistics are small, and large buffers constant
_LARGEST_CALLBACK_STATE = 1024  # in elements of its tensors

_Group = dict[str, tuple[nn.Module, str]]  # of one dtype and device, by name: the owner and the attribute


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
