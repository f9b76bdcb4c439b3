"""A group of commands, where click's own would leave something out."""

from typing import Any

import click


class Commands(click.Group):
    """Lists each command with the whole first paragraph of its help, and exits with 130 after Ctrl-C."""

    def format_commands(self, ctx: click.Context, formatter: click.HelpFormatter) -> None:
        rows = [(name, (command.help or "").partition("\n\n")[0]) for name, command in self.commands.items()]
        with formatter.section("Commands"):
            formatter.write_dl(rows)

    def invoke(self, ctx: click.Context) -> Any:
        try:
            return super().invoke(ctx)
        except KeyboardInterrupt:
            ctx.exit(130)  # click would exit with 1, which means bad input here
