"""How a command ends when it cannot do what it was asked, and the group of commands that sees to it."""

import sys
from typing import Any, NoReturn

import click

from lightning_ddp_guard.records.opening import Unreadable
from lightning_ddp_guard.reporting.terminal import Unprintable, say


def refuse(reason: object, status: int = 1) -> NoReturn:
    """Print one line on standard error, and exit with ``status``."""
    say(f"ddp-guard: {reason}".replace("\n", "\\n"), may_block=True)
    raise click.exceptions.Exit(status)


class Commands(click.Group):
    """Ends in one line, with no traceback, on input or output that fails, and exits with 130 after Ctrl-C.

    Its help lists each command with the whole first paragraph of that command's own, where click would cut it short.
    """

    def format_commands(self, ctx: click.Context, formatter: click.HelpFormatter) -> None:
        rows = [(name, (command.help or "").partition("\n\n")[0]) for name, command in self.commands.items()]
        with formatter.section("Commands"):
            formatter.write_dl(rows)

    def main(self, *args: Any, **kwargs: Any) -> Any:
        try:
            return super().main(*args, **kwargs)
        except Unprintable as error:
            reason = f"standard output cannot be written: {error}."
        except OSError as error:  # click writes the help by itself
            reason = str(error)
        say(f"ddp-guard: {reason}", may_block=True)
        sys.stdout = None  # or Python would try its buffer again on the way out, and print that error too
        sys.exit(1)

    def invoke(self, ctx: click.Context) -> Any:
        try:
            return super().invoke(ctx)
        except Unreadable as error:
            refuse(error)
        except KeyboardInterrupt:
            ctx.exit(130)  # click would exit with 1, which means bad input here
