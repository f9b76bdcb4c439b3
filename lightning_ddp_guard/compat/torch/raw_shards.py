"""One rank's part of an FSDP or DeepSpeed model and its optimizer, as it lies in memory.

Both make their own checkpoints with collectives and kernels. Reading this takes neither, so it works in the middle of a
blocked step. It fits only the same ranks and the same sharding.
"""

import pkgutil
from typing import Any

import torch
from torch import Tensor, nn

from lightning_ddp_guard.compat.torch.weights import own_tensors

FLAT = "flat parameter "  # begins the name of an FSDP shard
_COUNTERS = ("global_steps", "global_samples", "micro_steps", "skipped_steps")  # of DeepSpeed's engine
_RECORDS = (
    *(f"deepspeed.runtime.fp16.loss_scaler:{name}" for name in ("LossScaler", "DynamicLossScaler")),
    "deepspeed.runtime.zero.config:ZeroStageEnum",
    "deepspeed.utils.tensor_fragment:fragment_address",
)


def is_supported(model: Any) -> bool:
    """DeepSpeed's experts differ from rank to rank in ways of their own, and without ZeRO it has other optimizers."""
    if _is_engine(model):
        return bool(model.zero_optimization() and not model.has_moe_layers)
    return bool(_flat_shards(model))


def is_replicated(model: Any) -> bool:
    """Whether every rank has the same ``weights_of``, as under ZeRO 1 and 2."""
    return _is_engine(model) and not model.zero_optimization_partition_weights()


def weights_of(model: Any) -> dict[str, Tensor]:
    if _is_engine(model):
        return own_tensors(model.module)
    views = {name for name, each in model.named_parameters() if getattr(each, "_fsdp_flattened", False)}
    others = {
        name: each for name, each in own_tensors(model).items() if name not in views and "_flat_param" not in name
    }
    return _flat_shards(model) | others


def state_of(model: Any, optimizer: Any) -> dict[str, Any]:
    if _is_engine(model):
        return {"zero": model.optimizer.state_dict(), **{name: getattr(model, name) for name in _COUNTERS}}
    return dict(optimizer.state_dict())


@torch.no_grad()
def load(model: Any, optimizers: list[Any], weights: dict[str, Tensor], states: list[dict[str, Any]]) -> None:
    """A collective. Raises RuntimeError or KeyError if the model is sharded otherwise."""
    for name, tensor in weights_of(model).items():
        tensor.copy_(weights[name].view(tensor.shape))
    if not _is_engine(model):
        for optimizer, state in zip(optimizers, states, strict=True):
            optimizer.load_state_dict(state)
        return
    everyones = [states[0]["zero"]] * torch.distributed.get_world_size()  # of which it reads this rank's
    model.optimizer.load_state_dict(everyones, load_optimizer_states=True, load_from_fp32_weights=True)
    for name in _COUNTERS:
        setattr(model, name, states[0][name])


def classes_in_states(model: Any) -> list[Any]:
    """DeepSpeed's own records, which torch must be allowed to load."""
    return list(map(pkgutil.resolve_name, _RECORDS)) if _is_engine(model) else []


def _is_engine(model: object) -> bool:
    return hasattr(type(model), "zero_optimization")


def _flat_shards(model: nn.Module) -> dict[str, Tensor]:
    """In a forward or a backward, the parameters themselves are views of the gathered weights."""
    handles = (getattr(module, "_handle", None) for module in model.modules() if hasattr(type(module), "fsdp_modules"))
    flats = [handle.flat_param for handle in handles if handle is not None]
    return {f"{FLAT}{number}": getattr(flat, "_local_shard", flat).detach() for number, flat in enumerate(flats)}
