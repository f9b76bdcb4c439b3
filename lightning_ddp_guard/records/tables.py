"""Tables for a terminal: what is alike shares a row, and the rows line up in columns."""

from collections.abc import Callable, Iterable, Sequence
from itertools import zip_longest
from typing import TypeVar

from lightning_ddp_guard.records.wording import printable

Item = TypeVar("Item")
Key = TypeVar("Key")

_WIDEST = 60  # a longer cell pushes its own row out, and leaves the others alone


def group_by(items: Iterable[Item], key: Callable[[Item], Key]) -> dict[Key, list[Item]]:
    """The items under their keys, in the order of first sight. ``itertools.groupby`` joins neighbours only."""
    groups: dict[Key, list[Item]] = {}
    for item in items:
        groups.setdefault(key(item), []).append(item)
    return groups


def align(rows: Sequence[Sequence[str]]) -> list[str]:
    """One line per row, in columns. Columns that are empty throughout take no room."""
    cells = [[printable(cell).replace("\n", " ") for cell in row] for row in rows]
    widths = [min(_WIDEST, max(map(len, column))) for column in zip_longest(*cells, fillvalue="")]
    return [
        "   ".join(cell.ljust(width) for cell, width in zip(row, widths, strict=False) if width).rstrip()
        for row in cells
    ]
