"""A job's history in words: its attempts, and how its time divides. The text and the page share them."""

from collections.abc import Sequence
from itertools import pairwise

from lightning_ddp_guard._durations import format_duration
from lightning_ddp_guard.records import EventKind, plural, tables
from lightning_ddp_guard.reporting.attempts import Attempt, Moment, between
from lightning_ddp_guard.reporting.message import indented

Parts = list[float | None]  # one for each attempt or restart, and None where that is unknown


def is_worth_telling(attempts: Sequence[Attempt]) -> bool:
    """One attempt that only failed, or only had findings, has no history."""
    if len(attempts) != 1:
        return bool(attempts)
    events = [each.event for each in (*attempts[0].events, attempts[0].end)]
    return any(kind in events for kind in (EventKind.STALL_CLEARED, EventKind.RESUMED, EventKind.PREEMPTED))


def render(attempts: Sequence[Attempt]) -> str:
    blocks = [f"ddp-guard: {headline(attempts)}"]
    for number, attempt in enumerate(attempts, 1):
        lines = [f"{clock:19}   {text}" for clock, text in rows(attempt)]
        blocks.append("\n".join([f"Attempt {number}: {attempt.run}", *indented(lines)]))
    blocks.append("\n".join(["Time", *indented(tables.align(time_table(attempts)))]))
    return "\n\n".join(blocks)


def headline(attempts: Sequence[Attempt]) -> str:
    count = plural(len(attempts), "1 attempt", f"{len(attempts)} attempts. The last")
    return f"{count}: {attempts[-1].end.summary}"


def rows(attempt: Attempt) -> list[tuple[str, str]]:
    """The time of each moment, and what happened."""
    return [_row(moment) for moment in (attempt.start, *attempt.events, attempt.end)]


def _row(moment: Moment) -> tuple[str, str]:
    clock = f"{moment.time:%Y-%m-%d %H:%M:%S}" if moment.time else "unknown"
    text = moment.summary.partition("\n")[0]
    if moment.event == EventKind.FINDING:
        return clock, f"finding: {text}"
    is_step_new = moment.step is not None and moment.event in (EventKind.STALL, EventKind.INCIDENT)
    return clock, f"at step {moment.step}, {text}" if is_step_new else text


def time_table(attempts: Sequence[Attempt]) -> list[tuple[str, str]]:
    steps = [_repeated_steps(*pair) for pair in pairwise(attempts)]
    times = {name: _name_sum(parts) for name, parts in divide_time(attempts).items()}
    if count := sum(filter(None, steps)):
        times["repeated steps"] += f" ({count} {plural(count, 'step', 'steps')})"
    return list(times.items())


def divide_time(attempts: Sequence[Attempt]) -> dict[str, Parts]:
    """Seconds. A restart lasts from an attempt's end until the next has loaded its checkpoint."""
    training: Parts = [_time_at_work(attempt) for attempt in attempts]
    repeated: Parts = []
    restarts: Parts = []
    for place, (attempt, following) in enumerate(pairwise(attempts)):
        lost = _time_of(_repeated_steps(attempt, following), attempt)
        repeated.append(lost)
        restarts.append(between(attempt.end, following.resume) if following.resume else None)
        if (at_work := training[place]) and lost:
            training[place] = at_work - lost
    return {
        "training": training,
        "repeated steps": repeated,
        "stalls": [attempt.stalled for attempt in attempts],
        "restarts": restarts,
    }


def _time_at_work(attempt: Attempt) -> float | None:
    seconds = between(attempt.resume or attempt.start, attempt.end)
    return None if seconds is None else max(0.0, seconds - attempt.stalled)


def _repeated_steps(attempt: Attempt, following: Attempt) -> int | None:
    if attempt.end.step is None or following.resume is None or following.resume.step is None:
        return None
    return max(0, attempt.end.step - following.resume.step)


def _time_of(steps: int | None, attempt: Attempt) -> float | None:
    """For the attempt's last steps, at its mean pace."""
    if not steps:
        return steps
    seconds, first = _time_at_work(attempt), attempt.resume.step if attempt.resume else 0
    if seconds is None or first is None or attempt.end.step is None:
        return None
    return seconds * steps / max(steps, attempt.end.step - first)


def _name_sum(parts: Parts) -> str:
    total = sum(filter(None, parts))
    if None not in parts:
        return format_duration(total)
    return f"{format_duration(total)}, and an unknown part" if total else "unknown"
