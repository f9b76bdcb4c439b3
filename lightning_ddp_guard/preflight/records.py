"""What the processes of a starting job know, and what they tell each other."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import Literal, TypeVar

from lightning_ddp_guard.records.codec import decode
from lightning_ddp_guard.records.incident import Incident, Row
from lightning_ddp_guard.records.state import RankState

T = TypeVar("T")
PortRange = tuple[int, int]


@dataclass(frozen=True)
class Seat:
    """A process's place in the job, and where the job meets."""

    rank: int
    world_size: int
    master_address: str
    master_port: int
    backend: str
    per_node: int = 1
    port_range: PortRange | None = None
    node_names: tuple[str, ...] = ()  # by node rank, where the scheduler tells
    lacks_srun: bool = False  # SLURM counts several tasks, but this process is in no job step

    @property
    def master(self) -> str:
        return f"{self.master_address}:{self.master_port}"


@dataclass(frozen=True)
class Check:
    """One line of ``ddp-guard doctor``."""

    name: str
    status: Literal["ok", "warn", "fail", "skip"]
    detail: str
    fix: str = ""
    hosts: tuple[str, ...] = ()


@dataclass(frozen=True)
class Member:
    """A process, as it answers the roll call."""

    token: str  # unique to the process and the call, unlike the rank that it claims
    rank: int
    world_size: int
    host: str
    pid: int = 0
    network: str = ""  # tells apart machines and containers that share a host name
    backend: str = ""
    versions: str = ""
    address: str = ""  # its own end of the connection to the master
    master: str = ""  # the other end
    checks: tuple[Check, ...] = ()
    fault: Incident | None = None


@dataclass(frozen=True)
class Endpoint:
    """A port that a host has opened where ``library`` would, for the others to probe."""

    host: str
    library: str
    address: str
    port: int
    token: str
    spare: bool = False  # on the interface that reaches the master, in case the library's own choice fails


@dataclass(frozen=True)
class Order:
    """From rank 0 to one member."""

    step: Literal["listen", "probe", "go", "stop"]
    for_host: int = 0  # the number of ranks on the host, for the one member that acts for it
    peer: Member | None = None  # a member on another host, if there is one
    targets: tuple[Endpoint, ...] = ()
    switch: tuple[str, ...] = ()  # the libraries that must use the spare interface
    reply_to: str = ""  # the key under which the answer is expected


@dataclass(frozen=True)
class Answer:
    token: str
    endpoints: tuple[Endpoint, ...] = ()
    failures: tuple[str, ...] = ()  # per target of the order: why it could not be reached, or ""
    fault: Incident | None = None


def libraries(backend: str) -> tuple[str, ...]:
    """Which of gloo and NCCL a backend such as ``"cpu:gloo,cuda:nccl"`` uses."""
    return tuple(name for name in ("gloo", "nccl") if name in backend.lower())


def startup_incident(
    culprits: Iterable[int], summary: str, advice: str, rows: Iterable[Row] = (), members: Sequence[Member] = ()
) -> Incident:
    ranks = states(members)
    return Incident("startup", sorted(set(culprits)), "startup", summary, advice, ranks=ranks, rows=tuple(rows))


def states(members: Sequence[Member]) -> tuple[RankState, ...]:
    """One per rank: of two that claim it, the first."""
    firsts = {member.rank: member for member in reversed(members)}
    return tuple(RankState(rank, firsts[rank].host, firsts[rank].pid, "waiting", "startup") for rank in sorted(firsts))


def parse(kind: type[T], text: str) -> T:
    return decode(kind, text)
