"""Every rank hands in an object and gets those of all ranks: in one collective, or two if some object is large.

``all_gather_object`` always takes two, sends the whole storage of a view, and rebuilds a tensor on its sender's device.
Here the first collective has a fixed slot for each rank, which starts with the message's length and holds most messages
whole.
"""

import contextlib
import io
import pickle
import struct
from collections.abc import Sequence
from typing import Any, TypeVar

import torch
import torch.distributed as dist
from torch import Tensor

from lightning_ddp_guard.monitor.guard import Guard

T = TypeVar("T")

_LENGTH = struct.Struct("<Q")
_SLOT_BYTES = (1 << 10, 1 << 14)  # of the first collective, per rank: least and most
_ALL_SLOTS_BYTES = 1 << 20


def world_size() -> int:
    if dist.is_available() and dist.is_initialized():
        return dist.get_world_size()
    return 1


def is_distributed(trainer: Any) -> bool:
    """False for a Trainer on one device, also in a process that belongs to somebody else's group."""
    return bool(1 < trainer.world_size == world_size())


def to_floats(scalars: Sequence[Tensor]) -> list[float]:
    """Read many scalars with one wait for their device."""
    if not scalars:
        return []
    return torch.stack([scalar.detach().to(scalars[0].device, torch.float64) for scalar in scalars]).tolist()


def exchange(name: str, mine: T) -> list[T]:
    """Return each rank's object, in rank order. Ranks that are to pair give the same ``name``.

    Tensors arrive detached: on the CPU if they were there, otherwise on this rank's own device.
    """
    stream = io.BytesIO()
    stream.seek(_LENGTH.size)
    _Pickler(stream, pickle.HIGHEST_PROTOCOL).dump((name, mine))
    message = stream.getbuffer()
    _LENGTH.pack_into(message, 0, len(message))
    slot = min(max(_ALL_SLOTS_BYTES // world_size(), _SLOT_BYTES[0]), _SLOT_BYTES[1])
    # gloo writes the result from a thread of its own, which may not touch an inference tensor.
    guard = Guard.current()
    with guard.named(name) if guard else contextlib.nullcontext(), torch.inference_mode(False):
        rows = _gather(message[:slot], slot)
        longest = max(_LENGTH.unpack_from(row)[0] for row in rows)
        if longest > slot:
            rests = _gather(message[slot:], longest - slot)
            rows = [memoryview(b"".join(halves)) for halves in zip(rows, rests, strict=True)]
    received = [pickle.loads(row[_LENGTH.size :]) for row in rows]
    for rank, (theirs, _) in enumerate(received):
        if theirs != name:  # where no gate has compared the names
            raise RuntimeError(
                f"Rank {dist.get_rank()} is gathering {name!r} while rank {rank} is gathering {theirs!r}. "
                "Every rank must make the same calls of compute() and gather_all(), in the same order."
            )
    return [value for _, value in received]


def _gather(data: memoryview, size: int) -> list[memoryview]:
    padded = bytearray(size)
    padded[: len(data)] = data
    mine = torch.frombuffer(padded, dtype=torch.uint8).to(_collective_device())
    everyone = mine.new_empty(world_size(), size)
    dist.all_gather(list(everyone), mine)
    return [row.data for row in everyone.cpu().numpy()]


def _collective_device() -> torch.device:
    kinds = [pair.partition(":")[0] for pair in dist.get_backend_config().split(",")]  # "cpu:gloo,cuda:nccl"
    return _own_device("cpu" if "cpu" in kinds else kinds[0])


def _own_device(kind: str) -> torch.device:
    current = getattr(getattr(torch, kind, None), "current_device", None)
    if kind == "cpu" or current is None:
        return torch.device(kind)
    return torch.device(kind, current())


class _Pickler(pickle.Pickler):
    """Sends a tensor's elements alone. torch's own way takes the whole storage of a view, and the sender's device."""

    def reducer_override(self, value: Any) -> Any:
        if not isinstance(value, Tensor) or value.layout != torch.strided or value.is_quantized or value.is_nested:
            return NotImplemented
        flat = torch.empty(value.numel(), dtype=value.dtype, device="cpu")
        flat.view(value.shape).copy_(value.detach())
        data = pickle.PickleBuffer(flat.view(torch.uint8).numpy().data)
        return _rebuild, (data, value.dtype, tuple(value.shape), value.device.type)


def _rebuild(data: bytearray, dtype: torch.dtype, shape: tuple[int, ...], kind: str) -> Tensor:
    flat = torch.frombuffer(data, dtype=dtype) if data else torch.empty(0, dtype=dtype)
    return flat.reshape(shape).to(_own_device(kind), copy=True)
