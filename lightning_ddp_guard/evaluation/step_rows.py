"""Per-step values of an evaluation pass. They wait for its end, so that the ranks need not step together."""

from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor

from lightning_ddp_guard.syncing.exchange import to_floats
from lightning_ddp_guard.syncing.reduction import reduce

Place = tuple[int, int]  # the loader, and the logger's step number
Columns = dict[str, tuple[str, dict[Place, float]]]  # by name: the reduction, and the value at each place


class StepRows:
    """The rows that this rank's steps would have given the logger."""

    def __init__(self) -> None:
        self._rows: dict[Place, Mapping[str, Tensor]] = {}

    def hold(self, place: Place, row: Mapping[str, Tensor], *, only_last: bool) -> None:
        """Without a logger nobody sees any row but the last."""
        if only_last:
            self._rows.pop((place[0], place[1] - 1), None)
        self._rows[place] = row

    def columns(self, reductions: Mapping[str, str]) -> Columns:
        """This rank's values under the names that are to be synced."""
        columns = {}
        for name, reduction in reductions.items():
            if values := {place: row[name] for place, row in self._rows.items() if name in row}:
                columns[name] = reduction, dict(zip(values, to_floats(list(values.values())), strict=True))
        return columns

    def merged(self, everyone: Sequence[Columns]) -> Iterator[tuple[int, dict[str, Any]]]:
        """Each step's number and row, with the synced values reduced over the ranks that took the step."""
        cells: dict[Place, dict[str, tuple[str, list[float]]]] = {}
        for columns in everyone:
            for name, (reduction, values) in columns.items():
                for place, value in values.items():
                    cells.setdefault(place, {}).setdefault(name, (reduction, []))[1].append(value)
        for place in sorted(cells):
            row = dict(self._rows.get(place, {}))
            for name, cell in cells[place].items():
                row[name] = row.get(name, torch.empty(0)).new_tensor(reduce(*cell))
            yield place[1], row
