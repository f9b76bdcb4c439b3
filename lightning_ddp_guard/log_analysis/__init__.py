"""What the log of an unguarded job can tell.

``formats`` lists the known messages, ``scanning`` finds them in a stream, ``evidence`` keeps a bounded summary, and
the rules in ``timeouts`` and ``environment`` turn that into verdicts. A rule returns one verdict or None.
"""

from lightning_ddp_guard.log_analysis import environment, timeouts
from lightning_ddp_guard.log_analysis.evidence import Evidence
from lightning_ddp_guard.log_analysis.verdict import Verdict

# Causes come before their symptoms, and the harmless last.
_RULES = (
    environment.guarded,
    environment.no_gpu,
    environment.unreachable_port,
    environment.rendezvous,
    timeouts.timeout,
    timeouts.sizes_differ,
    timeouts.rank_ended,
    environment.single_process,
    environment.sentry_retries,
)


def judge(evidence: Evidence) -> list[Verdict]:
    """Every known fault that the evidence shows, the gravest first."""
    return [verdict for rule in _RULES if (verdict := rule(evidence))]
