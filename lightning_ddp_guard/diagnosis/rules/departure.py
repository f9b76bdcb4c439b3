"""Ranks that raised or died.

When one rank goes, its peers soon get errors from the backend too. Those are marked ``link_error`` and count as
waiting, so that the blame stays with the rank that went first.
"""

from lightning_ddp_guard._deadlines import TIMING
from lightning_ddp_guard.diagnosis.pairing import ABORTED
from lightning_ddp_guard.diagnosis.rules.evidence import ACTIVE, States, blame, is_held_up, who
from lightning_ddp_guard.records import Incident, Kind, RankState, Stage, Status, wording

_CRASH_ADVICE = {
    "Segmentation fault": "Native code crashed in the call shown. Look for a faulty extension, decoder or driver.",
    "Bus error": "Mapped memory went away. Check the free space in /dev/shm, and any memory-mapped file.",
    ABORTED: "Native code aborted; its own message is above.",
}


def raised(states: States) -> Incident | None:
    """An exception is an incident once another rank waits for the rank that raised, or that rank is exiting."""
    return _failure([state for state in states if state.status == Status.FAILED and not state.link_error], states)


def backend_failed(states: States) -> Incident | None:
    """With no better cause in sight, a backend error is that rank's own failure."""
    failed = [state for state in states if state.link_error and state.stalled_for >= TIMING.link_grace]
    return _failure(failed, states)


def _failure(failed: States, states: States) -> Incident | None:
    if not failed:
        return None
    reached, ranks = min(state.reached for state in failed), {state.rank for state in failed}
    others = [state for state in states if state.rank not in ranks]
    active = [state for state in others if state.status in ACTIVE]
    awaited = any(state.reached > reached for state in active) or any(map(_waits_unnumbered, others))
    leaving = bool(active) and any(state.exited for state in failed)
    if not awaited and not leaving:
        return None
    alike = [state for state in failed if state.error == failed[0].error]
    summary = f"{who(alike)} raised {failed[0].error}"
    if len(alike) < len(failed):
        summary += f" ({who([state for state in failed if state not in alike])} raised too)"
    advice = f"Fix that error: rank {failed[0].rank} prints its own traceback. The other ranks only waited for it."
    return blame(Kind.RANK_FAILED, failed, states, summary, advice)


def _waits_unnumbered(state: RankState) -> bool:
    """Whether the rank waits in a way that ``reached`` does not show: it lost a peer, or has stood in a subgroup."""
    in_subgroup = state.last_call is not None and state.last_call.seq is None
    return state.link_error or (is_held_up(state) and in_subgroup and state.stalled_for >= 1)


def died(states: States) -> Incident | None:
    """A process is gone and left no exception. If faulthandler saw it crash, ``error`` names the signal."""
    dead = [state for state in states if state.status == Status.DEAD]
    if not dead:
        return None
    crash = dead[0].error
    killed = (
        "It left no Python error, so it was killed or called os._exit. The usual cause is the out-of-memory killer: "
        f"check `dmesg -T` on {dead[0].host or 'its host'} and the job's memory limit."
    )
    advice = _CRASH_ADVICE.get(crash, killed)
    call = next((state.last_call for state in states if state.link_error), None)
    if call and call.stage == Stage.TRAIN and not dead[0].collectives:
        advice += " If gloo printed `op.preamble.length <= op.nbytes`, the ranks' tensors differed in size."
    return blame(Kind.RANK_LOST, dead, states, f"{who(dead)} died{wording.if_known(' ({})', crash)}", advice)


def cut_off(states: States) -> Incident | None:
    """A silent rank may only be holding the GIL. Once the backend has lost a connection too, it is gone."""
    silent = [state for state in states if state.status == Status.SILENT]
    witness = next((state for state in states if state.link_error and is_held_up(state)), None)
    if not silent or witness is None:
        return None
    verb, host = wording.plural(len(silent), "is", "are"), silent[0].host or "that node"
    summary = f"{who(silent)} {verb} gone: no heartbeat, and rank {witness.rank} lost its connection"
    advice = f"Read the log of {host}: the process was killed, or the node or its link is down."
    return blame(Kind.RANK_LOST, silent, states, summary, advice)
