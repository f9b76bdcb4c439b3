"""What ``log_analysis`` concluded from the logs of an unguarded job, as text."""

from collections.abc import Sequence

from lightning_ddp_guard.log_analysis.verdict import Verdict
from lightning_ddp_guard.records import tables, wording
from lightning_ddp_guard.reporting.message import indented, wrapped

NOTHING_KNOWN = (
    "It knows timeouts, ranks that fail, and the common faults of GPUs, hosts, networks and schedulers. "
    "That does not show that the job was healthy: a job that hangs prints nothing until its timeout, and the errors "
    "may be in another rank's log. With strategy=GuardedDDP() a hang names its own cause."
)
# The fields of a verdict that hold sentences, with their titles.
SECTIONS = {"meaning": "What it means", "advice": "What to do", "cannot_tell": "What a log cannot tell"}


def name_sources(sources: Sequence[str]) -> str:
    """Return ``train.log`` or ``4 logs``."""
    return wording.plural(len(sources), sources[0], f"{len(sources)} logs")


def render(verdicts: Sequence[Verdict], sources: Sequence[str]) -> str:
    if not verdicts:
        return "\n".join([f"ddp-guard: no known fault in {name_sources(sources)}", *wrapped(NOTHING_KNOWN, "  ")])
    return "\n\n".join(map(_render_one, verdicts))


def _render_one(verdict: Verdict) -> str:
    lines = [f"ddp-guard: {verdict.summary}   [{verdict.cause or verdict.kind}]", f"  first seen at {verdict.seen_at}"]
    if verdict.rows:
        lines += ["", *indented(tables.align(verdict.rows))]
    for field, title in SECTIONS.items():
        if points := getattr(verdict, field):
            lines += ["", f"  {title}:", *(line for point in points for line in wrapped(point, "  - "))]
    return "\n".join(lines)
