"""What Lightning's loggers will do about their servers, read from their private attributes without starting a run."""

from dataclasses import dataclass


@dataclass(frozen=True)
class LoggerFacts:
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
        return LoggerFacts(
            "CometLogger", online=started or fields.get("mode") == "online" or bool(fields.get("_online"))
        )
    if "NeptuneLogger" in names:
        run = fields.get("_run_instance")
        mode = getattr(run, "_mode", None) or fields.get("_neptune_run_kwargs", {}).get("mode")
        return LoggerFacts("NeptuneLogger", online=mode in ("async", "sync", "read-only"))
    if "MLFlowLogger" in names:
        return LoggerFacts("MLFlowLogger", server=str(fields.get("_tracking_uri") or ""))
    return LoggerFacts("LitLogger", online=True) if "LitLogger" in names else None
