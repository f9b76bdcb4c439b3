"""How ``explain`` and ``status`` print, and how they refuse."""

import contextlib
import sys
from collections.abc import Iterator
from typing import NoReturn

import typer


def show(text: str) -> None:
    """Print, escaping what the terminal's encoding lacks."""
    encoding = sys.stdout.encoding or "utf-8"
    print(text.encode(encoding, "backslashreplace").decode(encoding))


def refuse(reason: object) -> NoReturn:
    """One line on standard error, and status 1."""
    from lightning_ddp_guard.records.wording import printable

    print(f"ddp-guard: {printable(str(reason))}".replace("\n", "\\n"), file=sys.stderr)
    raise typer.Exit(1)


@contextlib.contextmanager
def refusing_bad_input() -> Iterator[None]:
    from lightning_ddp_guard.records.reading import Unreadable

    try:
        yield
    except Unreadable as error:
        refuse(error)
