"""What Lightning's loggers will do about their servers, read from their private attributes without starting a run.

The attributes differ from release to release, so none is required: one that is missing costs a line of advice.
"""

from typing import Any

import msgspec


class LoggerFacts(msgspec.Struct, frozen=True):
    """What offline mode needs to know of one logger."""

    name: str  # of the class of Lightning's that it is or derives from
    folder: str = ""  # under which wandb keeps its runs
    logs_models: bool = False
    online: bool = False  # whatever the variables say
    server: str = ""


def inspect_logger(logger: object) -> LoggerFacts | None:
    """None for a logger that needs no server, or that follows its library's variables and nothing else."""
    names, fields = {base.__name__ for base in type(logger).__mro__}, getattr(logger, "__dict__", {})
    if "WandbLogger" in names:
        return LoggerFacts("WandbLogger", str(fields.get("_save_dir") or "."), bool(fields.get("_log_model")))
    if "CometLogger" in names:
        # From Lightning 2.5.1 the constructor starts the experiment; before that it settles `mode`.
        experiment = fields.get("_experiment")
        started = experiment is not None and "Offline" not in type(experiment).__name__
        online = started or fields.get("mode") == "online" or bool(fields.get("_online"))
        return LoggerFacts("CometLogger", online=online)
    if "NeptuneLogger" in names:
        mode = getattr(fields.get("_run_instance"), "_mode", None) or fields.get("_neptune_run_kwargs", {}).get("mode")
        return LoggerFacts("NeptuneLogger", online=mode in ("async", "sync", "read-only"))
    if "MLFlowLogger" in names:
        return LoggerFacts("MLFlowLogger", server=str(fields.get("_tracking_uri") or ""))
    return LoggerFacts("LitLogger", online=True) if "LitLogger" in names else None


def file_loggers(trainer: Any) -> list[Any]:
    """Those whose rows are in a folder that a restart may empty or replace."""
    return [
        each
        for each in trainer.loggers
        if {"CSVLogger", "TensorBoardLogger"} & {c.__name__ for c in type(each).__mro__}
    ]


def has_rows(logger: object) -> bool:
    """Whether it is a CSVLogger that has been given some."""
    writer = getattr(logger, "_experiment", None)
    return bool(getattr(writer, "metrics", None) or getattr(writer, "metrics_keys", None))
