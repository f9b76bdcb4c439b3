"""The outlet to the user's own Sentry project. The guard has no DSN, and never imports sentry_sdk.

An incident becomes one Sentry event. The other events are no errors, so they go with it as its breadcrumbs.
Every rank of a stopped job raises a ``GuardError``, and Sentry would report each. Those are the incident's *echoes*.
"""

import collections
import json
import os
import sys
from collections.abc import Mapping
from datetime import datetime, timezone
from typing import Any
from urllib.parse import urlsplit

from lightning_ddp_guard._deadlines import TIMING
from lightning_ddp_guard._errors import GuardError
from lightning_ddp_guard.compat import sentry
from lightning_ddp_guard.records import EventKind, Frame, Incident, JobEvent, encode, wording
from lightning_ddp_guard.records.redaction import redact_json
from lightning_ddp_guard.reporting.message import render

# Old releases of wandb bind the global client to their own project. That is not the user setting up Sentry.
_VENDORS = ("o151352.ingest.sentry.io",)

# Sentry would keep a breadcrumb with the thread that adds it, and an outlet's thread ends at once.
_breadcrumbs: collections.deque[dict[str, object]] = collections.deque(maxlen=20)


def to_sentry(event: JobEvent) -> None:
    """Capture an incident, if the user has set up Sentry, and flush: the process may end right after."""
    if event.kind is not EventKind.INCIDENT or event.incident is None:
        crumb = {"category": f"ddp-guard.{event.kind}", "level": "warning", "message": event.summary}
        _breadcrumbs.append({**crumb, "timestamp": datetime.now(timezone.utc)})
        return
    options = sentry.global_options()
    if options is not None and urlsplit(str(options["dsn"])).hostname not in _VENDORS:
        sdk = sys.modules["sentry_sdk"]
        report = to_event(event.incident, with_source=sentry.allows_source(options))
        breadcrumbs = {"values": _allowed_crumbs(options)}
        sdk.capture_event(json.loads(redact_json(encode(report))) | {"breadcrumbs": breadcrumbs})
        sdk.flush(timeout=TIMING.sentry_flush)


def _allowed_crumbs(options: Mapping[str, Any]) -> list[dict[str, object]]:
    """The client applies these two settings only to the breadcrumbs that it keeps itself."""
    edit = options.get("before_breadcrumb") or (lambda crumb, hint: crumb)
    edited = (edit(dict(crumb), {}) for crumb in list(_breadcrumbs))
    return list(collections.deque(filter(None, edited), maxlen=options.get("max_breadcrumbs")))


def mute_echoes() -> None:
    """Call on every rank of a job that is being stopped."""
    if sentry.global_options() is not None:
        sentry.filter_events(_unless_echo)


def to_event(incident: Incident, with_source: bool = True) -> dict[str, Any]:
    """The event, grouped by kind and line. The file's folder is left out, since it often differs from job to job."""
    error: dict[str, Any] = {"type": f"ddp-guard {incident.kind}", "value": incident.summary}
    if frames := _frames(incident):
        error["stacktrace"] = {"frames": [_frame(frame, with_source) for frame in frames]}
    place = wording.name_site(incident.location) or f"stage {incident.stage}"
    tags = {"kind": incident.kind, "stage": incident.stage, "run": incident.run, "location": place}
    if incident.culprits:
        tags["culprits"] = wording.name_ranks(incident.culprits)
    extra: dict[str, object] = {"advice": incident.advice}
    if with_source:  # the report quotes it, in its table and its stack
        extra["report"] = render(incident).splitlines()
    return {
        "level": "fatal",
        "logger": "lightning_ddp_guard",
        "message": incident.summary,
        "fingerprint": ["ddp-guard", incident.kind, place],
        "exception": {"values": [error]},
        "tags": {f"ddp_guard.{name}": value for name, value in tags.items() if value},
        "extra": extra,
    }


def _frames(incident: Incident) -> tuple[Frame, ...]:
    """The first culprit's stack, or else the line that the incident names."""
    for state in incident.ranks:
        if state.stack and state.rank in incident.culprits:
            return state.stack
    return (Frame(incident.location.file, incident.location.line, user=True),) if incident.location else ()


def _frame(frame: Frame, with_source: bool) -> dict[str, Any]:
    where = {"filename": os.path.basename(frame.file), "abs_path": frame.file, "lineno": frame.line}
    source = {"context_line": frame.code} if with_source else {}
    return {**where, **source, "function": frame.function or "?", "in_app": frame.user}


def is_echo(error: BaseException | None) -> bool:
    # torch.multiprocessing raises a spawned rank's error in the parent as text.
    relayed = type(error).__name__ == "ProcessRaisedException" and f"{GuardError.__module__}.GuardError: " in str(error)
    return relayed or isinstance(error, GuardError)


def _unless_echo(event: dict[str, Any], hint: Mapping[str, Any] | None) -> dict[str, Any] | None:
    _, error, _ = (hint or {}).get("exc_info") or (None, None, None)
    return None if is_echo(error) else event
