"""The one error, the one warning class, and the wording of a rejected name."""

from __future__ import annotations

import difflib
from collections.abc import Iterable
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from lightning_ddp_guard.records.incident import Incident


class GuardError(RuntimeError):
    """The guard stopped the job. ``incident`` has the fields of ``incident.json`` as attributes."""

    def __init__(self, incident: Incident) -> None:
        super().__init__(f"{incident.summary}   [{incident.kind}]")
        self.incident = incident

    def __reduce__(self) -> tuple[Any, ...]:
        return type(self), (self.incident,)


class GuardWarning(UserWarning):
    """Something deserves a look, and the job goes on. A finding's text starts with ``[ddp-guard:CODE]``."""


def not_one_of(what: str, given: object, valid: Iterable[str]) -> str:
    """Say that ``given`` is no valid ``what``, guess what was meant, and list the choices."""
    choices = list(valid)
    close = difflib.get_close_matches(str(given).lower(), choices, n=1)
    guess = f" Did you mean {close[0]!r}?" if close else ""
    return f"Unknown {what} {given!r}.{guess} Valid: {', '.join(choices)}."
