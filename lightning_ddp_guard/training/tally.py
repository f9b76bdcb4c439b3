"""The tally: a table with a row of numbers from each rank, made by one all_reduce and read by the host later."""

import contextlib
from collections.abc import Sequence
from enum import IntEnum

import numpy as np
import torch
import torch.distributed as dist
from numpy.typing import NDArray
from torch import Tensor

from lightning_ddp_guard.monitor.guard import Guard

Table = NDArray[np.float64]


class Column:
    """Those of a step's tally. It is no enum, since a step looks up a dozen of them."""

    # Flags that are zero on every rank in an ordinary step
    PART = 0  # a `Part`
    IS_LAST = 1  # the rank has no further batch
    SIGTERM = 2
    NEW_NAMES = 3  # it has logged a synced value that has no column yet
    OWN_COLLECTIVES = 4  # its step has just been seen to make some
    FLAGS = slice(0, 5)

    WEIGHT = 5  # of its batch, in the joined batch of all ranks
    TIMINGS = slice(6, 11)  # of an earlier step: see `Timings`
    # From here on, the numbers come from the device
    LOSS = 11
    VALUES = slice(12, None)  # the synced values that it has logged


class Part(IntEnum):
    """What a rank has done in a step."""

    TRAINED = 0
    SKIPPED = 1  # it had a batch, and gave no loss
    IDLE = 2  # its data has ended


class Tally:
    """Making one is a collective, for which the host does not wait. A row is ``numbers`` and then ``scalars``.

    Each rank fills its own row of a table of zeros, and the sum is the whole. Unlike an all_gather, NCCL does that in a
    time that grows with the logarithm of the ranks.
    """

    def __init__(
        self, name: str, device: torch.device, numbers: Sequence[float], scalars: Sequence[Tensor] = ()
    ) -> None:
        self.on_device = torch.zeros(
            dist.get_world_size(), len(numbers) + len(scalars), dtype=torch.float64, device=device
        )
        row = self.on_device[dist.get_rank()]
        row[: len(numbers)].copy_(torch.from_numpy(np.array(numbers, np.float64)), non_blocking=True)
        if scalars:
            row[len(numbers) :].copy_(torch.stack([scalar.to(device) for scalar in scalars]))
        guard = Guard.current()
        with guard.named(name) if guard else contextlib.nullcontext():
            dist.all_reduce(self.on_device)
        self._copy, self._copied = self.on_device, None
        if device.type == "cuda":  # so that `read` waits for this table alone, and not for the backward behind it
            self._copy = self.on_device.to("cpu", non_blocking=True)
            self._copied = torch.cuda.current_stream(device).record_event()
        self._table: Table | None = None

    def read(self) -> Table:
        """Wait for the table, the first time."""
        if self._table is None:
            if self._copied is not None:
                self._copied.synchronize()
            self._table = self._copy.cpu().numpy()
        return self._table
