"""How a job stops, as a pure function: ``step(state, events, now, timing)`` gives the next state and what to do.

A launcher kills every rank as soon as one exits. So no rank may go until the message is printed, the report written and
the checkpoint saved; and yet every rank must go, whoever dies or freezes meanwhile. Each rank runs this machine for
itself, and every phase in which it waits for another has a deadline.

``_RULES`` lists the ways out of each phase, of which the first that applies is taken. ``_allowed`` has the deadlines.
"""

import math
from collections.abc import Sequence, Set
from typing import NamedTuple

from lightning_ddp_guard._deadlines import Timing
from lightning_ddp_guard.monitor.shutdown.vocabulary import Action, StopEvent, StopPhase

A, E, P = Action, StopEvent, StopPhase


class State(NamedTuple):
    phase: StopPhase = StopPhase.WATCHING
    deadline: float = math.inf


class Rule(NamedTuple):
    """Go ``to`` a phase and ``do`` some actions, if the events fit. A condition that is left out always holds."""

    to: StopPhase
    all_of: Set[StopEvent] = frozenset()
    any_of: Set[StopEvent] = frozenset()
    none_of: Set[StopEvent] = frozenset()
    do: Sequence[Action] = ()

    def applies(self, events: Set[StopEvent]) -> bool:
        return self.all_of <= events and not self.none_of & events and bool(not self.any_of or self.any_of & events)


def step(state: State, events: Set[StopEvent], now: float, timing: Timing) -> tuple[State, Sequence[Action]]:
    """Make at most one move. The state comes back unchanged where the rank has to wait."""
    if now > state.deadline:
        events = events | {E.OVERDUE}
    for rule in _RULES[state.phase]:
        if rule.applies(events):
            return State(rule.to, now + _allowed(rule.to, events, timing)), rule.do
    return state, ()


def _allowed(phase: StopPhase, events: Set[StopEvent], timing: Timing) -> float:
    """Seconds until a phase that is entered now is overdue."""
    waits_for_rescuer = E.RESCUE_PLANNED in events and E.RESCUES not in events
    return {
        P.DOUBTING: timing.doubt,
        P.LINGERING: _linger(events, timing),
        P.CLAIMING: timing.echo,
        P.COLLECTING: timing.task,
        P.WRITING: timing.task,
        P.SAVING: timing.rescue,
        P.AWAITING_RESCUE: timing.rescue + timing.echo,
        P.CONCLUDING: timing.task,
        P.HALTED: timing.report,
        P.FOLLOWING: timing.report + timing.rescue if waits_for_rescuer else timing.report,
        P.AWAITING_NODE: timing.report,
        P.INFORMING: timing.echo,
        P.RELEASED: timing.stuck_exit if E.STUCK in events else timing.exit,
        P.LEAVING: timing.report,
        P.STAYING: timing.stay,
    }.get(phase, math.inf)


def _linger(events: Set[StopEvent], timing: Timing) -> float:
    if E.BACKEND_ERROR in events:
        return timing.linger_on_backend_error
    return timing.linger_to_rescue if E.MAY_RESCUE in events else timing.linger


_TASK_OVER = {E.TASK_DONE, E.OVERDUE}
_SAVE_OVER = {*_TASK_OVER, E.RESCUED}  # in a joint rescue, another rank may be the first to know
_NO_NEED_TO_STAY = {E.OVER, E.ALONE, E.SIGNAL, E.OVERDUE}
_PRINT_ALL = [A.PRINT, A.PRINT_ENDING]

# Another rank's verdict. On the reporter's own node it is the reporter that prints, since it knows more.
_FOLLOW = [
    Rule(P.HALTED, {E.STOP, E.LEADS_NODE}, none_of={E.REPORTS, E.REPORTER_HERE}, do=[A.HALT, A.PRINT]),
    Rule(P.HALTED, {E.STOP}, none_of={E.REPORTS}, do=[A.HALT]),
]
_ON_VERDICT = [*_FOLLOW, Rule(P.CLAIMING, {E.FAULT}, do=[A.CLAIM])]

_RULES: dict[StopPhase, list[Rule]] = {
    # Before a verdict
    P.WATCHING: [
        *_ON_VERDICT,
        Rule(P.LINGERING, any_of={E.RAISED, E.BACKEND_ERROR}),
        Rule(P.CLOSED, {E.RETURNED}),
        Rule(P.DOUBTING, {E.SIGNAL, E.PEER_DEAD}),
        Rule(P.STANDING_ASIDE, {E.SIGNAL}),
    ],
    P.DOUBTING: [*_ON_VERDICT, Rule(P.STANDING_ASIDE, {E.OVERDUE})],
    P.STANDING_ASIDE: [*_FOLLOW, Rule(P.CLOSED, {E.RETURNED})],
    P.LINGERING: [
        *_ON_VERDICT,
        Rule(P.CLOSED, any_of={E.ALL_ENDED, E.OVERDUE}),
        Rule(P.CLOSED, {E.SIGNAL}, none_of={E.PEER_DEAD}),
    ],
    # The reporter
    P.CLAIMING: [*_FOLLOW, Rule(P.COLLECTING, any_of={E.STOP, E.NO_STORE, E.OVERDUE}, do=[A.HALT, A.COLLECT_STACKS])],
    P.COLLECTING: [Rule(P.WRITING, any_of=_TASK_OVER, do=[A.PRINT, A.WRITE_REPORT])],
    P.WRITING: [
        Rule(P.SAVING, {E.RESCUES}, any_of=_TASK_OVER, do=[A.POST_WRITTEN, A.SAVE_CHECKPOINT]),
        Rule(P.AWAITING_RESCUE, any_of=_TASK_OVER, do=[A.POST_WRITTEN]),
    ],
    P.AWAITING_RESCUE: [
        Rule(P.CONCLUDING, none_of={E.RESCUE_PLANNED}, do=[A.FINISH_REPORT]),
        Rule(P.CONCLUDING, any_of={E.RESCUED, E.RESCUER_LOST, E.END, E.OVERDUE}, do=[A.FINISH_REPORT]),
    ],
    P.CONCLUDING: [Rule(P.INFORMING, any_of=_TASK_OVER, do=[A.POST_END, *_PRINT_ALL])],
    # The rescuer
    P.SAVING: [
        Rule(P.CONCLUDING, {E.REPORTS}, any_of=_SAVE_OVER, do=[A.POST_RESCUED, A.FINISH_REPORT]),
        Rule(P.FOLLOWING, any_of=_SAVE_OVER, do=[A.POST_RESCUED]),
    ],
    # The other ranks. A node leader stands in for a reporter that is lost, or that never gets to the end.
    P.HALTED: [
        Rule(P.FOLLOWING, none_of={E.RESCUES}),
        Rule(P.SAVING, any_of={E.WRITTEN, E.REPORTER_LOST, E.OVERDUE}, do=[A.SAVE_CHECKPOINT]),
    ],
    P.FOLLOWING: [
        Rule(P.AWAITING_NODE, any_of={E.END, E.OVERDUE}),
        Rule(P.AWAITING_RESCUE, {E.LEADS_NODE, E.REPORTER_LOST}, do=[A.POST_WRITTEN]),
    ],
    P.AWAITING_NODE: [
        Rule(P.RELEASED, {E.OVER}),
        Rule(P.CONCLUDING, {E.LEADS_NODE}, none_of={E.END}, do=[A.FINISH_REPORT]),
        Rule(P.INFORMING, {E.LEADS_NODE}, none_of={E.REPORTER_HERE}, do=_PRINT_ALL),
        Rule(P.INFORMING, {E.OVERDUE}, do=_PRINT_ALL),
    ],
    # Letting go
    P.INFORMING: [Rule(P.RELEASED, any_of={E.ALL_INFORMED, E.NO_STORE, E.OVERDUE}, do=[A.KILL_SILENT, A.POST_OVER])],
    P.RELEASED: [Rule(P.CLOSED, {E.RETURNED}), Rule(P.GONE, {E.OVERDUE}, do=[A.EXIT])],
    # After the guarded call. A launcher may take the status of the whole job from a rank that ended well.
    P.CLOSED: [Rule(P.LEAVING, {E.EXITING})],
    P.LEAVING: [Rule(P.STAYING, {E.STOP}), Rule(P.GONE, any_of=_NO_NEED_TO_STAY)],
    P.STAYING: [
        Rule(P.GONE, {E.ENDED_WELL}, any_of=_NO_NEED_TO_STAY, do=[A.EXIT]),
        Rule(P.GONE, any_of=_NO_NEED_TO_STAY, do=[A.ARM_TIMER]),
    ],
    P.GONE: [],
}
