"""The mailbox, which is the one key in the store that every node reads, and the polls of states that it announces."""

import dataclasses
import time
from collections.abc import Callable

import msgspec

from lightning_ddp_guard._deadlines import TIMING
from lightning_ddp_guard.monitor.node import UNSET, Liveness, RankObservation, reports
from lightning_ddp_guard.records import RankState, Status, decode, encode
from lightning_ddp_guard.store.client import StoreClient

_KEY = "mailbox"
PREEMPTED = "preempted"  # the topic that has the generation in which some rank was pre-empted
STOOD_DOWN = "stood down"  # the topic by which a rank whose guard cannot work tells the other nodes


class StoreMailbox(msgspec.Struct, frozen=True):
    """The latest poll of the ranks' states, and the notices for all nodes."""

    poll: int = 0  # the number of the latest
    asker: int = 0  # its node, so that of two nodes that ask at once only one sees its own change
    is_asking: bool = False  # its asker is still collecting answers
    in_full: bool = False
    notices: dict[str, str] = {}  # as JSON, by topic


def read(client: StoreClient) -> StoreMailbox:
    return decode(StoreMailbox, client.compare_set(_KEY, "", "{}"))  # a read that does not wait for the key


def change(client: StoreClient, edit: Callable[[StoreMailbox], StoreMailbox | None]) -> bool:
    """Apply ``edit`` atomically, trying again if another node was quicker. Returns False once it gives None."""
    seen = client.compare_set(_KEY, "", "{}")
    while (changed := edit(decode(StoreMailbox, seen))) is not None:
        text = encode(changed).encode()
        if (seen := client.compare_set(_KEY, seen, text)) == text:
            return True
    return False


def post_notice(client: StoreClient, topic: str, text: str, overwrite: bool = False) -> None:
    """Put a notice in the mailbox. Unless ``overwrite``, the first on its topic stays."""

    def add(mailbox: StoreMailbox) -> StoreMailbox | None:
        if topic in mailbox.notices and not overwrite:
            return None
        return msgspec.structs.replace(mailbox, notices={**mailbox.notices, topic: text})

    change(client, add)


class StatePoller:
    """Collects the nodes' answers to a poll, and stands in for those that give none.

    Only the exchange's thread uses it.
    """

    def __init__(self, nodes: int, liveness: Liveness) -> None:
        self._nodes, self._liveness = nodes, liveness
        self._roster: list[tuple[str, list[int]]] = []  # each node's host and ranks
        self._silences: dict[int, tuple[float, float]] = {}  # by node: its last report's time, and when it first failed

    def await_answers(self, client: StoreClient, poll: int, patience: float, go_on: Callable[[], bool]) -> int:
        """Returns how many of the other nodes have answered. ``go_on`` is asked whenever the store has replied."""
        answers, deadline = 0, self._liveness.now + patience
        while go_on() and answers < self._nodes - 1 and self._liveness.now < deadline:
            time.sleep(0.02)
            before, answers = answers, client.add(f"answers/{poll}", 0)
            if answers > before:  # they are still coming in
                deadline = max(deadline, self._liveness.now + TIMING.state_poll / 2)
        return answers

    def collect(self, client: StoreClient, poll: int, asked_at: float) -> list[RankObservation]:
        """Every rank of the job. A node that has not answered is judged by what it published last."""
        if not self._roster:
            self._roster = decode(list[tuple[str, list[int]]], client.get("roster"))
        answers = reports.fetch(client, self._nodes)
        observations: list[RankObservation] = []
        for node, (answer, (host, ranks)) in enumerate(zip(answers, self._roster, strict=True)):
            unstarted = (
                RankObservation(0, False, 0, UNSET, RankState(rank, host, status=Status.LEFT)) for rank in ranks
            )
            seen = answer.observations or list(unstarted)
            if answer.poll != poll:
                if node not in self._silences or self._silences[node][0] != answer.written:
                    self._silences[node] = answer.written, asked_at
                age = self._liveness.now - self._silences[node][1]
                seen = [aged(each, age, gone=answer.keepalive in answers[0].closed_keepalives) for each in seen]
            observations += seen
        return observations


def aged(observation: RankObservation, age: float, gone: bool) -> RankObservation:
    """A rank as it must look after its node has been silent for ``age`` seconds, or has ``gone``."""
    state, status = observation.state, observation.state.status
    if observation.is_open and status != Status.DEAD:
        status = Status.DEAD if gone else Status.SILENT
    state = dataclasses.replace(
        state,
        status=status,
        exited=gone or state.exited,
        at_gate=False,
        can_rescue=False,
        stalled_for=age,
        arrived_ago=state.arrived_ago + age,
    )
    return msgspec.structs.replace(observation, state=state)
