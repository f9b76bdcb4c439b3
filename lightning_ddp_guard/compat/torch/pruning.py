"""The masks of ``torch.nn.utils.prune``, which turns a parameter ``w`` into ``w_orig`` and a buffer ``w_mask``.

A checkpoint of a pruned model either lacks the masks or fits no fresh model. So it is loaded as plain weights, and the
masks are applied once the optimizers have been made, in the parameters' first order.
"""

from typing import Any

from torch import Tensor, nn
from torch.nn.utils import prune


def masks_of(model: nn.Module) -> dict[str, Tensor]:
    """By the parameter's name before it was pruned."""
    masks = {name.removesuffix("_mask"): mask for name, mask in model.named_buffers() if name.endswith("_mask")}
    parameters = dict(model.named_parameters()) if masks else {}
    return {name: mask for name, mask in masks.items() if f"{name}_orig" in parameters}


def unprune(state_dict: dict[str, Any], masks: dict[str, Tensor], model: nn.Module) -> None:
    """Give the state the plain names, except where the model is pruned already."""
    for name in masks.keys() - masks_of(model).keys():
        if f"{name}_orig" in state_dict:
            state_dict[name] = state_dict.pop(f"{name}_orig")
            state_dict.pop(f"{name}_mask", None)


def prune_again(model: nn.Module, masks: dict[str, Tensor]) -> None:
    pruned = masks_of(model) if masks else {}
    for name, mask in masks.items():
        if name not in pruned:
            path, _, attribute = name.rpartition(".")
            owner = model.get_submodule(path)
            prune.custom_from_mask(owner, attribute, mask.to(getattr(owner, attribute).device))
