"""What a backend such as NCCL has enqueued and not completed, and how to get tensors off its device.

Such a collective returns as soon as it is enqueued, and the host blocks at its next read of the device. A collective
that never completes blocks the device for good, with everything behind it.
"""

import copy
import json
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
import torch.distributed as dist

from lightning_ddp_guard._deadlines import TIMING, now, polling
from lightning_ddp_guard._durations import format_duration
from lightning_ddp_guard._errors import tolerating
from lightning_ddp_guard.compat.torch import streams


class Queue(NamedTuple):
    """Collectives, summed over this rank's groups."""

    in_flight: int
    completed: int


def uses_nccl() -> bool:
    return dist.is_initialized() and "nccl" in dist.get_backend()


def queue() -> Queue | None:
    """By Flight Recorder's numbers; None where it keeps none. Without its entries it makes no CUDA call."""
    dump = getattr(getattr(torch._C, "_distributed_c10d", None), "_dump_nccl_trace_json", None)
    with tolerating(RuntimeError, TypeError, ValueError, KeyError, when="reading Flight Recorder"):
        groups = json.loads(dump(includeCollectives=False)).get("pg_status") if dump else None
        if groups:
            enqueued = [max(0, int(group["last_enqueued_collective"])) for group in groups.values()]
            completed = [max(0, int(group["last_completed_collective"])) for group in groups.values()]
            return Queue(sum(map(max, enqueued, completed)) - sum(completed), sum(completed))
    return None


def collectives_since(nanoseconds: int) -> list[str]:
    """The names of this rank's since that ``time.time_ns()``, as far as Flight Recorder has kept them."""
    names = []
    for dump in ("_dump_fr_trace_json", "_dump_nccl_trace_json"):
        with tolerating(AttributeError, RuntimeError, ValueError, KeyError, when="reading Flight Recorder"):
            entries = json.loads(getattr(torch._C._distributed_c10d, dump)()).get("entries", ())
            names += [entry["profiling_name"] for entry in entries if entry["time_created_ns"] >= nanoseconds]
    return names


class Blocked(RuntimeError):
    """A device will not come to the end of its work."""


class DeviceWatch:
    """Tells a busy device from a blocked one, without waiting for either. It asks CUDA, so the watchdog may not.

    A device with no collective in flight is merely busy. So is one whose collective waits while ``any_is_busy`` says
    that some rank's device is on its way there.
    """

    def __init__(self, device: torch.device, any_is_busy: Callable[[], bool] = lambda: False) -> None:
        self._device, self._any_is_busy = device, any_is_busy
        self._completed: int | None = None
        self._moved_at = now()

    def await_idle(self) -> None:
        """Wait for the work that has been enqueued so far. Raises Blocked."""
        end = streams.record_event(self._device)
        for _ in polling(TIMING.busy_device):
            if not self.count_in_flight() and (end is None or end.query()):
                return
        raise Blocked(f"its device is still busy after {format_duration(TIMING.busy_device)}")

    def await_event(self, event: streams.Event | None) -> None:
        """Wait for the work before it, whatever has been enqueued since. Raises Blocked."""
        for _ in polling(TIMING.busy_device):
            if event is None or event.query():
                return
            self.count_in_flight()
        raise Blocked(f"its device is still busy after {format_duration(TIMING.busy_device)}")

    def count_in_flight(self) -> int:
        """For calling again and again. Raises Blocked once the collectives have stood still for a while."""
        in_flight, completed = queue() or Queue(0, 0)
        if not in_flight or completed != self._completed or self._any_is_busy():
            self._completed, self._moved_at = completed, now()
        elif now() - self._moved_at > TIMING.device:
            raise Blocked("its device is blocked behind a collective that cannot complete")
        return in_flight


def on_host(state: Any, copies: dict[object, torch.Tensor] | None = None) -> Any:
    """A checkpoint with its tensors on the CPU. ``Tensor.cpu`` lets go of the GIL as it waits; ``torch.save`` does not.

    Tied weights stay one tensor, and a state dict keeps its ``_metadata``.
    """
    copies = {} if copies is None else copies
    if isinstance(state, torch.Tensor):
        key: object = id(state)
        if type(state) is torch.Tensor and state.layout == torch.strided and state.data_ptr():
            key = state.device, state.data_ptr(), state.dtype, state.shape, state.stride()
        if key not in copies:
            copies[key] = state if state.is_meta else state.cpu()
        return copies[key]
    if type(state) in (list, tuple):
        return type(state)(on_host(item, copies) for item in state)
    if isinstance(state, dict):
        moved = {name: twin for name, item in state.items() if (twin := on_host(item, copies)) is not item}
        if moved:
            state = copy.copy(state)
            state.update(moved)
    return state
