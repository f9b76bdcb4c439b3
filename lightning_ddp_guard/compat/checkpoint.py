"""A checkpoint that needs no collective, with the loops' progress set for stock Lightning to resume from."""

from typing import Any

_COUNTS = ("ready", "started", "processed", "completed")


def dump(trainer: Any) -> dict[str, Any]:
    checkpoint: dict[str, Any] = trainer._checkpoint_connector.dump_checkpoint(False)
    return checkpoint


def write(trainer: Any, checkpoint: dict[str, Any], path: str) -> None:
    writer = trainer.strategy.checkpoint_io
    if type(writer).__name__ == "AsyncCheckpointIO":  # it would return before the file exists
        writer = writer.checkpoint_io
    writer.save_checkpoint(checkpoint, path)


def restore_trained_weights(trainer: Any) -> None:
    """WeightAveraging lends the model its averaged weights while it validates."""
    for callback in trainer.callbacks:
        if hasattr(callback, "_swap_models") and getattr(callback, "_average_model", None) is not None:
            callback._swap_models(trainer.lightning_module)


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
