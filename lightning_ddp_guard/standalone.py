"""``guard()``: the same protection for code that no Trainer runs.

A Trainer call in the block knows more than the block does: its stages, and how to write a checkpoint. So the block's
guard ends there, the call gets one of its own, and the block goes on under a new one.

The block's guard also ends when the process group is destroyed, since it would keep the group and its port.
"""

import contextlib
import os
import sys
import threading
from collections.abc import Iterator, Mapping
from contextlib import AbstractContextManager
from typing import Any

import torch.distributed as dist

from lightning_ddp_guard._durations import Duration, parse_duration
from lightning_ddp_guard._errors import GuardError
from lightning_ddp_guard._patching import Patches, Proceed
from lightning_ddp_guard._settings import Settings, disabled
from lightning_ddp_guard.compat.lightning.trainer import wrap_trainer_calls
from lightning_ddp_guard.compat.torch import groups
from lightning_ddp_guard.monitor.guard import Config, Guard, Section
from lightning_ddp_guard.offline import go_offline
from lightning_ddp_guard.reporting import folder, sentry
from lightning_ddp_guard.strategies import hooks

_NO_GROUP = "guard() needs the process group: enter it after init_process_group() or Fabric.launch()."


def guard(
    *,
    stage_timeouts: Mapping[str, Duration | None] | str | None = None,
    warn_after: Duration | None = None,
    report_dir: str | os.PathLike[str] | None = None,
    offline: bool | str | None = None,
    timeout: Duration | None = None,
) -> AbstractContextManager[None]:
    """Protect a block of code. Every rank enters it, after ``init_process_group`` or ``Fabric.launch``.

    The arguments are those of ``GuardedDDP``. Code outside any ``stage()`` is in the stage ``other``. ``timeout`` is
    the limit of stages that have none, by default the process group's own. ``report_dir`` defaults to ``./ddp_guard``.
    A Trainer call in the block is guarded as if it had the guarded twin of its strategy.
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
    if Guard.running is not None:
        yield
        return
    block = _Block(settings, timeout)
    try:
        block.open()
        yield
    except BaseException as error:
        block.close(error)
        raise
    block.close(None)
    if block.lacks_group:
        raise RuntimeError(_NO_GROUP)


class _Block:
    """One ``guard()`` block. Its wrappers let other threads, and forked children, pass."""

    def __init__(self, settings: Settings, timeout: float | None) -> None:
        self.lacks_group = not dist.is_initialized() and int(os.environ.get("WORLD_SIZE") or 1) > 1
        self._settings = settings
        self._limit = timeout or (groups.timeout_of(dist.group.WORLD) or groups.STOCK_TIMEOUT).total_seconds()
        self._owner: tuple[int, int] | None = _this_thread()  # None during a Trainer call
        self._patches = Patches()
        self._guard: Guard | None = None
        self._trainers_error: BaseException | None = None

    def open(self) -> None:
        may_have_trainer = wrap_trainer_calls(self._patches, self._run_trainer)
        if hasattr(dist.ProcessGroup, "shutdown"):  # it sees a destroy_process_group that was imported by name, too
            self._patches.wrap(dist.ProcessGroup, "shutdown", self._shut_down_group)
        else:
            self._patches.wrap(dist, "destroy_process_group", self._destroy_group)
        if not self.lacks_group:
            self._start_guard()
        elif may_have_trainer and groups.TIMEOUTS.is_available(warn=False):
            groups.on_new_group(self._patches, self._refuse_group)  # a Trainer may be about to make it
        else:
            raise RuntimeError(_NO_GROUP)

    def close(self, error: BaseException | None) -> None:
        try:
            self._close_guard(error)
        finally:
            self._patches.undo()
            self._trainers_error = None

    def _shut_down_group(self, wrapped: Proceed, group: object, args: Any, kwargs: Any) -> Any:
        self._let_go_of(group)
        return wrapped(*args, **kwargs)

    def _destroy_group(self, wrapped: Proceed, _: object, args: Any, kwargs: Any) -> Any:
        self._let_go_of(next(iter([*args, *kwargs.values()]), None) or dist.group.WORLD)
        return wrapped(*args, **kwargs)

    def _let_go_of(self, group: object) -> None:
        if group is dist.group.WORLD and self._owner == _this_thread():
            self._close_guard(sys.exc_info()[1])  # a `finally` of the user's may be destroying it because of an error

    def _refuse_group(self, _: object) -> None:
        if self.lacks_group:
            raise RuntimeError(_NO_GROUP)

    def _start_guard(self, sections: tuple[Section, ...] = ()) -> None:
        report_dir = folder.report_dir(self._settings.report_dir)
        self._guard = Guard.start(Config(self._settings, self._limit, report_dir))
        if self._guard is not None:
            for section in sections:
                self._guard.enter_section(section)

    def _close_guard(self, error: BaseException | None) -> None:
        running, self._guard = self._guard, None
        if running is None:
            return
        if isinstance(error, SystemExit) and not error.code:
            error = None
        try:
            running.close(error, is_noted=error is self._trainers_error)
        finally:
            if running.incident:
                sentry.mute_echoes()

    def _run_trainer(self, wrapped: Proceed, _: object, args: Any, kwargs: Any) -> Any:
        """A Trainer on one device may be one rank's own affair, so it runs under the block's guard."""
        strategy = args[0].strategy
        if self._owner != _this_thread() or not hooks.can_attach(strategy):
            return wrapped(*args, **kwargs)
        sections = self._guard.sections if self._guard else ()
        self._close_guard(None)
        self._owner, self.lacks_group = None, False
        try:
            with hooks.attached(strategy, self._settings, self._limit):
                result = wrapped(*args, **kwargs)
        except Exception as error:
            # The user may catch it and go on, and then this rank must be in the same guarded call as the others.
            self._trainers_error = error
            if Guard.can_start_alone():
                with contextlib.suppress(GuardError):  # the job has been stopped, which `error` says
                    self._start_guard(sections)
            raise
        finally:
            self._owner = _this_thread()
        self._start_guard(sections)
        return result


def _this_thread() -> tuple[int, int]:
    return os.getpid(), threading.get_ident()
