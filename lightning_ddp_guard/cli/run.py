"""``ddp-guard run -- COMMAND``: guard every Trainer and process group of a command, with no edit to its script."""

import os
import secrets
import shutil
import tempfile
from pathlib import Path

import click

from lightning_ddp_guard import boot
from lightning_ddp_guard._settings import Settings
from lightning_ddp_guard.cli.child import end_as, run_child
from lightning_ddp_guard.cli.ending import refuse
from lightning_ddp_guard.offline import go_offline
from lightning_ddp_guard.reporting.terminal import say


@click.command(context_settings={"allow_interspersed_args": False})
@click.argument("command", nargs=-1, required=True, metavar="-- COMMAND...")
@click.option(
    "--resume", is_flag=True, help="Continue the job's unfinished run, if it has one. Needs a Lightning Trainer."
)
@click.option("--offline", is_flag=True, help="For a cloud with no internet: as `ddp-guard offline`.")
@click.option("--train-check", is_flag=True, help="Add TrainSyncCheck to each Lightning Trainer.")
@click.option("--no-val-check", is_flag=True, help="Do not add ValSyncCheck.")
def run(command: tuple[str, ...], resume: bool, offline: bool, train_check: bool, no_val_check: bool) -> None:
    """Run a command with every Trainer and process group in it guarded, and no edit to the script.

    COMMAND is what to run, such as: torchrun --nproc-per-node 8 train.py

    The DDP_GUARD_* variables hold the other settings.
    """
    if not os.path.exists(command[0]) and shutil.which(command[0]) is None:
        refuse(f"command not found: {command[0]!r}", 127)
    switches = {"DDP_GUARD_RESUME": resume, boot.TRAIN_CHECK: train_check, boot.NO_VAL_CHECK: no_val_check}
    os.environ.update({name: "1" for name, is_on in switches.items() if is_on})
    try:
        settings = Settings.read()
        go_offline(offline or settings.offline)
    except ValueError as error:
        refuse(error, 2)
    os.environ[boot.LAUNCH] = os.environ.get(boot.LAUNCH) or secrets.token_hex(8)
    boot.put_on_python_path()
    with tempfile.TemporaryDirectory(prefix=".ddp-guard-run-", dir=_seen_by(command)) as receipts:
        receipts = os.environ.setdefault(boot.RECEIPTS, receipts)  # an outer `run` keeps its own
        try:
            status = run_child(command)
        except OSError as error:
            hint = f" Try: ddp-guard run -- python {command[0]}" if command[0].endswith(".py") else ""
            refuse(f"cannot run {command[0]!r}: {error.strerror}.{hint}", 126)
        if not any(Path(receipts).iterdir()):
            say(
                "ddp-guard: warning: the command made no Trainer, and no process group on gloo or NCCL, so nothing was "
                "guarded. A Python that ignores or replaces PYTHONPATH (-I, -E), or runs in a container of its own, is "
                "out of reach.",
                may_block=True,
            )
    end_as(status)


def _seen_by(command: tuple[str, ...]) -> str | None:
    """The parent of the receipts. Under SLURM the ranks may be on other hosts, which share the home folder."""
    home = os.path.expanduser("~")
    may_be_remote = "SLURM_JOB_ID" in os.environ or os.path.basename(command[0]) == "srun"
    return home if may_be_remote and os.access(home, os.W_OK) else None
