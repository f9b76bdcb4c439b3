"""When a gate must open although its ranks did not all meet there. The guard may never be the cause of a wait."""

from collections.abc import Sequence
from dataclasses import dataclass

from lightning_ddp_guard.diagnosis.pairing import first_divergence
from lightning_ddp_guard.diagnosis.rules.evidence import IDLE, is_held_up
from lightning_ddp_guard.records.state import RankState

_PASSED_S = 0.3
_DEADLOCK_S = 2.0


@dataclass(frozen=True)
class Release:
    below: int  # gates before this position open
    for_good: bool = False  # a peer passes this call unseen, so do not wait at its line again


def release(states: Sequence[RankState]) -> Release | None:
    gated = [state for state in states if state.at_gate]
    if not gated:
        return None
    if any(state.status == "interrupted" for state in states):
        return Release(max(state.reached for state in gated))
    if first_divergence(states):
        return None
    below = min(state.reached for state in gated)
    waited = min(state.stalled_for for state in gated if state.reached == below)
    behind = [state for state in states if state.reached < below]
    if not behind:
        return Release(below, for_good=True) if waited >= _PASSED_S else None
    if all(state.status == "left" for state in behind) and all(state.stage == "teardown" for state in gated):
        return Release(below)
    blocked = all(is_held_up(state) and not state.at_gate and state.stalled_for >= _DEADLOCK_S for state in behind)
    return Release(below) if blocked and any(state.stage != IDLE for state in gated) else None
