"""All of a node's store traffic but the gate's, on a thread of its own: the store may freeze, the watchdog may not.

Each node leader keeps a brief report of its ranks in the store, and polls the board. One that finds something late
announces a *survey* there; the others answer with their ranks' states, and only the asker reads them. So the traffic is
linear in nodes, and a healthy job has almost none.
"""

import queue
import time
import zlib

from msgspec.structs import replace

from lightning_ddp_guard._deadlines import TIMING, Task
from lightning_ddp_guard._errors import log
from lightning_ddp_guard.monitor.collectives.relay import Relay
from lightning_ddp_guard.monitor.node import Liveness, Node, NodeReport, Sighting, Topic, reports
from lightning_ddp_guard.monitor.watchdog.board import Board, change_board, pin, read_board
from lightning_ddp_guard.monitor.watchdog.states import States
from lightning_ddp_guard.monitor.watchdog.survey import Surveyor
from lightning_ddp_guard.records import Stage, encode
from lightning_ddp_guard.store.client import StoreClient
from lightning_ddp_guard.store.connections import Connections


class Exchange:
    """The public methods and attributes are for other threads, and never block. The rest runs on its own thread.

    It wakes the watchdog when a notice or the result of a survey has arrived.
    """

    def __init__(self, node: Node, store: Connections, liveness: Liveness, states: States, relay: Relay | None) -> None:
        self.store = store
        self.notices: dict[str, str] = {}  # as the board last had them
        self.surveys: queue.SimpleQueue[tuple[list[Sighting], bool]] = queue.SimpleQueue()  # and whether in full
        self.surveyed_at = -TIMING.survey_abandoned  # when any node last asked
        self.server_gone = False
        self._node, self._liveness, self._states, self._relay = node, liveness, states, relay
        self._surveyor = Surveyor(node.count, liveness)
        self._period = max(TIMING.store_poll, node.count / 1000)
        self._outbox: queue.SimpleQueue[tuple[str, str, bool]] = queue.SimpleQueue()
        self._survey_wanted = self._in_full = self._stopping = False
        self._survey = 0
        self._answered = node.count  # nodes heard in this node's last survey
        self._informed = 0  # nodes that have read the end of an incident
        self._heard_at = liveness.now
        self._briefed_at = 0.0
        self._briefed_places: list[object] = []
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
        """Have every node surveyed. The result arrives in ``surveys``, unless another node is asking already."""
        self._in_full = in_full
        if not self._survey_wanted:
            self._survey_wanted = True
            self.wake()

    def post(self, topic: str, notice: object, overwrite: bool = False) -> None:
        """Put a notice on the board. Unless ``overwrite``, the first on its topic stays."""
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
            pin(client, *self._outbox.get())
        board, now = self._read_board(client), self._liveness.now
        if board.survey != self._survey:
            self._survey, self.surveyed_at, self._survey_wanted = board.survey, now, False
            if board.is_asking:
                self._answer(client, board.in_full)
                client.add(f"answers/{self._survey}", 1)
        if Topic.END in self.notices:
            self._informed = client.add("informed", 0 if self._informed else 1)
        elif self._survey_wanted and (not board.is_asking or now - self.surveyed_at > TIMING.survey_abandoned):
            self._conduct_survey(client)
        elif self._briefing_is_due():
            self._publish(client, NodeReport(self.store.keepalive.address, self._states.at_a_glance(calls=2)))

    def _read_board(self, client: StoreClient) -> Board:
        board = read_board(client)
        if board.notices != self.notices:
            self.notices = board.notices
            self._node.watchdog_wakeup.wake()
        return board

    def _places(self) -> list[object]:
        return [rank.memory.place()._replace(hook="") for rank in self._node.ranks]

    def _briefing_is_due(self) -> bool:
        """A node that falls silent is judged by what it published last, so that must have the present limits."""
        liveness = self._liveness
        if liveness.now - self.surveyed_at <= 2 * TIMING.survey:  # the asker may not have read the answer yet
            return False
        # A glimpse of a fetch would leave the loader's limit on whatever the rank does next.
        if any(each.memory.place().stage == Stage.DATA and liveness.stalled_for(each) < 1 for each in self._node.ranks):
            return False
        period = TIMING.briefing * max(10 if liveness.is_idle() else 1, self._node.count / 16)
        return liveness.now - self._briefed_at > period or self._places() != self._briefed_places

    def _answer(self, client: StoreClient, in_full: bool) -> None:
        keepalive = self.store.keepalive
        sightings = self._states.in_full() if in_full else self._states.at_a_glance()
        self._publish(client, NodeReport(keepalive.address, sightings, self._survey, keepalive.closed_connections()))

    def _publish(self, client: StoreClient, report: NodeReport) -> None:
        self._briefed_at, self._briefed_places = self._liveness.now, self._places()
        reports.publish(client, self._node.index, report)

    def _conduct_survey(self, client: StoreClient) -> None:
        survey, in_full = self._survey + 1, self._in_full

        def announce(board: Board) -> Board | None:
            if board.survey >= survey:
                return None
            return replace(board, survey=survey, is_asking=True, in_full=in_full, asker=self._node.index)

        def go_on() -> bool:
            self._heard_at = self._liveness.now
            return not self._stopping

        if not change_board(client, announce):
            return
        self._survey, self.surveyed_at, self._survey_wanted = survey, self._liveness.now, False
        try:
            self._answered = 1 + self._surveyor.await_answers(client, survey, TIMING.survey + self._period, go_on)
            self._answer(client, in_full)
            sightings = self._surveyor.collect(client, survey, self.surveyed_at)
        finally:
            for old in (survey - 1, survey):
                client.delete(f"answers/{old}")
            change_board(client, lambda board: replace(board, is_asking=False) if board.survey == survey else None)
        self._read_board(client)  # first, since it may hold another node's verdict by now
        self.surveys.put((sightings, in_full))
        self._node.watchdog_wakeup.wake()
