"""A report as one HTML file: no script, no network, and users' text escaped."""

from collections.abc import Collection, Sequence
from typing import Any

from lightning_ddp_guard._durations import format_duration
from lightning_ddp_guard.log_analysis import verdict
from lightning_ddp_guard.records import wording
from lightning_ddp_guard.records.incident import Incident
from lightning_ddp_guard.records.state import RankState
from lightning_ddp_guard.reporting import grouping, overview

_MOST_GROUPS = 12


def of_incident(incident: Incident) -> str:
    parts = _ranks(overview.of_incident(incident).ranks, incident.culprits, incident.divergence)
    return _fill("incident.html", incident=incident, role="at fault", **parts)


def of_status(status: overview.Overview) -> str:
    parts = _ranks(status.ranks, status.awaited, None)
    return _fill("status.html", status=status, role="awaited", **parts)


def of_logs(verdicts: Sequence[verdict.Verdict], sources: Sequence[str]) -> str:
    return _fill("logs.html", verdicts=verdicts, sources=sources)


def _ranks(states: Sequence[RankState], marked: Collection[int], divergence: int | None) -> dict[str, Any]:
    timeline = grouping.timeline(states, marked, divergence)
    return {
        "states": sorted(states, key=lambda state: state.rank),
        "marked": set(marked),
        "divergence": divergence,
        "timeline": timeline,
        "lanes": grouping.cut(timeline.groups, _MOST_GROUPS),
        "stacks": grouping.cut(grouping.stacks(states, marked), _MOST_GROUPS),
        "charts": grouping.batch_counts(states, marked),
    }


def _fill(template: str, **values: Any) -> str:
    import jinja2  # only a page pays for it

    environment = jinja2.Environment(
        loader=jinja2.PackageLoader(__name__, ""),
        autoescape=True,
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    environment.globals.update(
        grouping=grouping, overview=overview, wording=wording, verdict=verdict, duration=format_duration
    )
    return wording.printable(environment.get_template(template).render(values))
