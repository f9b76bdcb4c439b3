"""The private places in Lightning's Trainer at which the guard learns where a rank is, and that it is told to end."""

import pkgutil
import sys
import traceback
from collections.abc import Callable
from typing import Any

from lightning_ddp_guard._patching import Patches, Wrapper
from lightning_ddp_guard.compat.features import Feature, names_in
from lightning_ddp_guard.compat.lightning.trees import FABRICS, TREES, lightning_module, tree_of

_HOOK_CALLERS = (
    "_call_callback_hooks",
    "_call_lightning_module_hook",
    "_call_lightning_datamodule_hook",
    "_call_strategy_hook",
)
_OBSERVER = "{fabric}.strategies.launchers.subprocess_script:_ChildProcessObserver"
_SIGNAL_HANDLERS = ("_sigterm_notifier_fn", "_slurm_sigusr_handler_fn")

TRACKING = Feature(
    "stages are neither named nor limited, and no rescue checkpoint is written",
    (
        *(f"{{tree}}.trainer.call:{name}" for name in _HOOK_CALLERS),
        *(f"{{tree}}.loops.fetchers:{name}" for name in ("_PrefetchDataFetcher", "_DataFetcherWrapper")),
        *names_in("Trainer", "validate_loop.run", "predict_loop.run"),
        *names_in("Trainer.fit_loop.epoch_loop", "advance", "batch_progress.is_last_batch"),
    ),
)
TEARDOWN = Feature(
    "a rank whose device is blocked may hang", names_in("Trainer", "_teardown", "_signal_connector.teardown")
)
RESUMING = Feature(
    "ranks that resume from different checkpoints are not named",
    names_in("Trainer._checkpoint_connector", "resume_start", "resume_end"),
)
_SIGNALS = Feature("a pre-empted job may look like a fault", names_in("Trainer._signal_connector", *_SIGNAL_HANDLERS))
_LAUNCHER_KILL = Feature("Lightning's launcher may kill the ranks before they have reported", (f"{_OBSERVER}._run",))


def constructor_arguments() -> dict[str, Any] | None:
    """The arguments of the Trainer whose constructor is on the stack, if one is.

    Lightning rejects missing GPUs and wrong launcher settings there, before it calls any hook. It does read the
    strategy's ``parallel_devices`` first. If a release moves things nothing is found, and its own errors stand.
    """
    for frame, _ in traceback.walk_stack(sys._getframe(1)):
        if frame.f_code.co_name == "__init__" and frame.f_globals.get("__name__", "").endswith(".trainer.trainer"):
            return dict(frame.f_locals)
    return None


def wrap_hook_calls(patches: Patches, trainer: Any, wrapper: Wrapper) -> None:
    """Each is called with the trainer and the hook's name first."""
    for name in _HOOK_CALLERS:
        patches.wrap(lightning_module(trainer, "trainer.call"), name, wrapper)


def wrap_fetching(patches: Patches, trainer: Any, wrapper: Wrapper) -> None:
    fetchers = lightning_module(trainer, "loops.fetchers")
    patches.wrap(fetchers._PrefetchDataFetcher, "__iter__", wrapper)
    patches.wrap(fetchers._PrefetchDataFetcher, "__next__", wrapper)
    patches.wrap(fetchers._DataFetcherWrapper, "__next__", wrapper)  # for a step that takes `dataloader_iter`


def wrap_evaluation(patches: Patches, trainer: Any, wrapper: Wrapper) -> None:
    """One pass of sanity check, validation, test or predict."""
    for loop in (trainer.validate_loop, trainer.predict_loop):
        patches.wrap(type(loop), "run", wrapper)


def wrap_training_batch(patches: Patches, trainer: Any, wrapper: Wrapper) -> None:
    """From the SIGTERM broadcast to the end of the batch. Validation comes after it."""
    patches.wrap(type(trainer.fit_loop.epoch_loop), "advance", wrapper)


def wrap_signal_handlers(patches: Patches, trainer: Any, wrapper: Wrapper) -> None:
    if _SIGNALS.is_available(trainer, warn=trainer.is_global_zero):
        for name in _SIGNAL_HANDLERS:
            patches.wrap(type(trainer._signal_connector), name, wrapper)


def wrap_launcher_kill(patches: Patches, trainer: Any, wrapper: Wrapper) -> None:
    """The call by which Lightning's launcher kills every rank once one has failed."""
    if _LAUNCHER_KILL.is_available(trainer, warn=trainer.is_global_zero):
        patches.wrap(pkgutil.resolve_name(_OBSERVER.format(fabric=FABRICS[tree_of(trainer)])), "_run", wrapper)


def intercept_teardown(patches: Patches, trainer: Any, handler: Callable[..., None]) -> None:
    patches.intercept(trainer, "_teardown", handler)


def intercept_resuming(patches: Patches, trainer: Any, *, start: Callable[..., None], end: Callable[..., None]) -> None:
    """Both run whether or not there is a checkpoint. The first is given its path, and the second makes a barrier."""
    patches.intercept(trainer._checkpoint_connector, "resume_start", start)
    patches.intercept(trainer._checkpoint_connector, "resume_end", end)


def restore_signal_handlers(trainer: Any) -> None:
    """The one part of the teardown that touches no device."""
    trainer._signal_connector.teardown()


def wrap_trainer_calls(patches: Patches, wrapper: Wrapper) -> bool:
    """The function that runs each ``fit``, ``validate``, ``test`` and ``predict``, and takes the Trainer first.

    It imports nothing. Returns whether the program has imported a Trainer.
    """
    modules = [sys.modules.get(f"{tree}.trainer.call") for tree in TREES]
    found = [module for module in modules if hasattr(module, "_call_and_handle_interrupt")]
    for module in found:
        patches.wrap(module, "_call_and_handle_interrupt", wrapper)
    return bool(found)


def wrap_every_trainer(patches: Patches, tree: str, *, choose: Wrapper, call: Wrapper) -> bool:
    """``choose`` leaves the strategy on its instance, and ``call`` is as above. Returns whether both places exist."""
    connector = getattr(sys.modules.get(f"{tree}.trainer.trainer"), "_AcceleratorConnector", None)
    calls = sys.modules.get(f"{tree}.trainer.call")
    if not hasattr(connector, "_init_strategy") or not hasattr(calls, "_call_and_handle_interrupt"):
        return False
    patches.wrap(connector, "_init_strategy", choose)
    patches.wrap(calls, "_call_and_handle_interrupt", call)
    return True


def a_child_failed(observer: Any) -> bool:
    return any(child.poll() for child in getattr(observer, "_child_processes", ()))


def is_sigterm_exit(error: BaseException | None) -> bool:
    return type(error).__name__ == "SIGTERMException"


def is_normal_exit(error: BaseException) -> bool:
    """The Tuner ends a call by raising."""
    return type(error).__name__ == "_TunerExitException"


def is_last_training_batch(trainer: Any) -> bool:
    return bool(trainer.fit_loop.epoch_loop.batch_progress.is_last_batch)


def training_batches_done(trainer: Any) -> int:
    return int(trainer.fit_loop.epoch_loop.batch_progress.current.completed)
