"""A look at a model's weights that works whether or not they are sharded."""

import math
from collections.abc import Iterable, Mapping
from typing import Any

import torch
from torch import Tensor

from lightning_ddp_guard.compat.torch.pruning import masks_of

_MOST_SAMPLED, _ELEMENTS = 64, 16


@torch.no_grad()
def first_unsound(tensors: Mapping[str, Tensor]) -> str | None:
    """The first that holds NaN or +inf on this rank. Models use -inf on purpose, to forbid something."""
    pieces = {name: piece for name, tensor in tensors.items() if is_dense_float(piece := _own_part(tensor))}
    if not pieces:
        return None
    device = next(iter(pieces.values())).device
    sound = torch.stack([(piece.max() < math.inf).to(device) for piece in pieces.values()]).tolist()
    return next((name for name, is_sound in zip(pieces, sound, strict=True) if not is_sound), None)


class Sampler:
    """Takes a few elements of a few trainable parameters, on their device and without waiting for it."""

    def __init__(self, parameters: Iterable[Tensor]) -> None:
        trainable = [parameter for parameter in parameters if parameter.requires_grad]
        self._parameters = trainable[:: len(trainable) // _MOST_SAMPLED + 1]

    @torch.no_grad()
    def take(self) -> list[Tensor]:
        pieces = [piece.flatten() for piece in map(_own_part, self._parameters) if is_dense_float(piece)]
        return [piece[:: len(piece) // _ELEMENTS + 1].clone() for piece in pieces]


def are_equal(first: list[Tensor], second: list[Tensor]) -> bool:
    """Of two samples. NaN equals NaN."""
    return repr([piece.cpu().tolist() for piece in first]) == repr([piece.cpu().tolist() for piece in second])


class WeightWatch:
    """Tells from a sample whether a model's weights, or its pruning masks, have changed since it was made."""

    def __init__(self, model: torch.nn.Module) -> None:
        self._model, self._sampler = model, Sampler(model.parameters())
        self._sample, self._masks = self._sampler.take(), masks_of(model)

    def has_changed(self) -> bool:
        is_pruned = any(mask is not self._masks.get(name) for name, mask in masks_of(self._model).items())
        return is_pruned or not are_equal(self._sampler.take(), self._sample)


class WeightCopy:
    """This rank's part of a model's parameters and saved buffers, on the host."""

    def __init__(self, model: torch.nn.Module) -> None:
        self._model = model
        self._copies = {name: piece.to("cpu", copy=True) for name, piece in own_tensors(self._model).items()}

    @torch.no_grad()
    def put_back(self) -> None:
        for name, piece in own_tensors(self._model).items():
            if name in self._copies and self._copies[name].shape == piece.shape:
                piece.copy_(self._copies[name])


def own_tensors(model: torch.nn.Module) -> dict[str, Tensor]:
    """This rank's part of each parameter and saved buffer."""
    tensors: dict[str, Tensor] = dict(model.named_parameters())
    for prefix, owner in model.named_modules():
        tensors |= {f"{prefix}.{name}": buffer for name, buffer in saved_buffers(owner).items()}
    return {name: piece.detach() for name, tensor in tensors.items() if _is_dense(piece := _own_part(tensor))}


def saved_buffers(module: torch.nn.Module) -> dict[str, Tensor]:
    """The module's own buffers that checkpoints hold. ``state_dict`` would run hooks, and FSDP's are collectives."""
    unsaved = module._non_persistent_buffers_set
    return {name: buffer for name, buffer in module.named_buffers(recurse=False) if name not in unsaved}


def _own_part(tensor: Any) -> Any:
    """A DTensor's shard, or ZeRO-3's."""
    return getattr(tensor, "_local_tensor", getattr(tensor, "ds_tensor", tensor))


def _is_dense(tensor: Any) -> bool:
    """Quantized and lazy parameters are of other classes, and FSDP frees the storage of some."""
    is_plain = type(tensor) in (Tensor, torch.nn.Parameter) and tensor.layout == torch.strided and not tensor.is_meta
    return bool(is_plain and tensor.numel() and tensor.untyped_storage().size())


def is_dense_float(tensor: Any) -> bool:
    return _is_dense(tensor) and tensor.is_floating_point() and tensor.element_size() > 1


def version_of(tensor: Tensor) -> int | None:
    """A count of the changes in place. A tensor that was made under ``inference_mode`` has none."""
    return None if tensor.is_inference() else tensor._version
