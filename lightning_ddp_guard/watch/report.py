"""Telling the user of an incident: the message, the file and the listeners. No step may block or break the next."""

import contextlib
import dataclasses
import functools
import linecache
import os
import sys
import threading
import time
from collections.abc import Callable
from datetime import datetime

from lightning_ddp_guard._durations import format_duration
from lightning_ddp_guard.diagnosis.incident import Incident
from lightning_ddp_guard.diagnosis.message import render, render_ending
from lightning_ddp_guard.diagnosis.state import Frame
from lightning_ddp_guard.diagnosis.storage import INCIDENT_FILE, new_run_name, write_record

Listener = Callable[[Incident], None]

_STEP_S = 5.0


def within(seconds: float, step: Callable[[], object], meanwhile: Callable[[], None] | None = None) -> str | None:
    """Run ``step`` aside and wait that long for it. Return None if it succeeded, otherwise why not."""
    failure: list[str | None] = [f"it did not finish within {format_duration(seconds)}"]

    def run() -> None:
        try:
            step()
            failure[0] = None
        except Exception as error:
            failure[0] = str(error) or type(error).__name__

    thread = threading.Thread(target=run, name="ddp-guard-step", daemon=True)
    thread.start()
    deadline = time.monotonic() + seconds
    while thread.is_alive() and time.monotonic() < deadline:
        thread.join(0.1)
        if meanwhile:
            meanwhile()
    return failure[0]


def say(text: str) -> None:
    """Print to standard error in one write. A pipe that nobody reads must not hold up the stop."""

    def write() -> None:
        with contextlib.suppress(OSError, ValueError):
            sys.stderr.write(f"{text}\n")
            sys.stderr.flush()

    if text:
        within(1.0, write)


def flush() -> None:
    """What the user has printed must not be lost to ``os._exit``."""
    within(1.0, lambda: (sys.stdout.flush(), sys.stderr.flush()))


def stamp(incident: Incident, run: str) -> Incident:
    return dataclasses.replace(incident, run=run, time=datetime.now().astimezone().isoformat(timespec="seconds"))


def save(incident: Incident, report_dir: str) -> str | None:
    """Write ``incident.json`` and return the run's folder; or say why not and return None."""
    folder = os.path.join(report_dir, incident.run)
    if failure := within(_STEP_S, lambda: write_record(os.path.join(folder, INCIDENT_FILE), incident)):
        say(f"ddp-guard: warning: no report could be written to {folder}: {failure}. Set report_dir to a local folder.")
        return None
    return shown(folder)


def notify(incident: Incident, listener: Listener | None) -> None:
    if listener is not None:
        within(_STEP_S, lambda: listener(incident))


def publish(
    incident: Incident, report_dir: str, *, show: bool = True, write: bool = True, listener: Listener | None = None
) -> Incident:
    """Report an incident that no watchdog is there to handle, as at start-up. ``listener`` is told if ``write``."""
    incident = stamp(incident, incident.run or new_run_name())
    if show:
        say(f"\n{render(incident)}")
    if write:
        folder = save(incident, report_dir)
        notify(incident, listener)
        say(render_ending(incident, folder) if show else "")
    return incident


def with_source(incident: Incident) -> Incident:
    """Add the text of the lines in the stacks. Reading them may block, so it is left until now."""
    result = [incident]

    @functools.cache
    def quote(stack: tuple[Frame, ...]) -> tuple[Frame, ...]:
        return tuple(dataclasses.replace(f, code=linecache.getline(f.file, f.line).strip()[:120]) for f in stack)

    def read() -> None:
        ranks = tuple(dataclasses.replace(state, stack=quote(state.stack)) for state in incident.ranks)
        result[0] = dataclasses.replace(incident, ranks=ranks)

    within(1.0, read)
    return result[0]


def shown(path: str) -> str:
    """A path under the working directory is shown as the user would type it."""
    with contextlib.suppress(OSError):
        return path.removeprefix(os.path.join(os.getcwd(), ""))
    return path
