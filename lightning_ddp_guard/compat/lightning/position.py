"""The private counters of Lightning's fit loop, and the places at which a resumed ``fit`` can be steered.

Each release guesses from the counters where a checkpoint was taken, and each guesses differently. An exact resume
switches those guesses off: the loop starts the epoch as usual, and is then moved to the batch.
"""

import dataclasses
from typing import Any, NamedTuple

from lightning_ddp_guard._patching import Patches, Wrapper
from lightning_ddp_guard.compat.features import Feature, names_in
from lightning_ddp_guard.compat.lightning.trees import lightning_module

STEERING = Feature(
    "resume=True does nothing",
    (
        "{tree}.loops.fetchers:_DataFetcher",
        *names_in("Trainer", "_logger_connector._callback_metrics"),
        *names_in("Trainer._checkpoint_connector", "resume_start", "dump_checkpoint", "_loaded_checkpoint"),
        *names_in("Trainer.fit_loop", "on_run_start", "on_advance_start", "on_advance_end", "epoch_progress"),
        *names_in("Trainer.fit_loop", "_restarting", "_combined_loader", "_data_fetcher"),
        *names_in("Trainer.fit_loop.epoch_loop", "on_run_start", "advance", "on_advance_end", "update_lr_schedulers"),
        *names_in("Trainer.fit_loop.epoch_loop", "_batches_that_stepped", "_should_check_val_fx"),
        *names_in("Trainer.fit_loop.epoch_loop", "_num_ready_batches_reached"),
    ),
)


class Counts(NamedTuple):
    step: int
    epoch: int
    batches: int  # begun in this epoch
    fetched: int  # handed out by the loader in this epoch: more than `batches` where a step takes `dataloader_iter`
    total: int  # batches begun in all epochs
    stepped: int  # the step under which loggers file their values
    is_last: bool  # the epoch has no further batch


def counts_of(trainer: Any, epoch: int) -> Counts:
    loop = trainer.fit_loop.epoch_loop
    batches, total = loop.batch_progress.current.ready, loop.batch_progress.total.ready
    fetched = max(batches_fetched(trainer), batches)  # this rank's data may have ended before the others'
    return Counts(
        trainer.global_step, epoch, batches, fetched, total, loop._batches_that_stepped, is_epoch_over(trainer)
    )


def counts_in(checkpoint: dict[str, Any], accumulated: int) -> tuple[Counts, bool] | None:
    """For a mid-epoch checkpoint that has only Lightning's counters: those at its last step, and whether the
    validation after that batch is still owed. None for one that Lightning resumes as well as can be done."""
    loop = checkpoint.get("loops", {}).get("fit_loop", {})
    if "epoch_progress" not in loop or "combined_loader" in loop.get("state_dict", {}):
        return None
    epochs, progress = loop["epoch_progress"]["current"], loop["epoch_loop.batch_progress"]
    done, validation = progress["current"]["processed"], loop["epoch_loop.val_loop.batch_progress"]["total"]
    if epochs["started"] <= epochs["processed"] or progress["is_last_batch"] or done < accumulated:
        return None
    lost, stepped = done % accumulated, loop["epoch_loop.state_dict"].get("_batches_that_stepped", 0)
    total = progress["total"]["processed"] - lost
    counts = Counts(checkpoint["global_step"], epochs["processed"], done - lost, done - lost, total, stepped, False)
    is_unfinished = progress["current"]["completed"] < done or validation["completed"] < validation["ready"]
    return counts, is_unfinished and not lost


def is_epoch_over(trainer: Any) -> bool:
    return bool(trainer.fit_loop.epoch_loop._num_ready_batches_reached())


def batches_begun(trainer: Any) -> int:
    return int(trainer.fit_loop.epoch_loop.batch_progress.current.ready)


def batches_fetched(trainer: Any) -> int:
    """By this rank in this epoch, less the one that is read ahead where the length is unknown."""
    fetcher = fetcher_of(trainer)
    return int(fetcher.fetched - len(getattr(fetcher, "batches", ())))


def fetcher_of(trainer: Any) -> Any:
    return trainer.fit_loop._data_fetcher


def loaders_of(trainer: Any) -> list[Any]:
    combined = trainer.fit_loop._combined_loader
    return [] if combined is None else list(combined.flattened)


def callback_metrics(trainer: Any) -> dict[str, Any]:
    """Those computed so far. The Trainer's property would compute the rest, with collectives."""
    metrics: dict[str, Any] = trainer._logger_connector._callback_metrics
    return metrics


def loaded_checkpoint(trainer: Any) -> dict[str, Any]:
    checkpoint: dict[str, Any] = trainer._checkpoint_connector._loaded_checkpoint or {}
    return checkpoint


def connector_of(trainer: Any) -> Any:
    """Its ``resume_start`` loads a checkpoint, and its ``dump_checkpoint`` makes one."""
    return trainer._checkpoint_connector


def has_own_path(trainer: Any) -> bool:
    """Whether the user has set ``trainer.ckpt_path``."""
    return bool(getattr(trainer._checkpoint_connector, "_user_managed", False))


def is_tuning(trainer: Any) -> bool:
    """The Tuner runs inside a ``fit`` of its own."""
    return any(getattr(callback, "_early_exit", False) for callback in trainer.callbacks)


def wrap_fetchers(patches: Patches, trainer: Any, *, start: Wrapper, fetch: Wrapper) -> None:
    """Below the read-ahead, where each call is one of the loader's."""
    base = lightning_module(trainer, "loops.fetchers")._DataFetcher
    patches.wrap(base, "__iter__", start)
    patches.wrap(base, "__next__", fetch)


def take_loader_states(checkpoint: dict[str, Any]) -> None:
    """Lightning would give rank 0's to every rank."""
    checkpoint["loops"]["fit_loop"].get("state_dict", {}).pop("combined_loader", None)


def forget_restart(trainer: Any) -> None:
    epoch_loop = trainer.fit_loop.epoch_loop
    for loop in (trainer.fit_loop, epoch_loop, epoch_loop.val_loop):
        for flag in ("_restarting", "_loaded_from_state_dict", "_resuming_from_checkpoint"):
            if hasattr(loop, flag):
                setattr(loop, flag, False)


def move_to_epoch(trainer: Any, epoch: int) -> None:
    """To just before its start."""
    _set(trainer.fit_loop.epoch_progress.total, epoch)
    _set(trainer.fit_loop.epoch_progress.current, epoch)


def move_to_batch(trainer: Any, counts: Counts) -> None:
    loop = trainer.fit_loop.epoch_loop
    _set(loop.batch_progress.current, counts.batches)
    _set(loop.batch_progress.total, counts.total)
    loop.batch_progress.is_last_batch, loop._batches_that_stepped = counts.is_last, counts.stepped


def skip_validation(patches: Patches, trainer: Any) -> None:
    patches.intercept(trainer.fit_loop.epoch_loop, "_should_check_val_fx", lambda *_, **__: False)


def _set(tracker: Any, count: int) -> None:
    for field in dataclasses.fields(tracker):
        setattr(tracker, field.name, count)
