"""The notices of a stop, and how they travel: within a node in shared memory, and between nodes in the mailbox."""

import dataclasses

import msgspec

from lightning_ddp_guard.monitor.node import Node, Topic
from lightning_ddp_guard.monitor.watchdog.exchange import Exchange
from lightning_ddp_guard.records import Incident, decode

_MOST_ROWS = 32


class Stop(msgspec.Struct, frozen=True):
    incident: Incident  # abridged
    reporter: int
    rescuer: int | None
    is_joint: bool = False  # every rank takes part in the rescue
    are_all_at_gates: bool = False  # so the job's own process groups can serve for it


class End(msgspec.Struct, frozen=True):
    folder: str | None  # of the report, or None if none could be written


_JOB_WIDE: dict[Topic, type] = {Topic.STOP: Stop, Topic.WRITTEN: bool, Topic.RESCUED: str, Topic.END: End}


def forward(node: Node, exchange: Exchange, posted: set[Topic]) -> None:
    """On a node leader: give the mailbox what only this node knows, and this node what only the mailbox knows."""
    in_mailbox = exchange.notices
    for topic, kind in _JOB_WIDE.items():
        if topic in posted:
            continue
        local = node.notice(topic, kind)
        if local is not None:
            exchange.post(topic, local)
            posted.add(topic)
        elif topic in in_mailbox:
            node.me.memory.write_notice(topic, decode(kind, in_mailbox[topic]))
            posted.add(topic)


def abridged(incident: Incident) -> Incident:
    """Small enough for a notice, and still enough for the message: it has the state of one culprit."""
    culprits = [state for state in incident.ranks if state.rank in incident.culprits and state.stack]
    ranks = tuple(dataclasses.replace(state, collectives=()) for state in culprits[:1])
    return dataclasses.replace(incident, ranks=ranks, rows=incident.rows[:_MOST_ROWS])
