"""The outlet to the owner's phone, chat or mail, through Apprise.

Events come from all over a process, which need not know the settings. So the URLs are the process's own: those of the
strategy or the block that started last, or else those of ``DDP_GUARD_NOTIFY``.
"""

import os
import re
import socket
import sys
from collections.abc import Callable
from dataclasses import dataclass, field

from lightning_ddp_guard._errors import tolerating
from lightning_ddp_guard._settings import Settings, parse_notify
from lightning_ddp_guard.records import EventKind, JobEvent, if_known, join_known
from lightning_ddp_guard.records.redaction import redact
from lightning_ddp_guard.records.wording import name_retry, printable
from lightning_ddp_guard.reporting.terminal import say

# Apprise's types, which choose a colour or an icon. A finding wakes nobody.
_TYPES = {
    EventKind.STALL: "warning",
    EventKind.STALL_CLEARED: "success",
    EventKind.INCIDENT: "failure",
    EventKind.RESUMED: "info",
    EventKind.PREEMPTED: "warning",
}
_MENTION = re.compile(r"@(?=\S)|<(?=[!@#]|users/|at\b)")  # as in @everyone, <!channel>, <users/all> and <at>

_urls: tuple[str, ...] | None = None
may_reach: Callable[[str], bool | None] | None = None  # set by offline mode. Given a URL, False holds a message back


def use(urls: tuple[str, ...]) -> None:
    """Parsing them again has a spawned rank load Apprise now, and not in the middle of a stop."""
    global _urls
    _urls = parse_notify(urls, "notify")


@dataclass(frozen=True)
class Recipient:
    """The outlet to one URL, so that a dead server holds up no other."""

    url: str = field(repr=False)

    def __call__(self, event: JobEvent) -> None:
        import apprise

        scheme, _, rest = self.url.partition("://")
        if may_reach is not None and may_reach(f"https://{rest}") is False:
            say(f"ddp-guard: offline mode has held back a notification to {scheme}://.")
            return
        # A sender that was kept would pause between messages. The asset's defaults start threads that hold up the exit.
        sender = apprise.Apprise(self.url, asset=apprise.AppriseAsset(async_mode=False, service_timeout=0))
        title, body = compose(event)
        if not sender.notify(body[: sender[0].body_maxlen], title, _TYPES[event.kind], body_format="text"):
            say(f"ddp-guard: warning: a notification did not reach {scheme}://. Try the URL with `apprise -vb test`.")


def recipients_of(event: JobEvent) -> list[Recipient]:
    with tolerating(ValueError, when="reading the variables, which the start of the job has refused"):
        if event.kind in _TYPES:
            return list(map(Recipient, Settings.read().notify if _urls is None else _urls))
    return []


def compose(event: JobEvent) -> tuple[str, str]:
    """The title, which says whose news this is, and the body."""
    job = os.environ.get("DDP_GUARD_JOB") or os.path.basename((sys.argv or [""])[0])
    where = join_known(job, if_known("job {}", os.environ.get("SLURM_JOB_ID")), socket.gethostname())
    outlook = name_retry(event.incident.retry) if event.incident and event.kind is EventKind.INCIDENT else ""
    body = join_known(event.message, outlook, f"Folder: {event.folder}", between="\n\n")
    return _as_text(f"ddp-guard: {event.kind} ({where})"), _as_text(body)


def _as_text(text: str) -> str:
    """A space of no width keeps a chat from taking users' text for a mention."""
    return _MENTION.sub("\\g<0>\u200b", printable(redact(text)).encode(errors="backslashreplace").decode())
