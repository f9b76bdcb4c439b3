"""What a node tells the other nodes of its ranks: compressed JSON under the store's key ``state/<node>``."""

import time
import zlib

import msgspec

from lightning_ddp_guard.records import RankState, decode, encode
from lightning_ddp_guard.store.client import StoreClient


class RankObservation(msgspec.Struct, frozen=True):
    """A rank's state in its own generation. Ranks may be in different ones, until ``states.align`` has seen to it."""

    generation: int
    is_open: bool
    left_at: int  # where its previous generation ended, while this one is open
    failed_in: int  # the generation of `state.error`
    state: RankState


class NodeReport(msgspec.Struct, frozen=True):
    keepalive: str  # the address of the sender's
    observations: list[RankObservation] = []
    poll: int = 0  # the one that this answers
    closed_keepalives: list[str] = []  # known to the store's host alone
    written: float = msgspec.field(default_factory=time.time)


def publish(client: StoreClient, node: int, report: NodeReport) -> None:
    client.set({f"state/{node}": zlib.compress(encode(report).encode(), 1)})


def fetch(client: StoreClient, nodes: int) -> list[NodeReport]:
    """The latest report of every node. Raises ValueError or zlib.error for a damaged one."""
    values = client.wait_for(*(f"state/{node}" for node in range(nodes)))
    return [decode(NodeReport, zlib.decompress(value)) for value in values]
