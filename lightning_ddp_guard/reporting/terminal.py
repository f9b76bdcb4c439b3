"""The one way in which the package prints."""

import sys

from lightning_ddp_guard._deadlines import within
from lightning_ddp_guard._logging import tolerating
from lightning_ddp_guard.records.wording import printable

_PATIENCE_S = 1.0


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
            within(_PATIENCE_S, write)


def flush() -> None:
    """What the user has printed must not be lost to ``os._exit``."""
    with tolerating(Exception, when="flushing the standard streams"):
        within(_PATIENCE_S, lambda: (sys.stdout.flush(), sys.stderr.flush()))
