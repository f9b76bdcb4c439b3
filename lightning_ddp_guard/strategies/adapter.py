"""The adapter: all that the guard does for one strategy instance, in the order in which Lightning gets to it.

It is pickled and copied with the Trainer at any time, so it holds settings and no thread, file or patch. Those belong
to the ``TrainerCall`` in progress. ``hooks.attach`` gives a strategy its adapter.
"""

import collections
import contextlib
import functools
from collections.abc import Callable, Iterator
from datetime import timedelta
from typing import TYPE_CHECKING, Any

from lightning_ddp_guard._settings import Settings
from lightning_ddp_guard.compat.lightning import checkpoint
from lightning_ddp_guard.compat.lightning import strategy as private
from lightning_ddp_guard.compat.lightning.trainer import constructor_arguments, is_normal_exit
from lightning_ddp_guard.monitor.limits import backstop
from lightning_ddp_guard.records import Stage
from lightning_ddp_guard.reporting import notify
from lightning_ddp_guard.reporting.folder import report_dir
from lightning_ddp_guard.resuming import ending
from lightning_ddp_guard.resuming.preemption import EXIT_STATUS
from lightning_ddp_guard.strategies.call import calls, run_guarded
from lightning_ddp_guard.strategies.offline import OfflineMode
from lightning_ddp_guard.strategies.startup import StartupChecks
from lightning_ddp_guard.strategies.workers import raising_their_incident

if TYPE_CHECKING:
    import lightning.pytorch as pl

# By report_dir. The folds of a cross-validation may differ in nothing else, and must not resume each other.
_finished_fits: collections.Counter[str | None] = collections.Counter()


class Adapter:
    """Lightning calls it on the thread that runs the Trainer, through the strategy's hooks."""

    def __init__(self, strategy: Any, settings: Settings) -> None:
        self.settings = settings
        self._strategy = strategy
        self.awaits_trainer = True
        # The user's `timeout` becomes the limit of stages that have none, and the backend's own comes after it.
        self.default_limit = private.timeout_of(strategy).total_seconds()
        private.set_timeout(strategy, timedelta(seconds=backstop(settings, self.default_limit, Stage.STARTUP)))
        self._startup = StartupChecks(strategy, settings, self.default_limit)
        self._offline = OfflineMode(settings)

    def look_for_trainer(self) -> None:
        """The Trainer's constructor may be on the stack, about to reject the GPUs or the launcher's settings."""
        if arguments := constructor_arguments():
            self._startup.trainer_being_built(arguments, self._met_trainer(arguments.get("default_root_dir")))

    def take_over(self, launcher: Any) -> None:
        """Lightning has no hook that spans a whole call, errors included, in the rank's own process. This is one."""
        if getattr(launcher.launch, "func", None) is not _launch:
            launcher.launch = functools.partial(_launch, self, launcher)

    @staticmethod
    def give_back(launcher: Any) -> None:
        if launcher is not None and getattr(launcher.launch, "func", None) is _launch:
            del launcher.launch

    def before_launch(self, trainer: "pl.Trainer") -> None:
        self._startup.before_launch(self._met_trainer(trainer.default_root_dir))

    def connected(self) -> None:
        """The strategy has been given a model."""
        if (trainer := self._trainer()) is not None:
            self._met_trainer(trainer.default_root_dir)
            self._offline.advise_on(trainer.loggers)

    def setting_up_device(self) -> contextlib.AbstractContextManager[None]:
        return self._startup.setting_up_device(self._report_dir())

    @contextlib.contextmanager
    def making_process_group(self) -> Iterator[None]:
        """The block makes the group under the start-up checks. From its end on the call is guarded."""
        self.awaits_trainer = False
        with self._startup.making_process_group(self._report_dir()):
            yield
        if (call := calls.get(id(self._strategy))) and (trainer := self._trainer()) is not None:
            call.start_guard(trainer, self.settings, self.default_limit, self._report_dir())

    def _met_trainer(self, root_dir: str | None) -> str:
        """Return the folder for that Trainer's reports, where offline mode keeps its spool from now on."""
        self.awaits_trainer, folder = False, report_dir(self.settings.report_dir, root_dir)
        self._offline.follow(folder)
        notify.use(self.settings.notify)
        return folder

    def _trainer(self) -> Any:
        """A strategy that is set up by hand may have no model, or a model with no Trainer."""
        try:
            return getattr(self._strategy.lightning_module, "trainer", None)
        except RuntimeError:
            return None

    def _report_dir(self) -> str:
        return report_dir(self.settings.report_dir, getattr(self._trainer(), "default_root_dir", None))


def _launch(adapter: Adapter, launcher: Any, function: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    """A function of the module, and partials of it, can be pickled into a spawned rank."""
    fit, trainer = None, kwargs.get("trainer")
    folder = report_dir(adapter.settings.report_dir, getattr(trainer, "default_root_dir", None))
    if trainer is not None:
        adapter.before_launch(trainer)
        if trainer.state.fn == "fit" and adapter.settings.resume and not checkpoint.is_tuning(trainer):
            fit = folder
    guarded = functools.partial(run_guarded, adapter._strategy, _finished_fits[fit], function)
    try:
        with raising_their_incident(launcher, folder):
            result = type(launcher).launch(launcher, guarded, *args, **kwargs)
    except BaseException as error:
        ending.note_outcome(has_failed=not is_normal_exit(error))
        if fit is not None and getattr(error, "exit_code", None) == EXIT_STATUS:  # of a rank under spawn or fork
            raise SystemExit(EXIT_STATUS) from None
        raise
    _finished_fits[fit] += 1
    ending.note_outcome(has_failed=False)
    if not isinstance(result, ending.TrainedRun):
        return result
    ending.finish_with_script(result)
    return None
