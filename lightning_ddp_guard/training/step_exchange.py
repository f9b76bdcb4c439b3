"""The step exchange: a table with a row of numbers from each rank, made by one collective and read later."""

import contextlib
import math
from collections.abc import Callable, Sequence
from enum import IntEnum
from operator import attrgetter, methodcaller
from threading import get_ident
from typing import TYPE_CHECKING, NamedTuple

import numpy as np
import torch
import torch.distributed as dist
from torch import Tensor

from lightning_ddp_guard.compat.lightning.results import LogCall, Results
from lightning_ddp_guard.compat.torch.c10d import all_gather_small, wait_for
from lightning_ddp_guard.loop import Scope
from lightning_ddp_guard.loop.dispatch import DeferredSync
from lightning_ddp_guard.monitor.guard import Guard
from lightning_ddp_guard.syncing.exchange import exchange, to_floats
from lightning_ddp_guard.syncing.logged_values import ABSENT, Floats, reduce_columns

if TYPE_CHECKING:
    import lightning.pytorch as pl

_MOST_COLUMNS = 256  # of logged values: a script may make up new names without end


class StepColumn:
    """Those of a step's exchange. It is no enum, since a step looks up a dozen of them."""

    PART = 0  # a `StepOutcome`
    IS_LAST = 1  # the rank has no further batch
    SIGTERM = 2
    OWN_COLLECTIVES = 3  # its step has just been seen to make some
    ASKS_FOR_LAST = 4  # its script has read `is_last_batch` before a step was over
    FLAGS = slice(0, 5)

    NEW_NAMES = 5  # it has logged a synced value that has no column yet
    READS = 6  # it is still in its step, wants the synced values now, and has logged this many
    WAITS = 7  # it reads this table before its backward
    TIMINGS = slice(8, 13)  # of an earlier step: see `Timings`
    # From here on, the numbers come from the device
    WEIGHT = 13  # of its batch: 1 or its count, and 0 if it gave no loss
    LOSS = 14
    FINITE = 15  # whether the gradients of an earlier batch's optimizer step were
    VALUES = slice(16, None)  # the synced values that it has logged


class StepOutcome(IntEnum):
    """What a rank has done in a step."""

    TRAINED = 0
    SKIPPED = 1  # it had a batch, and gave no loss
    GOT_NONE = 2  # from its loader, in place of a batch
    IDLE = 3  # its data has ended


class Table(NamedTuple):
    """What the ranks have sent. The ends of each column answer most questions, and far sooner than NumPy does."""

    rows: Floats  # one for each rank
    least: list[float]  # NaN if any rank's number is
    most: list[float]

    def is_finite(self, column: int) -> bool:
        return math.isfinite(self.least[column]) and math.isfinite(self.most[column])


class StepExchange:
    """Making one is a collective, for which the host does not wait. A row is ``numbers`` and then ``scalars``."""

    def __init__(
        self, name: str, device: torch.device, numbers: Sequence[float], scalars: Sequence[Tensor] = ()
    ) -> None:
        self._row = torch.from_numpy(np.array(numbers, np.float64)).to(device, non_blocking=True)
        if scalars:
            self._row = torch.cat((self._row, torch.stack(list(map(methodcaller("to", device), scalars)))))
        self._ranks, self._width = dist.get_world_size(), len(numbers) + len(scalars)
        self._rows = self._copy = self._row.new_empty(self._ranks * self._width)
        guard = Guard.current()
        with guard.named(name) if guard else contextlib.nullcontext():
            self._work = all_gather_small(self._rows, self._row)
        self._copied = None
        if device.type == "cuda":  # so that `read` waits for this table alone, and not for the backward behind it
            self._copy = self._rows.to("cpu", non_blocking=True)
            self._copied = torch.cuda.current_stream(device).record_event()
        self.table: Table | None = None  # once it has been read

    def read(self) -> Table:
        """Wait for the table, the first time."""
        if self.table is None:
            wait_for(self._work)
            if self._copied is not None:
                self._copied.synchronize()
            rows = self._copy.cpu().numpy().reshape(-1, self._width)
            self.table = Table(rows, rows.min(0).tolist(), rows.max(0).tolist())
        return self.table

    def on_device(self, column: int) -> Tensor:
        """Every rank's number, with no wait for the device."""
        wait_for(self._work)
        return self._rows[column :: self._width]

    def against_the_mean(self, column: int) -> Tensor:
        """This rank's number over the mean of all ranks', on the device. For equal whole numbers it is exactly 1."""
        return self._row[column] * self._ranks / self.on_device(column).sum()


class StepValues:
    """Syncs what ``training_step`` logs with ``sync_dist=True``: by name, and all of a step's values at once.

    Each name gets a column in a table that the ranks share in every step anyway. A value whose name has no column yet
    travels in an exchange, which gives it one. The caller sets ``in_step`` around ``training_step``, shares the
    ``cells`` and ``has_new_names``, and hands the table to ``reduce``.

    A step that reads a value needs it sooner. It then shares its cells early, and the other ranks answer with their
    own next table, wherever in the step they make it. That cannot pair with another collective of the step. So a value
    that one may follow is synced as it is logged, as Lightning does.
    """

    _sync_early: Callable[[], None]
    _deferred: DeferredSync

    def __init__(self, trainer: "pl.Trainer") -> None:
        self.in_step = False
        self.has_new_names = False  # whether this step has logged a value that has no column
        self.logged = 0  # how many synced values this step has logged
        self.collective_follows = False  # a step has made one after it logged a synced value
        self.collective_may_follow = True  # a value with a new name, of which that is not known yet
        self.columns: dict[str, LogCall] = {}  # by key, in the same order on every rank
        self._results, self._device = Results(trainer, training=True), trainer.strategy.root_device
        self._absent = torch.tensor(ABSENT, dtype=torch.float64, device=self._device)
        self._is_ours: dict[str, bool] = {}  # for each key that this rank has logged in a step
        self._own: dict[str, Tensor | None] = {}  # by the keys of this step: a copy, once the entry's is overwritten
        self._shown: set[str] = set()  # the other ranks' values that this rank shows
        self._thread = get_ident()

    def follow(self, scope: Scope, sync_early: Callable[[], None]) -> None:
        scope.patches.set(self, "_sync_early", sync_early)
        scope.patches.set(self, "_deferred", scope.deferred_sync(self._results))
        scope.on_log(self._results, self._note)

    def cells(self) -> list[Tensor]:
        """This rank's, on the device."""
        cells = []
        for key in self.columns:
            own = self._own.get(key, self._absent)
            cells.append(self._results.step_value(key) if own is None else own)
        return cells

    def reduce(self, table: Table) -> None:
        """Give every rank the reduced values. It is a collective if some rank has new names."""
        if not (self.columns or table.most[StepColumn.NEW_NAMES]):
            return
        columns, cells = self.columns, table.rows[:, StepColumn.VALUES]
        if table.most[StepColumn.NEW_NAMES]:
            new_columns, new_cells = self._exchange_new_names()
            columns, cells = columns | new_columns, np.hstack([cells, new_cells])
            self.columns = dict(list(columns.items())[:_MOST_COLUMNS])
        reductions, weights = list(map(attrgetter("reduction"), columns.values())), table.rows[:, StepColumn.WEIGHT]
        if not table.least[StepColumn.WEIGHT]:  # a mean over nothing is often NaN, and has no say
            is_empty = (weights == 0) & (table.rows[:, StepColumn.PART] == StepOutcome.TRAINED)
            cells = np.where(np.outer(is_empty, np.equal(reductions, "mean")), ABSENT, cells)
        is_early = table.most[StepColumn.READS]
        for (key, call), value in zip(columns.items(), reduce_columns(cells, weights, reductions), strict=True):
            if value == ABSENT:
                continue
            if key not in self._own:
                self._results.show_step_value(key, call, torch.full((), value, device=self._device))
                self._shown.add(key)
                continue
            if is_early:
                self._own[key] = self._own_value(key).clone()
            self._results.step_value(key).fill_(value)
            if key in self._shown:
                self._shown.remove(key)
                self._results.hide_step_value(key)
        if not is_early:
            self._own.clear()
            self.logged, self._deferred.run = 0, None
        self.has_new_names = not self._own.keys() <= self.columns.keys()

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
            self._own[key] = None
            self.logged += 1
            self.has_new_names |= key not in self.columns
            self._deferred.run = self._sync_now
            self._deferred.is_due = self.collective_follows or (self.collective_may_follow and self.has_new_names)
        return self._is_ours[key]

    def _sync_now(self) -> None:
        if self.in_step and get_ident() == self._thread:
            self.in_step, self._deferred.run = False, None  # its collectives are not the step's own
            self._sync_early()
            self.in_step = True

    def _own_value(self, key: str) -> Tensor:
        copy = self._own[key]
        return self._results.step_value(key) if copy is None else copy

    def _exchange_new_names(self) -> tuple[dict[str, LogCall], Floats]:
        """The columns and cells of the values that some rank has logged, and that are not in the table."""
        keys = sorted(self._own.keys() - self.columns.keys())
        values = to_floats([self._own_value(key) for key in keys])
        mine = {key: (self._results.log_call(key), value) for key, value in zip(keys, values, strict=True)}
        everyone = exchange("the values logged in training_step", mine)
        columns = {key: call for theirs in reversed(everyone) for key, (call, _) in theirs.items()}
        rows = [[theirs[key][1] if key in theirs else ABSENT for key in columns] for theirs in everyone]
        return columns, np.array(rows)
