"""Where a start-up's incidents and warnings go, and how to say a thing once on a node whose ranks have not met."""

import errno
import hashlib
import os
import socket
import sys
from dataclasses import dataclass

from lightning_ddp_guard._errors import warn_user
from lightning_ddp_guard.records import Incident, JobEvent
from lightning_ddp_guard.records.wording import printable
from lightning_ddp_guard.reporting import events
from lightning_ddp_guard.reporting.folder import next_run_folder
from lightning_ddp_guard.reporting.publishing import publish

_held: dict[tuple[int, str], socket.socket] = {}


def first_on_node(topic: str) -> bool:
    """Whether no other living process here has asked about ``topic``. The claim is the name of an abstract socket."""
    if sys.platform != "linux" or (os.getpid(), topic) in _held:
        return True
    digest = hashlib.sha256(f"{socket.gethostname()} {topic}".encode(errors="replace")).hexdigest()
    try:
        claim = socket.socket(socket.AF_UNIX)
    except OSError:
        return True
    try:
        claim.bind(f"\0ddp-guard-{digest}")
    except OSError as error:
        claim.close()
        return error.errno != errno.EADDRINUSE
    _held[os.getpid(), topic] = claim
    return True


def release(topic: str) -> None:
    """Give up this process's claim to ``topic``, if it has one."""
    if claim := _held.pop((os.getpid(), topic), None):
        claim.close()


@dataclass
class Publisher:
    """The output of a start-up in a training job. ``ddp-guard doctor`` has a subclass that fills a table."""

    report_dir: str

    def report(self, incident: Incident, *, for_node: bool, for_job: bool) -> Incident:
        """Print and write the incident if ``for_node``. Every node writes the report, since they may share no disk."""
        return publish(incident, self.report_dir, show=for_node, write=for_node, announce=for_job)

    def emit(self, event: JobEvent, *, for_node: bool, for_job: bool) -> None:
        events.emit(event, next_run_folder(self.report_dir), show=for_node, announce=for_job)

    def warn(self, text: str) -> None:
        warn_user(printable(text))
