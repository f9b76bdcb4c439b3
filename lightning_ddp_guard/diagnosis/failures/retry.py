"""Whether a restart can help. False ends a job for the night, so it is said only of what must happen again."""

from lightning_ddp_guard.records import Incident, Kind

_BY_KIND = {Kind.MISMATCH: False, Kind.FINDING: False, Kind.STALL: True, Kind.RANK_LOST: True}
_IN_THE_SCRIPT = (
    "mispaired-collectives",
    "collectives-differ",
    "skipped-module",
    "unused-parameters",
    "step-returned-none",
    "gradient-ready-twice",
    "flat-weights",
    "models-differ",
)
_IN_THE_MACHINE = ("gpu-hardware", "worker-died", "address-in-use", "infiniband", "watchdog-stuck", "nccl-error")
BY_FAILURE = dict.fromkeys(_IN_THE_SCRIPT, False) | dict.fromkeys(_IN_THE_MACHINE, True)


def can_restart_help(incident: Incident) -> bool | None:
    """None where the evidence does not say, as for an exception of the script's own that has come once."""
    if incident.repeats:
        return False
    if incident.kind != Kind.RANK_FAILED:
        return _BY_KIND.get(incident.kind)
    culprits = set(incident.culprits)
    answers = {state.link_error or BY_FAILURE.get(state.failure) for state in incident.ranks if state.rank in culprits}
    return answers.pop() if len(answers) == 1 else None
