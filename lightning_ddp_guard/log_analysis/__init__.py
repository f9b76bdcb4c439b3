"""What the log of an unguarded job can tell.

``lines`` takes the prefixes off, and ``scanning`` finds the messages that ``formats`` lists. ``runs`` splits a file
into runs and sums up each, with ``tracebacks``, ``exits`` and ``waits``. ``evidence`` joins the files of one run.
``causes`` then looks for the failure that came first, and ``suspects`` works out who waited for whom. The rules in
``endings``, ``timeouts`` and ``environment`` put that into verdicts.
"""

from collections.abc import Iterator, Sequence

from lightning_ddp_guard.log_analysis import endings, environment, timeouts
from lightning_ddp_guard.log_analysis.causes import find_any, find_causes, find_stops, find_vague
from lightning_ddp_guard.log_analysis.evidence import Evidence
from lightning_ddp_guard.log_analysis.formats import Message
from lightning_ddp_guard.log_analysis.runs import Log, read_log
from lightning_ddp_guard.log_analysis.verdict import EarlierRun, Explanation, Verdict

__all__ = ["Explanation", "Log", "explain_logs", "read_log"]


def explain_logs(logs: Sequence[Log]) -> Explanation:
    """Judge the last runs of the logs as one job, and each earlier run by itself."""
    verdicts = _judge(Evidence([log.last for log in logs]))
    return Explanation([log.source for log in logs], verdicts, [run for log in logs for run in _earlier(log)])


def _earlier(log: Log) -> Iterator[EarlierRun]:
    for number, run in enumerate(log.earlier, start=log.count - len(log.earlier)):
        summaries = [verdict.summary for verdict in _judge(Evidence([run]))]
        lines = run.start.line, max(run.start.line, run.end.line - 1)
        yield EarlierRun(log.source, number, lines, summaries[0] if summaries else "no known fault")


def _judge(evidence: Evidence) -> list[Verdict]:
    """Every fault that the evidence shows: the first cause first, and the harmless last."""
    found = _failures(evidence)
    # Libraries warn of a missing GPU in the same words, so those explain nothing that has a cause of its own.
    if not found or any(Message.NO_GPU in run.raised for run in evidence.runs.values()):
        found = _known(environment.no_gpu(evidence)) + found
    found = _known(environment.guarded(evidence)) + found
    return (found or _last_resort(evidence)) + _known(
        environment.single_process(evidence), environment.sentry_retries(evidence)
    )


def _failures(evidence: Evidence) -> list[Verdict]:
    """What went wrong inside the job, and then what stopped it from outside."""
    stops = find_stops(evidence)
    # The guard ends ranks itself, and its report knows why.
    found = [] if evidence.first(Message.GUARDED) else endings.of_causes(evidence, find_causes(evidence))
    if not found:
        found = _known(environment.unreachable_port(evidence), environment.rendezvous(evidence))
        # A timeout takes longer than a stopped job lives, so it came first unless the log shows otherwise.
        stop = next((cause.first for cause in stops or find_vague(evidence) if cause.first.is_stop), None)
        if not (stop and evidence.first_timeouts and all(map(stop.at.before, evidence.first_timeouts))):
            found += _known(timeouts.timeout(evidence))
        found += _known(timeouts.sizes_differ(evidence))
    if not found:
        return endings.of_causes(evidence, stops)
    return found + [endings.of_cause(evidence, stop) for stop in stops]


def _last_resort(evidence: Evidence) -> list[Verdict]:
    """The most that can be said of a job whose log shows no cause."""
    if found := endings.of_causes(evidence, find_vague(evidence)) or _known(environment.not_started(evidence)):
        return found
    if not evidence.reports and (errors := find_any(evidence)):
        return endings.of_causes(evidence, errors)
    return _known(endings.rank_ended(evidence) or environment.terminated(evidence))


def _known(*verdicts: Verdict | None) -> list[Verdict]:
    return [verdict for verdict in verdicts if verdict]
