"""The places in Python where a rank is made to wait for a collective."""

import functools
from collections.abc import Callable
from typing import Any

import torch
import torch.distributed as dist

from lightning_ddp_guard._patching import Patches, Proceed
from lightning_ddp_guard.compat.torch.c10d import methods
from lightning_ddp_guard.compat.torch.execution import uncompiled


def around_waits(patches: Patches, on_cuda: bool, start: Callable[[Any], bool], end: Callable[[], None]) -> None:
    """Call ``start`` before each, with the stream that waits unless it is the current one. If true, ``end`` follows.

    On gloo the host blocks in ``Work.wait``. On NCCL a stream waits: there, or in the call itself, or for the event of
    another stream that communicates, as under FSDP.
    """

    def wait(is_streams: bool, wrapped: Proceed, owner: object, args: Any, kwargs: Any) -> Any:
        if not start(owner if is_streams else None):
            return wrapped(*args, **kwargs)
        try:
            return wrapped(*args, **kwargs)
        finally:
            end()

    places: list[tuple[type, str]] = [(dist.Work, "wait")]
    if on_cuda:
        places += [(torch.cuda.Stream, "wait_event"), *((dist.ProcessGroup, name) for name in methods())]
    for owner, name in places:
        patches.wrap(owner, name, uncompiled(functools.partial(wait, owner is torch.cuda.Stream)))
