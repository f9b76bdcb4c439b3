"""``stage()`` and ``idle()``: how users tell the guard what their own code is doing, and how long it may take."""

import contextlib
import math
from collections.abc import Iterator
from contextlib import AbstractContextManager
from types import EllipsisType

from lightning_ddp_guard._durations import Duration, format_duration
from lightning_ddp_guard._errors import warn_user
from lightning_ddp_guard._settings import parse_limit
from lightning_ddp_guard.monitor.guard import Guard, Section
from lightning_ddp_guard.monitor.limits import Limit
from lightning_ddp_guard.records import STAGES, Stage


def stage(name: str, timeout: Duration | EllipsisType | None = ...) -> AbstractContextManager[None]:
    """Name a stretch of code and give it a limit of its own. One rank may enter it alone.

    ``timeout=None`` means no limit. Left out, it is that of the built-in stage of this name, or else of ``other``.
    In ``stage("train")`` collectives are journalled but not gated, which suits a hot loop. Where no guard runs, this
    does nothing.
    """
    if not isinstance(name, str) or not name.strip():
        raise ValueError(f"stage() needs a name, not {name!r}. Any text will do; built in are {', '.join(STAGES)}.")
    if name.strip().lower() in STAGES:
        name = name.strip().lower()
    limit = None if isinstance(timeout, EllipsisType) else Limit(parse_limit(timeout, "timeout"), True)
    return _within(Section(name, limit, gated=False if name == Stage.TRAIN else None))


def idle() -> AbstractContextManager[None]:
    """Wait for requests for ever: a stage with no limit and no stall warning. A dead rank is still noticed."""
    return _within(Section(Stage.IDLE, Limit(math.inf, True), gated=True))


@contextlib.contextmanager
def _within(section: Section) -> Iterator[None]:
    guard = Guard.current()
    if guard is None:
        yield
        return
    if section.limit and guard.backstop < section.limit.seconds < math.inf:
        warn_user(
            f"stage({section.name!r}) allows {format_duration(section.limit.seconds)}, but ranks that wait for it in a "
            f"training step meet the backend's timeout after {format_duration(guard.backstop)}. Raise `timeout`.",
            stacklevel=3,
        )
    with guard.section(section):
        yield
