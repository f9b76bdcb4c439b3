"""Keeps a rank that has raised from hanging in Lightning's teardown, which moves the model off a blocked device."""

from typing import TYPE_CHECKING

from lightning_ddp_guard._deadlines import TIMING
from lightning_ddp_guard._errors import tolerating
from lightning_ddp_guard._patching import Patches, Proceed
from lightning_ddp_guard.compat.lightning import trainer as private
from lightning_ddp_guard.compat.torch.devices import Blocked, DeviceWatch
from lightning_ddp_guard.monitor.guard import ExitTimer
from lightning_ddp_guard.reporting.terminal import say

if TYPE_CHECKING:
    import lightning.pytorch as pl


def skip_if_blocked(trainer: "pl.Trainer") -> None:
    """The Trainer call is ending with an error. Lightning runs its ``on_exception`` hooks next, then its teardown."""
    with tolerating(RuntimeError, when="asking a device that has failed"):
        try:
            DeviceWatch(trainer.strategy.root_device).await_idle()
        except Blocked as error:
            if private.TEARDOWN.is_available(trainer):
                say(f"ddp-guard: rank {trainer.global_rank} skips Lightning's teardown: {error}.")
                _skip_once(trainer)


def _skip_once(trainer: "pl.Trainer") -> None:
    patches = Patches()
    timer = ExitTimer(TIMING.exception_hooks, "its device is blocked, and an on_exception hook still runs after {}")

    def tear_down(_: Proceed) -> None:
        patches.undo()
        timer.disarm()
        private.restore_signal_handlers(trainer)

    private.intercept_teardown(patches, trainer, tear_down)
    timer.arm()
