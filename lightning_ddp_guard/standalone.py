"""``guard()``: the same protection for code that no Trainer runs.

A Trainer call in the block knows more than the block does: its stages, and how to write a checkpoint. So the block's
guard ends there, the call gets one of its own, and the block goes on under a new one.

The block's guard also ends when the process group is destroyed, since it would keep the group and its port.

``ddp-guard run`` opens an *unasked* block around all that a script does with its process group. That one stands aside
for the script's own blocks and guarded Trainers.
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
from lightning_ddp_guard.offline import go_offline, hints
from lightning_ddp_guard.reporting import folder, notify, sentry
from lightning_ddp_guard.strategies import hooks

_NO_GROUP = "guard() needs the process group: enter it after init_process_group() or Fabric.launch()."


def guard(
    *,
    stage_timeouts: Mapping[str, Duration | None] | str | None = None,
    warn_after: Duration | None = None,
    report_dir: str | os.PathLike[str] | None = None,
    offline: bool | str | None = None,
    timeout: Duration | None = None,
    notify: str | list[str] | None = None,
) -> AbstractContextManager[None]:
    """Protect a block of code. Every rank enters it, after ``init_process_group`` or ``Fabric.launch``.

    The arguments are those of ``GuardedDDP``. Code outside any ``stage()`` is in the stage ``other``. ``timeout`` is
    the limit of stages that have none, by default the process group's own. ``report_dir`` defaults to ``./ddp_guard``.
    A Trainer call in the block is guarded as if it had the guarded twin of its strategy.
    """
    if disabled():
        return contextlib.nullcontext()
    settings = Settings.read(
        stage_timeouts=stage_timeouts, warn_after=warn_after, report_dir=report_dir, offline=offline, notify=notify
    )
    hints.explain_at_exit()
    if settings.offline:
        go_offline(settings.offline, report_dir=settings.report_dir)
    return _guarding(settings, None if timeout is None else parse_duration(timeout, "timeout"))


@contextlib.contextmanager
def _guarding(settings: Settings, timeout: float | None) -> Iterator[None]:
    with script_in_charge():
        if Guard.running is not None:
            yield
            return
        block = Block(settings, timeout)
        try:
            block.open()
            yield
        except BaseException as error:
            block.close(error)
            raise
        block.close(None)
        if block.lacks_group:
            raise RuntimeError(_NO_GROUP)


@contextlib.contextmanager
def script_in_charge() -> Iterator[None]:
    """Around a block or a Trainer call that brings its own guard."""
    unasked = Block.unasked
    if unasked is not None and unasked.belongs_to_another_thread():
        unasked.close(None)  # as under Ray Train. It would see nothing of this thread's work
    Block.asked += 1
    try:
        with unasked.standing_aside() if unasked and unasked.is_mine() else contextlib.nullcontext():
            yield
    finally:
        Block.asked -= 1


class Block:
    """One ``guard()`` block. Its wrappers let other threads, and forked children, pass."""

    unasked: "Block | None" = None  # the one that `ddp-guard run` has open
    asked = 0  # how many of the script's own blocks and Trainer calls are under way

    def __init__(self, settings: Settings, timeout: float | None = None) -> None:
        self.lacks_group = not dist.is_initialized() and int(os.environ.get("WORLD_SIZE") or 1) > 1
        self.guard: Guard | None = None
        self._settings = settings
        self._limit = timeout or (groups.timeout_of(dist.group.WORLD) or groups.STOCK_TIMEOUT).total_seconds()
        self._has_own_limit = timeout is not None
        self._owner: tuple[int, int] | None = _this_thread()  # None while it stands aside, and once it is closed
        self._patches = Patches()
        self._noted_error: BaseException | None = None  # by the guard for which it stood aside

    def is_mine(self) -> bool:
        return self._owner == _this_thread()

    def belongs_to_another_thread(self) -> bool:
        return self._owner is not None and self._owner[0] == os.getpid() and not self.is_mine()

    def open(self) -> None:
        may_have_trainer = self is not Block.unasked and wrap_trainer_calls(self._patches, self._run_trainer)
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
            self._owner = self._noted_error = None
            if self is Block.unasked:
                Block.unasked = None

    @contextlib.contextmanager
    def standing_aside(self) -> Iterator[None]:
        """End the block's guard, and start a new one afterwards."""
        sections = self.guard.sections if self.guard else ()
        self._close_guard(None)
        self._owner, self.lacks_group = None, False
        try:
            yield
        except Exception as error:
            # The user may catch it and go on, and then this rank must be in the same guarded call as the others.
            self._noted_error = error
            if Guard.can_start_alone():
                with contextlib.suppress(GuardError):  # the job has been stopped, which `error` says
                    self._start_guard(sections)
            raise
        finally:
            self._owner = _this_thread()
        self._start_guard(sections)

    def _shut_down_group(self, wrapped: Proceed, group: object, args: Any, kwargs: Any) -> Any:
        self._let_go_of(group)
        return wrapped(*args, **kwargs)

    def _destroy_group(self, wrapped: Proceed, _: object, args: Any, kwargs: Any) -> Any:
        self._let_go_of(next(iter([*args, *kwargs.values()]), None) or dist.group.WORLD)
        return wrapped(*args, **kwargs)

    def _let_go_of(self, group: object) -> None:
        if group is dist.group.WORLD and self.is_mine():
            end = self.close if self is Block.unasked else self._close_guard
            end(sys.exc_info()[1])  # a `finally` of the user's may be destroying it because of an error

    def _refuse_group(self, _: object) -> None:
        if self.lacks_group:
            raise RuntimeError(_NO_GROUP)

    def _start_guard(self, sections: tuple[Section, ...] = ()) -> None:
        if self is Block.unasked and not dist.is_initialized():  # the group was destroyed while it stood aside
            return
        report_dir = folder.report_dir(self._settings.report_dir)
        notify.use(self._settings.notify)
        self.guard = Guard.start(Config(self._settings, self._limit, report_dir, on_halt=sentry.mute_echoes))
        if self.guard is None:
            return
        try:
            self.guard.follow_plain_loop(unasked=self is Block.unasked)
            if not self._has_own_limit:
                self.guard.follow_timeouts()
        except Exception as error:
            self.guard.stand_down(error)
        for section in sections:
            self.guard.enter_section(section)

    def _close_guard(self, error: BaseException | None) -> None:
        running, self.guard = self.guard, None
        if isinstance(error, SystemExit) and not error.code:
            error = None
        if running is not None:
            running.close(error, is_noted=error is self._noted_error)

    def _run_trainer(self, wrapped: Proceed, _: object, args: Any, kwargs: Any) -> Any:
        """A Trainer on one device may be one rank's own affair, so it runs under the block's guard."""
        strategy = args[0].strategy
        if not self.is_mine() or not hooks.can_attach(strategy):
            return wrapped(*args, **kwargs)
        with self.standing_aside(), hooks.attached(strategy, self._settings, self._limit):
            return wrapped(*args, **kwargs)


def _this_thread() -> tuple[int, int]:
    return os.getpid(), threading.get_ident()
