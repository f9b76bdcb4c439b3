"""The job as one rank sees it: the ranks of its node through shared memory, and the other nodes through the store."""

import operator
import os
from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple, TypeVar

from lightning_ddp_guard.monitor.node.memory import SharedMemory, Topic
from lightning_ddp_guard.monitor.node.processes import is_gone
from lightning_ddp_guard.monitor.node.status import CallState
from lightning_ddp_guard.monitor.node.wakeup import Wakeup
from lightning_ddp_guard.reporting.folder import new_run_name
from lightning_ddp_guard.store.connections import Connections

T = TypeVar("T")

_HALTING, _STOOD_DOWN = operator.attrgetter("halting"), operator.attrgetter("stood_down")
_PREEMPTED = operator.attrgetter("preempted")


class LocalRank(NamedTuple):
    """A rank of this node. Its files share a path, the ``stem``."""

    rank: int
    pid: int
    memory: SharedMemory
    gate_wakeup: Wakeup
    relay_wakeup: Wakeup

    @staticmethod
    def paths(stem: str) -> tuple[str, str, str]:
        return f"{stem}.memory", f"{stem}.gate", f"{stem}.relay"

    @classmethod
    def create(cls, rank: int, stem: str) -> "LocalRank":
        """This process, with files for its peers to attach to. Raises OSError."""
        memory, *pipes = cls.paths(stem)
        for pipe in pipes:
            os.mkfifo(pipe, 0o600)
        return cls(rank, os.getpid(), SharedMemory.create(memory), *map(Wakeup.attach, pipes))

    @classmethod
    def private(cls, rank: int) -> "LocalRank":
        return cls(rank, os.getpid(), SharedMemory.private(), Wakeup.private(), Wakeup.private())

    @classmethod
    def attach(cls, rank: int, pid: int, stem: str) -> "LocalRank":
        memory, gate, relay = cls.paths(stem)
        return cls(rank, pid, SharedMemory.attach(memory), Wakeup.attach(gate), Wakeup.attach(relay))

    @property
    def has_watchdog(self) -> bool:
        return self.memory.main.watched and not self.memory.watchdog.stood_down


@dataclass
class Node:
    """This rank and its peers. It lasts as long as the process group, so later Trainer calls need no rendezvous.

    Any thread may read it. Each attribute that changes says which thread changes it.
    """

    me: LocalRank
    ranks: Sequence[LocalRank]  # in order, with `me` among them
    world_size: int
    run: str
    index: int = 0  # among the job's nodes
    count: int = 1  # of them
    store: Connections | None = None  # None where the job has one node
    generation: int = 0  # main thread
    warned_of_disk: bool = False  # the thread that writes snapshots
    last_gate: int = 0  # relay: the last at which it met the other nodes

    def __post_init__(self) -> None:
        self.peers = [rank for rank in self.ranks if rank is not self.me]
        self.pids = [rank.pid for rank in self.ranks]
        self.watchdogs = [rank.memory.watchdog for rank in self.ranks]
        self.watchdog_wakeup, self.exchange_wakeup = Wakeup.private(), Wakeup.private()
        self.spent_keys: list[str] = []  # the relay adds them, and the exchange deletes them off the gate's path

    @classmethod
    def alone(cls) -> "Node":
        me = LocalRank.private(0)
        return cls(me, [me], 1, new_run_name())

    def is_halted(self) -> bool:
        """Whether the job is being stopped. It is asked before every hook and every collective."""
        return any(map(_HALTING, self.watchdogs))

    def is_preempted(self) -> bool:
        """Whether some rank has been asked, in this guarded call, to save and end."""
        return self.generation in map(_PREEMPTED, self.watchdogs)

    def has_stood_down(self) -> bool:
        """Whether some rank's guard cannot work. The others would take that rank for frozen, so none goes on."""
        return any(map(_STOOD_DOWN, self.watchdogs))

    def has_lost_a_peer(self) -> bool:
        """Whether a peer has died in this guarded call. The kernel is asked: a launcher is quicker than a heartbeat."""
        for peer in self.peers:
            main = peer.memory.main
            is_guarded = main.generation == self.generation and main.state in (CallState.OPEN, CallState.FAILED)
            if is_guarded and is_gone(peer.pid) and not peer.memory.watchdog.terminated:
                return True
        return False

    def has_busy_device(self) -> bool:
        """Whether the device of some living rank is still on its way to the collectives that it has in flight."""
        busy = (rank for rank in self.ranks if 0 < rank.memory.watchdog.in_flight <= rank.memory.watchdog.unreached)
        return any(not is_gone(rank.pid) for rank in busy)

    def wake_gates(self) -> None:
        """Have the ranks that wait at a gate look again."""
        for rank in self.ranks:
            if rank.memory.main.at_gate:
                rank.gate_wakeup.wake()

    def notice(self, topic: Topic, kind: type[T]) -> T | None:
        """The notice on that topic from the lowest rank of this node to have left one."""
        for rank in self.ranks:
            if (notice := rank.memory.notice(topic, kind)) is not None:
                return notice
        return None

    def disconnect(self, _: object = None) -> None:
        store, self.store = self.store, None
        if store is not None:
            store.close()
