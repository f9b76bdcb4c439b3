"""What the user should know of a Trainer's loggers, which are often built before the strategy sets the switches."""

import os
import shlex
from collections.abc import Iterator, Mapping

from lightning_ddp_guard.compat.lightning.loggers import LoggerFacts
from lightning_ddp_guard.offline import hosts, summary
from lightning_ddp_guard.offline.mode import Mode

# For each logger, the switch that it reads when it is built, and the argument that does the same.
_SWITCHED_BY = {
    "CometLogger": ("COMET_START_ONLINE", "online=False"),
    "NeptuneLogger": ("NEPTUNE_MODE", "mode='offline'"),
}
_THIS_MACHINE = ("localhost", "127.0.0.1", "[::1]")


def advise(logger: LoggerFacts, mode: Mode, environ: Mapping[str, str]) -> list[str]:
    """Sentences on one logger; none if the summary has said all."""
    if logger.name == "WandbLogger":
        return list(_advise_wandb(logger)) if environ.get("WANDB_MODE") == "offline" else []
    if logger.name in _SWITCHED_BY:
        variable, argument = _SWITCHED_BY[logger.name]
        late = f"too late for {logger.name}: it was built to run online. Give it {argument}. Or: {summary.REMEDY}"
        return [late] if logger.online and variable in mode.ours else []
    remote = hosts.origin(logger.server) and not hosts.spared(logger.server, (*mode.keep_online, *_THIS_MACHINE))
    if mode.auto or not (remote or logger.online):
        return []
    server = hosts.origin(logger.server) or "its server"
    return [f"{logger.name} has no offline mode and still needs {server}. If that is out of reach, log to a folder."]


def _advise_wandb(logger: LoggerFacts) -> Iterator[str]:
    if os.path.abspath(logger.folder) != os.getcwd():  # the summary's command is for the working directory
        yield f"upload the run later: wandb sync {shlex.quote(os.path.join(logger.folder, 'wandb'))}/offline-run-*"
    if logger.logs_models:
        yield (
            "log_model stages checkpoints outside the run's folder. "
            "Sync from this machine, or set WANDB_DATA_DIR to a folder that outlives it."
        )
