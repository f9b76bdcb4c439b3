"""Runs the shutdown machine: it gathers the events, takes the steps and carries out their actions."""

from collections.abc import Callable, Mapping

from lightning_ddp_guard._deadlines import Task, Timing
from lightning_ddp_guard._errors import log, tolerating
from lightning_ddp_guard.monitor.shutdown.machine import State, step
from lightning_ddp_guard.monitor.shutdown.vocabulary import SLOW_ACTIONS, Action, StopEvent, StopPhase

Events = Callable[[], Mapping[StopEvent, object]]
Actions = Mapping[Action, Callable[[], object]]


class Executor:
    """Drives one rank's shutdown machine.

    One thread calls ``advance``. Any thread may read ``phase``, which changes once a move's actions have begun.

    ``events`` says of each event whether it holds now, and ``actions`` how each action is done; one that it lacks
    needs no doing. An action that fails or blocks holds nothing up: the stop goes on without it.
    """

    def __init__(self, events: Events, actions: Actions, timing: Timing, phase: StopPhase = StopPhase.WATCHING) -> None:
        self._events, self._actions, self._timing = events, actions, timing
        self._state = State(phase)
        self._task: Task[None] | None = None

    @property
    def phase(self) -> StopPhase:
        return self._state.phase

    def advance(self, now: float) -> None:
        """Take steps until the rank has to wait."""
        while True:
            events = {event for event, holds in self._events().items() if holds}
            if self._task is None or self._task.finished():
                events.add(StopEvent.TASK_DONE)
            state, actions = step(self._state, events, now, self._timing)
            if state == self._state:
                return
            log.debug("Shutdown: %s to %s", self._state.phase.name, state.phase.name)
            for action in actions:
                self._begin(action)
            self._state = state

    def close(self) -> None:
        """Let go of the events and actions, which refer back to the executor's owner. ``phase`` stays."""
        self._events, self._actions = dict, {}

    def _begin(self, action: Action) -> None:
        if action in self._actions and action in SLOW_ACTIONS:
            self._task = Task(lambda: self._perform(action), "shutdown", or_inline=True)
        elif action in self._actions:
            self._perform(action)

    def _perform(self, action: Action) -> None:
        with tolerating(Exception, when=f"performing {action.name}"):
            self._actions[action]()
