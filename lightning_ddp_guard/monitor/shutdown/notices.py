"""The notices of a stop, and how they travel: within a node in shared memory, and between nodes on the board."""

import dataclasses
from typing import Protocol

import msgspec

from lightning_ddp_guard.monitor.node.memory import Topic
from lightning_ddp_guard.monitor.node.ranks import Node
from lightning_ddp_guard.records import Incident
from lightning_ddp_guard.records.codec import decode

_MOST_ROWS = 32


class Stop(msgspec.Struct, frozen=True):
    incident: Incident  # abridged
    reporter: int
    rescuer: int | None


class End(msgspec.Struct, frozen=True):
    folder: str | None  # of the report, or None if none could be written


class OtherNodes(Protocol):
    """The node leader's way to the board. Nothing here blocks."""

    @property
    def notices(self) -> dict[str, str]: ...

    @property
    def lost(self) -> bool: ...

    @property
    def all_informed(self) -> bool: ...

    def post(self, topic: str, notice: object) -> None: ...


_JOB_WIDE: dict[Topic, type] = {Topic.STOP: Stop, Topic.RESCUED: str, Topic.END: End}


def forward(node: Node, others: OtherNodes, posted: set[Topic]) -> None:
    """On a node leader: give the board what only this node knows, and this node what only the board knows."""
    on_board = others.notices
    for topic, kind in _JOB_WIDE.items():
        if topic in posted:
            continue
        local = node.notice(topic, kind)
        if local is not None:
            others.post(topic, local)
            posted.add(topic)
        elif topic in on_board:
            node.me.memory.write_notice(topic, decode(kind, on_board[topic]))
            posted.add(topic)


def abridged(incident: Incident) -> Incident:
    """Small enough for a notice, and still enough for the message: it has the state of one culprit."""
    culprits = [state for state in incident.ranks if state.rank in incident.culprits and state.stack]
    ranks = tuple(dataclasses.replace(state, collectives=()) for state in culprits[:1])
    return dataclasses.replace(incident, ranks=ranks, rows=incident.rows[:_MOST_ROWS])
