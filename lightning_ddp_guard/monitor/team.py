"""Who is in the job, as one rank sees it: the ranks of its node through shared memory, the rest through the store."""

import contextlib
import os
import secrets
import socket
import tempfile
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any

from lightning_ddp_guard.monitor.doorbell import Doorbell
from lightning_ddp_guard.monitor.journal import AT_GATE, Journal

if TYPE_CHECKING:
    from lightning_ddp_guard.monitor.wire import Wire

_SUFFIXES = (".journal", ".gate", ".relay")


@dataclass(frozen=True)
class Member:
    """A rank of this node."""

    rank: int
    pid: int
    journal: Journal
    gate_bell: Doorbell
    relay_bell: Doorbell

    @classmethod
    def create(cls, rank: int) -> tuple["Member", str | None]:
        """This process as a member, and the stem of its files. With no usable disk it is a node by itself."""
        for folder in _scratch_folders():
            stem = os.path.join(folder, f"ddp-guard-{secrets.token_hex(8)}")
            try:
                return cls._with_files(rank, [stem + suffix for suffix in _SUFFIXES]), stem
            except OSError:
                remove_files(stem)
        return cls.private(rank), None

    @classmethod
    def private(cls, rank: int) -> "Member":
        return cls._with_files(rank, [None, None, None])

    @classmethod
    def _with_files(cls, rank: int, paths: list[str | None]) -> "Member":
        return cls(rank, os.getpid(), Journal.create(paths[0]), Doorbell.create(paths[1]), Doorbell.create(paths[2]))

    @classmethod
    def attach(cls, rank: int, pid: int, stem: str) -> "Member":
        journal, gate, relay = (stem + suffix for suffix in _SUFFIXES)
        return cls(rank, pid, Journal.attach(journal), Doorbell.attach(gate), Doorbell.attach(relay))


@dataclass
class Team:
    """It lasts as long as the process group, so that later Trainer calls need not meet again."""

    me: Member
    members: tuple[Member, ...]  # of this node, by rank, with `me`
    world_size: int
    run: str
    host: str
    node: int = 0
    nodes: int = 1
    wire: "Wire | None" = None  # None on a single node
    sessions: int = 0
    warned_of_disk: bool = False
    last_gate: int = 0  # the last at which the relay met the other nodes
    spent_keys: list[str] = field(default_factory=list)  # for the link to delete, off the gate's path

    @property
    def peers(self) -> list[Member]:
        return [member for member in self.members if member is not self.me]

    def ring_gates(self) -> None:
        """Have the ranks that wait at a gate look again."""
        for member in self.members:
            if member.journal.words[AT_GATE]:
                member.gate_bell.ring()

    def hang_up(self, _: object = None) -> None:
        wire, self.wire = self.wire, None
        if wire is not None:
            wire.close()

    def note(self, name: str) -> Any:
        """The note of that name that the lowest rank of this node has left, or None."""
        notes = (member.journal.note(name) for member in self.members)
        return next((note for note in notes if note is not None), None)


def node_key(stem: str | None) -> str:
    """Equal for processes that can map each other's files and signal each other."""
    if stem is None:
        return secrets.token_hex(8)
    parts: list[object] = [socket.gethostname(), os.getuid()]
    for path in (os.path.dirname(stem), "/proc/self/ns/pid", "/proc/self/ns/net"):
        with contextlib.suppress(OSError):
            found = os.stat(path)
            parts += [found.st_dev, found.st_ino]
    with contextlib.suppress(OSError), open("/proc/sys/kernel/random/boot_id") as boot:
        parts.append(boot.read().strip())
    return ":".join(map(str, parts))


def remove_files(stem: str | None) -> None:
    """Once every peer has them open the names can go, so that not even a killed job leaves files behind."""
    for suffix in _SUFFIXES if stem else ():
        with contextlib.suppress(OSError):
            os.unlink(f"{stem}{suffix}")


def _scratch_folders() -> list[str]:
    try:
        return ["/dev/shm", tempfile.gettempdir()]
    except OSError:
        return ["/dev/shm"]
