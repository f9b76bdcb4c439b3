"""The watchdog's loop. Each tick beats, looks for faults on a node leader, and steps the shutdown machine."""

import math
import os
import signal
import traceback

from lightning_ddp_guard._deadlines import TIMING, Task, within
from lightning_ddp_guard._errors import log, tolerating
from lightning_ddp_guard.monitor.collectives.recorder import Recorder
from lightning_ddp_guard.monitor.collectives.relay import Relay
from lightning_ddp_guard.monitor.config import Config
from lightning_ddp_guard.monitor.node import CallState, Liveness, Node, NodeReport, fence, reports
from lightning_ddp_guard.monitor.node.sigterm import SigtermTrap
from lightning_ddp_guard.monitor.shutdown.running import Shutdown
from lightning_ddp_guard.monitor.shutdown.vocabulary import StopEvent, StopPhase
from lightning_ddp_guard.monitor.watchdog import fault_detector, heartbeat, mailbox, snapshots, states
from lightning_ddp_guard.monitor.watchdog.exchange import Exchange
from lightning_ddp_guard.records import Incident
from lightning_ddp_guard.reporting import events
from lightning_ddp_guard.reporting.terminal import say

_DETECTING = (StopPhase.WATCHING, StopPhase.DOUBTING, StopPhase.LINGERING)


def stand_down(node: Node, failure: str, detail: str = "") -> None:
    """This rank's guard cannot work. Open every gate, and have the watchdogs of all ranks end."""
    is_news = not node.has_stood_down()
    node.me.memory.watchdog.stood_down = True
    node.wake_gates()
    if not is_news:
        return
    say(f"ddp-guard: warning: {failure}, and the job goes on unguarded.{detail}")
    if (store := node.store) is not None:
        with tolerating(OSError, ValueError, when="telling the other nodes that the guard has stood down"):
            within(TIMING.store_lost, lambda: mailbox.post_notice(store.shared(), mailbox.STOOD_DOWN, "true"))


class Watchdog:
    """One rank's watchdog thread, with the relay and the exchange that it starts.

    The main thread calls ``start``, ``tell``, ``await_end`` and ``stop``. Any thread may use the rest.
    """

    def __init__(self, node: Node, recorder: Recorder, config: Config, trap: SigtermTrap) -> None:
        # An incident has been dealt with, or the thread has ended. No Event: a signal handler may wait for it too.
        self.done = False
        self.proposal: Incident | None = None  # an incident that the main thread wants declared
        self._node, self._recorder, self._trap = node, recorder, trap
        self._liveness = liveness = Liveness(node)
        self._states = states.States(node, liveness, config)
        self._heartbeat = heartbeat.Heartbeat(node, liveness, recorder, config.callsites)
        run_folder = os.path.join(config.report_dir, node.run)
        self._detector = fault_detector.FaultDetector(node, liveness, self._states, config.settings, run_folder)
        self._snapshots = snapshots.Snapshots(node, liveness, self._states, config.report_dir)
        self.shutdown = Shutdown(node, liveness, config, self._leaders_exchange)
        self._has_spread_preemption = False
        self._relay: Relay | None = None
        self._exchange: Exchange | None = None
        self._task: Task[None] | None = None

    def start(self) -> None:
        """Set the trap and start the threads. If it raises, the watchdog has ended."""
        node = self._node
        node.me.memory.main.watched = True
        try:
            if node.peers:
                self._trap.set()
            if node.store is not None and node.me is node.ranks[0]:
                self._relay = Relay(node, node.store, self._recorder.names)
                self._leaders_exchange()
            self._task = Task(self._run, "watchdog")
        except Exception:
            self._finish()
            raise

    def tell(self, *events: StopEvent) -> None:
        """Pass on what has happened to the main thread. It is safe in a signal handler."""
        self.shutdown.told = self.shutdown.told.union(events)
        self.wake()

    def wake(self) -> None:
        self._node.watchdog_wakeup.wake()

    def announce(self) -> None:
        """The stage has changed: let the other nodes know soon."""
        if self._exchange is not None:
            self._exchange.wake()

    def await_end(self) -> None:
        """The guarded call is over: wait until the rank has lingered, and any incident has been dealt with."""
        self.tell(StopEvent.RETURNED)
        has_ended = False
        while self._task is not None and not has_ended:
            # DataLoader's handler raises when a worker dies, and torchrun signals a rank's workers with it.
            with tolerating(Exception, when="waiting for the watchdog, from a signal handler"):
                has_ended = self._task.finished(wait=math.inf)

    def stop(self) -> None:
        """End the other threads, and leave behind what a closed call should."""
        main = self._node.me.memory.main
        helpers = [helper for helper in (self._relay, self._exchange) if helper is not None]
        for helper in helpers:
            helper.stop()
        for helper in helpers:
            helper.task.finished(wait=TIMING.tidy)
        main.watched = False
        if self.shutdown.incident is None and main.state == CallState.CLOSED:
            self._detector.warning.check_cleared(None, finished=True)
        events.flush(TIMING.tidy)
        self._snapshots.close(keep=main.state == CallState.INTERRUPTED)
        fence()  # of two ranks that leave together, at least one must see that it is the last
        if self._node.store is not None and not any(rank.has_watchdog for rank in self._node.ranks):
            with tolerating(Exception, when="publishing how the node's ranks ended"):
                within(TIMING.tidy, self._publish_last_report)

    def _publish_last_report(self) -> None:
        """The last rank of a node to leave tells the others how its ranks ended: nobody will answer for them now."""
        store = self._node.store
        if store is not None and not store.keepalive.server_is_gone():
            self._liveness.look()
            report = NodeReport(store.keepalive.address, self._states.in_full())
            reports.publish(store.shared(), self._node.index, report)

    def _run(self) -> None:
        fields = self._node.me.memory.watchdog
        fields.blocked = fields.debugged = fields.terminated = fields.no_store = False
        try:
            while self.shutdown.phase is not StopPhase.CLOSED and not self._follows_stand_down():
                self._node.watchdog_wakeup.wait(self._period())
                self._tick()
        except Exception:
            log.debug("The watchdog failed", exc_info=True)
            stand_down(self._node, f"rank {self._node.me.rank} has lost its watchdog", f"\n{traceback.format_exc()}")
        finally:
            self._finish()

    def _finish(self) -> None:
        self.shutdown.close()
        self.done = True
        self._trap.remove()
        if self._trap.has_fired() and not self._node.is_halted():
            self._pass_on_sigterm()

    def _pass_on_sigterm(self) -> None:
        """No fault came before it, so it does what it would have done without the guard."""
        fields = self._node.me.memory.watchdog
        if not fields.terminated:  # the process lives on if a handler has been installed meanwhile
            fields.terminated = True
            self._trap.remove()
            os.kill(os.getpid(), signal.SIGTERM)

    def _follows_stand_down(self) -> bool:
        """A stop that is under way is seen through."""
        if self._exchange is not None and mailbox.STOOD_DOWN in self._exchange.notices:
            self._node.me.memory.watchdog.stood_down = True
            self._node.wake_gates()
        return self._node.has_stood_down() and self.shutdown.phase in (*_DETECTING, StopPhase.STANDING_ASIDE)

    def _period(self) -> float:
        if self.shutdown.phase not in (StopPhase.WATCHING, StopPhase.STANDING_ASIDE):
            return TIMING.tick / 2
        if self._liveness.is_idle():
            return TIMING.idle_tick
        return TIMING.tick if self._liveness.leads() else TIMING.follower_tick

    def _tick(self) -> None:
        shutdown = self.shutdown
        self._heartbeat.beat()
        self._spread_preemption()
        shutdown.is_signalled = self._trap.has_fired()
        shutdown.advance(self._all_have_ended())
        if shutdown.is_signalled and shutdown.phase is StopPhase.STANDING_ASIDE:
            self._pass_on_sigterm()
        if shutdown.phase in _DETECTING:
            self._detector.warning.check_cleared(self._exchange)
        if shutdown.phase in _DETECTING and self._liveness.leads():
            shutdown.verdict = self.proposal or self._detector.consider(self._leaders_exchange())
            if shutdown.verdict is None:
                self._snapshots.refresh()
            else:
                shutdown.advance()
        if shutdown.phase is StopPhase.RELEASED:
            self.done = True

    def _spread_preemption(self) -> None:
        """A launcher need not signal every node, so the leaders pass the news on through the mailbox."""
        node, exchange = self._node, self._exchange
        if exchange is None or self._has_spread_preemption:
            return
        if exchange.notices.get(mailbox.PREEMPTED) == str(node.generation):
            node.me.memory.watchdog.preempted, self._has_spread_preemption = node.generation, True
        elif node.is_preempted():
            exchange.post(mailbox.PREEMPTED, node.generation, overwrite=True)
            self._has_spread_preemption = True

    def _all_have_ended(self) -> bool:
        """Whether no verdict is to come. After a backend error one always is, on whoever went first."""
        node = self._node
        if node.count > 1:
            return self._detector.all_ended
        if node.peers and StopEvent.BACKEND_ERROR in self.shutdown.told:
            return False
        for rank in node.ranks:
            main = rank.memory.main
            if main.generation < node.generation or (main.generation, main.state) == (node.generation, CallState.OPEN):
                return False
        return True

    def _leaders_exchange(self) -> Exchange | None:
        """The way to the other nodes, if there are any and this rank leads its own."""
        node = self._node
        if node.store is None or not self._liveness.leads():
            return None
        if self._exchange is None:
            self._exchange = Exchange(node, node.store, self._liveness, self._states, self._relay)
        return self._exchange
