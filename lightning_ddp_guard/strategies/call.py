"""One Trainer call under the guard, from the launcher's call in the rank's own process to its return or error."""

import inspect
import math
import os
from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, Any

from lightning_ddp_guard._deadlines import TIMING
from lightning_ddp_guard._errors import GuardError, tolerating
from lightning_ddp_guard._settings import Settings
from lightning_ddp_guard.compat.features import Feature, exists
from lightning_ddp_guard.compat.lightning import checkpoint
from lightning_ddp_guard.compat.lightning import trainer as private
from lightning_ddp_guard.compat.lightning.strategy import StrategyKind, kind_of, launches_workers
from lightning_ddp_guard.loop import Order, Proceed, Scope, Subscriber
from lightning_ddp_guard.loop.events import SIGNAL_FLAG, SIGNAL_HANDLERS
from lightning_ddp_guard.loop.tracker import TRACKING, Tracker
from lightning_ddp_guard.monitor.guard import Callsites, Config, Guard
from lightning_ddp_guard.records import Checking, Stage
from lightning_ddp_guard.reporting import events, publishing
from lightning_ddp_guard.resuming.rescue import RESCUE, JointRescue, Rescue
from lightning_ddp_guard.resuming.resumer import RESUMING, Resumer
from lightning_ddp_guard.strategies import teardown
from lightning_ddp_guard.strategies.facts import STARTING, GradientRecorder, StartRecorder

if TYPE_CHECKING:
    import lightning.pytorch as pl

# By the id of the strategy, and not on it: strategies are pickled and copied with the Trainer, at any time.
calls: dict[int, "TrainerCall"] = {}


@dataclass
class TrainerCall:
    """The guard of one Trainer call, and those who follow its loops for it."""

    arguments: Mapping[str, Any]  # Lightning soon replaces "last" by a path, which then looks like the user's choice
    earlier_fits: int = 0
    trainer: "pl.Trainer | None" = None
    guard: Guard | None = None
    tracker: Tracker | None = None
    gradients: GradientRecorder | None = None  # under DDP, which reduces them in C++
    resumer: Resumer | None = None
    is_ddp: bool = False  # each rank holds the whole training state

    def start_guard(self, trainer: "pl.Trainer", settings: Settings, default_limit: float, report_dir: str) -> None:
        """Once the process group exists. Each part that the installed Lightning cannot serve is left out."""
        if self.guard is not None:
            return
        warn, self.is_ddp = trainer.is_global_zero, kind_of(type(trainer.strategy)) is StrategyKind.DDP
        tracks = TRACKING.is_available(trainer, warn=warn)
        rescue, rescue_limit = None, settings.limit(Stage.CHECKPOINT) or math.inf
        if math.isinf(rescue_limit):
            rescue_limit = min(default_limit, TIMING.rescue)
        if tracks and _wants_rescue(trainer, settings) and RESCUE.is_available(trainer, warn=warn):
            rescue = (Rescue if self.is_ddp else JointRescue)(trainer, report_dir, rescue_limit)
        resumes = tracks and settings.resume and trainer.state.fn == "fit" and not checkpoint.is_tuning(trainer)
        resumes = resumes and RESUMING.is_available(trainer, warn=warn)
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
        scope = Scope(trainer)
        self.guard.patches.callback(scope.close)
        try:
            self._follow(self.guard, scope, callsites, tracks=tracks, can_rescue=rescue is not None)
        except Exception as error:
            self.guard.stand_down(error)
        if resumes:
            self.resumer = Resumer(self.guard, scope, report_dir, root, self.arguments, self.earlier_fits)
        if rescue is not None:
            rescue.follow(self.guard, scope, self.resumer)

    def _follow(self, guard: Guard, scope: Scope, callsites: Callsites, *, tracks: bool, can_rescue: bool) -> None:
        trainer, warn = scope.trainer, scope.trainer.is_global_zero
        guard.note(val_check=Checking.ABSENT)  # until the callback says otherwise
        if not exists(SIGNAL_FLAG, trainer):
            _SIGNALS.is_available(trainer, warn=warn)  # those that Lightning still has are followed
        scope.subscribe(_Signals(guard, self))
        _delay_launchers_kill(guard, trainer)
        if trainer.state.fn == "fit":
            scope.patches.set(events, "read_step", lambda: trainer.global_step)
        if trainer.state.fn == "fit" and self.is_ddp:
            self.gradients = GradientRecorder(guard, trainer, callsites)
            scope.subscribe(self.gradients)
        if trainer.state.fn == "fit" and STARTING.is_available(trainer, warn=warn):
            scope.subscribe(StartRecorder(guard, trainer))
        if tracks:
            self.tracker = Tracker(guard, trainer, scope.position, can_rescue)
            scope.patches.set(scope.hooks, "tracker", self.tracker)
            scope.subscribe(self.tracker)

    def _leave_states(self) -> None:
        if self.resumer is not None:
            self.resumer.on_halt()


def _wants_rescue(trainer: "pl.Trainer", settings: Settings) -> bool:
    wanted = settings.rescue
    if wanted is None:
        wanted = settings.resume or bool(trainer.checkpoint_callbacks)
    return wanted and trainer.state.fn == "fit"


class _Signals(Subscriber):
    """Gives the guard a word before Lightning's handler: the signal may be the launcher's answer to a fault."""

    order = Order.MONITOR

    def __init__(self, guard: Guard, call: TrainerCall) -> None:
        self._guard, self._call = guard, call

    def handle_signal(self, proceed: Proceed, number: int) -> None:
        if resumer := self._call.resumer:
            resumer.saver.got_signal = True
            if resumer.preemption.take_signal(number):
                return
        if self._guard.thread is None or self._guard.interrupt():
            proceed(number)


_SIGNALS = Feature("a pre-empted job may look like a fault", SIGNAL_HANDLERS)


def _delay_launchers_kill(guard: Guard, trainer: "pl.Trainer") -> None:
    """Lightning's launcher kills all ranks once one has failed. Let the report and the rescue come first."""

    def check_children(wrapped: Proceed, observer: object, args: Any, kwargs: Any) -> Any:
        if guard.thread is not None and private.a_child_failed(observer) and guard.await_verdict(TIMING.linger):
            return False  # its next look comes in a few seconds: by then the ranks have raised GuardError
        return wrapped(*args, **kwargs)

    private.wrap_launcher_kill(guard.patches, trainer, check_children)


def run_guarded(strategy: object, earlier_fits: int, function: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    """Run the body of a Trainer call, and close its guard however it ends.

    A ``fit`` has no result of its own. Under ``resume=True`` it gives a ``TrainedRun``, for the script's process.
    """
    if id(strategy) in calls or os.name != "posix":
        return function(*args, **kwargs)
    calls[id(strategy)] = call = TrainerCall(_arguments(function, args, kwargs), earlier_fits)
    try:
        result = function(*args, **kwargs)
    except BaseException as error:
        _close(strategy, None if private.is_normal_exit(error) else error)
        if isinstance(error, GuardError):
            # The message has the line. A traceback through Lightning from every waiting rank would only bury it.
            raise error.with_traceback(None) from None
        raise
    _close(strategy, None)
    return result if call.resumer is None else call.resumer.trained_run()


def _arguments(function: Callable[..., Any], args: Any, kwargs: Any) -> dict[str, Any]:
    """Those that concern the checkpoint."""
    with tolerating(TypeError, ValueError, when="reading the arguments of a Trainer call"):
        arguments = inspect.signature(function).bind(*args, **kwargs).arguments
        return {name: arguments[name] for name in ("ckpt_path", "weights_only") if name in arguments}
    return {}


def _close(strategy: object, error: BaseException | None) -> None:
    call = calls.pop(id(strategy))
    guard = call.guard
    if call.trainer is None or guard is None or guard.thread is None:
        return
    try:
        guard.close(error, interrupted=private.is_sigterm_exit(error))
    finally:
        has_failed = error is not None or guard.incident is not None
        if call.resumer is not None and guard.incident is None and not private.is_sigterm_exit(error):
            publishing.note_end(guard.run_folder, call.trainer.global_step, error)
        if has_failed and launches_workers(strategy):
            guard.leave()
        elif has_failed:
            teardown.skip_if_blocked(call.trainer)
