"""What ``log_analysis`` concluded from the logs of an unguarded job, as text."""

from lightning_ddp_guard.log_analysis.verdict import EarlierRun, Explanation, Verdict
from lightning_ddp_guard.records import tables, wording
from lightning_ddp_guard.reporting.message import indented, wrapped

NOTHING_KNOWN = (
    "It knows timeouts, ranks that fail, and the common faults of GPUs, hosts, networks and schedulers. "
    "That does not show that the job was healthy: a job that hangs prints nothing until its timeout, and the errors "
    "may be in another rank's log. With strategy=GuardedDDP() a hang names its own cause."
)
# The fields of a verdict that hold sentences, with their titles.
SECTIONS = {"meaning": "What it means", "advice": "What to do", "cannot_tell": "What a log cannot tell"}


def name_logs(found: Explanation) -> str:
    """Return ``train.log``, ``4 logs`` or ``the last run in train.log``."""
    logs = wording.plural(len(found.logs), found.logs[0], f"{len(found.logs)} logs")
    return f"the last run in {logs}" if found.earlier_runs else logs


def name_run(run: EarlierRun) -> str:
    return f"run {run.number}, {run.source}:{run.lines[0]}-{run.lines[1]}"


def render(found: Explanation) -> str:
    parts = list(map(_render_one, found.verdicts))
    if not parts:
        parts.append("\n".join([f"ddp-guard: no known fault in {name_logs(found)}", *wrapped(NOTHING_KNOWN, "  ")]))
    if found.earlier_runs:
        parts.append("\n".join(["Earlier runs:", *(f"  {name_run(run)}: {run.summary}" for run in found.earlier_runs)]))
    return "\n\n".join(parts)


def _render_one(verdict: Verdict) -> str:
    lines = [f"ddp-guard: {verdict.summary}   [{verdict.cause or verdict.kind}]", f"  first seen at {verdict.seen_at}"]
    if verdict.rows:
        lines += ["", *indented(tables.align(verdict.rows))]
    for field, title in SECTIONS.items():
        if points := getattr(verdict, field):
            lines += ["", f"  {title}:", *(line for point in points for line in wrapped(point, "  - "))]
    return "\n".join(lines)
