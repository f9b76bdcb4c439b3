"""Per-step values of an evaluation pass. They wait for its end, so that the ranks need not step together."""

import functools
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from lightning_ddp_guard.syncing.copies import Copies
from lightning_ddp_guard.syncing.exchange import to_floats
from lightning_ddp_guard.syncing.logged_values import reduce_ranks

Place = tuple[int, int]  # the loader, and the logger's step number
StepColumns = dict[str, tuple[str, bytes]]  # by name: the reduction, and a record for each step

_RECORD = np.dtype([("place", "i8"), ("value", "f8")])
_STEPS = 1 << 40  # a place as one number is loader * _STEPS + step


class StepRows:
    """Holds the rows that this rank's steps would have given the logger, and merges them with the other ranks'."""

    def __init__(self) -> None:
        self._rows: dict[Place, Mapping[str, Tensor]] = {}

    def hold(self, place: Place, row: Mapping[str, Tensor], *, only_last: bool) -> None:
        """Without a logger nobody sees any row but the last."""
        if only_last:
            self._rows.pop((place[0], place[1] - 1), None)
        self._rows[place] = row

    def save(self) -> Callable[[], None]:
        """Returns a function that brings back the rows as they are now."""
        return functools.partial(setattr, self, "_rows", dict(self._rows))

    def columns(self, reductions: Mapping[str, str]) -> StepColumns:
        """This rank's values under the names that are to be synced."""
        columns = {}
        for name, reduction in reductions.items():
            values = {loader * _STEPS + step: row[name] for (loader, step), row in self._rows.items() if name in row}
            if values:
                records = list(zip(values, to_floats(list(values.values())), strict=True))
                columns[name] = reduction, np.array(records, _RECORD).tobytes()
        return columns

    def merged(self, everyone: Sequence[StepColumns], copies: Copies) -> Iterator[tuple[int, dict[str, Any]]]:
        """Each step's number and row, with the synced values reduced over the ranks that took the step."""
        reductions = {name: reduction for columns in everyone for name, (reduction, _) in columns.items()}
        cells: dict[Place, dict[str, float]] = {}
        for name, reduction in reductions.items():
            ranks = copies.counted(rank for rank, columns in enumerate(everyone) if name in columns)
            parts = [np.frombuffer(everyone[rank][name][1], _RECORD) for rank in ranks]
            for place, value in _reduced(reduction, parts):
                cells.setdefault(divmod(place, _STEPS), {})[name] = value
        for loader, step in sorted(cells):
            row = dict(self._rows.get((loader, step), {}))
            for name, value in cells[loader, step].items():
                row[name] = row.get(name, torch.empty(0)).new_tensor(value)
            yield step, row


def _reduced(reduction: str, by_rank: Sequence[NDArray[np.void]]) -> Iterator[tuple[int, float]]:
    """Each place, with its value over the ranks that have one there."""
    places = np.unique(np.concatenate([records["place"] for records in by_rank]))
    values, weights = np.zeros((2, len(by_rank), len(places)))
    for rank, records in enumerate(by_rank):
        columns = places.searchsorted(records["place"])
        values[rank, columns], weights[rank, columns] = records["value"], 1
    return zip(places.tolist(), reduce_ranks(reduction, values, weights).tolist(), strict=True)
