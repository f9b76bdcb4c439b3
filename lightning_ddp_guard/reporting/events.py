"""The one stream of events: findings, stalls, incidents and resumes, on their way to the outlets.

The terminal is per node, and is written at once. Every other outlet is per job, so one process *announces* an event to
them. They may block on a disk, a lock or a server, so each works on a thread of its own, in the order of the events.
"""

import atexit
import dataclasses
import math
import os
import warnings
from collections.abc import Callable, Iterable
from typing import Any

from lightning_ddp_guard._deadlines import TIMING, Task, now
from lightning_ddp_guard._durations import format_duration
from lightning_ddp_guard._errors import tolerating, warn_user
from lightning_ddp_guard._patching import Patches
from lightning_ddp_guard.records import EventKind, Finding, Incident, JobEvent, name_ranks
from lightning_ddp_guard.records.redaction import redact
from lightning_ddp_guard.reporting import notify, outlets, sentry
from lightning_ddp_guard.reporting.message import render
from lightning_ddp_guard.reporting.terminal import say

Outlet = Callable[[JobEvent], object]

OUTLETS: list[Outlet] = [outlets.to_logger, sentry.to_sentry]  # they follow the file, which can tell a repeat

# Each outlet's last delivery, and until when it may be waited for. By process: a forked child has none of the threads.
_latest: dict[tuple[int, Outlet], tuple[Task[object], float]] = {}
resumed_runs: set[str] = set()  # the folders of those that this process has announced as resumed
read_step: Callable[[], int] | None = None  # the Trainer's global step, during a guarded fit. Any thread may call it


def emit(event: JobEvent, folder: str, *, show: bool = True, announce: bool = True, may_repeat: bool = False) -> None:
    """Print the event if ``show``, and give it to the other outlets if ``announce``. It never raises.

    ``folder`` is the run's. ``may_repeat`` says that another process may announce the same event, as when the store is
    lost. The one that is first in ``events.jsonl`` then goes on.
    """
    summary, message = redact(event.summary), redact(event.message)
    event = dataclasses.replace(event, summary=summary, message=message, folder=folder, may_repeat=may_repeat)
    if read_step is not None:
        event = dataclasses.replace(event, details={"step": read_step(), **event.details})
    if event.kind is EventKind.RESUMED:
        resumed_runs.add(folder)
    if announce:
        writing = _deliver(outlets.to_file, event)
        with tolerating(Exception, when="asking events.jsonl whether an event is new"):
            if may_repeat and writing.finished(wait=TIMING.output):
                announce = bool(writing.result())
    if announce:
        deliveries = {outlet: _deliver(outlet, event) for outlet in OUTLETS}
        for recipient in notify.recipients_of(event):
            _deliver(recipient, event, patience=TIMING.notification)
        if outlets.logger_prints(event) and deliveries[outlets.to_logger].finished(wait=TIMING.output):
            return
    if show:
        # A message of several lines would otherwise start in the middle of a progress bar.
        say(f"\n{event.message}" if "\n" in event.message else event.message)


def flush(seconds: float = TIMING.write) -> None:
    """Wait that long, in all, for the outlets to have taken every event."""
    deadline = now() + seconds
    for (pid, _), (delivery, given_up) in list(_latest.items()):
        if pid == os.getpid():
            delivery.finished(wait=min(deadline, given_up) - now())


def _deliver(outlet: Outlet, event: JobEvent, patience: float = math.inf) -> Task[object]:
    earlier, _ = _latest.get((os.getpid(), outlet), (None, 0))

    def deliver() -> object:
        if earlier is not None:
            earlier.finished(wait=math.inf)
        return outlet(event)

    delivery = Task(deliver, "outlet", or_inline=True)
    _latest[os.getpid(), outlet] = delivery, now() + patience
    return delivery


atexit.register(flush)


def of_incident(incident: Incident) -> JobEvent:
    event = _of_verdict(EventKind.INCIDENT, incident, render(incident))
    return dataclasses.replace(event, details={**event.details, "retry": incident.retry})


def of_stall(stall: Incident, message: str) -> JobEvent:
    """``stall`` is the incident that the stall would be at its limit."""
    return _of_verdict(EventKind.STALL, stall, message)


def of_cleared_stall(ranks: list[int], seconds: float) -> JobEvent:
    summary = f"the stall has cleared: {name_ranks(ranks)} went on after {format_duration(seconds)}"
    details = {"ranks": ranks, "seconds": round(seconds, 1)}
    return JobEvent(EventKind.STALL_CLEARED, summary, f"ddp-guard: {summary}", details)


def of_resume(checkpoint: str, summary: str, earlier: Iterable[str] = ()) -> JobEvent:
    """``earlier`` are the folders of the attempts that this one goes on from."""
    details = {"checkpoint": checkpoint, "earlier": sorted(set(earlier))}
    return JobEvent(EventKind.RESUMED, summary, f"ddp-guard: {summary}", details)


def of_preemption(step: int, checkpoint: str, failure: str, seconds: float) -> JobEvent:
    """``checkpoint`` is empty if none was needed, or there was a ``failure``."""
    outcome = f"Training state saved in {seconds:.1f} s: {checkpoint}" if checkpoint else "No step is unsaved."
    summary = f"pre-empted by SIGTERM at step {step}. " + (f"No checkpoint: {failure}." if failure else outcome)
    details = {"step": step, "checkpoint": checkpoint, "seconds": round(seconds, 2)}
    return JobEvent(EventKind.PREEMPTED, summary, f"ddp-guard: {summary}", details)


def _of_verdict(kind: EventKind, verdict: Incident, message: str) -> JobEvent:
    details = {"kind": verdict.kind, "stage": verdict.stage, "ranks": verdict.culprits, "location": verdict.location}
    return JobEvent(kind, verdict.summary, message, details, verdict)


def emit_finding(finding: Finding, folder: str) -> None:
    """On rank 0. A finding is also a GuardWarning, so this raises where the user has made that an error."""
    text = str(finding)
    if _is_filtered_by_name(text):
        return
    details = {"code": finding.code, "verdict": finding.verdict, "ranks": finding.ranks, "location": finding.location}
    emit(JobEvent(EventKind.FINDING, finding.summary, text, details), folder)
    _warn_without_printing(text)


def _is_filtered_by_name(text: str) -> bool:
    """A filter for the message ``[ddp-guard:CODE`` is how users ignore a finding that no callback gives."""
    ignored = [message for action, message, *_ in warnings.filters if action == "ignore" and message]
    return any("ddp" in message.pattern and message.match(text) for message in ignored)


def _warn_without_printing(text: str) -> None:
    """Filters and ``catch_warnings`` act on the warning as usual, but Python shows no second copy of it."""
    stock_format, stock_show = warnings.formatwarning, warnings.showwarning

    def format_others(message: Warning | str, *args: Any, **kwargs: Any) -> str:
        return "" if str(message) == text else stock_format(message, *args, **kwargs)

    def show_others(message: Warning | str, *args: Any, **kwargs: Any) -> None:
        if str(message) != text:
            stock_show(message, *args, **kwargs)

    with Patches() as patches:
        patches.set(warnings, "formatwarning", format_others)
        if getattr(stock_show, "__module__", "") == "logging":  # under captureWarnings, which would log an empty record
            patches.set(warnings, "showwarning", show_others)
        warn_user(text)
