"""Ranks that raised, died, or never started the guard.

When one rank goes, its peers soon get errors from the backend too. Those are marked ``link_error`` and count as
waiting, so that the blame stays with the rank that went first.
"""

import signal

from lightning_ddp_guard._deadlines import TIMING
from lightning_ddp_guard.diagnosis.failures import NAMED, Strength, recognise_exit
from lightning_ddp_guard.diagnosis.pairing import ABORTED
from lightning_ddp_guard.diagnosis.rules.evidence import ACTIVE, States, blame, has_busy_device, is_held_up, who
from lightning_ddp_guard.diagnosis.rules.training import CAUGHT_IN_BACKWARD, UNUSED_PARAMETERS
from lightning_ddp_guard.records import Incident, Kind, RankState, Stage, Status, wording

# faulthandler's names for them, which a dead rank's ``error`` holds
_SIGNALS = {"Segmentation fault": signal.SIGSEGV, "Bus error": signal.SIGBUS, "Illegal instruction": signal.SIGILL}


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
    if not (awaited or leaving or _wait_in_its_last_call(active, failed)):
        return None
    alike = [state for state in failed if state.error == failed[0].error]
    summary = f"{who(alike)} raised {failed[0].error}"
    if len(alike) < len(failed):
        summary += f" ({who([state for state in failed if state not in alike])} raised too)"
    advice = f"Fix that error: rank {failed[0].rank} prints its own traceback. The other ranks only waited for it."
    kind, has_deaths = NAMED.get(failed[0].failure), any(state.status == Status.DEAD for state in states)
    if kind and not (has_deaths and kind.strength >= Strength.SIGN):  # a link fails too when its peer dies
        advice = f"{_known_cause(failed[0])}\nRank {failed[0].rank} prints its own traceback."
    return blame(Kind.RANK_FAILED, failed, states, summary, advice)


def all_raised(states: States) -> Incident | None:
    """All have raised an error of one kind from the table. It is an incident only once they are exiting with it."""
    first = states[0]
    if not first.failure or any(state.failure != first.failure or state.link_error for state in states):
        return None
    return blame(Kind.RANK_FAILED, states, states, f"{who(states)} raised {first.error}", _known_cause(first))


def _known_cause(state: RankState) -> str:
    if state.facts.backward_error and state.failure == UNUSED_PARAMETERS:
        return f"A backward was cut short by {state.facts.backward_error}, which was caught. {CAUGHT_IN_BACKWARD}"
    return f"{NAMED[state.failure].meaning} {NAMED[state.failure].fix}"


def _wait_in_its_last_call(active: States, failed: States) -> bool:
    """Whether others still wait in a collective that a failed rank has entered too, and will not see through.

    On NCCL that is the rule: the backend refused its call, or its device failed in front of it.
    """
    reached = min(state.reached for state in failed)
    if any(state.reached < reached or has_busy_device(state) for state in active):
        return False  # the wait may be for that rank
    if min(state.stalled_for for state in failed) < TIMING.gate_deadlock:
        return False
    return any(is_held_up(state) and state.stalled_for >= TIMING.gate_deadlock for state in active)


def _waits_unnumbered(state: RankState) -> bool:
    """Whether the rank waits in a way that ``reached`` does not show: it lost a peer, or has stood in a subgroup."""
    in_subgroup = state.last_call is not None and state.last_call.seq is None
    return state.link_error or (is_held_up(state) and in_subgroup and state.stalled_for >= 1)


def died(states: States) -> Incident | None:
    """A process is gone and left no exception. If faulthandler saw it crash, ``error`` names the signal."""
    dead = [state for state in states if state.status == Status.DEAD]
    if not dead:
        return None
    # A script that knows nothing of the guard may well end a rank that it has finished with by os._exit or a signal.
    is_missed = any(state.link_error or (is_held_up(state) and state.stalled_for >= 1) for state in states)
    if not is_missed and all(state.facts.unasked and not state.error for state in dead):
        return None
    how, advice = _manner_of_death(dead[0])
    call = next((state.last_call for state in states if state.link_error), None)
    may_have_aborted = how in ("", ABORTED) and not dead[0].collectives
    if call and call.stage == Stage.TRAIN and may_have_aborted:
        advice += " If gloo printed `op.preamble.length <= op.nbytes`, the ranks' tensors differed in size."
    return blame(Kind.RANK_LOST, dead, states, f"{who(dead)} died{wording.if_known(' ({})', how)}", advice)


def _manner_of_death(state: RankState) -> tuple[str, str]:
    """A word for it, if anything is known, and the advice."""
    status = -_SIGNALS[state.error] if state.error in _SIGNALS else state.exit_status
    how = state.error or wording.if_known("exit status {}", status)
    if status is not None and (kind := recognise_exit(status)):
        return how, f"{kind.meaning} {kind.fix}"
    if state.error == ABORTED and state.in_flight is not None:
        return how, (
            "Native code aborted; its own message is above. NCCL's watchdog does so when a kernel fails, as on the "
            "device-side assert for a label or an index out of range."
        )
    if state.error == ABORTED:
        return how, "Native code aborted; its own message is above."
    if status is not None and status >= 0:
        return how, "It left no Python error, so it called os._exit, or native code called exit."
    if how:
        return how, "A signal ended it, and the cause is unknown. Read the launcher's log."
    return how, (
        "It left no Python error, so it was killed or called os._exit. The cause is unknown, but the launcher's log "
        f"has its exit status. If that is -9 or 137, check `dmesg -T` on {state.host or 'its host'} for the "
        "out-of-memory killer."
    )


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


def never_met(ranks: list[int]) -> Incident:
    """Ranks of the process group that never started the guard. ``ranks`` is empty if this rank cannot tell which."""
    summary = f"{wording.name_ranks(ranks, if_none='some ranks')} never started the guard"
    advice = (
        "Every rank must make the same Trainer calls, or enter guard(), and DDP_GUARD_DISABLE must be set on all ranks "
        "or on none."
    )
    return Incident(Kind.STARTUP, ranks, Stage.STARTUP, summary, advice)
