"""All of a node's store traffic but the gate's, on a thread of its own: the store may freeze, the watchdog may not.

Each node keeps its ranks' positions under ``state/<node>``, and polls one key, the board. A node that finds something
late asks there for a survey; the others answer with their full states, and only the asker reads them. So the traffic
is linear in nodes, and a healthy job has almost none. Verdicts go out on the board too.
"""

import dataclasses
import json
import queue
import threading
import time
import zlib
from collections.abc import Sequence
from typing import Any

from torch.distributed import Store

from lightning_ddp_guard.monitor.answers import Answer, Sighting, publish, unpack
from lightning_ddp_guard.monitor.observer import Observer
from lightning_ddp_guard.monitor.relay import Relay
from lightning_ddp_guard.monitor.team import Team
from lightning_ddp_guard.monitor.wire import Wire
from lightning_ddp_guard.records.codec import encode
from lightning_ddp_guard.records.names import Status
from lightning_ddp_guard.records.state import RankState

_ANSWER_S = 1.5
_LOST_S = 4.0
_ABANDONED_S = 6.0
_BRIEF_S = 2.0
_IDLE_PERIOD_S = 1.0


class Link:
    def __init__(self, team: Team, wire: Wire, observer: Observer, relay: Relay | None) -> None:
        self.notes: dict[str, Any] = {}  # what the board has said so far, by topic
        self.surveys: queue.SimpleQueue[tuple[list[Sighting], bool]] = queue.SimpleQueue()
        self.surveyed_at = -_ABANDONED_S  # when any node last asked
        self.answered = team.nodes  # nodes heard in this node's last survey
        self.seen_end = 0  # nodes that have read the end of an incident
        self._team, self._wire, self._observer, self._relay = team, wire, observer, relay
        self._clock = observer.clock
        self._period = max(0.2, team.nodes / 1000)
        self._outbox: queue.SimpleQueue[tuple[str, Any]] = queue.SimpleQueue()
        self._wanted = self._in_full = self._stopping = self._server_gone = self._told_end = False
        self._heard_at = self._clock.now
        self._survey = 0
        self._briefed: tuple[float, object] = (0.0, None)
        self._raw = b""
        self._roster: list[tuple[str, list[int]]] = []
        self._silences: dict[int, tuple[float, float]] = {}
        self._wake = threading.Event()
        self._thread = threading.Thread(target=self._run, name="ddp-guard-link", daemon=True)
        self._thread.start()

    @property
    def lost(self) -> bool:
        return self._server_gone or self._clock.now - self._heard_at > _LOST_S

    @property
    def rank_zero_is_dead(self) -> bool:
        return self._server_gone and self._wire.rank_zero_hosts

    @property
    def rank_zero_hosts(self) -> bool:
        return self._wire.rank_zero_hosts

    @property
    def silent_for(self) -> float:
        return self._clock.now - self._heard_at

    @property
    def flushed(self) -> bool:
        return self._outbox.empty() or self.lost

    def ask(self, in_full: bool) -> None:
        """Have every node surveyed. The result arrives in ``surveys``, unless another node is asking already."""
        self._in_full = in_full
        if not self._wanted:
            self._wanted = True
            self._wake.set()

    def refresh(self) -> None:
        """Publish this node's positions now."""
        self._wake.set()

    def post(self, topic: str, note: Any) -> None:
        self._outbox.put((topic, note))
        self._wake.set()

    def stop(self) -> None:
        self._stopping = True
        self._wake.set()

    def join(self, seconds: float) -> None:
        self._thread.join(seconds)

    def _run(self) -> None:
        while True:
            self._wake.wait(max(self._period, _IDLE_PERIOD_S * self._observer.is_idle()))
            self._wake.clear()
            stopping = self._stopping
            if stopping and self._outbox.empty() and not (self._relay and self._relay.abandoned_key()):
                return
            if not stopping and self._observer.speaker() is not self._team.me:
                self._heard_at = self._clock.now
                continue
            try:
                self._server_gone = self._wire.server_is_gone()
                if not self._server_gone:
                    self._exchange(self._wire.client("link"))
                    self._heard_at = self._clock.now
            except (RuntimeError, OSError, ValueError, zlib.error):
                self._wire.reconnect("link")
                self._wake.wait(1.0)
            if stopping:
                return
            time.sleep(0 if self._stopping else 0.005)  # however often it is woken

    def _exchange(self, store: Store) -> None:
        if self._relay and (key := self._relay.abandoned_key()):
            store.compare_set(key, "", "abandoned")
        while self._team.spent_keys:
            store.delete_key(self._team.spent_keys.pop())
        while not self._outbox.empty():
            self._pin(store, *self._outbox.get())
        board = self._read_board(store)
        if board.get("survey", 0) != self._survey:
            self._survey, self.surveyed_at, self._wanted = board.get("survey", 0), self._clock.now, False
            if board.get("asking"):
                self._answer(store, board["in_full"])
                store.add(f"answers/{self._survey}", 1)
        if "end" in self.notes:
            self.seen_end, self._told_end = store.add("seen", int(not self._told_end)), True
        elif self._wanted and (not board.get("asking") or self._clock.now - self.surveyed_at > _ABANDONED_S):
            self._conduct_survey(store, board)
        elif (
            self._clock.now - self._briefed[0] > _BRIEF_S * max(1, self._team.nodes / 16, 10 * self._observer.is_idle())
            or self._places() != self._briefed[1]
        ):
            # A glimpse of a fetch would leave the loader's limit on whatever the rank does next.
            members, observer = self._team.members, self._observer
            if not any(each.journal.place()[3] == "data" and observer.stalled_for(each) < 1 for each in members):
                self._brief(store)

    def _read_board(self, store: Store) -> dict[str, Any]:
        self._raw = store.compare_set("board", "", "{}")  # a read that does not wait for the key
        board: dict[str, Any] = json.loads(self._raw)
        self.notes = board.get("notes", {})
        return board

    def _swap_board(self, store: Store, board: dict[str, Any]) -> bool:
        text = encode(board)
        return store.compare_set("board", self._raw.decode(), text) == text.encode()

    def _pin(self, store: Store, topic: str, note: Any) -> None:
        while True:
            board = self._read_board(store)
            if (topic == "stop" and topic in self.notes) or self._swap_board(
                store, {**board, "notes": {**self.notes, topic: note}}
            ):
                return

    def _places(self) -> object:
        return [member.journal.place()[:4] for member in self._team.members]

    def _brief(self, store: Store) -> None:
        """A node that falls silent is judged by what it published last."""
        if self._clock.now - self.surveyed_at > 2 * _ANSWER_S:  # or the asker may not have read the answer yet
            self._publish(store, Answer(self._wire.line, self._observer.glances(calls=2)))

    def _answer(self, store: Store, in_full: bool) -> None:
        sightings = self._observer.sightings() if in_full else self._observer.glances()
        self._publish(store, Answer(self._wire.line, sightings, self._survey, self._wire.dropped_lines()))

    def _publish(self, store: Store, answer: Answer) -> None:
        self._briefed = self._clock.now, self._places()
        publish(store, self._team.node, answer)

    def _conduct_survey(self, store: Store, board: dict[str, Any]) -> None:
        survey, in_full = board.get("survey", 0) + 1, self._in_full
        if not self._swap_board(store, {**board, "survey": survey, "asking": self._team.node + 1, "in_full": in_full}):
            return
        self._survey, self.surveyed_at, self._wanted = survey, self._clock.now, False
        try:
            answers, deadline = 0, self._clock.now + _ANSWER_S + self._period
            while self._clock.now < deadline and not self._stopping:
                time.sleep(0.02)
                before, answers = answers, store.add(f"answers/{survey}", 0)
                self._heard_at = self._clock.now
                if answers >= self._team.nodes - 1:
                    break
                if answers > before:  # they are still coming in
                    deadline = max(deadline, self._clock.now + _ANSWER_S / 2)
            self._answer(store, in_full)
            self.answered, sightings = answers + 1, self._collect(store, survey)
        finally:
            for old in (survey - 1, survey):
                store.delete_key(f"answers/{old}")
            while (board := self._read_board(store)).get("survey") == survey and not self._swap_board(
                store, {**board, "asking": 0}
            ):
                pass
        if not self._stopping:  # only now: the board, just read, may hold another node's verdict
            self.surveys.put((sightings, in_full))

    def _collect(self, store: Store, survey: int) -> list[Sighting]:
        self._roster = self._roster or json.loads(store.get("roster"))
        answers = [unpack(value) for value in store.multi_get([f"state/{node}" for node in range(self._team.nodes)])]
        sightings: list[Sighting] = []
        for node, answer in enumerate(answers):
            host, ranks = self._roster[node]
            seen = answer.sightings or [Sighting(0, False, 0, -1, RankState(r, host, status="left")) for r in ranks]
            if answer.survey != survey:
                seen = self._aged(node, answer.written, seen, gone=answer.line in answers[0].dropped)
            sightings += seen
        return sightings

    def _aged(self, node: int, written: float, sightings: Sequence[Sighting], gone: bool) -> list[Sighting]:
        """What a node that did not answer published last, as it must look now."""
        if self._silences.get(node, (None,))[0] != written:
            self._silences[node] = written, self.surveyed_at
        age = self._clock.now - self._silences[node][1]
        status: Status = "dead" if gone else "silent"
        aged = []
        for each in sightings:
            state = dataclasses.replace(
                each.state,
                status=status if each.is_open and each.state.status != "dead" else each.state.status,
                exited=gone or each.state.exited,
                at_gate=False,
                can_rescue=False,
                stalled_for=age,
                arrived_ago=each.state.arrived_ago + age,
            )
            aged.append(dataclasses.replace(each, state=state))
        return aged
