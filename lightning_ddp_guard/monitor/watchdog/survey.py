"""The asker's side of a survey: wait for the nodes' answers, and stand in for those that give none."""

import dataclasses
import time
from collections.abc import Callable

import msgspec

from lightning_ddp_guard._deadlines import TIMING
from lightning_ddp_guard.monitor.node import UNSET, Liveness, Sighting, reports
from lightning_ddp_guard.records import RankState, Status, decode
from lightning_ddp_guard.store.client import StoreClient


class Surveyor:
    """Only the exchange's thread uses it."""

    def __init__(self, nodes: int, liveness: Liveness) -> None:
        self._nodes, self._liveness = nodes, liveness
        self._roster: list[tuple[str, list[int]]] = []  # each node's host and ranks
        self._silences: dict[int, tuple[float, float]] = {}  # by node: its last report's time, and when it first failed

    def await_answers(self, client: StoreClient, survey: int, patience: float, go_on: Callable[[], bool]) -> int:
        """Returns how many of the other nodes have answered. ``go_on`` is asked whenever the store has replied."""
        answers, deadline = 0, self._liveness.now + patience
        while go_on() and answers < self._nodes - 1 and self._liveness.now < deadline:
            time.sleep(0.02)
            before, answers = answers, client.add(f"answers/{survey}", 0)
            if answers > before:  # they are still coming in
                deadline = max(deadline, self._liveness.now + TIMING.survey / 2)
        return answers

    def collect(self, client: StoreClient, survey: int, asked_at: float) -> list[Sighting]:
        """Every rank of the job. A node that has not answered is judged by what it published last."""
        if not self._roster:
            self._roster = decode(list[tuple[str, list[int]]], client.get("roster"))
        answers = reports.fetch(client, self._nodes)
        sightings: list[Sighting] = []
        for node, (answer, (host, ranks)) in enumerate(zip(answers, self._roster, strict=True)):
            unstarted = (Sighting(0, False, 0, UNSET, RankState(rank, host, status=Status.LEFT)) for rank in ranks)
            seen = answer.sightings or list(unstarted)
            if answer.survey != survey:
                if node not in self._silences or self._silences[node][0] != answer.written:
                    self._silences[node] = answer.written, asked_at
                age = self._liveness.now - self._silences[node][1]
                seen = [aged(each, age, gone=answer.keepalive in answers[0].closed_keepalives) for each in seen]
            sightings += seen
        return sightings


def aged(sighting: Sighting, age: float, gone: bool) -> Sighting:
    """A rank as it must look after its node has been silent for ``age`` seconds, or has ``gone``."""
    state, status = sighting.state, sighting.state.status
    if sighting.is_open and status != Status.DEAD:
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
    return msgspec.structs.replace(sighting, state=state)
