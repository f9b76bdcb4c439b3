"""What GPU jobs die of: each kind of failure with its messages, its meaning and its fix.

``kinds`` is the table, and ``templates`` the notation of its messages. The live guard asks about one exception or exit
status, and ``log_analysis`` searches whole logs for the same messages.
"""

import traceback

from lightning_ddp_guard.diagnosis.failures.kinds import KINDS, NAMED, Blame, FailureKind, Strength
from lightning_ddp_guard.diagnosis.failures.templates import Template

__all__ = ["KINDS", "NAMED", "Blame", "FailureKind", "Strength", "Template", "recognise", "recognise_exit", "signal_of"]

_MOST_SEARCHED = 20_000  # characters of an exception's message
# A vague kind may be no more than another rank's failure, seen from outside.
_TELLING = tuple((kind, Template(text)) for kind in KINDS if kind.strength != Strength.VAGUE for text in kind.messages)


def recognise(error: BaseException) -> FailureKind | None:
    """The kind of an exception, from its ``Type: message``. A timeout or a lost connection has none."""
    text = "".join(traceback.format_exception_only(error))[:_MOST_SEARCHED]
    return next((kind for kind, message in _TELLING if message.may_be_in(text) and message.pattern.search(text)), None)


def recognise_exit(status: int) -> FailureKind | None:
    """The kind of a process's exit status. SIGTERM and SIGABRT have none: they usually follow another failure."""
    return next((kind for kind in KINDS if signal_of(status) in kind.signals), None)


def signal_of(status: int) -> int | None:
    """The signal that ended a process. Python reports it as -n, and a shell as 128 + n."""
    if status < 0:
        return -status
    if 128 < status <= 192:
        return status - 128
    return None
