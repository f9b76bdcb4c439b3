"""Stopping a job that has not started, with the monitor's state machine and the rendezvous for its notices.

The ranks of a node have not met yet, so each counts as a node leader, and ``first_on_node`` has picked the one that
prints. There is no rescue, so the verdict is final as soon as it is claimed. What remains of a stop is this:

1. A process with a fault offers it as the round's verdict, and takes whichever verdict came first.
2. Each process reports the verdict and acknowledges it. Rank 0 passes it on to latecomers.
3. Once all have acknowledged, rank 0 says that the round is over. Until then nobody leaves: a launcher kills every
   rank as soon as one exits, and the store goes with rank 0.

A process whose client is not connected stops alone, at once.
"""

import contextlib
import dataclasses
import math
import os
from collections.abc import Callable, Iterator

from lightning_ddp_guard._deadlines import TIMING, now, polling
from lightning_ddp_guard._errors import log
from lightning_ddp_guard.monitor.shutdown.executor import Executor
from lightning_ddp_guard.monitor.shutdown.vocabulary import Action, StopEvent, StopPhase
from lightning_ddp_guard.preflight.publisher import Publisher
from lightning_ddp_guard.preflight.records import RollCallTopic
from lightning_ddp_guard.preflight.rollcall.coordinator import Coordinator
from lightning_ddp_guard.records import Incident
from lightning_ddp_guard.reporting.folder import new_run_name
from lightning_ddp_guard.reporting.publishing import stamp
from lightning_ddp_guard.reporting.terminal import flush, say
from lightning_ddp_guard.store.client import StoreError
from lightning_ddp_guard.store.rendezvous import Rendezvous


@dataclasses.dataclass
class StartupShutdown:
    """One process's part in one stop. The thread that calls ``run`` must have the rendezvous to itself."""

    rendezvous: Rendezvous
    coordinator: Coordinator | None  # on rank 0
    publisher: Publisher
    incident: Incident  # one that has a run is some process's verdict already, and has been announced there
    patience: float  # for the others to acknowledge, and for the store to answer
    for_node: bool  # this process prints and writes for its node
    may_announce: bool  # it may give a verdict of its own to the job's outlets

    def __post_init__(self) -> None:
        self._events = {StopEvent.FAULT, StopEvent.LEADS_NODE, StopEvent.END}
        self._is_new = not self.incident.run
        self._reporting_took: float | None = None  # left off the machine's clock, so a slow disk costs no patience
        if self._is_new:
            self.incident = stamp(self.incident, new_run_name())
        elif self.coordinator is None:
            self._events.add(StopEvent.STOP)

    def run(self, returned: Callable[[], bool]) -> Incident:
        """Return the job's verdict. If the main thread has not ``returned`` soon after the stop, end the process."""
        actions = {
            Action.CLAIM: self._claim,
            Action.PRINT: self._report,
            Action.PRINT_ENDING: self._acknowledge,
            Action.POST_OVER: self._leave_store,
            Action.EXIT: _exit,
        }
        timing = dataclasses.replace(TIMING, echo=self.patience, exit=TIMING.init_echo)
        executor = Executor(self._look, actions, timing)
        for _ in polling(math.inf):
            if returned():
                self._events.add(StopEvent.RETURNED)
            executor.advance(now() - (self._reporting_took or 0))
            if executor.phase is StopPhase.CLOSED:
                break
        return self.incident

    def _look(self) -> dict[StopEvent, bool]:
        if StopEvent.STOP in self._events and not self._events & {StopEvent.NO_STORE, StopEvent.ALL_INFORMED}:
            with self._using_store():
                if self._all_informed():
                    self._events.add(StopEvent.ALL_INFORMED)
        return dict.fromkeys(self._events, True)

    def _all_informed(self) -> bool:
        if self.coordinator:
            return self.coordinator.order_stop() <= self.rendezvous.count(RollCallTopic.PRINTED)
        return self.rendezvous.get(RollCallTopic.STARTED, bool) is False

    def _claim(self) -> None:
        own = self.incident
        with self._using_store():
            self.rendezvous.put_first(RollCallTopic.VERDICT, own)
            self.incident = self.rendezvous.get(RollCallTopic.VERDICT, Incident) or own
            self._events.add(StopEvent.STOP)
            if self.incident.run == own.run:
                self._events.add(StopEvent.REPORTS)

    def _report(self) -> None:
        if self._reporting_took is None:
            self._reporting_took, start = 0, now()
            # With no store to pick one process for the job, one on each node speaks for it.
            speaks = StopEvent.REPORTS in self._events or (self.for_node and StopEvent.STOP not in self._events)
            for_job = speaks and self._is_new and self.may_announce
            self.incident = self.publisher.report(self.incident, for_node=self.for_node, for_job=for_job)
            self._reporting_took = now() - start

    def _acknowledge(self) -> None:
        """It comes after the outlets, since from here on the job may be killed at any moment."""
        with self._using_store():
            self.rendezvous.post(RollCallTopic.PRINTED, self.rendezvous.token)

    def _leave_store(self) -> None:
        """Rank 0 goes last: torch logs a C++ stack for each call that a closing store cuts short."""
        self._events.add(StopEvent.NO_STORE)
        with self.rendezvous.client.briefly(TIMING.hang_up):
            self.rendezvous.post(RollCallTopic.GONE, self.rendezvous.token)
            if self.coordinator:
                self.rendezvous.put(RollCallTopic.STARTED, False)
                while self.rendezvous.count(RollCallTopic.GONE) < self.rendezvous.count(RollCallTopic.PRINTED):
                    self.rendezvous.client.pause()

    @contextlib.contextmanager
    def _using_store(self) -> Iterator[None]:
        """A store that fails once is not asked again."""
        try:
            with self.rendezvous.client.deadline(self.patience):
                yield
        except StoreError:
            log.debug("Stopping without the store", exc_info=True)
            self.rendezvous.client.disconnect()
            self._events.add(StopEvent.NO_STORE)


def _exit() -> None:
    flush()
    say("ddp-guard: ending this process, which is stuck in init_process_group and cannot raise GuardError.")
    os._exit(1)
