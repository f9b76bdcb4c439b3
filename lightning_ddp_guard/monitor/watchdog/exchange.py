"""All of a node's store traffic but the gate's, on a thread of its own: the store may freeze, the watchdog may not.

Each node leader keeps a summary of its ranks in the store, and reads the mailbox. One that finds something late
announces a *poll* there; the others answer with their ranks' states, and only the asker reads them. So the traffic is
linear in nodes, and a healthy job has almost none.
"""

import queue
import time
import zlib

from msgspec.structs import replace

from lightning_ddp_guard._deadlines import TIMING, Task
from lightning_ddp_guard._errors import log
from lightning_ddp_guard.monitor.collectives.relay import Relay
from lightning_ddp_guard.monitor.node import Liveness, Node, NodeReport, RankObservation, Topic, reports
from lightning_ddp_guard.monitor.watchdog import mailbox
from lightning_ddp_guard.monitor.watchdog.states import States
from lightning_ddp_guard.records import Stage, encode
from lightning_ddp_guard.store.client import StoreClient
from lightning_ddp_guard.store.connections import Connections


class Exchange:
    """A node leader's link to the other nodes, through the store.

    The public methods and attributes are for other threads, and never block. The rest runs on its own thread.

    It wakes the watchdog when a notice or the result of a poll has arrived.
    """

    def __init__(self, node: Node, store: Connections, liveness: Liveness, states: States, relay: Relay | None) -> None:
        self.store = store
        self.notices: dict[str, str] = {}  # as the mailbox last had them
        # Each result, and whether it is in full.
        self.poll_results: queue.SimpleQueue[tuple[list[RankObservation], bool]] = queue.SimpleQueue()
        self.polled_at = -TIMING.state_poll_abandoned  # when any node last asked
        self.server_gone = False
        self._node, self._liveness, self._states, self._relay = node, liveness, states, relay
        self._poller = mailbox.StatePoller(node.count, liveness)
        self._period = max(TIMING.store_poll, node.count / 1000)
        self._outbox: queue.SimpleQueue[tuple[str, str, bool]] = queue.SimpleQueue()
        self._poll_wanted = self._in_full = self._stopping = False
        self._poll = 0
        self._answered = node.count  # nodes heard in this node's last poll
        self._informed = 0  # nodes that have read the end of an incident
        self._heard_at = liveness.now
        self._published_at = 0.0
        self._published_places: list[object] = []
        self.task = Task(self._run, "exchange")

    @property
    def silent_for(self) -> float:
        """Seconds since the store last answered."""
        return self._liveness.now - self._heard_at

    @property
    def lost(self) -> bool:
        return self.server_gone or self.silent_for > TIMING.store_lost

    @property
    def all_informed(self) -> bool:
        return self._informed >= self._answered

    def ask(self, in_full: bool) -> None:
        """Have every node polled. The result arrives in ``poll_results``, unless another node is asking already."""
        self._in_full = in_full
        if not self._poll_wanted:
            self._poll_wanted = True
            self.wake()

    def post(self, topic: str, notice: object, overwrite: bool = False) -> None:
        """Put a notice in the mailbox. Unless ``overwrite``, the first on its topic stays."""
        self._outbox.put((topic, encode(notice), overwrite))
        self.wake()

    def wake(self) -> None:
        self._node.exchange_wakeup.wake()

    def stop(self) -> None:
        self._stopping = True
        self.wake()

    def _run(self) -> None:
        while not self._stopping:
            self._node.exchange_wakeup.wait(TIMING.store_idle_poll if self._liveness.is_idle() else self._period)
            if self._stopping:
                break
            if self._liveness.leads():
                self._try_exchange()
            else:
                self._heard_at = self._liveness.now
            if not self._stopping:
                time.sleep(0.005)  # however often it is woken
        if not self._outbox.empty() or (self._relay and self._relay.is_abandoned()):
            self._try_exchange()

    def _try_exchange(self) -> None:
        try:
            self.server_gone = self.store.keepalive.server_is_gone()
            if not self.server_gone:
                self._exchange(self.store.client("exchange"))
                self._heard_at = self._liveness.now
        except (OSError, ValueError, zlib.error):
            log.debug("An exchange with the store failed", exc_info=True)
            self.store.forget("exchange")
            if not self._stopping:
                self._node.exchange_wakeup.wait(TIMING.store_idle_poll)

    def _exchange(self, client: StoreClient) -> None:
        if self._relay:
            self._relay.free(client)
        while self._node.spent_keys:
            client.delete(self._node.spent_keys.pop())
        while not self._outbox.empty():
            mailbox.post_notice(client, *self._outbox.get())
        posted, now = self._read_mailbox(client), self._liveness.now
        if posted.poll != self._poll:
            self._poll, self.polled_at, self._poll_wanted = posted.poll, now, False
            if posted.is_asking:
                self._answer(client, posted.in_full)
                client.add(f"answers/{self._poll}", 1)
        if Topic.END in self.notices:
            self._informed = client.add("informed", 0 if self._informed else 1)
        elif self._poll_wanted and (not posted.is_asking or now - self.polled_at > TIMING.state_poll_abandoned):
            self._poll_states(client)
        elif self._summary_is_due():
            self._publish(client, NodeReport(self.store.keepalive.address, self._states.at_a_glance(calls=2)))

    def _read_mailbox(self, client: StoreClient) -> mailbox.StoreMailbox:
        posted = mailbox.read(client)
        if posted.notices != self.notices:
            self.notices = posted.notices
            self._node.watchdog_wakeup.wake()
        return posted

    def _places(self) -> list[object]:
        return [rank.memory.place()._replace(hook="") for rank in self._node.ranks]

    def _summary_is_due(self) -> bool:
        """A node that falls silent is judged by what it published last, so that must have the present limits."""
        liveness = self._liveness
        if liveness.now - self.polled_at <= 2 * TIMING.state_poll:  # the asker may not have read the answer yet
            return False
        # A glimpse of a fetch would leave the loader's limit on whatever the rank does next.
        if any(each.memory.place().stage == Stage.DATA and liveness.stalled_for(each) < 1 for each in self._node.ranks):
            return False
        period = TIMING.node_summary * max(10 if liveness.is_idle() else 1, self._node.count / 16)
        return liveness.now - self._published_at > period or self._places() != self._published_places

    def _answer(self, client: StoreClient, in_full: bool) -> None:
        keepalive = self.store.keepalive
        observations = self._states.in_full() if in_full else self._states.at_a_glance()
        self._publish(client, NodeReport(keepalive.address, observations, self._poll, keepalive.closed_connections()))

    def _publish(self, client: StoreClient, report: NodeReport) -> None:
        self._published_at, self._published_places = self._liveness.now, self._places()
        reports.publish(client, self._node.index, report)

    def _poll_states(self, client: StoreClient) -> None:
        poll, in_full = self._poll + 1, self._in_full

        def announce(posted: mailbox.StoreMailbox) -> mailbox.StoreMailbox | None:
            if posted.poll >= poll:
                return None
            return replace(posted, poll=poll, is_asking=True, in_full=in_full, asker=self._node.index)

        def go_on() -> bool:
            self._heard_at = self._liveness.now
            return not self._stopping

        if not mailbox.change(client, announce):
            return
        self._poll, self.polled_at, self._poll_wanted = poll, self._liveness.now, False
        try:
            self._answered = 1 + self._poller.await_answers(client, poll, TIMING.state_poll + self._period, go_on)
            self._answer(client, in_full)
            observations = self._poller.collect(client, poll, self.polled_at)
        finally:
            for old in (poll - 1, poll):
                client.delete(f"answers/{old}")
            mailbox.change(client, lambda posted: replace(posted, is_asking=False) if posted.poll == poll else None)
        self._read_mailbox(client)  # first, since it may hold another node's verdict by now
        self.poll_results.put((observations, in_full))
        self._node.watchdog_wakeup.wake()
