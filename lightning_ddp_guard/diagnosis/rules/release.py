"""When a gate must open although its ranks did not all meet there. The guard may never be the cause of a wait."""

from msgspec import Struct

from lightning_ddp_guard._deadlines import TIMING
from lightning_ddp_guard.diagnosis.pairing import first_divergence
from lightning_ddp_guard.diagnosis.rules.evidence import States, is_held_up
from lightning_ddp_guard.records import Stage, Status


class Release(Struct, frozen=True):
    """An order to open gates."""

    below: int  # gates before this position open
    unseen: bool = False  # every peer has entered this call, though the gate did not see it


def release(states: States) -> Release | None:
    """The gates to open, if any. They stay shut on a mismatch, and while a peer is merely slow.

    They open when the job is interrupted, when every peer has entered the call without passing its gate, when the peers
    have returned during teardown, and when the peers are blocked in another call, which may be waiting for this one.
    """
    gated = [state for state in states if state.at_gate]
    if not gated:
        return None
    if any(state.status == Status.INTERRUPTED for state in states):
        return Release(max(state.reached for state in gated))
    if first_divergence(states):
        return None
    below = min(state.reached for state in gated)
    waited = min(state.stalled_for for state in gated if state.reached == below)
    behind = [state for state in states if state.reached < below]
    if not behind:
        return Release(below, unseen=True) if waited >= TIMING.gate_passed else None
    if all(state.status == Status.LEFT for state in behind) and all(state.stage == Stage.TEARDOWN for state in gated):
        return Release(below)
    blocked = all(is_held_up(s) and not s.at_gate and s.stalled_for >= TIMING.gate_deadlock for s in behind)
    all_idle = all(state.stage == Stage.IDLE for state in gated)
    return Release(below) if blocked and not all_idle else None
