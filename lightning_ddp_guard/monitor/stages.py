"""``stage()`` and ``idle()``: how users tell the guard what their own code is doing, and how long it may take."""

import contextlib
import functools
import math
from collections.abc import Callable
from contextlib import AbstractContextManager
from types import EllipsisType
from typing import Any

from lightning_ddp_guard._durations import Duration, format_duration
from lightning_ddp_guard._errors import warn_user
from lightning_ddp_guard._settings import parse_limit
from lightning_ddp_guard.compat.torch.execution import breaks_graph, forbids_graph_break
from lightning_ddp_guard.monitor.guard import Guard, Section
from lightning_ddp_guard.monitor.limits import Limit
from lightning_ddp_guard.records import STAGES, Stage


def stage(name: str, timeout: Duration | EllipsisType | None = ...) -> AbstractContextManager[None]:
    """Name a stretch of code and give it a limit of its own. One rank may enter it alone.

    ``timeout=None`` means no limit. Left out, it is that of the built-in stage of this name, or else of ``other``.
    In ``stage("train")`` collectives are journalled but not gated, which suits a hot loop. Where no guard runs, this
    does nothing. In a compiled function it breaks the graph; under ``fullgraph=True`` it does nothing.
    """
    if forbids_graph_break():
        return contextlib.nullcontext()
    return _stage(name, timeout)


def idle() -> AbstractContextManager[None]:
    """Wait for requests for ever: a stage with no limit and no stall warning. A dead rank is still noticed."""
    return _Within(Section(Stage.IDLE, Limit(math.inf, True), gated=True))


@breaks_graph
def _stage(name: str, timeout: Duration | EllipsisType | None) -> AbstractContextManager[None]:
    if not isinstance(name, str) or not name.strip():
        raise ValueError(f"stage() needs a name, not {name!r}. Any text will do; built in are {', '.join(STAGES)}.")
    if name.strip().lower() in STAGES:
        name = name.strip().lower()
    limit = None if isinstance(timeout, EllipsisType) else Limit(parse_limit(timeout, "timeout"), True)
    return _Within(Section(name, limit, gated=False if name == Stage.TRAIN else None))


class _Within:
    """A context manager or decorator. It looks for the guard at each end: a Trainer call or a fork may change it."""

    def __init__(self, section: Section) -> None:
        self._section = section

    def __enter__(self) -> None:
        _enter(self._section)

    def __exit__(self, *error: object) -> None:
        _leave(self._section)

    def __call__(self, function: Callable[..., Any]) -> Callable[..., Any]:
        @functools.wraps(function)
        def call(*args: Any, **kwargs: Any) -> Any:
            if forbids_graph_break():
                return function(*args, **kwargs)
            with self:
                return function(*args, **kwargs)

        return call


@breaks_graph
def _enter(section: Section) -> None:
    guard = Guard.current()
    if guard is None:
        return
    if section.limit and guard.backstop.seconds < section.limit.seconds < math.inf:
        warn_user(
            f"stage({section.name!r}) allows {format_duration(section.limit.seconds)}, but ranks that wait for it in a "
            f"training step meet the backend's timeout after {format_duration(guard.backstop.seconds)}. "
            "Raise `timeout`."
        )
    guard.enter_section(section)


@breaks_graph
def _leave(section: Section) -> None:
    if guard := Guard.current():
        guard.leave_section(section)
