"""How a rank finds its node: one rendezvous of all ranks, at which rank 0 tells each who shares its memory."""

import os
import secrets
import socket
import tempfile
from pathlib import Path

import msgspec
from torch.distributed import Store

from lightning_ddp_guard._deadlines import TIMING, polling
from lightning_ddp_guard._errors import tolerating
from lightning_ddp_guard.monitor.node import reports
from lightning_ddp_guard.monitor.node.ranks import LocalRank, Node
from lightning_ddp_guard.records import encode, group_by
from lightning_ddp_guard.reporting.folder import new_run_name
from lightning_ddp_guard.store.client import StoreClient
from lightning_ddp_guard.store.connections import Connections
from lightning_ddp_guard.store.rendezvous import MEMBERS, Rendezvous
from lightning_ddp_guard.store.server import hosts_store


class Absent(Exception):
    """Not every rank came in time. ``ranks`` is empty where this rank cannot tell which."""

    def __init__(self, ranks: list[int]) -> None:
        self.ranks = ranks


class _Greeting(msgspec.Struct):
    token: str
    rank: int
    pid: int
    host: str
    stem: str  # of its files
    node_key: str


class _Placement(msgspec.Struct):
    """Rank 0's answer."""

    run: str
    node: int
    nodes: int
    rank_zero_hosts: bool  # the store's server
    members: list[_Greeting]  # of the node


def join(store: Store, rank: int, world_size: int, patience: float) -> Node:
    """Raises Absent; or OSError, if the store fails or any rank could not open the files of a peer."""
    me, stem = _create_files(rank)
    rendezvous = Rendezvous(StoreClient("ddp-guard/join", store))
    greeting = _Greeting(rendezvous.token, rank, me.pid, socket.gethostname(), stem, _node_key(stem))
    try:
        with rendezvous.client.deadline(2 * patience + TIMING.store_lost):
            if rank == 0:
                _place_ranks(rendezvous, greeting, store, world_size, patience)
            placement = _await_placement(rendezvous, greeting, patience)
            node = None
            with tolerating(OSError, when="opening the files of the node's ranks"):
                node = _attach(me, placement, store, rendezvous.round, world_size)
            if not _all_attached(rendezvous, node is not None, world_size, patience) or node is None:
                raise OSError("the ranks of a node cannot open each other's files in shared memory")
    finally:
        _remove_files(stem)  # every peer has them open, so not even a killed job leaves files behind
    if node.store is not None and node.index == 0:
        node.store.keepalive.note_connections()
    return node


def _place_ranks(rendezvous: Rendezvous, me: _Greeting, store: Store, world_size: int, patience: float) -> None:
    rendezvous.open(me)
    for _ in polling(patience, TIMING.follower_tick):
        if rendezvous.count(MEMBERS) >= world_size:
            break
    greetings = sorted(rendezvous.read(MEMBERS, _Greeting), key=lambda greeting: greeting.rank)
    if absent := set(range(world_size)) - {greeting.rank for greeting in greetings}:
        raise Absent(sorted(absent))

    nodes = group_by(greetings, lambda greeting: greeting.node_key)
    run, hosts = new_run_name(), len(nodes) > 1 and hosts_store(store)
    if len(nodes) > 1:
        roster = [(members[0].host, [member.rank for member in members]) for members in nodes.values()]
        Connections(store, rendezvous.round, hosts).shared().set({"roster": encode(roster)})
    placements = [_Placement(run, index, len(nodes), hosts, members) for index, members in enumerate(nodes.values())]
    rendezvous.send({member.token: placement for placement in placements for member in placement.members})


def _await_placement(rendezvous: Rendezvous, me: _Greeting, patience: float) -> _Placement:
    for _ in polling(patience, TIMING.follower_tick):
        if placement := rendezvous.receive(_Placement):
            return placement
        rendezvous.check_in(me)
    raise Absent([])


def _attach(me: LocalRank, placement: _Placement, store: Store, round_: str, world_size: int) -> Node:
    ranks = [me if m.rank == me.rank else LocalRank.attach(m.rank, m.pid, m.stem) for m in placement.members]
    node = Node(me, ranks, world_size, placement.run, placement.node, placement.nodes)
    if placement.nodes > 1:
        node.store = Connections(store, round_, placement.rank_zero_hosts)
        if ranks[0] is me:
            with tolerating(OSError, when="opening the keepalive"):
                node.store.keepalive.open()
            reports.publish(node.store.shared(), node.index, reports.NodeReport(node.store.keepalive.address))
    return node


def _all_attached(rendezvous: Rendezvous, attached: bool, world_size: int, patience: float) -> bool:
    """One counter holds both answers, so that a rank needs no further call once the last has come."""
    key, failure = f"{rendezvous.round}/attached", 1 << 32
    rendezvous.client.add(key, 1 if attached else 1 + failure)
    for _ in polling(patience, TIMING.follower_tick):
        failures, answers = divmod(rendezvous.client.add(key, 0), failure)
        if answers == world_size:
            return not failures
    raise Absent([])


def _create_files(rank: int) -> tuple[LocalRank, str]:
    """This process and the stem of its files. With no usable disk it has none, and is a node by itself."""
    for folder in ("/dev/shm", None):
        stem = ""
        with tolerating(OSError, when="making files in shared memory"):
            stem = os.path.join(folder or tempfile.gettempdir(), f"ddp-guard-{secrets.token_hex(8)}")
            return LocalRank.create(rank, stem), stem
        _remove_files(stem)
    return LocalRank.private(rank), ""


def _remove_files(stem: str) -> None:
    if not stem:
        return
    for path in LocalRank.paths(stem):
        with tolerating(OSError, when="removing a file from shared memory"):
            os.unlink(path)


def _node_key(stem: str) -> str:
    """Equal for processes that can map each other's files and signal each other."""
    if not stem:
        return secrets.token_hex(8)
    parts: list[object] = [socket.gethostname(), os.getuid()]
    for path in (os.path.dirname(stem), "/proc/self/ns/pid", "/proc/self/ns/net"):
        with tolerating(OSError, when="identifying the node"):
            found = os.stat(path)
            parts += [found.st_dev, found.st_ino]
    with tolerating(OSError, when="identifying the node"):
        parts.append(Path("/proc/sys/kernel/random/boot_id").read_text().strip())
    return ":".join(map(str, parts))
