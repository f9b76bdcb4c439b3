"""How a job stops, as a pure function: ``step(state, events, now, timing)`` gives the next state and what to do.

A launcher kills every rank as soon as one exits. So no rank may go until the message is printed, the report written and
the checkpoint saved; and yet every rank must go, whoever dies or freezes meanwhile. Each rank runs this machine for
itself, and every phase in which it waits for another has a deadline.

There is one rule for each phase. It sees the events and whether the phase is overdue, and returns a move or None.
"""

import math
from collections.abc import Callable, Set
from dataclasses import dataclass

from lightning_ddp_guard._deadlines import Timing
from lightning_ddp_guard.monitor.shutdown.vocabulary import Action, Event, Phase


@dataclass(frozen=True)
class State:
    phase: Phase = Phase.WATCHING
    deadline: float = math.inf


@dataclass(frozen=True)
class _Move:
    phase: Phase
    allowed: float = math.inf  # seconds in the new phase
    actions: tuple[Action, ...] = ()


def step(state: State, events: Set[Event], now: float, timing: Timing) -> tuple[State, tuple[Action, ...]]:
    """Make at most one move. The state comes back unchanged where the rank has to wait."""
    move = _RULES[state.phase](events, now > state.deadline, timing)
    if move is None:
        return state, ()
    return State(move.phase, now + move.allowed), move.actions


# Before a verdict


def _watching(events: Set[Event], overdue: bool, timing: Timing) -> _Move | None:
    if move := _on_verdict(events, timing):
        return move
    if Event.BACKEND_ERROR in events:
        return _Move(Phase.LINGERING, timing.linger_on_backend_error)
    if Event.RAISED in events:
        return _Move(Phase.LINGERING, timing.linger)
    if Event.RETURNED in events:
        return _Move(Phase.CLOSED)
    if {Event.SIGNAL, Event.PEER_DEAD} <= events:
        return _Move(Phase.DOUBTING, timing.doubt)
    if Event.SIGNAL in events:
        return _Move(Phase.STANDING_ASIDE)
    return None


def _doubting(events: Set[Event], overdue: bool, timing: Timing) -> _Move | None:
    if move := _on_verdict(events, timing):
        return move
    if overdue:
        return _Move(Phase.STANDING_ASIDE)
    return None


def _standing_aside(events: Set[Event], overdue: bool, timing: Timing) -> _Move | None:
    if Event.STOP in events:
        return _follow(events, timing)
    if Event.RETURNED in events:
        return _Move(Phase.CLOSED)
    return None


def _lingering(events: Set[Event], overdue: bool, timing: Timing) -> _Move | None:
    if move := _on_verdict(events, timing):
        return move
    if overdue or Event.ALL_ENDED in events:
        return _Move(Phase.CLOSED)
    return None


def _on_verdict(events: Set[Event], timing: Timing) -> _Move | None:
    if Event.STOP in events:
        return _follow(events, timing)
    if Event.FAULT in events:
        return _Move(Phase.CLAIMING, timing.claim, (Action.CLAIM,))
    return None


# The reporter


def _claiming(events: Set[Event], overdue: bool, timing: Timing) -> _Move | None:
    if Event.STOP in events and Event.REPORTS not in events:
        return _follow(events, timing)
    if overdue or events & {Event.STOP, Event.NO_STORE}:
        return _Move(Phase.COLLECTING, timing.task, (Action.HALT, Action.COLLECT_STACKS))
    return None


def _collecting(events: Set[Event], overdue: bool, timing: Timing) -> _Move | None:
    if overdue or Event.TASK_DONE in events:
        return _Move(Phase.WRITING, timing.task, (Action.PRINT, Action.WRITE_REPORT))
    return None


def _writing(events: Set[Event], overdue: bool, timing: Timing) -> _Move | None:
    if not overdue and Event.TASK_DONE not in events:
        return None
    if Event.RESCUES in events:
        return _Move(Phase.SAVING, timing.rescue, (Action.SAVE_CHECKPOINT,))
    return _await_rescue(timing)


def _saving(events: Set[Event], overdue: bool, timing: Timing) -> _Move | None:
    if not overdue and Event.TASK_DONE not in events:
        return None
    if Event.REPORTS in events:
        return _conclude(timing, Action.POST_RESCUED)
    return _Move(Phase.FOLLOWING, timing.report, (Action.POST_RESCUED,))


def _awaiting_rescue(events: Set[Event], overdue: bool, timing: Timing) -> _Move | None:
    if overdue or Event.RESCUE_PLANNED not in events or events & {Event.RESCUED, Event.RESCUER_LOST, Event.END}:
        return _conclude(timing)
    return None


def _concluding(events: Set[Event], overdue: bool, timing: Timing) -> _Move | None:
    if overdue or Event.TASK_DONE in events:
        return _inform(timing, Action.POST_END)
    return None


def _await_rescue(timing: Timing) -> _Move:
    return _Move(Phase.AWAITING_RESCUE, timing.rescue + timing.echo)


def _conclude(timing: Timing, *first: Action) -> _Move:
    return _Move(Phase.CONCLUDING, timing.task, (*first, Action.FINISH_REPORT))


# The other ranks


def _follow(events: Set[Event], timing: Timing) -> _Move:
    actions: tuple[Action, ...] = (Action.HALT,)
    if Event.LEADS_NODE in events and Event.REPORTER_HERE not in events:
        actions += (Action.PRINT,)
    if Event.RESCUES in events:
        return _Move(Phase.SAVING, timing.rescue, (*actions, Action.SAVE_CHECKPOINT))
    if Event.RESCUE_PLANNED in events:
        return _Move(Phase.FOLLOWING, timing.report + timing.rescue, actions)
    return _Move(Phase.FOLLOWING, timing.report, actions)


def _following(events: Set[Event], overdue: bool, timing: Timing) -> _Move | None:
    if overdue or Event.END in events:
        return _Move(Phase.AWAITING_NODE, timing.node)
    if {Event.LEADS_NODE, Event.REPORTER_LOST} <= events:
        return _await_rescue(timing)
    return None


def _awaiting_node(events: Set[Event], overdue: bool, timing: Timing) -> _Move | None:
    if Event.OVER in events:
        return _release(events, timing)
    if Event.LEADS_NODE in events and Event.END not in events:
        return _conclude(timing)
    if overdue or (Event.LEADS_NODE in events and Event.REPORTER_HERE not in events):
        return _inform(timing)
    return None


# Letting go


def _inform(timing: Timing, *first: Action) -> _Move:
    return _Move(Phase.INFORMING, timing.echo, (*first, Action.PRINT, Action.PRINT_ENDING))


def _informing(events: Set[Event], overdue: bool, timing: Timing) -> _Move | None:
    if overdue or events & {Event.ALL_INFORMED, Event.NO_STORE}:
        return _release(events, timing, Action.KILL_SILENT, Action.POST_OVER)
    return None


def _release(events: Set[Event], timing: Timing, *first: Action) -> _Move:
    return _Move(Phase.RELEASED, timing.stuck_exit if Event.STUCK in events else timing.exit, first)


def _released(events: Set[Event], overdue: bool, timing: Timing) -> _Move | None:
    if Event.RETURNED in events:
        return _Move(Phase.CLOSED)
    if overdue:
        return _Move(Phase.GONE, actions=(Action.EXIT,))
    return None


# After the guarded call


def _closed(events: Set[Event], overdue: bool, timing: Timing) -> _Move | None:
    if Event.EXITING in events:
        return _Move(Phase.LEAVING, timing.peers)
    return None


def _leaving(events: Set[Event], overdue: bool, timing: Timing) -> _Move | None:
    if Event.STOP in events:
        return _Move(Phase.STAYING, timing.stay)
    if overdue or events & {Event.ALONE, Event.SIGNAL}:
        return _Move(Phase.GONE)
    return None


def _staying(events: Set[Event], overdue: bool, timing: Timing) -> _Move | None:
    if not overdue and not events & {Event.OVER, Event.ALONE, Event.SIGNAL}:
        return None
    if Event.ENDED_WELL in events:  # a launcher may take the status of the whole job from this rank
        return _Move(Phase.GONE, actions=(Action.EXIT,))
    return _Move(Phase.GONE, actions=(Action.ARM_TIMER,))


_RULES: dict[Phase, Callable[[Set[Event], bool, Timing], _Move | None]] = {
    Phase.WATCHING: _watching,
    Phase.DOUBTING: _doubting,
    Phase.STANDING_ASIDE: _standing_aside,
    Phase.LINGERING: _lingering,
    Phase.CLAIMING: _claiming,
    Phase.COLLECTING: _collecting,
    Phase.WRITING: _writing,
    Phase.SAVING: _saving,
    Phase.AWAITING_RESCUE: _awaiting_rescue,
    Phase.CONCLUDING: _concluding,
    Phase.FOLLOWING: _following,
    Phase.AWAITING_NODE: _awaiting_node,
    Phase.INFORMING: _informing,
    Phase.RELEASED: _released,
    Phase.CLOSED: _closed,
    Phase.LEAVING: _leaving,
    Phase.STAYING: _staying,
    Phase.GONE: lambda events, overdue, timing: None,
}
