"""The private side of Lightning's checkpoints: the one that it has loaded, and one that needs no collective."""

from collections.abc import Mapping
from typing import TYPE_CHECKING, Any

from lightning_ddp_guard.compat.features import names_in
from lightning_ddp_guard.compat.lightning.trees import lightning_module

if TYPE_CHECKING:
    import lightning.pytorch as pl

DUMPING = ("Trainer._checkpoint_connector.dump_checkpoint", "Trainer.fit_loop.epoch_loop.val_loop.batch_progress")
LOADING = (
    *names_in("Trainer._checkpoint_connector", "_loaded_checkpoint", "_user_managed", "_restore_modules_and_callbacks"),
    "Trainer.fit_loop._data_source.instance",
    "Trainer._logger_connector._callback_metrics",
    "{tree}.callbacks:LearningRateFinder._early_exit",
)

_COUNTS = ("ready", "started", "processed", "completed")


def callback_metrics(trainer: "pl.Trainer") -> dict[str, Any]:
    """Those computed so far. The Trainer's property would compute the rest, with collectives."""
    metrics: dict[str, Any] = trainer._logger_connector._callback_metrics
    return metrics


def loaded_checkpoint(trainer: "pl.Trainer") -> dict[str, Any]:
    checkpoint: dict[str, Any] = trainer._checkpoint_connector._loaded_checkpoint or {}
    return checkpoint


def has_own_path(trainer: "pl.Trainer") -> bool:
    """Whether the user has set ``trainer.ckpt_path``."""
    return bool(trainer._checkpoint_connector._user_managed)


def is_tuning(trainer: "pl.Trainer") -> bool:
    """The Tuner runs inside a ``fit`` of its own."""
    callbacks = trainer.callbacks  # type: ignore[attr-defined]
    return any(getattr(callback, "_early_exit", False) for callback in callbacks)


def training_source(trainer: "pl.Trainer") -> tuple[list[Any], object]:
    """The loaders that ``fit`` was given; or else none, and the module or datamodule that will make them."""
    source: Any = trainer.fit_loop._data_source.instance
    if source is None or hasattr(source, "train_dataloader"):
        return [], source
    if isinstance(source, dict | list | tuple):
        source = lightning_module(trainer, "utilities").CombinedLoader(source)
    return list(getattr(source, "flattened", [source])), None


def load_again(
    trainer: "pl.Trainer", path: str | None, arguments: Mapping[str, Any], *, with_training_state: bool
) -> None:
    """Repeat what ``fit`` has done so far to load ``path``. ``arguments`` are those of ``fit``."""
    connector = trainer._checkpoint_connector
    connector._loaded_checkpoint = {}
    connector._restore_modules_and_callbacks(
        path, *([arguments["weights_only"]] if "weights_only" in arguments else [])
    )
    if with_training_state:
        connector.restore_training_state()
        connector.resume_end()


def use_own_hyperparameters(trainer: "pl.Trainer", checkpoint: dict[str, Any]) -> None:
    """In place of those that the checkpoint has."""
    for owner in (trainer.lightning_module, trainer.datamodule):  # type: ignore[attr-defined]
        if owner is not None:
            checkpoint[owner.CHECKPOINT_HYPER_PARAMS_KEY] = owner.hparams
            checkpoint.pop(owner.CHECKPOINT_HYPER_PARAMS_TYPE, None)


def take_loader_states(checkpoint: dict[str, Any]) -> None:
    """Lightning would give rank 0's to every rank."""
    checkpoint["loops"]["fit_loop"].get("state_dict", {}).pop("combined_loader", None)


def dump(trainer: "pl.Trainer") -> dict[str, Any]:
    checkpoint: dict[str, Any] = trainer._checkpoint_connector.dump_checkpoint(False)
    if not hasattr(trainer.fit_loop, "update_restart_stage"):
        _move_to_epoch_boundary(trainer, checkpoint["loops"]["fit_loop"])
    return checkpoint


def _move_to_epoch_boundary(trainer: "pl.Trainer", loop: dict[str, Any]) -> None:
    """Before 2.5, Lightning steps each per-epoch scheduler twice in an epoch that it resumes from within."""
    epochs, batches = loop["epoch_progress"], loop["epoch_loop.batch_progress"]["current"]
    if epochs["current"]["ready"] == epochs["current"]["processed"]:
        return
    per_epoch = any(each.interval == "epoch" and not each.reduce_on_plateau for each in trainer.lr_scheduler_configs)
    trained = batches["processed"] == batches["ready"] and trainer.fit_loop.epoch_loop._num_ready_batches_reached()
    if epochs["current"]["started"] < epochs["current"]["ready"] or not batches["processed"]:
        for counts in epochs.values():
            counts["ready"] = counts["started"] = counts["processed"]
    elif trained and per_epoch:  # this gives up the epoch's validation for the right learning rate
        for counts in epochs.values():
            counts["processed"] += 1


def write(trainer: "pl.Trainer", checkpoint: dict[str, Any], path: str) -> None:
    writer: Any = trainer.strategy.checkpoint_io
    if type(writer).__name__ == "AsyncCheckpointIO":  # it would return before the file exists
        writer = writer.checkpoint_io
    writer.save_checkpoint(checkpoint, path)


def has_local_shards(trainer: "pl.Trainer") -> bool:
    """Whether a rank makes its part of a checkpoint with no collective, as under ModelParallelStrategy's default."""
    return bool(getattr(trainer.strategy, "_save_distributed_checkpoint", False))


def write_shards(checkpoint: dict[str, Any], path: str, group: Any) -> None:
    """Take out the tensors and write them as that strategy does, but with the ranks meeting in ``group``."""
    from torch.distributed.checkpoint.state_dict_saver import save  # slow to import

    optimizers = {f"optimizer_{number}": state for number, state in enumerate(checkpoint.pop("optimizer_states"))}
    save({"state_dict": checkpoint.pop("state_dict"), **optimizers}, checkpoint_id=path, process_group=group)


def trained_weights(checkpoint: dict[str, Any]) -> dict[str, Any]:
    """WeightAveraging moves them aside, and puts the averaged ones in their place."""
    weights: dict[str, Any] = checkpoint.get("current_model_state") or checkpoint.get("state_dict") or {}
    return weights


def resume_before_validation(checkpoint: dict[str, Any]) -> None:
    """Lightning runs a validation again, from the batch it has reached, if one of its batches looks unfinished."""
    progress = checkpoint["loops"]["fit_loop"]["epoch_loop.val_loop.batch_progress"]
    done = progress["total"]["completed"]
    progress["total"].update(ready=done + 1, started=done + 1, processed=done)
    progress["current"] = dict.fromkeys(_COUNTS, 0)
    progress["is_last_batch"] = False


def resume_before_batch(checkpoint: dict[str, Any], new_epoch: bool) -> None:
    """Forget the batch in hand. In a new epoch the counts are still the last one's, and would skip this one."""
    progress = checkpoint["loops"]["fit_loop"]["epoch_loop.batch_progress"]
    if progress["total"]["ready"] > progress["total"]["processed"] or new_epoch:
        progress["is_last_batch"] = False
        progress["total"] = dict.fromkeys(_COUNTS, progress["total"]["completed"])
        progress["current"] = dict.fromkeys(_COUNTS, 0 if new_epoch else progress["current"]["completed"])
