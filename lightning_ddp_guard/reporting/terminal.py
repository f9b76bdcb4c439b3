"""The one place where the package prints: ``say`` for messages, and ``show`` for the result of a command."""

import sys
from typing import TextIO

from lightning_ddp_guard._deadlines import TIMING, within
from lightning_ddp_guard._errors import tolerating
from lightning_ddp_guard.records.wording import printable


class Unprintable(Exception):
    """A command's result could not be written. The text is the cause."""


def say(text: str, *, may_block: bool = False) -> None:
    """Print to standard error in one write, with control characters escaped. It never raises.

    A pipe that nobody reads must not hold up a stop, so the write is given a second, on another thread. ``may_block``
    writes on the caller's thread instead, which works even while the interpreter shuts down.
    """

    def write() -> None:
        sys.stderr.write(f"{printable(text)}\n")
        sys.stderr.flush()

    if not text:
        return
    with tolerating(OSError, ValueError, AttributeError, RuntimeError, when="printing"):
        if may_block:
            write()
        else:
            within(TIMING.output, write)


def show(text: str, file: TextIO | None = None) -> None:
    """Print a command's result to standard output, or to ``file``.

    Control characters are escaped, and so is whatever the stream's encoding lacks. Unlike ``say``, it waits for a slow
    reader such as a pager, and raises: BrokenPipeError if the reader has left, and otherwise Unprintable.
    """
    file = file or sys.stdout
    if file is None:
        raise Unprintable("it is closed")
    encoding = file.encoding or "utf-8"
    try:
        print(printable(text).encode(encoding, "backslashreplace").decode(encoding), file=file, flush=True)
    except BrokenPipeError:
        raise
    except OSError as error:
        raise Unprintable(error.strerror) from error


def flush() -> None:
    """What the user has printed must not be lost to ``os._exit``."""
    with tolerating(Exception, when="flushing the standard streams"):
        within(TIMING.output, lambda: (sys.stdout.flush(), sys.stderr.flush()))
