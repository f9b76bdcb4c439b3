"""``guard()``, ``stage()`` and ``idle()``."""

import contextlib
import math
import os
import sys
import warnings
from collections.abc import Iterator, Mapping
from contextlib import AbstractContextManager
from datetime import timedelta
from importlib import import_module
from types import EllipsisType

import torch.distributed as dist

from lightning_ddp_guard._durations import Duration, format_duration, parse_duration
from lightning_ddp_guard._errors import GuardWarning
from lightning_ddp_guard._settings import Settings, disabled, parse_limit
from lightning_ddp_guard.compat import c10d
from lightning_ddp_guard.diagnosis.incident import Incident
from lightning_ddp_guard.diagnosis.rules.evidence import IDLE
from lightning_ddp_guard.diagnosis.state import STAGES
from lightning_ddp_guard.watch import access
from lightning_ddp_guard.watch.callsites import Callsites
from lightning_ddp_guard.watch.ending import Outlets
from lightning_ddp_guard.watch.limits import Limit
from lightning_ddp_guard.watch.position import Section

_STOCK_TIMEOUT = timedelta(minutes=30)


def guard(
    *,
    stage_timeouts: Mapping[str, Duration | None] | str | None = None,
    warn_after: Duration | None = None,
    report_dir: str | os.PathLike[str] | None = None,
    timeout: Duration | None = None,
) -> AbstractContextManager[None]:
    """Protect a job that has no Trainer. Every rank enters it, after ``init_process_group`` or ``Fabric.launch``.

    The arguments are those of ``GuardedDDP``. Code outside any ``stage()`` is in the stage ``other``. ``timeout`` is
    the limit of stages that have none, by default the process group's own. ``report_dir`` defaults to ``./ddp_guard``.
    """
    if disabled():
        return contextlib.nullcontext()
    settings = Settings.read(stage_timeouts=stage_timeouts, warn_after=warn_after, report_dir=report_dir)
    return _guarding(settings, None if timeout is None else parse_duration(timeout, "timeout"))


@contextlib.contextmanager
def _guarding(settings: Settings, timeout: float | None) -> Iterator[None]:
    if not dist.is_initialized() and int(os.environ.get("WORLD_SIZE") or 1) > 1:
        raise RuntimeError("guard() needs the process group: enter it after init_process_group() or Fabric.launch().")
    world = dist.group.WORLD if dist.is_initialized() else None
    limit = timeout or (c10d.group_timeout(world) or _STOCK_TIMEOUT).total_seconds()
    outlets = Outlets(settings.report_dir or os.path.abspath("ddp_guard"), listener=_tell_sentry)
    session = access.start(settings, limit, outlets, Callsites(), "other")
    if session is None:
        yield
        return
    try:
        session.cleanup.enter_context(c10d.longer_timeout(world, timedelta(seconds=session.position.limits.backstop)))
        del world
        yield
    except BaseException as error:
        session.close(None if isinstance(error, SystemExit) and not error.code else error)
        raise
    session.close()


def _tell_sentry(incident: Incident) -> None:
    if "sentry_sdk" in sys.modules:  # by name, because the offline package stands above this one
        import_module("lightning_ddp_guard.offline.incidents").report_incident(incident)


def stage(name: str, timeout: Duration | EllipsisType | None = ...) -> AbstractContextManager[None]:
    """Name a stretch of code and give it a limit of its own. One rank may enter it alone.

    ``timeout=None`` means no limit. Left out, it is that of the built-in stage of this name, or else of ``other``.
    In ``stage("train")`` collectives are journalled but not gated, which suits a hot loop. Where no guard runs, this
    does nothing.
    """
    if not isinstance(name, str) or not name.strip():
        raise ValueError(f"stage() needs a name, not {name!r}. Any text will do; built in are {', '.join(STAGES)}.")
    name = name.strip().lower() if name.strip().lower() in STAGES else name
    limit = None if isinstance(timeout, EllipsisType) else Limit(parse_limit(timeout, "timeout"), True)
    return _within(Section(name, limit, gated=False if name == "train" else None))


def idle() -> AbstractContextManager[None]:
    """Wait for requests for ever: a stage with no limit and no stall warning. A dead rank is still noticed."""
    return _within(Section(IDLE, Limit(math.inf, True), gated=True))


@contextlib.contextmanager
def _within(section: Section) -> Iterator[None]:
    session = access.current()
    if session is None:
        yield
        return
    backstop = session.position.limits.backstop
    if section.limit and backstop < section.limit.seconds < math.inf:
        warnings.warn(
            f"stage({section.name!r}) allows {format_duration(section.limit.seconds)}, but ranks that wait for it in a "
            f"training step meet the backend's timeout after {format_duration(backstop)}. Raise `timeout`.",
            GuardWarning,
            stacklevel=3,
        )
    session.position.enter(section)
    if session.position.gated:
        session.watchdog.announce()
    try:
        yield
    finally:
        session.position.leave()
