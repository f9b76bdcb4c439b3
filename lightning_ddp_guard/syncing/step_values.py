"""Sync the values that ``training_step`` logs with ``sync_dist=True``: by name, and all of a step's at once.

Lightning makes a barrier and an all_reduce for each. Here each name gets a column in a table that the ranks share in
every step anyway. A value whose name has no column yet travels in an exchange, which gives it one.
"""

from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from lightning_ddp_guard._patching import Patches
from lightning_ddp_guard.compat.lightning.results import LogCall, Results
from lightning_ddp_guard.syncing.exchange import exchange, to_floats

ABSENT = -(2.0**1000)  # in the cell of a rank that has not logged the value: NaN and infinity are values like others
_MOST_COLUMNS = 256  # a script may make up new names without end

Cells = NDArray[np.float64]


class StepValues:
    """The caller sets ``in_step`` around ``training_step``, shares the ``cells``, and then calls ``end_step``."""

    def __init__(self, trainer: Any) -> None:
        self.in_step = False
        self._results, self._device = Results(trainer, training=True), trainer.strategy.root_device
        self._absent = torch.tensor(ABSENT, dtype=torch.float64, device=self._device)
        self._columns: dict[str, LogCall] = {}  # by key, in the same order on every rank
        self._is_ours: dict[str, bool] = {}  # for each key that this rank has logged in a step
        self._logged: set[str] = set()  # in this step
        self._shown: set[str] = set()  # the other ranks' values that this rank shows

    def install(self, patches: Patches) -> None:
        self._results.on_log(patches, self._note)

    @property
    def has_new_names(self) -> bool:
        return not self._columns.keys() >= self._logged

    def cells(self) -> list[Tensor]:
        """This rank's, on the device."""
        return [self._results.step_value(key) if key in self._logged else self._absent for key in self._columns]

    def end_step(self, cells: Cells, weights: Cells, any_new_names: bool) -> None:
        """Give every rank the reduced values. ``cells`` has a row for each rank, whose batch has a weight."""
        if self._columns:
            self._publish(self._columns, cells, weights)
        if any_new_names:
            keys = sorted(self._logged - self._columns.keys())
            values = to_floats([self._results.step_value(key) for key in keys])
            mine = {key: (self._results.log_call(key), value) for key, value in zip(keys, values, strict=True)}
            everyone = exchange("the values logged in training_step", mine)
            calls = {key: call for theirs in reversed(everyone) for key, (call, _) in theirs.items()}
            rows = [[theirs[key][1] if key in theirs else ABSENT for key in calls] for theirs in everyone]
            self._publish(calls, np.array(rows), weights)
            self._columns |= list(calls.items())[: _MOST_COLUMNS - len(self._columns)]
        self._logged.clear()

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
        return self._is_ours[key]

    def _publish(self, calls: dict[str, LogCall], cells: Cells, weights: Cells) -> None:
        values = reduce_columns(cells, weights, [call.reduction for call in calls.values()])
        for (key, call), value in zip(calls.items(), values, strict=True):
            if key in self._logged:
                self._results.step_value(key).fill_(value)
                if key in self._shown:
                    self._shown.remove(key)
                    self._results.hide_step_value(key)
            elif value != ABSENT:
                self._results.show_step_value(key, call, torch.full((), value, device=self._device))
                self._shown.add(key)


def reduce_columns(cells: Cells, weights: Cells, reductions: Sequence[str]) -> list[float]:
    """Each column's mean, sum, min or max over the ranks that have logged it; or ``ABSENT``.

    A mean counts each rank by the weight of its batch, and one that logged and then skipped its batch in full.
    """
    present = cells != ABSENT
    results = {}
    with np.errstate(all="ignore"):
        for reduction in set(reductions):
            if reduction == "mean":
                shares = np.where(weights > 0, weights / weights.max(), 1.0)[:, None] * present
                reduced = (cells * shares).sum(0) / shares.sum(0)
            else:
                start = {"sum": 0.0, "min": np.inf, "max": -np.inf}[reduction]
                reduced = getattr(cells, reduction)(0, where=present, initial=start)
            results[reduction] = np.where(present.any(0), reduced, ABSENT).tolist()
    return [results[reduction][column] for column, reduction in enumerate(reductions)]
