"""What the log of an unguarded job can tell.

``formats`` lists the known messages, ``scanning`` finds them in a stream, and ``evidence`` keeps a bounded summary.
``causes`` then looks for the failure that came first, and ``suspects`` works out who waited for whom. The rules in
``endings``, ``timeouts`` and ``environment`` put that into verdicts.
"""

from lightning_ddp_guard.log_analysis import endings, environment, timeouts
from lightning_ddp_guard.log_analysis.causes import find_causes, find_stops, find_vague
from lightning_ddp_guard.log_analysis.evidence import Evidence
from lightning_ddp_guard.log_analysis.formats import Message
from lightning_ddp_guard.log_analysis.verdict import Verdict


def judge(evidence: Evidence) -> list[Verdict]:
    """Every known fault that the evidence shows: the first cause first, and the harmless last."""
    found = _known(environment.guarded(evidence), environment.no_gpu(evidence))
    found += _failures(evidence)
    if not found:
        found = endings.of_causes(evidence, find_vague(evidence)) or _known(endings.rank_ended(evidence))
    return found + _known(environment.single_process(evidence), environment.sentry_retries(evidence))


def _failures(evidence: Evidence) -> list[Verdict]:
    """What went wrong inside the job, and then what stopped it from outside."""
    stops = find_stops(evidence)
    # The guard ends ranks itself, and its report knows why.
    found = [] if evidence.first(Message.GUARDED) else endings.of_causes(evidence, find_causes(evidence))
    if not found:
        found = _known(environment.unreachable_port(evidence), environment.rendezvous(evidence))
        # A timeout takes longer than a stopped job lives, so it came first unless the log shows otherwise.
        if not stops or not all(stops[0].first.at.before(at) for at in evidence.first_timeouts):
            found += _known(timeouts.timeout(evidence))
        found += _known(timeouts.sizes_differ(evidence))
    if not found:
        return endings.of_causes(evidence, stops)
    return found + [endings.of_cause(evidence, stop) for stop in stops]


def _known(*verdicts: Verdict | None) -> list[Verdict]:
    return [verdict for verdict in verdicts if verdict]
