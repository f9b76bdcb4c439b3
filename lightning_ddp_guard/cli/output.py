"""How a command ends when it cannot do what it was asked."""

import contextlib
from collections.abc import Iterator
from typing import NoReturn

import click

from lightning_ddp_guard.records.opening import Unreadable
from lightning_ddp_guard.reporting.terminal import say


def refuse(reason: object, status: int = 1) -> NoReturn:
    """Print one line on standard error, and exit with ``status``."""
    say(f"ddp-guard: {reason}".replace("\n", "\\n"), may_block=True)
    raise click.exceptions.Exit(status)


@contextlib.contextmanager
def refusing_bad_input() -> Iterator[None]:
    """Turn input that cannot be read into a refusal, with no traceback."""
    try:
        yield
    except Unreadable as error:
        refuse(error)
