"""Runs each Trainer call under the guard."""

import functools
import os
import sys
from collections.abc import Callable
from dataclasses import dataclass
from types import FrameType
from typing import Any

from torch import Tensor

from lightning_ddp_guard._errors import GuardError
from lightning_ddp_guard.compat.lightning import trainer as private
from lightning_ddp_guard.monitor import current as access
from lightning_ddp_guard.monitor import parting
from lightning_ddp_guard.monitor.callsites import Callsites
from lightning_ddp_guard.monitor.ending import Outlets
from lightning_ddp_guard.monitor.session import Session
from lightning_ddp_guard.strategies.base import StrategyMixin
from lightning_ddp_guard.strategies.rescue import Rescue
from lightning_ddp_guard.strategies.tracker import Tracker

_RESCUE_S = 600.0  # where the user has set no checkpoint limit


@dataclass
class _TrainerCall:
    root: FrameType
    session: Session | None = None
    tracker: Tracker | None = None


# By the id of the strategy, and not on it: strategies are pickled and copied with the Trainer, at any time.
_CALLS: dict[int, _TrainerCall] = {}


class GuardingMixin(StrategyMixin):
    @property
    def _guarded(self) -> bool:
        return self._enabled

    def _configure_launcher(self) -> None:
        super()._configure_launcher()
        if self._enabled and self._launcher is not None:
            # Lightning has no hook that spans a whole call, errors included, in the rank's own process.
            self._launcher.launch = functools.partial(_launch, self, self._launcher)  # type: ignore[method-assign]

    def setup_distributed(self) -> None:
        super().setup_distributed()
        call = _CALLS.get(id(self))
        if call is None or call.session is not None or self.lightning_module is None:
            return
        trainer, settings = self.lightning_module.trainer, self._settings
        wanted = bool(trainer.checkpoint_callbacks) if settings.rescue is None else settings.rescue
        rescue = Rescue(trainer) if wanted and trainer.state.fn == "fit" else None
        limit = settings.limit("checkpoint")
        outlets = Outlets(
            self._report_dir() if "://" in self._report_dir() else os.path.abspath(self._report_dir()),
            self._on_incident,
            rescue,
            limit if limit is not None and limit < float("inf") else min(self._default_limit, _RESCUE_S),
        )
        callsites = Callsites(call.root, self.lightning_module)
        call.session = access.start(settings, self._default_limit, outlets, callsites, "startup")
        if call.session is not None:
            call.tracker = Tracker(call.session, trainer, can_rescue=rescue is not None)
            call.tracker.install()
            if rescue is not None:
                rescue.tracker = call.tracker

    def pre_backward(self, closure_loss: Tensor) -> None:
        super().pre_backward(closure_loss)
        if (call := _CALLS.get(id(self))) and call.session:
            call.session.recorder.start_backward()

    def post_backward(self, closure_loss: Tensor) -> None:
        super().post_backward(closure_loss)
        if (call := _CALLS.get(id(self))) and call.session:
            call.session.recorder.end_backward()

    def teardown(self) -> None:
        if (call := _CALLS.get(id(self))) and call.tracker:
            call.tracker.start_teardown()
        super().teardown()


def _launch(strategy: GuardingMixin, launcher: Any, function: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    return type(launcher).launch(launcher, functools.partial(_run, strategy, function), *args, **kwargs)


def _run(strategy: GuardingMixin, function: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    if id(strategy) in _CALLS or os.name != "posix":
        return function(*args, **kwargs)
    _CALLS[id(strategy)] = _TrainerCall(sys._getframe())
    try:
        result = function(*args, **kwargs)
    except BaseException as error:
        _end(strategy, None if private.is_normal_exit(error) else error)
        if isinstance(error, GuardError):
            # The message has the line. A traceback through Lightning from every waiting rank would only bury it.
            raise error.with_traceback(None) from None
        raise
    _end(strategy, None)
    return result


def _end(strategy: GuardingMixin, error: BaseException | None) -> None:
    session = _CALLS.pop(id(strategy)).session
    if session is None:
        return
    session.close(error, interrupted=error is not None and private.is_sigterm_exit(error))
    if error is not None and private.launches_workers(strategy):
        parting.wait_for_peers(session.team, uncaught=True)
