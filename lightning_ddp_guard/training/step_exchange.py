"""The step exchange: a table with a row of numbers from each rank, made by one collective and read later."""

import contextlib
from collections.abc import Sequence
from enum import IntEnum

import numpy as np
import torch
import torch.distributed as dist
from numpy.typing import NDArray
from torch import Tensor

from lightning_ddp_guard.compat.torch.c10d import all_gather_small
from lightning_ddp_guard.monitor.guard import Guard

Table = NDArray[np.float64]


class StepColumn:
    """Those of a step's exchange. It is no enum, since a step looks up a dozen of them."""

    # Flags that are zero on every rank in an ordinary step
    PART = 0  # a `StepOutcome`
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


class StepOutcome(IntEnum):
    """What a rank has done in a step."""

    TRAINED = 0
    SKIPPED = 1  # it had a batch, and gave no loss
    IDLE = 2  # its data has ended


class StepExchange:
    """Making one is a collective, for which the host does not wait. A row is ``numbers`` and then ``scalars``."""

    def __init__(
        self, name: str, device: torch.device, numbers: Sequence[float], scalars: Sequence[Tensor] = ()
    ) -> None:
        self._row = torch.from_numpy(np.array(numbers, np.float64)).to(device, non_blocking=True)
        if scalars:
            self._row = torch.cat((self._row, torch.stack([scalar.to(device) for scalar in scalars])))
        self._rows = self._copy = self._row.new_empty(dist.get_world_size() * len(self._row))
        guard = Guard.current()
        with guard.named(name) if guard else contextlib.nullcontext():
            all_gather_small(self._rows, self._row)
        self._copied = None
        if device.type == "cuda":  # so that `read` waits for this table alone, and not for the backward behind it
            self._copy = self._rows.to("cpu", non_blocking=True)
            self._copied = torch.cuda.current_stream(device).record_event()
        self._table: Table | None = None

    def read(self) -> Table:
        """Wait for the table, the first time."""
        if self._table is None:
            if self._copied is not None:
                self._copied.synchronize()
            self._table = self._copy.cpu().numpy().reshape(-1, len(self._row))
        return self._table

    def against_the_mean(self, column: int) -> Tensor:
        """This rank's number over the mean of all ranks', on the device. For equal whole numbers it is exactly 1."""
        everyone = self._rows[column :: len(self._row)]
        return self._row[column] * len(everyone) / everyone.sum()
