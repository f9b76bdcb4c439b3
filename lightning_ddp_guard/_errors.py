"""The one error, the one warning class, and where the guard's own errors go when it carries on.

Those go to the standard logger ``lightning_ddp_guard``, at DEBUG and with their tracebacks. The higher levels are for
the job's events (``reporting/events.py``).
"""

from __future__ import annotations

import contextlib
import difflib
import logging
import warnings
from collections.abc import Iterable, Iterator
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from lightning_ddp_guard.records.incident import Incident

log = logging.getLogger("lightning_ddp_guard")
log.addHandler(logging.NullHandler())  # or logging.lastResort would print each event a second time


class GuardError(RuntimeError):
    """The guard stopped the job. ``incident`` has the fields of ``incident.json`` as attributes."""

    def __init__(self, incident: Incident) -> None:
        super().__init__(f"{incident.summary}   [{incident.kind}]")
        self.incident = incident

    def __reduce__(self) -> tuple[Any, ...]:
        return type(self), (self.incident,)


class GuardWarning(UserWarning):
    """Something deserves a look, and the job goes on. A finding's text starts with ``[ddp-guard:CODE]``."""


def warn_user(text: str, stacklevel: int = 2) -> None:
    """Give a GuardWarning. ``stacklevel`` counts as if the caller were calling ``warnings.warn`` itself."""
    warnings.warn(text, GuardWarning, stacklevel=stacklevel + 1)


def not_one_of(what: str, given: object, valid: Iterable[str]) -> str:
    """Say that ``given`` is no valid ``what``, guess what was meant, and list the choices."""
    choices = list(valid)
    close = difflib.get_close_matches(str(given).lower(), choices, n=1)
    guess = f" Did you mean {close[0]!r}?" if close else ""
    return f"Unknown {what} {given!r}.{guess} Valid: {', '.join(choices)}."


@contextlib.contextmanager
def tolerating(*errors: type[BaseException], when: str) -> Iterator[None]:
    """``contextlib.suppress`` that tells the logger. ``when`` says what the block does, as in "removing a file"."""
    try:
        yield
    except errors:
        log.debug("Carrying on after an error when %s", when, exc_info=True)
