"""A job's attempts, as far as their folders tell. What they do not tell is None."""

from datetime import datetime
from pathlib import Path
from typing import Annotated

from msgspec import Meta, Struct

from lightning_ddp_guard._errors import tolerating
from lightning_ddp_guard.records import EventKind, Kind, decode, join_known
from lightning_ddp_guard.records.opening import Unreadable, opened
from lightning_ddp_guard.records.wording import name_retry
from lightning_ddp_guard.reporting import runs
from lightning_ddp_guard.reporting.folder import END_FILE, EVENTS_FILE
from lightning_ddp_guard.reporting.overview import RunState

LAST_SEEN = "last-seen"  # in place of an event, for an end that only a snapshot tells
_MOST_ATTEMPTS = 20


class Moment(Struct, frozen=True):
    """A line of ``events.jsonl``, or the same few fields for another point in an attempt."""

    time: Annotated[datetime, Meta(tz=True)] | None
    summary: str = ""
    event: str = ""
    step: Annotated[int, Meta(ge=0, lt=2**62)] | None = None
    seconds: Annotated[float, Meta(ge=0, lt=1e10)] = 0.0
    earlier: list[str] = []  # for a resume: the folders of the attempts that it goes on from
    has_finished: bool = False


class Attempt(Struct, frozen=True):
    """One start of a job."""

    run: str
    start: Moment
    events: list[Moment]  # between its start and its end
    end: Moment
    stalled: float = 0.0  # seconds

    @property
    def resume(self) -> Moment | None:
        return _first(self.events, EventKind.RESUMED)


def read_attempts(folder: Path) -> list[Attempt]:
    """Those of the latest job in ``folder``, oldest first. A resume names the ones before it, wherever they are."""
    paths, attempts = runs.find_attempts(folder), dict[str, Attempt]()
    for path in reversed(paths[-_MOST_ATTEMPTS:]):
        attempt = read_attempt(path)
        if attempts and attempt.end.has_finished:
            break
        attempts[attempt.run] = attempt
    resumes = [each.resume for each in attempts.values() if each.resume and each.resume.earlier]
    if resumes and paths != [folder]:
        earlier = [Path(path) for path in resumes[0].earlier]
        first = min(path.name for path in earlier)
        attempts = {run: attempt for run, attempt in attempts.items() if run >= first}
        attempts |= {path.name: read_attempt(path) for path in earlier if path.name not in attempts}
    return [attempts[run] for run in sorted(attempts)]


def read_attempt(folder: Path) -> Attempt:
    lines = _read_lines(folder / EVENTS_FILE)
    end = _read_end(folder, lines)
    events = [line for line in lines if line.event not in (EventKind.INCIDENT, EventKind.PREEMPTED)]
    stalled = sum(line.seconds for line in events if line.event == EventKind.STALL_CLEARED)
    stalls = [line for line in events if line.event in (EventKind.STALL, EventKind.STALL_CLEARED)]
    if end.event == EventKind.INCIDENT and end.seconds:
        stalled += end.seconds
    elif stalls and stalls[-1].event == EventKind.STALL:
        stalled += between(stalls[-1], end) or 0.0
    return Attempt(folder.name, Moment(_start_of(folder.name, [*lines, end]), "started"), events, end, stalled)


def between(earlier: Moment, later: Moment) -> float | None:
    """Seconds. The clocks of two nodes may differ, but no stretch is shorter than none."""
    return max(0.0, (later.time - earlier.time).total_seconds()) if earlier.time and later.time else None


def _read_end(folder: Path, lines: list[Moment]) -> Moment:
    run = runs.Run(str(folder))
    with tolerating(Unreadable, OSError, ValueError, when="reading an attempt, which may have left only events"):
        run = runs.load_run(folder)
    line = _first(lines, EventKind.INCIDENT)
    if incident := run.incident:
        line = line or Moment(_parse_time(incident.time))
        summary = join_known(
            f"stopped: {incident.summary}   [{incident.kind}]", name_retry(incident.retry), between=" "
        )
        stalls = [state.stalled_for for state in incident.ranks if state.rank in incident.culprits]
        seconds = min(stalls, default=0.0) if incident.kind == Kind.STALL else 0.0
        return Moment(line.time, summary, EventKind.INCIDENT, line.step, seconds)
    if line:
        return Moment(line.time, f"stopped: {line.summary}", EventKind.INCIDENT, line.step)
    if end := _first(lines, EventKind.PREEMPTED) or next(iter(_read_lines(folder / END_FILE)), None):
        return end
    if not run.snapshots:
        return Moment(None, "ended with no incident; when and why is unknown")
    is_running = runs.look_at(run).state == RunState.RUNNING
    summary = "is running" if is_running else "was last seen: killed from outside, or frozen"
    zone = next((line.time.tzinfo for line in lines if line.time), None)
    return Moment(
        datetime.fromtimestamp(max(each.written for each in run.snapshots)).astimezone(zone), summary, LAST_SEEN
    )


def _read_lines(path: Path) -> list[Moment]:
    lines = []
    with tolerating(Unreadable, ValueError, when="reading a file that may be absent"), opened(str(path)) as source:
        for text in "".join(source.blocks).split("\n"):
            with tolerating(ValueError, RecursionError, when="reading a line, which a full disk may have cut short"):
                lines.append(decode(Moment, text))
    return lines


def _first(lines: list[Moment], kind: EventKind) -> Moment | None:
    return next((line for line in lines if line.event == kind), None)


def _start_of(run: str, later: list[Moment]) -> datetime | None:
    """A run's name has the time in the job's zone, which its events tell."""
    zone = next((each.time.tzinfo for each in later if each.time), None)
    with tolerating(ValueError, when="reading the time in a folder's name"):
        return datetime.strptime(run[:15], "%Y%m%d-%H%M%S").replace(tzinfo=zone) if zone else None
    return None


def _parse_time(text: str) -> datetime | None:
    with tolerating(ValueError, when="reading an incident's time, which is optional"):
        time = datetime.fromisoformat(text)
        return time if time.tzinfo else None
    return None
