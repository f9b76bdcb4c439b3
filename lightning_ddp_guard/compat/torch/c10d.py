"""torch.distributed's private side: the ProcessGroup methods, their arguments, and the default store."""

import importlib
import threading
from collections.abc import Callable, Sequence
from datetime import timedelta
from types import FrameType
from typing import Any, NamedTuple

import torch
import torch.distributed as dist
from torch import Tensor
from torch.distributed import distributed_c10d

from lightning_ddp_guard._patching import Patches, Proceed, Wrapper
from lightning_ddp_guard.compat.features import Feature, names_in
from lightning_ddp_guard.compat.torch.groups import BACKENDS

C10D_FILE = distributed_c10d.__file__
# Of `uncompiled`, of `around_waits`, and of wrapt without its C part.
WRAPPER_FILES = (
    *("eval_frame.py", "torch/_compile.py", "compat/torch/execution.py"),
    *("compat/torch/waits.py", "wrapt/wrappers.py"),
)

# Where a collective that was started earlier is waited for: a file's ending, and part of a function's name.
_WAITS = (
    ("/_functional_collectives.py", ""),
    ("/_fsdp_collectives.py", "copy_out"),
    ("/partition_parameters.py", "wait"),
    ("/compat/torch/c10d.py", "wait_for"),
)

_GROUP = "torch.distributed:ProcessGroup"
_COUNTING = names_in(_GROUP, "_get_sequence_number_for_group", "_start_coalescing", "_end_coalescing")
_STORE = "torch.distributed.distributed_c10d:_get_default_store"
MONITORING = Feature("the job goes on unguarded", (*_COUNTING, *BACKENDS, _STORE))
_RENDEZVOUS = "torch.distributed.rendezvous"
_STORE_PREFIX = Feature("a restarted job may read stale addresses", (f"{_RENDEZVOUS}:_create_c10d_store",))
_NEW_STORES = Feature("the network is not checked at start-up", _STORE_PREFIX.names)
BUFFER_BROADCASTS = Feature("DDP's broadcasts of buffers are not compared", ("torch.distributed:_broadcast_coalesced",))


class Arguments(NamedTuple):
    """What the ranks must agree on, and the shape for the message."""

    dtype: torch.dtype | None = None
    count_: int | None = None
    root: int | None = None
    reduction: Any = None
    shape: torch.Size | None = None
    device: torch.device | None = None


Reader = Callable[[Sequence[Any]], Arguments]


class Method(NamedTuple):
    """A method of ProcessGroup."""

    op: str  # as messages name it
    read: Reader = lambda args: Arguments()
    ordered: bool = True  # false for calls that some ranks may make more often than others


def _first(tensors: Any) -> Tensor:
    while not isinstance(tensors, Tensor):
        tensors = tensors[0]
    return tensors


def _total(tensors: Any) -> int:
    return tensors.numel() if isinstance(tensors, Tensor) else sum(map(_total, tensors))


def _reader(sized: int, shown: int, rooted: bool = False, reduces: bool = False) -> Reader:
    """The elements of argument ``sized`` must agree in number; argument ``shown`` is the rank's own tensor."""

    def read(args: Sequence[Any]) -> Arguments:
        own, options = _first(args[shown]), args[-1]
        root = getattr(options, "rootRank", None) if rooted else None
        reduction = options.reduceOp.op if reduces and hasattr(options, "reduceOp") else None
        return Arguments(own.dtype, _total(args[sized]), root, reduction, own.shape, own.device)

    return read


def _all_to_all_single(args: Sequence[Any]) -> Arguments:
    evenly = not args[2] and not args[3]
    return Arguments(args[1].dtype, args[1].numel() if evenly else None, shape=args[1].shape, device=args[1].device)


def _all_to_all(args: Sequence[Any]) -> Arguments:
    own = _first(args[1])
    return Arguments(own.dtype, device=own.device)


def _message(args: Sequence[Any]) -> Arguments:
    return Arguments(_first(args[0]).dtype, _total(args[0]), args[1] if len(args) > 2 else None)


# Gathers are sized by their output and scatters by their input, because NCCL lets the parts differ in size.
# The methods' names differ between releases: those that are absent are passed over.
_ALL_GATHER = Method("all_gather", _reader(0, 1))
_REDUCE_SCATTER = Method("reduce_scatter", _reader(1, 0, reduces=True))
_METHODS = [
    (Method("all_reduce", _reader(0, 0, reduces=True)), ["allreduce", "allreduce_coalesced"]),
    (Method("broadcast", _reader(0, 0, rooted=True)), ["broadcast"]),
    (Method("reduce", _reader(0, 0, rooted=True, reduces=True)), ["reduce"]),
    (_ALL_GATHER, ["allgather", "all_gather_single", "_allgather_base"]),
    (_ALL_GATHER, ["allgather_coalesced", "all_gather_single_coalesced", "allgather_into_tensor_coalesced"]),
    (Method("gather", _reader(1, 1, rooted=True)), ["gather"]),
    (Method("scatter", _reader(0, 0, rooted=True)), ["scatter"]),
    (_REDUCE_SCATTER, ["reduce_scatter", "reduce_scatter_single", "_reduce_scatter_base"]),
    (_REDUCE_SCATTER, ["reduce_scatter_single_coalesced", "reduce_scatter_tensor_coalesced"]),
    (Method("all_to_all", _all_to_all_single), ["all_to_all_single", "alltoall_base"]),
    (Method("all_to_all", _all_to_all), ["alltoall"]),
    (Method("barrier"), ["barrier"]),
    (Method("send", _message, ordered=False), ["send"]),
    (Method("recv", _message, ordered=False), ["recv", "recv_anysource"]),
    (Method("monitored_barrier", ordered=False), ["monitored_barrier"]),
]


def methods() -> dict[str, Method]:
    """The methods of ProcessGroup that communicate, by name."""
    return {name: method for method, names in _METHODS for name in names if hasattr(dist.ProcessGroup, name)}


def wrap_buffer_broadcast(patches: Patches, wrapper: Wrapper) -> None:
    """The function through which DDP syncs module state. It takes the group and the tensors first."""
    if BUFFER_BROADCASTS.is_available(warn=dist.get_rank() == 0):
        patches.wrap(dist, "_broadcast_coalesced", wrapper)


def wrap_coalescing(patches: Patches, start: Wrapper, end: Wrapper) -> None:
    patches.wrap(dist.ProcessGroup, "_start_coalescing", start)
    patches.wrap(dist.ProcessGroup, "_end_coalescing", end)


def device_type(args: Sequence[Any], kwargs: dict[str, Any]) -> str | None:
    """The type of device that a call is for, which picks the group's backend. A barrier has it in its options."""
    for argument in (*args, *kwargs.values()):
        while isinstance(argument, list | tuple) and argument:
            argument = argument[0]
        if isinstance(device := getattr(argument, "device", None), torch.device):
            return device.type
    return None


def blocks(caller: FrameType) -> bool:
    """Whether the function that called a ProcessGroup method goes on to wait for it."""
    return caller.f_code.co_filename == C10D_FILE and not caller.f_locals.get("async_op", True)


def is_waiting(stack: Sequence[tuple[str, int, str]]) -> bool:
    """Whether a thread that stands still with this stack, outermost frame first, is waiting for a collective."""
    callers = (frame for frame in reversed(stack) if not frame[0].endswith(("torch/_ops.py", *WRAPPER_FILES)))
    file, _, function = next(callers, ("", 0, ""))
    return file == C10D_FILE or any(file.endswith(end) and word in function for end, word in _WAITS)


def collectives_made() -> int:
    """By this rank, in the group of all ranks."""
    world: Any = dist.group.WORLD
    return int(world._get_sequence_number_for_group())


def all_gather_small(output: Tensor, tensor: Tensor) -> Any:
    """Start an all_gather of a few numbers into a flat tensor, by the call with the least delay.

    On the CPU it returns the work to wait for. A device's stream keeps the order by itself.
    """
    if tensor.is_cpu:  # gloo's all_gather passes the parts round a ring, where this sends as many messages at once
        world: Any = dist.group.WORLD
        return world.alltoall_base(output, torch.cat([tensor] * (output.numel() // tensor.numel())), [], [])
    # torch 2.13 has renamed it, and warns of the old name
    return (getattr(dist, "all_gather_single", None) or dist.all_gather_into_tensor)(output, tensor)


def wait_for(work: Any) -> None:
    """For work or None. By this function's name, the watchdog knows that the thread waits for other ranks."""
    if work is not None:
        work.wait()


def without_broadcasts() -> Patches:
    """For a ``with`` block."""
    patches = Patches()
    patches.set(dist, "broadcast", lambda *_, **__: None)
    return patches


def prefix_new_stores(patches: Patches, prefix: str) -> None:
    """Put the keys of the stores that ``init_process_group`` makes from the environment under ``prefix``."""
    if _STORE_PREFIX.is_available(warn=False):
        module = importlib.import_module(_RENDEZVOUS)
        patches.wrap(module, "_create_c10d_store", lambda make, _, a, kw: dist.PrefixStore(prefix, make(*a, **kw)))


def before_new_store(patches: Patches, listener: Callable[[tuple[str, int], int, int, timedelta], None]) -> None:
    """Tell ``listener`` of the address, rank, world size and timeout with which a group is about to make its store.

    ``patches`` are undone first, so the listener may put one of its own in this place.
    """

    def make(_: Proceed, __: object, args: Any, kwargs: Any) -> Any:
        patches.undo()
        host, port, rank, size, timeout = args[:5]
        listener((host, port), rank, size, timeout)
        return module._create_c10d_store(*args, **kwargs)

    if _NEW_STORES.is_available():
        module = importlib.import_module(_RENDEZVOUS)
        patches.wrap(module, "_create_c10d_store", make)


def default_store() -> dist.Store:
    return distributed_c10d._get_default_store()


def is_link_error(error: BaseException) -> bool:
    """Whether the backend raised this because of a peer, rather than the user's code because of itself."""
    if isinstance(error, dist.DistNetworkError):
        return True
    signs = ("gloo/transport", "closed by peer", "reset by peer", "ncclRemoteError", "communicator was aborted")
    return isinstance(error, RuntimeError) and any(sign in str(error) for sign in signs)


class _CollectiveStarted(BaseException):
    """Ends a trial before its first collective. The user's ``except Exception`` lets it pass."""


def starts_collective(function: Callable[[], object]) -> bool:
    """Call the function, and stop it if it comes to a collective. The other ranks notice nothing."""
    thread = threading.get_ident()

    def refuse(wrapped: Proceed, _: object, args: Any, kwargs: Any) -> Any:
        if threading.get_ident() == thread:
            raise _CollectiveStarted
        return wrapped(*args, **kwargs)

    with Patches() as patches:
        for name in methods():
            patches.wrap(dist.ProcessGroup, name, refuse)
        try:
            function()
        except _CollectiveStarted:
            return True
    return False
