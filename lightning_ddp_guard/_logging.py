"""Where the guard's own errors go when it carries on: to the standard logger ``lightning_ddp_guard``.

They are logged at DEBUG, with their tracebacks. A higher level would reach the user's handlers unasked, and Sentry
would turn the records into events.
"""

import contextlib
import logging
from collections.abc import Iterator

log = logging.getLogger("lightning_ddp_guard")


@contextlib.contextmanager
def tolerating(*errors: type[BaseException], when: str) -> Iterator[None]:
    """``contextlib.suppress`` that tells the logger. ``when`` says what the block does, as in "removing a file"."""
    try:
        yield
    except errors:
        log.debug("Carrying on after an error when %s", when, exc_info=True)
