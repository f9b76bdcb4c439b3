"""How a rank finds its node: one rendezvous of all ranks, at which rank 0 tells each who shares its memory.

A rank that fails on the way still takes its part, which needs no new file or thread. So all ranks are guarded, or none.
"""

import os
import secrets
import socket
import tempfile
from collections.abc import Callable
from pathlib import Path

import msgspec
from torch.distributed import Store

from lightning_ddp_guard._deadlines import TIMING, polling
from lightning_ddp_guard._errors import tolerating
from lightning_ddp_guard.monitor.node import reports
from lightning_ddp_guard.monitor.node.failures import failure_of, require_descriptors
from lightning_ddp_guard.monitor.node.ranks import LocalRank, Node
from lightning_ddp_guard.records import encode, group_by
from lightning_ddp_guard.reporting.folder import new_run_name
from lightning_ddp_guard.store.client import StoreClient, StoreError
from lightning_ddp_guard.store.connections import Connections
from lightning_ddp_guard.store.rendezvous import MEMBERS, Rendezvous
from lightning_ddp_guard.store.server import hosts_store

_PREFIX = "ddp-guard/join"


class Absent(Exception):
    """Not every rank came in time. ``ranks`` is empty where this rank cannot tell which."""

    def __init__(self, ranks: list[int]) -> None:
        self.ranks = ranks


class Unguarded(Exception):
    """Some rank cannot set up its guard, and every rank knows. The text is that rank's failure."""


class _Greeting(msgspec.Struct):
    token: str
    rank: int
    pid: int = 0
    host: str = ""
    stem: str = ""  # of its files
    node_key: str = ""
    failure: str = ""


class _Placement(msgspec.Struct):
    """Rank 0's answer."""

    run: str = ""
    node: int = 0
    nodes: int = 0
    rank_zero_hosts: bool = False  # the store's server
    members: list[_Greeting] = []  # of the node
    failure: str = ""  # of any rank


def join(store: Store, rank: int, world_size: int, patience: float, failure: str = "") -> Node:
    """``failure`` is one that this rank has had earlier. Raises Absent, Unguarded or StoreError."""
    rendezvous = Rendezvous(StoreClient(_PREFIX, store))
    me, greeting = _prepare(_Greeting(rendezvous.token, rank, failure=failure))
    node = None
    try:
        with rendezvous.client.deadline(2 * patience + TIMING.store_lost):
            if rank == 0:
                _place_ranks(rendezvous, greeting, store, world_size, patience)
            placement = _await_placement(rendezvous, greeting, patience)
            if placement.failure or me is None:
                raise Unguarded(placement.failure)
            try:
                node = _attach(me, placement, store, rendezvous.round, world_size)
            except Exception as error:
                failure = failure_of(rank, error)
            failure = _vote(rendezvous.client, f"{rendezvous.round}/attached", failure, world_size, patience)
            if failure or node is None:
                raise Unguarded(failure)
    finally:
        _remove_files(greeting.stem)  # every peer has them open, so not even a killed job leaves files behind
    if node.store is not None and node.index == 0:
        with tolerating(Exception, when="noting the nodes' connections"):  # a node's death then passes for silence
            node.store.keepalive.note_connections()
    return node


def confirm(store: Store, node: Node, failure: str, patience: float) -> str:
    """After ``join``, once this rank has started its guard or has failed to. Returns the first failure of any rank.

    A rank that dies or hangs meanwhile is the watchdog's affair.
    """
    client = StoreClient(_PREFIX, store)
    with tolerating(StoreError, Absent, when="waiting for the other ranks' guards"), client.deadline(patience):
        return _vote(client, f"{node.run}/started", failure, node.world_size, patience, node.is_halted)
    return failure


def _prepare(greeting: _Greeting) -> tuple[LocalRank | None, _Greeting]:
    """This process with its files, and the greeting filled in; or None, and a greeting with the failure."""
    if greeting.failure:
        return None, greeting
    try:
        require_descriptors()
        me, greeting.stem = _create_files(greeting.rank)
        greeting.pid, greeting.host, greeting.node_key = me.pid, socket.gethostname(), _node_key(greeting.stem)
    except Exception as error:
        greeting.failure = failure_of(greeting.rank, error)
        return None, greeting
    return me, greeting


def _place_ranks(rendezvous: Rendezvous, me: _Greeting, store: Store, world_size: int, patience: float) -> None:
    rendezvous.open(me)
    for _ in polling(patience, TIMING.follower_tick):
        if rendezvous.count(MEMBERS) >= world_size:
            break
    greetings = sorted(rendezvous.read(MEMBERS, _Greeting), key=lambda greeting: greeting.rank)
    if absent := set(range(world_size)) - {greeting.rank for greeting in greetings}:
        raise Absent(sorted(absent))

    failure = next((greeting.failure for greeting in greetings if greeting.failure), "")
    if not failure:
        try:
            placements = _form_nodes(greetings, store, rendezvous.round)
        except Exception as error:
            failure = failure_of(me.rank, error)
    if failure:
        placements = {greeting.token: _Placement(failure=failure) for greeting in greetings}
    rendezvous.send(placements)


def _form_nodes(greetings: list[_Greeting], store: Store, round_: str) -> dict[str, _Placement]:
    """The placement for each token."""
    nodes = group_by(greetings, lambda greeting: greeting.node_key)
    run, hosts = new_run_name(), len(nodes) > 1 and hosts_store(store)
    if len(nodes) > 1:
        roster = [(members[0].host, [member.rank for member in members]) for members in nodes.values()]
        Connections(store, round_, hosts).shared().set({"roster": encode(roster)})
    placements = [_Placement(run, index, len(nodes), hosts, members) for index, members in enumerate(nodes.values())]
    return {member.token: placement for placement in placements for member in placement.members}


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


def _vote(
    client: StoreClient, key: str, failure: str, world_size: int, patience: float, is_moot: Callable[[], bool] = bool
) -> str:
    """Return the first failure of any rank. One counter holds both counts, so a healthy job needs no further call."""
    one_failure = 1 << 32
    if failure:
        client.compare_set(f"{key}/failure", "", failure.encode(errors="replace"))
    client.add(key, 1 + one_failure if failure else 1)
    for _ in polling(patience, TIMING.follower_tick):
        failures, answers = divmod(client.add(key, 0), one_failure)
        if answers == world_size:
            return client.get(f"{key}/failure").decode() if failures else ""
        if is_moot():
            return ""
    raise Absent([])


def _create_files(rank: int) -> tuple[LocalRank, str]:
    """This process and the stem of its files. With no usable disk it has none, and is a node by itself."""
    for folder in ("/dev/shm", None):
        with tolerating(OSError, when="making files in shared memory"):
            stem = os.path.join(folder or tempfile.gettempdir(), f"ddp-guard-{secrets.token_hex(8)}")
            try:
                return LocalRank.create(rank, stem), stem
            except BaseException:
                _remove_files(stem)
                raise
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
