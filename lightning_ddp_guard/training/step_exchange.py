"""The step exchange: a table with a row of numbers from each rank, made by one collective and read later."""

import contextlib
from collections.abc import Sequence
from enum import IntEnum
from operator import attrgetter
from typing import TYPE_CHECKING

import numpy as np
import torch
import torch.distributed as dist
from numpy.typing import NDArray
from torch import Tensor

from lightning_ddp_guard.compat.lightning.results import LogCall, Results
from lightning_ddp_guard.compat.torch.c10d import all_gather_small
from lightning_ddp_guard.loop import Scope
from lightning_ddp_guard.monitor.guard import Guard
from lightning_ddp_guard.syncing.exchange import exchange, to_floats
from lightning_ddp_guard.syncing.logged_values import ABSENT, Floats, reduce_columns

if TYPE_CHECKING:
    import lightning.pytorch as pl

Table = NDArray[np.float64]

_MOST_COLUMNS = 256  # of logged values: a script may make up new names without end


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


class StepValues:
    """Syncs what ``training_step`` logs with ``sync_dist=True``: by name, and all of a step's values at once.

    Each name gets a column in a table that the ranks share in every step anyway. A value whose name has no column yet
    travels in an exchange, which gives it one. The caller sets ``in_step`` around ``training_step``, shares the
    ``cells`` and ``has_new_names``, and then calls ``end_step``.
    """

    def __init__(self, trainer: "pl.Trainer") -> None:
        self.in_step = False
        self.has_new_names = False  # whether this step has logged a value that has no column
        self._results, self._device = Results(trainer, training=True), trainer.strategy.root_device
        self._absent = torch.tensor(ABSENT, dtype=torch.float64, device=self._device)
        self._columns: dict[str, LogCall] = {}  # by key, in the same order on every rank
        self._is_ours: dict[str, bool] = {}  # for each key that this rank has logged in a step
        self._logged: set[str] = set()  # in this step
        self._shown: set[str] = set()  # the other ranks' values that this rank shows

    def follow(self, scope: Scope) -> None:
        scope.on_log(self._results, self._note)

    def cells(self) -> list[Tensor]:
        """This rank's, on the device."""
        cells = []
        for key in self._columns:
            cells.append(self._results.step_value(key) if key in self._logged else self._absent)
        return cells

    def end_step(self, cells: Floats, weights: Floats, any_new_names: bool) -> None:
        """Give every rank the reduced values. ``cells`` has a row for each rank, whose batch has a weight."""
        columns = self._columns
        if any_new_names:
            new_columns, new_cells = self._exchange_new_names()
            columns, cells = columns | new_columns, np.hstack([cells, new_cells])
            self._columns = dict(list(columns.items())[:_MOST_COLUMNS])
        if not columns:
            return
        values = reduce_columns(cells, weights, map(attrgetter("reduction"), columns.values()))
        for (key, call), value in zip(columns.items(), values, strict=True):
            if key in self._logged:
                self._results.step_value(key).fill_(value)
                if key in self._shown:
                    self._shown.remove(key)
                    self._results.hide_step_value(key)
            elif value != ABSENT:
                self._results.show_step_value(key, call, torch.full((), value, device=self._device))
                self._shown.add(key)
        self._logged.clear()
        self.has_new_names = False

    def stale_labels(self) -> set[str]:
        """On a rank that has run no step: the names under which Lightning would log an earlier step's values again."""
        calls = [self._results.log_call(key) for key in self._results.keys - self._shown]
        return {call.label("_step") for call in calls if call.hook == "training_step"}

    def _note(self, key: str) -> bool:
        """Called in every ``self.log`` of training. Returns whether the value is synced here."""
        if not self.in_step:
            return False
        if key not in self._is_ours:
            call = self._results.log_call(key)
            self._is_ours[key] = call.on_step and call.is_plainly_synced
        if self._is_ours[key]:
            self._logged.add(key)
            self.has_new_names |= key not in self._columns
        return self._is_ours[key]

    def _exchange_new_names(self) -> tuple[dict[str, LogCall], Floats]:
        """The columns and cells of the values that some rank has logged, and that are not in the table."""
        keys = sorted(self._logged - self._columns.keys())
        values = to_floats([self._results.step_value(key) for key in keys])
        mine = {key: (self._results.log_call(key), value) for key, value in zip(keys, values, strict=True)}
        everyone = exchange("the values logged in training_step", mine)
        columns = {key: call for theirs in reversed(everyone) for key, (call, _) in theirs.items()}
        rows = [[theirs[key][1] if key in theirs else ABSENT for key in columns] for theirs in everyone]
        return columns, np.array(rows)
