"""Gives each Trainer a guarded strategy and the callbacks, unless it has them."""

import os
from types import ModuleType
from typing import Any

from lightning_ddp_guard._patching import Patches, Proceed
from lightning_ddp_guard._settings import Settings, disabled
from lightning_ddp_guard.boot import NO_VAL_CHECK, TRAIN_CHECK
from lightning_ddp_guard.callbacks import TrainSyncCheck, ValSyncCheck
from lightning_ddp_guard.compat.lightning import trainer as private
from lightning_ddp_guard.injection import leave_receipt
from lightning_ddp_guard.reporting.terminal import say
from lightning_ddp_guard.standalone import script_in_charge
from lightning_ddp_guard.strategies import hooks


def guard_trainers(tree: ModuleType) -> None:
    """``tree`` is ``lightning.pytorch`` or ``pytorch_lightning``. The patches last as long as the process."""
    patches = Patches()
    if not private.wrap_every_trainer(patches, tree.__name__, choose=_choose_strategy, call=_call_trainer):
        say(f"ddp-guard: warning: this release of {tree.__name__} is not supported, so its Trainers are not guarded.")


def _choose_strategy(wrapped: Proceed, connector: Any, args: Any, kwargs: Any) -> None:
    """The Trainer's constructor has yet to check the launcher's settings, which the guard can then explain."""
    wrapped(*args, **kwargs)
    leave_receipt()
    strategy = connector.strategy
    if disabled() or getattr(strategy, "_guarded", False):
        return
    if hooks.can_attach(strategy):
        hooks.attach(strategy, Settings.read())
    elif os.environ.get("LOCAL_RANK", "0") == "0":
        say(
            f"ddp-guard: warning: this Trainer is not guarded, because its strategy is {type(strategy).__name__}. "
            "Only DDP, FSDP, ModelParallel and DeepSpeed can be: on one device, pass strategy='ddp'."
        )


def _call_trainer(wrapped: Proceed, _: object, args: Any, kwargs: Any) -> Any:
    """Not before, since the script may add a callback with options of its own."""
    trainer = args[0]
    if not getattr(trainer.strategy, "_guarded", False):
        return wrapped(*args, **kwargs)
    wanted = {TrainSyncCheck: os.environ.get(TRAIN_CHECK), ValSyncCheck: not os.environ.get(NO_VAL_CHECK)}
    for check, is_wanted in wanted.items():
        if is_wanted and not any(isinstance(callback, check) for callback in trainer.callbacks):
            trainer.callbacks.insert(0, check())
    with script_in_charge():
        return wrapped(*args, **kwargs)
