"""CUDA's events and side streams: how to learn what a device has done, and read it, while its main stream is blocked.

Other devices are taken to do their work at once. The watchdog may call nothing here.
"""

import contextlib
from collections.abc import Iterator
from typing import Protocol

import torch

_POOLED_STREAMS = 32  # torch hands these out in turn, also to NCCL


class Event(Protocol):
    """A place in a device's stream of work."""

    def query(self) -> bool:
        """Whether the device has got there."""

    def synchronize(self) -> None:
        """Wait until it has, with the GIL released."""


def record_event(device: torch.device) -> Event | None:
    """The end of the work that the calling thread has enqueued; or None, if the device has no such queue."""
    if device.type != "cuda" or torch.cuda.is_current_stream_capturing():
        return None
    event: Event = torch.cuda.current_stream(device).record_event(torch.cuda.Event(blocking=True))
    return event


def use_in_thread(device: torch.device) -> None:
    """Call it first in a new thread, which would otherwise make a context on the first GPU."""
    if device.type == "cuda":
        torch.cuda.set_device(device)


@contextlib.contextmanager
def side_stream(device: torch.device) -> Iterator[None]:
    """In the block, a copy to the host does not wait for the device's other work, so the tensor must be ready.

    Copy contiguous tensors, and do nothing else: a kernel that the process has not used yet waits for the whole device.
    """
    if device.type != "cuda":
        yield
        return
    pool = (torch.cuda.Stream(device) for _ in range(_POOLED_STREAMS))
    with torch.cuda.stream(next((stream for stream in pool if stream.query()), None)):
        yield
