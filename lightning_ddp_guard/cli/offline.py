"""``ddp-guard offline -- COMMAND``: run a command in offline mode from its first import on."""

import os
import shutil
import signal
import sys
from typing import Annotated

import typer


def register(app: typer.Typer) -> None:
    app.command(context_settings={"allow_interspersed_args": False})(offline)


def offline(
    command: Annotated[list[str], typer.Argument(metavar="-- COMMAND", help="Such as: python train.py")],
    auto: Annotated[bool, typer.Option("--auto", help="Take offline only the services that do not answer.")] = False,
    sentry: Annotated[str | None, typer.Option(metavar="spool|drop", help="What becomes of Sentry's events.")] = None,
    keep_online: Annotated[
        list[str] | None, typer.Option(metavar="HOST", help="A server to spare. Repeatable.")
    ] = None,
    report_dir: Annotated[str | None, typer.Option(metavar="DIR", help="Spool to DIR/telemetry.")] = None,
    spool_mb: Annotated[float | None, typer.Option(metavar="MB", help="The spool's cap; 100 if left out.")] = None,
) -> None:
    """Run a command with trackers offline, vendors' telemetry off, and Sentry's events spooled."""
    from lightning_ddp_guard.offline import go_offline

    if not os.path.exists(command[0]) and shutil.which(command[0]) is None:
        typer.echo(f"ddp-guard: command not found: {command[0]!r}", err=True)
        raise typer.Exit(127)
    try:
        go_offline(
            "auto" if auto else True,
            sentry=sentry,  # type: ignore[arg-type]
            keep_online=keep_online or None,
            report_dir=report_dir,
            spool_mb=spool_mb,
        )
    except ValueError as error:
        raise typer.BadParameter(str(error)) from None
    _become(command)


def _become(command: list[str]) -> None:
    """Replace this process, so that the command gets the scheduler's signals and returns its own exit status."""
    sys.stdout.flush()
    for number in (signal.SIGPIPE, signal.SIGXFSZ):  # Python ignores these, and the command would inherit that
        signal.signal(number, signal.SIG_DFL)
    try:
        os.execvp(command[0], command)
    except OSError as error:
        hint = f" Try: ddp-guard offline -- python {command[0]}" if command[0].endswith(".py") else ""
        typer.echo(f"ddp-guard: cannot run {command[0]!r}: {error.strerror}.{hint}", err=True)
        raise typer.Exit(126) from None
