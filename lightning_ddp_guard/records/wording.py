"""Ranks, places and calls in words."""

import os
import re
from collections.abc import Iterable
from datetime import datetime
from itertools import groupby

from lightning_ddp_guard.records.incident import Location
from lightning_ddp_guard.records.state import Call, Frame, RankState

_CONTROL = re.compile(r"[\x00-\x08\x0b-\x1f\x7f-\x9f]")


def plural(count: int, one: str, many: str) -> str:
    """The wording that agrees with ``count``."""
    return one if count == 1 else many


def if_known(template: str, value: object) -> str:
    """``template`` filled with ``value``, or nothing if that is None or empty. Zero is known."""
    return "" if value in (None, "") else template.format(value)


def join_known(*parts: str, between: str = ", ") -> str:
    """Join the parts that are not empty."""
    return between.join(filter(None, parts))


def name_ranks(ranks: Iterable[int], most: int = 6, *, if_none: str = "no rank") -> str:
    """Return ``rank 3`` or ``ranks 0-2, 5``, cut short after ``most`` runs."""
    ordered = sorted(set(ranks))
    if not ordered:
        return if_none
    # Within a run of consecutive ranks, a rank minus its index stays the same.
    runs = [[rank for _, rank in run] for _, run in groupby(enumerate(ordered), lambda pair: pair[1] - pair[0])]
    text = ", ".join(plural(len(run), f"{run[0]}", f"{run[0]}-{run[-1]}") for run in runs[:most])
    if rest := sum(map(len, runs[most:])):
        text += f" and {rest} more"
    return f"{plural(len(ordered), 'rank', 'ranks')} {text}"


def name_seconds(seconds: float) -> str:
    """Return ``0.4 ms``, ``152 ms`` or ``2.31 s``."""
    if seconds >= 1:
        return f"{seconds:.2f} s"
    return f"{seconds * 1000:.{0 if seconds >= 0.01 else 1}f} ms"


def name_present() -> str:
    """Return ``2026-03-11T04:10:52+01:00``."""
    return datetime.now().astimezone().isoformat(timespec="seconds")


def name_site(site: Frame | Location | None) -> str:
    """Return ``train.py:41``."""
    return f"{os.path.basename(site.file)}:{site.line}" if site else ""


def name_stage(at: RankState | Call) -> str:
    """Return ``validation``, or ``other (warm-up)`` within ``stage("warm-up")``."""
    if isinstance(at, RankState) and at.section not in ("", at.stage):
        return f"{at.stage} ({at.section})"
    return at.stage


def name_position(at: RankState | Call) -> str:
    """Return ``stage validation, epoch 3, batch 7, validation_step``."""
    progress = join_known(if_known("epoch {}", at.epoch), if_known("batch {}", at.batch))
    return join_known(f"stage {name_stage(at)}", progress, at.hook)


def name_retry(retry: bool | None) -> str:
    """``Incident.retry`` as a sentence, or nothing if it is unknown."""
    return {True: "A restart can help.", False: "A restart will not help.", None: ""}[retry]


def printable(text: str) -> str:
    """Escape the control characters in users' text, so that it cannot steer a terminal."""
    return _CONTROL.sub(lambda match: f"\\x{ord(match[0]):02x}", text)
