"""Completing an incident and writing its report. No step may block or break the next."""

import dataclasses
import functools
import linecache
import os
import re

from lightning_ddp_guard._deadlines import TIMING, within
from lightning_ddp_guard._errors import tolerating
from lightning_ddp_guard.diagnosis.failures.retry import can_restart_help
from lightning_ddp_guard.records import Frame, Incident, Row, encode
from lightning_ddp_guard.records.redaction import redact
from lightning_ddp_guard.records.wording import name_present
from lightning_ddp_guard.reporting import events, remote, torchrun
from lightning_ddp_guard.reporting.folder import END_FILE, INCIDENT_FILE, new_run_name, write_record
from lightning_ddp_guard.reporting.message import render_ending
from lightning_ddp_guard.reporting.terminal import say


def stamp(incident: Incident, run: str) -> Incident:
    """Add the run's name and the time, which the pure rules cannot know, and whether a restart can help."""
    return dataclasses.replace(incident, run=run, time=name_present(), retry=can_restart_help(incident))


def save(incident: Incident, report_dir: str) -> str | None:
    """Write ``incident.json`` and return the run's folder; or say why not and return None."""
    twin = remote.local_twin(report_dir)
    folder = os.path.join(twin, incident.run)
    path = os.path.join(folder, INCIDENT_FILE)
    try:
        within(TIMING.write, lambda: write_record(path, incident))
    except (OSError, ValueError) as failure:
        say(f"ddp-guard: warning: no report could be written to {folder}: {failure}. Set report_dir to a local folder.")
        return None
    if not remote.is_url(report_dir):
        return shown(folder)
    url = os.path.join(report_dir, incident.run)
    try:
        remote.upload(path, os.path.join(url, INCIDENT_FILE), TIMING.write)
    except OSError as failure:
        say(
            redact(f"ddp-guard: warning: the report did not reach {url}: {failure}. It stays in {folder} on this host.")
        )
        return shown(folder)
    with tolerating(OSError, when="removing the local copy of a report"):
        os.unlink(path)  # its folder stays, since the rescue may be on its way there
    return url


def publish(incident: Incident, report_dir: str, *, show: bool, write: bool, announce: bool) -> Incident:
    """Report an incident that no watchdog is there to handle, as at start-up. ``events.emit`` explains the flags."""
    incident = stamp(incident, incident.run or new_run_name())
    folder = os.path.join(report_dir, incident.run)
    events.emit(events.of_incident(incident), folder, show=show, announce=announce, may_repeat=True)
    torchrun.write_error_file(incident)
    if write:
        written_to = save(incident, report_dir)
        if show:
            say(render_ending(incident, written_to))
    events.flush()
    return incident


def note_end(folder: str, step: int, error: BaseException | None) -> None:
    """A ``fit`` has ended with no incident or pre-emption. That is no event, but a resumed job's history needs it."""
    if folder not in events.resumed_runs:
        return
    outcome = f"ended with {type(error).__name__}" if error else "finished training"
    end = {"time": name_present(), "summary": f"{outcome} at step {step}", "step": step, "has_finished": error is None}
    with tolerating(OSError, when="noting the end of a resumed run"):
        remote.write_bytes(os.path.join(folder, END_FILE), f"{encode(end)}\n".encode(), TIMING.tidy)


def with_source(incident: Incident) -> Incident:
    """Add the text of the lines in the stacks. Reading them may block, so it is left until now."""

    @functools.cache
    def quote(stack: tuple[Frame, ...]) -> tuple[Frame, ...]:
        return tuple(dataclasses.replace(f, code=_source(f.file, f.line)) for f in stack)

    def with_cells_line(row: Row) -> Row:
        """A notebook's cell shows no line numbers, and is no file that one could open."""
        place = re.fullmatch(r"(Cell In\[\d+\]):(\d+)", row.cells[-1] if row.cells else "")
        return Row(row.ranks, (*row.cells, _source(place[1], int(place[2])))) if place else row

    def read() -> Incident:
        ranks = tuple(dataclasses.replace(state, stack=quote(state.stack)) for state in incident.ranks)
        return dataclasses.replace(incident, ranks=ranks, rows=tuple(map(with_cells_line, incident.rows)))

    with tolerating(Exception, when="reading source lines"):
        return within(TIMING.output, read)
    return incident


def _source(file: str, line: int) -> str:
    return redact(linecache.getline(file, line).strip())[:120]


def shown(path: str) -> str:
    """A path under the working directory is shown as the user would type it."""
    with tolerating(OSError, when="reading the working directory"):
        return path.removeprefix(os.path.join(os.getcwd(), ""))
    return path
