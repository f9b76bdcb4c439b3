"""Ranks, places and calls in words."""

import os
import re
from collections.abc import Iterable
from itertools import groupby

from lightning_ddp_guard.records.incident import Location
from lightning_ddp_guard.records.state import Call, Frame, RankState

_CONTROL = re.compile(r"[\x00-\x08\x0b-\x1f\x7f-\x9f]")


def name_ranks(ranks: Iterable[int], most: int = 6) -> str:
    """Return ``rank 3`` or ``ranks 0-2, 5``, cut short after ``most`` runs."""
    ordered = sorted(set(ranks))
    runs = [[rank for _, rank in run] for _, run in groupby(enumerate(ordered), lambda pair: pair[1] - pair[0])]
    text = ", ".join(str(run[0]) if len(run) == 1 else f"{run[0]}-{run[-1]}" for run in runs[:most])
    if rest := sum(map(len, runs[most:])):
        text += f" and {rest} more"
    return f"{'rank' if len(ordered) == 1 else 'ranks'} {text}"


def name_site(site: Frame | Location | None) -> str:
    """Return ``train.py:41``."""
    return f"{os.path.basename(site.file)}:{site.line}" if site else ""


def name_position(at: RankState | Call) -> str:
    """Return ``stage validation, epoch 3, batch 7, validation_step``."""
    section = at.section if isinstance(at, RankState) and at.section != at.stage else ""
    parts = (
        f"stage {at.stage}" + (f" ({section})" if section else ""),
        f"epoch {at.epoch}" if at.epoch is not None else "",
        f"batch {at.batch}" if at.batch is not None else "",
        at.hook,
    )
    return ", ".join(filter(None, parts))


def printable(text: str) -> str:
    """Escape the control characters in users' text, so that it cannot steer a terminal."""
    return _CONTROL.sub(lambda match: f"\\x{ord(match[0]):02x}", text)
