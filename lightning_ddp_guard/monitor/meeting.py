"""The one meeting of all ranks on the store, at which each learns who shares its node.

Rank 0 answers every greeting under the greeter's own nonce, and starts over if a greeting changes. So keys that an
earlier attempt left in a store that outlived it, as torchrun's does, can mislead nobody.
"""

import contextlib
import json
import os
import secrets
import socket
import time
from collections import defaultdict
from collections.abc import Iterator
from typing import Any

from torch.distributed import Store

from lightning_ddp_guard.monitor.answers import Answer, publish
from lightning_ddp_guard.monitor.team import Member, Team, node_key, remove_files
from lightning_ddp_guard.monitor.wire import Wire, hosts_store
from lightning_ddp_guard.reporting.folder import new_run_name

_PREFIX = "ddp-guard/meeting"
_FAILED = 1 << 32


class Absent(Exception):
    """Not every rank came in time. ``ranks`` is empty where this rank cannot tell which."""

    def __init__(self, ranks: list[int]) -> None:
        self.ranks = ranks


def alone(rank: int = 0) -> Team:
    me = Member.private(rank)
    return Team(me, (me,), 1, new_run_name(), socket.gethostname())


def meet(store: Store, rank: int, world_size: int, patience: float) -> Team:
    """Raises Absent; or OSError on every rank, if one could not open the files of a peer."""
    me, stem = Member.create(rank)
    nonce = secrets.token_hex(8)
    greeting = {"nonce": nonce, "node": node_key(stem), "host": socket.gethostname(), "pid": os.getpid(), "stem": stem}
    invitation = f"{_PREFIX}/welcome/{nonce}"
    chair = _Chair(store, world_size) if rank == 0 else None
    try:
        store.set(f"{_PREFIX}/hello/{rank}", json.dumps(greeting))
        token, team = "", None
        for _ in _polls(patience):
            if chair:
                chair.welcome()
            if store.check([invitation]) and (welcome := json.loads(store.get(invitation)))["token"] != token:
                token, team = welcome["token"], _join(me, store, world_size, welcome)
                store.add(f"{_PREFIX}/ready/{token}", 1 if team else 1 + _FAILED)
            ready = store.add(f"{_PREFIX}/ready/{token}", 0) if token else 0
            if ready % _FAILED == world_size:
                if team is None or ready >= _FAILED:
                    raise OSError("the ranks of a node cannot open each other's files in shared memory")
                for key in [invitation, *(chair.keys if chair else ())]:
                    store.delete_key(key)
                if team.wire and team.node == 0:
                    team.wire.note_lines()
                return team
        raise Absent(chair.absent() if chair else [])
    finally:
        remove_files(stem)


def _polls(patience: float) -> Iterator[None]:
    deadline, pause = time.monotonic() + patience, 0.0005
    while time.monotonic() < deadline:
        yield
        time.sleep(pause)
        pause = min(pause * 1.3, 0.25)


def _join(me: Member, store: Store, world_size: int, welcome: dict[str, Any]) -> Team | None:
    try:
        members = tuple(me if rank == me.rank else Member.attach(rank, *rest) for rank, *rest in welcome["members"])
    except OSError:
        return None
    node, nodes = welcome["node"], welcome["nodes"]
    wire = Wire(store, f"ddp-guard/{welcome['token']}", welcome["rank_zero_hosts"]) if nodes > 1 else None
    if wire and members[0] is me:
        with contextlib.suppress(OSError):
            wire.open_line()
        publish(wire.shared, node, Answer(wire.line))
    return Team(me, members, world_size, welcome["run"], socket.gethostname(), node, nodes, wire)


class _Chair:
    """Rank 0's part."""

    def __init__(self, store: Store, world_size: int) -> None:
        self._store = store
        self.keys = [f"{_PREFIX}/hello/{rank}" for rank in range(world_size)]
        self._answered: list[bytes] = []

    def welcome(self) -> None:
        store = self._store
        if not store.check(self.keys) or (greetings := store.multi_get(self.keys)) == self._answered:
            return
        self._answered, token = greetings, secrets.token_hex(8)
        nodes = defaultdict(list)
        for rank, greeting in enumerate(map(json.loads, greetings)):
            nodes[greeting["node"]].append((rank, greeting))
        hosts = len(nodes) > 1 and hosts_store(store)
        common = {"token": token, "run": new_run_name(), "nodes": len(nodes), "rank_zero_hosts": hosts}
        if len(nodes) > 1:
            roster = [[group[0][1]["host"], [rank for rank, _ in group]] for group in nodes.values()]
            Wire(store, f"ddp-guard/{token}", False).shared.set("roster", json.dumps(roster))
        for node, group in enumerate(nodes.values()):
            members = [[rank, greeting["pid"], greeting["stem"]] for rank, greeting in group]
            for _, greeting in group:
                store.set(
                    f"{_PREFIX}/welcome/{greeting['nonce']}", json.dumps({**common, "node": node, "members": members})
                )

    def absent(self) -> list[int]:
        return [rank for rank, key in enumerate(self.keys) if not self._store.check([key])]
