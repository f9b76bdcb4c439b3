"""The private side of Lightning's prediction loop, as far as serving shards needs it."""

from collections.abc import Callable
from typing import Any

from lightning_ddp_guard._patching import Patches
from lightning_ddp_guard.compat.features import Feature, names_in
from lightning_ddp_guard.compat.lightning.trees import lightning_module

Handler = Callable[..., Any]

PREDICTING = Feature("ValSyncCheck leaves predict alone", ("Trainer._run_stage",))
SERVING = Feature(
    "predict needs equal shards",
    (
        "{tree}.loops.prediction_loop:has_len_all_ranks",
        *names_in("Trainer.predict_loop", "skip", "_predict_step", "on_run_end"),
    ),
)


def allow_empty_shards(patches: Patches, trainer: Any, skip: Handler) -> None:
    """Lightning refuses a rank whose loader is empty, since that rank would skip the loop alone. ``skip`` decides."""
    patches.intercept(trainer.predict_loop, "skip", skip)
    module = lightning_module(trainer, "loops.prediction_loop")
    patches.wrap(module, "has_len_all_ranks", lambda wrapped, _, args, kwargs: wrapped(*args[:2], True))


def intercept(patches: Patches, trainer: Any, *, step: Handler, end: Handler) -> None:
    """Each handler is given ``proceed`` first."""
    patches.intercept(trainer.predict_loop, "_predict_step", step)
    patches.intercept(trainer.predict_loop, "on_run_end", end)
