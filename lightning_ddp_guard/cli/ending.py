"""How a command ends when it cannot do what it was asked, and the group of commands that sees to it."""

from typing import Any, NoReturn

import click

from lightning_ddp_guard.records.opening import Unreadable
from lightning_ddp_guard.reporting.terminal import say


def refuse(reason: object, status: int = 1) -> NoReturn:
    """Print one line on standard error, and exit with ``status``."""
    say(f"ddp-guard: {reason}".replace("\n", "\\n"), may_block=True)
    raise click.exceptions.Exit(status)


class Commands(click.Group):
    """Refuses input that cannot be read, with no traceback, and exits with 130 after Ctrl-C.

    Its help lists each command with the whole first paragraph of that command's own, where click would cut it short.
    """

    def format_commands(self, ctx: click.Context, formatter: click.HelpFormatter) -> None:
        rows = [(name, (command.help or "").partition("\n\n")[0]) for name, command in self.commands.items()]
        with formatter.section("Commands"):
            formatter.write_dl(rows)

    def invoke(self, ctx: click.Context) -> Any:
        try:
            return super().invoke(ctx)
        except Unreadable as error:
            refuse(error)
        except KeyboardInterrupt:
            ctx.exit(130)  # click would exit with 1, which means bad input here
