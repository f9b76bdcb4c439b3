"""Say a thing once per node, even where the node's ranks have not met."""

import errno
import hashlib
import math
import os
import socket
import sys
import warnings

from lightning_ddp_guard._durations import format_duration
from lightning_ddp_guard._errors import GuardWarning
from lightning_ddp_guard.records.incident import Incident
from lightning_ddp_guard.records.wording import printable
from lightning_ddp_guard.reporting.message import render
from lightning_ddp_guard.reporting.publishing import Listener, publish
from lightning_ddp_guard.reporting.terminal import say

_held: dict[tuple[int, str], socket.socket] = {}


def first_on_node(topic: str) -> bool:
    """Whether no other living process here has asked about ``topic``. The claim is the name of an abstract socket."""
    if sys.platform != "linux" or (os.getpid(), topic) in _held:
        return True
    digest = hashlib.sha256(f"{socket.gethostname()} {topic}".encode(errors="replace")).hexdigest()
    claim = socket.socket(socket.AF_UNIX)
    try:
        claim.bind(f"\0ddp-guard-{digest}")
    except OSError as error:
        claim.close()
        return error.errno != errno.EADDRINUSE
    _held[os.getpid(), topic] = claim
    return True


def release(topic: str) -> None:
    if claim := _held.pop((os.getpid(), topic), None):
        claim.close()


class Voice:
    """How a start-up speaks in a training job. ``ddp-guard doctor`` has one of its own."""

    def __init__(self, report_dir: str, listener: Listener | None = None) -> None:
        self._report_dir = report_dir
        self._listener = listener

    def report(self, incident: Incident, *, for_node: bool, for_job: bool) -> Incident:
        """Every node writes the same report, since they may share no disk."""
        listener = self._listener if for_job else None
        return publish(incident, self._report_dir, show=for_node, write=for_node, listener=listener)

    def still_waiting(self, incident: Incident, limit: float) -> None:
        body = render(incident).partition("\n")[2]
        ending = "There is no limit" if math.isinf(limit) else f"The limit is {format_duration(limit)}"
        say(f"\nddp-guard: warning: {printable(incident.summary)}\n{body}\n  Still waiting. {ending}.")

    def caution(self, text: str) -> None:
        warnings.warn(printable(text), GuardWarning, stacklevel=2)

    def note(self, text: str) -> None:
        say(f"ddp-guard: {printable(text)}")
