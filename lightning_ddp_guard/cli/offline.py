"""``ddp-guard offline -- COMMAND``: run a command in offline mode from its first import on."""

import os
import shutil
import signal
import sys
from typing import Any

import click

from lightning_ddp_guard.cli.ending import refuse
from lightning_ddp_guard.offline import go_offline


@click.command(context_settings={"allow_interspersed_args": False})
@click.argument("command", nargs=-1, required=True, metavar="-- COMMAND...")
@click.option("--auto", is_flag=True, help="Take offline only the services that do not answer.")
@click.option("--sentry", metavar="spool|drop", help="What becomes of Sentry's events.")
@click.option("--keep-online", multiple=True, metavar="HOST", help="A server to spare. Repeatable.")
@click.option("--report-dir", metavar="DIR", help="Spool to DIR/telemetry.")
@click.option("--spool-mb", type=float, metavar="MB", help="The spool's cap; 100 if left out.")
def offline(command: tuple[str, ...], auto: bool, keep_online: tuple[str, ...], **options: Any) -> None:
    """Run a command with trackers offline, vendors' telemetry off, and Sentry's events spooled.

    COMMAND is what to run, such as: python train.py
    """
    if not os.path.exists(command[0]) and shutil.which(command[0]) is None:
        refuse(f"command not found: {command[0]!r}", 127)
    try:
        go_offline("auto" if auto else True, keep_online=keep_online or None, **options)
    except ValueError as error:
        raise click.BadParameter(str(error)) from None
    _become(command)


def _become(command: tuple[str, ...]) -> None:
    """Replace this process, so that the command gets the scheduler's signals and returns its own exit status."""
    sys.stdout.flush()
    for number in (signal.SIGPIPE, signal.SIGXFSZ):  # Python ignores these, and the command would inherit that
        signal.signal(number, signal.SIG_DFL)
    try:
        os.execvp(command[0], command)
    except OSError as error:
        hint = f" Try: ddp-guard offline -- python {command[0]}" if command[0].endswith(".py") else ""
        refuse(f"cannot run {command[0]!r}: {error.strerror}.{hint}", 126)
