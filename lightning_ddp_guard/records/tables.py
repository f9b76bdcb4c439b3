"""Tables for a terminal."""

from collections.abc import Sequence
from itertools import zip_longest

from lightning_ddp_guard.records.wording import printable

_WIDEST = 60  # a longer cell pushes its own row out, and leaves the others alone


def align(rows: Sequence[Sequence[str]]) -> list[str]:
    """One line per row, in columns. Columns that are empty throughout take no room."""
    cells = [[printable(cell).replace("\n", " ") for cell in row] for row in rows]
    widths = [min(_WIDEST, max(map(len, column))) for column in zip_longest(*cells, fillvalue="")]
    return [
        "   ".join(cell.ljust(width) for cell, width in zip(row, widths, strict=False) if width).rstrip()
        for row in cells
    ]
