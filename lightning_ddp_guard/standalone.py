"""``guard()``: the same protection for a job that has no Trainer."""

import contextlib
import os
from collections.abc import Iterator, Mapping
from contextlib import AbstractContextManager

import torch.distributed as dist

from lightning_ddp_guard._durations import Duration, parse_duration
from lightning_ddp_guard._errors import GuardError
from lightning_ddp_guard._settings import Settings, disabled
from lightning_ddp_guard.compat.torch import c10d
from lightning_ddp_guard.monitor.guard import Config, Guard
from lightning_ddp_guard.offline import go_offline, incidents
from lightning_ddp_guard.reporting import folder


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
    limit = timeout or (c10d.group_timeout(dist.group.WORLD) or c10d.STOCK_TIMEOUT).total_seconds()
    running = Guard.start(Config(settings, limit, folder.report_dir(settings.report_dir), incidents.report_incident))
    if running is None:
        yield
        return
    try:
        with c10d.longer_timeout(running.backstop):  # so that the guard speaks before the backend
            yield
    except BaseException as error:
        ends_well = isinstance(error, SystemExit) and not error.code
        _close(running, None if ends_well else error)
        raise
    _close(running, None)


def _close(running: Guard, error: BaseException | None) -> None:
    try:
        running.close(error)
    finally:
        if incident := running.incident:
            incidents.mute_echoes(GuardError(incident))
