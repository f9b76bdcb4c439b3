"""The private places in Lightning's Trainer at which the strategy learns where a rank is."""

from collections.abc import Callable
from typing import Any

from lightning_ddp_guard._patching import Patches
from lightning_ddp_guard.compat.lightning.trees import lightning_module

Wrapper = Callable[[Callable[..., Any]], Callable[..., Any]]

_HOOK_CALLERS = ("_call_callback_hooks", "_call_lightning_module_hook", "_call_lightning_datamodule_hook")


def _wrap(patches: Patches, owner: Any, name: str, wrapper: Wrapper) -> None:
    """A release that lacks the name costs some detail in the report, and nothing else."""
    if hasattr(owner, name):
        patches.replace(owner, name, wrapper)


def wrap_hook_calls(patches: Patches, trainer: Any, wrapper: Wrapper) -> None:
    """Each is called with the trainer and the hook's name first."""
    for name in (*_HOOK_CALLERS, "_call_strategy_hook"):
        _wrap(patches, lightning_module(trainer, "trainer.call"), name, wrapper)


def wrap_fetching(patches: Patches, trainer: Any, wrapper: Wrapper) -> None:
    fetchers = vars(lightning_module(trainer, "loops.fetchers"))
    _wrap(patches, fetchers.get("_PrefetchDataFetcher"), "__iter__", wrapper)
    _wrap(patches, fetchers.get("_PrefetchDataFetcher"), "__next__", wrapper)
    _wrap(patches, fetchers.get("_DataFetcherWrapper"), "__next__", wrapper)  # a step that takes `dataloader_iter`


def wrap_evaluation(patches: Patches, trainer: Any, wrapper: Wrapper) -> None:
    """One pass of sanity check, validation, test or predict."""
    for loop in (trainer.validate_loop, trainer.predict_loop):
        _wrap(patches, type(loop), "run", wrapper)


def wrap_training_batch(patches: Patches, trainer: Any, wrapper: Wrapper) -> None:
    """From the SIGTERM broadcast to the end of the batch. Validation comes after it."""
    _wrap(patches, type(trainer.fit_loop.epoch_loop), "advance", wrapper)


def wrap_signal_handlers(patches: Patches, trainer: Any, wrapper: Wrapper) -> None:
    for name in ("_sigterm_notifier_fn", "_slurm_sigusr_handler_fn"):
        _wrap(patches, type(getattr(trainer, "_signal_connector", None)), name, wrapper)


def wrap_launcher_kill(patches: Patches, trainer: Any, wrapper: Wrapper) -> None:
    """The call by which Lightning's launcher kills every rank once one has failed."""
    watcher = getattr(
        lightning_module(trainer, "strategies.launchers.subprocess_script"), "_launch_process_observer", None
    )
    _wrap(patches, getattr(watcher, "__globals__", {}).get("_ChildProcessObserver"), "_run", wrapper)


def a_child_failed(observer: Any) -> bool:
    return any(child.poll() for child in getattr(observer, "_child_processes", ()))


def is_sigterm_exit(error: BaseException) -> bool:
    return type(error).__name__ == "SIGTERMException"


def is_normal_exit(error: BaseException) -> bool:
    """The Tuner ends a call by raising."""
    return type(error).__name__ == "_TunerExitException"


def is_last_training_batch(trainer: Any) -> bool:
    return bool(trainer.fit_loop.epoch_loop.batch_progress.is_last_batch)


def training_batches_done(trainer: Any) -> int:
    return int(trainer.fit_loop.epoch_loop.batch_progress.current.completed)


def launches_workers(strategy: Any) -> bool:
    """Under spawn and fork a rank ends with its Trainer call, and nobody can catch its exception."""
    return getattr(strategy, "_start_method", "popen") != "popen"
