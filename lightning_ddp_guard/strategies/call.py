"""One Trainer call under the guard, from the launcher's call in the rank's own process to its return or error."""

import inspect
import math
import os
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any

from lightning_ddp_guard._deadlines import TIMING
from lightning_ddp_guard._errors import GuardError, tolerating
from lightning_ddp_guard._settings import Settings
from lightning_ddp_guard.compat.lightning import checkpoint, position, results
from lightning_ddp_guard.compat.lightning import trainer as private
from lightning_ddp_guard.compat.lightning.strategy import Kind, kind_of, launches_workers
from lightning_ddp_guard.monitor.guard import Callsites, Config, Guard
from lightning_ddp_guard.records import Checking, Stage
from lightning_ddp_guard.resuming.rescue import JointRescue, Rescue
from lightning_ddp_guard.resuming.resumer import Resumer
from lightning_ddp_guard.strategies import teardown
from lightning_ddp_guard.strategies.tracker import Tracker
from lightning_ddp_guard.strategies.witness import Witness

# By the id of the strategy, and not on it: strategies are pickled and copied with the Trainer, at any time.
_calls: dict[int, "TrainerCall"] = {}


@dataclass
class TrainerCall:
    ckpt_path: object = None  # as the user gave it
    earlier_fits: int = 0
    trainer: Any = None
    guard: Guard | None = None
    tracker: Tracker | None = None
    witness: Witness | None = None
    resumer: Resumer | None = None
    is_ddp: bool = False  # it reduces gradients in C++, and each rank holds the whole training state

    @staticmethod
    def of(strategy: object) -> "TrainerCall | None":
        return _calls.get(id(strategy))

    def start_guard(self, trainer: Any, settings: Settings, default_limit: float, report_dir: str) -> None:
        """Once the process group exists. Each part that the installed Lightning cannot serve is left out."""
        if self.guard is not None:
            return
        warn, self.is_ddp = trainer.is_global_zero, kind_of(type(trainer.strategy)) is Kind.DDP
        tracks = private.TRACKING.is_available(trainer, warn=warn)
        rescue, rescue_limit = None, settings.limit(Stage.CHECKPOINT) or math.inf
        if math.isinf(rescue_limit):
            rescue_limit = min(default_limit, TIMING.rescue)
        if tracks and _wants_rescue(trainer, settings) and checkpoint.RESCUE.is_available(trainer, warn=warn):
            rescue = (Rescue if self.is_ddp else JointRescue)(trainer, report_dir, rescue_limit)
        resumes = tracks and settings.resume and trainer.state.fn == "fit" and not position.is_tuning(trainer)
        resumes = resumes and position.STEERING.is_available(trainer, warn=warn)
        if not tracks:  # a stage's limit would fall on the whole call
            settings = replace(settings, stage_timeouts={})

        root = run_guarded.__code__  # the user's code above it makes no collective
        callsites = Callsites(root, trainer.lightning_module)
        device = trainer.strategy.root_device.type
        on_halt = self._leave_states if resumes else None
        config = Config(settings, default_limit, report_dir, rescue, rescue_limit, callsites, on_halt, device)
        self.trainer, self.guard = trainer, Guard.start(config)
        if self.guard is None:
            return
        _defer_to_guard(self.guard, trainer)
        self.guard.note(val_check=Checking.ABSENT)  # until the callback says otherwise
        if trainer.state.fn == "fit":
            self.witness = Witness(self.guard, trainer, callsites)
            if results.MOVES.is_available(trainer, warn=False):
                results.skip_needless_moves(self.guard.patches, trainer)
        if tracks:
            self.tracker = Tracker(self.guard, trainer, can_rescue=rescue is not None)
        if resumes:
            finds = self.ckpt_path == "last" or (self.ckpt_path is None and not position.has_own_path(trainer))
            self.resumer = Resumer(self.guard, trainer, report_dir, root, finds=finds, earlier_fits=self.earlier_fits)
        if rescue is not None:
            rescue.tracker, rescue.resumer = self.tracker, self.resumer

    def _leave_states(self) -> None:
        if self.resumer is not None:
            self.resumer.on_halt()


def _wants_rescue(trainer: Any, settings: Settings) -> bool:
    wanted = settings.rescue
    if wanted is None:
        wanted = settings.resume or bool(trainer.checkpoint_callbacks)
    return wanted and trainer.state.fn == "fit"


def _defer_to_guard(guard: Guard, trainer: Any) -> None:
    """Lightning ends a job from outside its loops in two ways. The guard has a word before each."""

    def handle_signal(wrapped: Callable[..., Any], _: object, args: Any, kwargs: Any) -> Any:
        # Lightning keeps its handlers after the call, and a forked child inherits them.
        if guard.thread is not None and not guard.interrupt():
            return None  # the signal is the launcher's answer to a fault
        return wrapped(*args, **kwargs)

    def check_children(wrapped: Callable[..., Any], observer: object, args: Any, kwargs: Any) -> Any:
        """Lightning's launcher kills all ranks once one has failed. Let the report and the rescue come first."""
        if guard.thread is not None and private.a_child_failed(observer) and guard.await_verdict(TIMING.linger):
            return False  # its next look comes in a few seconds: by then the ranks have raised GuardError
        return wrapped(*args, **kwargs)

    private.wrap_signal_handlers(guard.patches, trainer, handle_signal)
    private.wrap_launcher_kill(guard.patches, trainer, check_children)


def run_guarded(strategy: object, earlier_fits: int, function: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    """Run the body of a Trainer call, and close its guard however it ends."""
    if id(strategy) in _calls or os.name != "posix":
        return function(*args, **kwargs)
    _calls[id(strategy)] = call = TrainerCall(_ckpt_path(function, args, kwargs), earlier_fits)
    try:
        result = function(*args, **kwargs)
    except BaseException as error:
        _close(strategy, None if private.is_normal_exit(error) else error)
        if isinstance(error, GuardError):
            # The message has the line. A traceback through Lightning from every waiting rank would only bury it.
            raise error.with_traceback(None) from None
        raise
    _close(strategy, None)
    if call.resumer is not None:
        call.resumer.finish()
    return result


def _ckpt_path(function: Callable[..., Any], args: Any, kwargs: Any) -> object:
    """Lightning soon replaces ``"last"`` by a path, which then looks like one that the user chose."""
    with tolerating(TypeError, ValueError, when="reading the arguments of a Trainer call"):
        return inspect.signature(function).bind(*args, **kwargs).arguments.get("ckpt_path")
    return None


def _close(strategy: object, error: BaseException | None) -> None:
    call = _calls.pop(id(strategy))
    guard = call.guard
    if guard is None or guard.thread is None:
        return
    try:
        guard.close(error, interrupted=private.is_sigterm_exit(error))
    finally:
        has_failed = error is not None or guard.incident is not None
        if has_failed and launches_workers(strategy):
            guard.leave()
        elif has_failed:
            teardown.skip_if_blocked(call.trainer)
