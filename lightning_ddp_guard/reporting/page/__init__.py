"""A report as one HTML file: no script, no network, and users' text escaped."""

from collections.abc import Collection, Sequence
from typing import Any

from lightning_ddp_guard._durations import format_duration
from lightning_ddp_guard.log_analysis.verdict import Explanation
from lightning_ddp_guard.records import Incident, RankState, wording
from lightning_ddp_guard.records.redaction import redact
from lightning_ddp_guard.reporting import grouping, history, overview, status, verdicts
from lightning_ddp_guard.reporting.attempts import Attempt

_MOST_GROUPS = 12
# The templates word things with the same functions as the text does.
_HELPERS = {"grouping": grouping, "history": history, "status": status, "verdicts": verdicts, "wording": wording}


def of_incident(incident: Incident, attempts: Sequence[Attempt] = ()) -> str:
    parts = _ranks(overview.of_incident(incident).ranks, incident.culprits, incident.divergence)
    return _fill("incident.html", attempts, incident=incident, role="at fault", **parts)


def of_status(job: overview.Overview, attempts: Sequence[Attempt] = ()) -> str:
    return _fill("status.html", attempts, overview=job, role="awaited", **_ranks(job.ranks, job.awaited, None))


def of_history(attempts: Sequence[Attempt]) -> str:
    return _fill("history.html", attempts)


def of_logs(found: Explanation) -> str:
    return _fill("logs.html", (), faults=found.verdicts, explanation=found)


def _ranks(states: Sequence[RankState], marked: Collection[int], divergence: int | None) -> dict[str, Any]:
    """What ``ranks.html`` shows."""
    timeline = grouping.timeline(states, marked, divergence)
    return {
        "states": states,
        "marked": set(marked),
        "divergence": divergence,
        "timeline": timeline,
        "lanes": grouping.cut(timeline.groups, _MOST_GROUPS),
        "stacks": grouping.cut(grouping.stacks(states, marked), _MOST_GROUPS),
        "charts": grouping.batch_counts(states, marked),
        "paces": grouping.paces(states),
    }


def _redacted(value: object) -> object:
    """Before it is escaped. What a macro returns is of a subclass, and has been through here in parts."""
    return redact(value) if type(value) is str else value


def _fill(template: str, attempts: Sequence[Attempt], **values: Any) -> str:
    import jinja2  # only a page pays for it

    loader = jinja2.PackageLoader(__name__, "")
    environment = jinja2.Environment(
        loader=loader,
        finalize=_redacted,
        autoescape=True,
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    html = environment.get_template(template).render(values | _HELPERS, attempts=attempts, duration=format_duration)
    return wording.printable(html)
