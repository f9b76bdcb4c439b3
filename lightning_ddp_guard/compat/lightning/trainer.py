"""The private places in Lightning's Trainer around its loops: its constructor, its calls, its launcher and its end."""

import pkgutil
import sys
import traceback
from collections.abc import Callable
from typing import TYPE_CHECKING, Any

from lightning_ddp_guard._patching import Patches, Wrapper
from lightning_ddp_guard.compat.features import Feature, names_in
from lightning_ddp_guard.compat.lightning.trees import FABRICS, TREES, lightning_module, tree_of

if TYPE_CHECKING:
    import lightning.pytorch as pl

_OBSERVER = "{fabric}.strategies.launchers.subprocess_script:_ChildProcessObserver"

TEARDOWN = Feature(
    "a rank whose device is blocked may hang", names_in("Trainer", "_teardown", "_signal_connector.teardown")
)
_LAUNCHER_KILL = Feature(
    "Lightning's launcher may kill the ranks before they have reported", names_in(_OBSERVER, "_run", "_child_processes")
)


def constructor_arguments() -> dict[str, Any] | None:
    """The arguments of the Trainer whose constructor is on the stack, if one is.

    Lightning rejects missing GPUs and wrong launcher settings there, before it calls any hook. It does read the
    strategy's ``parallel_devices`` first. If a release moves things nothing is found, and its own errors stand.
    """
    for frame, _ in traceback.walk_stack(sys._getframe(1)):
        if frame.f_code.co_name == "__init__" and frame.f_globals.get("__name__", "").endswith(".trainer.trainer"):
            return dict(frame.f_locals)
    return None


def wrap_launcher_kill(patches: Patches, trainer: "pl.Trainer", wrapper: Wrapper) -> None:
    """The call by which Lightning's launcher kills every rank once one has failed."""
    if _LAUNCHER_KILL.is_available(trainer, warn=trainer.is_global_zero):
        patches.wrap(pkgutil.resolve_name(_OBSERVER.format(fabric=FABRICS[tree_of(trainer)])), "_run", wrapper)


def intercept_teardown(patches: Patches, trainer: "pl.Trainer", handler: Callable[..., None]) -> None:
    patches.intercept(trainer, "_teardown", handler)


def restore_signal_handlers(trainer: "pl.Trainer") -> None:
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
    return any(child.poll() for child in observer._child_processes)


def stop_watching_children(trainer: "pl.Trainer") -> None:
    """Lightning's launcher would kill rank 0, whatever it is doing, on seeing a child exit with an error."""
    getattr(trainer.strategy.launcher, "procs", []).clear()


def requeues_on(trainer: "pl.Trainer", number: int) -> bool:
    """Whether Lightning answers that signal by saving, and asking SLURM to start the job again."""
    environment = getattr(trainer.strategy, "cluster_environment", None)
    return bool(getattr(environment, "auto_requeue", False) and getattr(environment, "requeue_signal", None) == number)


def sigterm_exit(trainer: "pl.Trainer", status: int) -> SystemExit:
    error: SystemExit = lightning_module(trainer, "utilities.exceptions").SIGTERMException()
    error.code = status
    return error


def is_sigterm_exit(error: BaseException | None) -> bool:
    return type(error).__name__ == "SIGTERMException"


def is_normal_exit(error: BaseException) -> bool:
    """The Tuner ends a call by raising."""
    return type(error).__name__ == "_TunerExitException"
