"""Every rank hands in an object and gets those of all ranks: in one collective, or more if some object is large.

``all_gather_object`` always takes two, sends the whole storage of a view, and rebuilds a tensor on its sender's device.
Here the first collective has a fixed slot for each rank, which starts with the message's length and holds most messages
whole. The rest follows in pieces, so that the device of a backend such as NCCL never holds more than one of them.
"""

import contextlib
import functools
import hashlib
import io
import pickle
import struct
import weakref
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Any, TypeVar

import torch
import torch.distributed as dist
from torch import Tensor

from lightning_ddp_guard.monitor.guard import Guard

if TYPE_CHECKING:
    import lightning.pytorch as pl

T = TypeVar("T")

_LENGTH = struct.Struct("<Q")
_SLOT_BYTES = (1 << 10, 1 << 14)  # of the first collective, per rank: least and most
_ALL_SLOTS_BYTES = 1 << 20
_PIECE_BYTES = 1 << 24  # of each later collective, over all ranks

# By id: a weak reference to a tensor that is still on the CPU, and where it belongs.
Arrivals = dict[int, tuple[Callable[[], Tensor | None], torch.device]]


def world_size() -> int:
    if dist.is_available() and dist.is_initialized():
        return dist.get_world_size()
    return 1


def is_distributed(trainer: "pl.Trainer") -> bool:
    """False for a Trainer on one device, also in a process that belongs to somebody else's group."""
    return 1 < trainer.world_size == world_size()


def to_floats(scalars: Sequence[Tensor]) -> list[float]:
    """Read many scalars with one wait for their device."""
    if not scalars:
        return []
    return torch.stack([scalar.detach().to(scalars[0].device, torch.float64) for scalar in scalars]).tolist()


def interleaved(parts: Sequence[Sequence[T]]) -> list[T]:
    """The first item of each part, then the second of each, and so on: the order before a sampler split them."""
    return [part[n] for n in range(max(map(len, parts), default=0)) for part in parts if n < len(part)]


def digest(value: object) -> bytes:
    """A digest of what ``exchange`` would send, by which ranks can compare large objects."""
    stream = io.BytesIO()
    _Pickler(stream, pickle.HIGHEST_PROTOCOL).dump(value)
    return hashlib.blake2b(stream.getbuffer(), digest_size=8).digest()


def exchange(name: str, mine: T, arrivals: Arrivals | None = None) -> list[T]:
    """Return each rank's object, in rank order. Ranks that are to pair give the same ``name``.

    Tensors arrive detached: on the CPU if they were there, otherwise on this rank's own device. With ``arrivals``
    they all stay on the CPU, and are listed there for the caller to move.
    """
    stream = io.BytesIO()
    stream.seek(_LENGTH.size)
    _Pickler(stream, pickle.HIGHEST_PROTOCOL).dump((name, mine))
    message = stream.getbuffer()
    _LENGTH.pack_into(message, 0, len(message))
    # gloo writes the result from a thread of its own, which may not touch an inference tensor.
    guard = Guard.current()
    with guard.named(name) if guard else contextlib.nullcontext(), torch.inference_mode(False):
        rows = _gather_whole(message)
    if arrivals is None:
        received = [pickle.loads(row[_LENGTH.size :]) for row in rows]
    else:
        received = [_HostUnpickler(row[_LENGTH.size :], arrivals).load() for row in rows]
    for rank, (theirs, _) in enumerate(received):
        if theirs != name:  # where no gate has compared the names
            raise RuntimeError(
                f"Rank {dist.get_rank()} is gathering {name!r} while rank {rank} is gathering {theirs!r}. "
                "Every rank must make the same calls of compute() and gather_all(), in the same order."
            )
    return [value for _, value in received]


def _gather_whole(message: memoryview) -> list[memoryview]:
    slot = min(max(_ALL_SLOTS_BYTES // world_size(), _SLOT_BYTES[0]), _SLOT_BYTES[1])
    heads = _gather(message[:slot], slot)
    lengths = [_LENGTH.unpack_from(head)[0] for head in heads]
    longest, piece = max(lengths), max(_PIECE_BYTES // world_size(), slot)
    if longest <= slot:
        return heads
    rows = [bytearray(head) for head in heads]
    for start in range(slot, longest, piece):
        pieces = _gather(message[start : start + piece], min(piece, longest - start))
        for row, length, more in zip(rows, lengths, pieces, strict=True):
            if length > start:
                row += more[: length - start]
    return [memoryview(row) for row in rows]


def _gather(data: memoryview, size: int) -> list[memoryview]:
    padded = bytearray(size)
    padded[: len(data)] = data
    mine = torch.frombuffer(padded, dtype=torch.uint8).to(_collective_device())
    everyone = mine.new_empty(world_size(), size)
    dist.all_gather(list(everyone), mine)
    flat = everyone.cpu().numpy().reshape(-1).data
    return [flat[start : start + size] for start in range(0, len(flat), size)]


def _collective_device() -> torch.device:
    """One that the main backend serves. A second backend may be in use by another thread, as for ``async_save``."""
    kinds = [pair.partition(":")[0] for pair in dist.get_backend_config().split(",")]  # "cpu:gloo,cuda:nccl"
    if (guard := Guard.current()) and guard.main_devices:
        kinds = sorted(guard.main_devices)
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


class _HostUnpickler(pickle.Unpickler):
    """Leaves every tensor on the CPU, and notes in ``arrivals`` the device on which it belongs."""

    def __init__(self, data: memoryview, arrivals: Arrivals) -> None:
        super().__init__(io.BytesIO(data))
        self._arrivals = arrivals

    def find_class(self, module: str, name: str) -> Any:
        found = super().find_class(module, name)
        return functools.partial(_rebuild_on_host, self._arrivals) if found is _rebuild else found


def _rebuild_on_host(
    arrivals: Arrivals, data: bytearray, dtype: torch.dtype, shape: tuple[int, ...], kind: str
) -> Tensor:
    tensor = _rebuild(data, dtype, shape, "cpu")
    if kind != "cpu":
        arrivals[id(tensor)] = weakref.ref(tensor), _own_device(kind)
    return tensor
