"""``guard()``: the same protection for a job that has no Trainer."""

import contextlib
import os
from collections.abc import Iterator, Mapping
from contextlib import AbstractContextManager
from datetime import timedelta

import torch.distributed as dist

from lightning_ddp_guard._durations import Duration, parse_duration
from lightning_ddp_guard._errors import GuardError
from lightning_ddp_guard._settings import Settings, disabled
from lightning_ddp_guard.compat.torch import c10d
from lightning_ddp_guard.monitor import current as access
from lightning_ddp_guard.monitor.callsites import Callsites
from lightning_ddp_guard.monitor.ending import Outlets
from lightning_ddp_guard.monitor.session import Session
from lightning_ddp_guard.offline import go_offline, incidents

_STOCK_TIMEOUT = timedelta(minutes=30)


def guard(
    *,
    stage_timeouts: Mapping[str, Duration | None] | str | None = None,
    warn_after: Duration | None = None,
    report_dir: str | os.PathLike[str] | None = None,
    offline: bool | str | None = None,
    timeout: Duration | None = None,
) -> AbstractContextManager[None]:
    """Protect a job that has no Trainer. Every rank enters it, after ``init_process_group`` or ``Fabric.launch``.

    The arguments are those of ``GuardedDDP``. Code outside any ``stage()`` is in the stage ``other``. ``timeout`` is
    the limit of stages that have none, by default the process group's own. ``report_dir`` defaults to ``./ddp_guard``.
    """
    if disabled():
        return contextlib.nullcontext()
    settings = Settings.read(
        stage_timeouts=stage_timeouts, warn_after=warn_after, report_dir=report_dir, offline=offline
    )
    if settings.offline:
        go_offline(settings.offline, report_dir=settings.report_dir)
    return _guarding(settings, None if timeout is None else parse_duration(timeout, "timeout"))


@contextlib.contextmanager
def _guarding(settings: Settings, timeout: float | None) -> Iterator[None]:
    if not dist.is_initialized() and int(os.environ.get("WORLD_SIZE") or 1) > 1:
        raise RuntimeError("guard() needs the process group: enter it after init_process_group() or Fabric.launch().")
    world = dist.group.WORLD if dist.is_initialized() else None
    limit = timeout or (c10d.group_timeout(world) or _STOCK_TIMEOUT).total_seconds()
    outlets = Outlets(settings.report_dir or os.path.abspath("ddp_guard"), listener=incidents.report_incident)
    session = access.start(settings, limit, outlets, Callsites(), "other")
    if session is None:
        yield
        return
    try:
        session.cleanup.enter_context(c10d.longer_timeout(world, timedelta(seconds=session.position.limits.backstop)))
        del world
        yield
    except BaseException as error:
        _close(session, None if isinstance(error, SystemExit) and not error.code else error)
        raise
    _close(session, None)


def _close(session: Session, error: BaseException | None) -> None:
    try:
        session.close(error)
    finally:
        if session.watchdog.incident is not None:
            incidents.mute_echoes(GuardError(session.watchdog.incident))
