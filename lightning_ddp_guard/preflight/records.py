"""What the processes of a starting job know, and what they tell each other."""

from collections.abc import Iterable, Sequence
from typing import NamedTuple

from msgspec import Struct

from lightning_ddp_guard.records import Incident, Kind, Name, RankState, Row, Stage, Status

PortRange = tuple[int, int]

GPU_CHECK = "gpu"  # the name of the check that says why a process has no GPU


class Library(Name):
    """Who listens on a port. Each value is as a message shows it."""

    GLOO = "gloo"
    NCCL = "nccl"
    STORE = "the store"


class CheckStatus(Name):
    OK = "ok"
    WARN = "warn"
    FAIL = "fail"
    SKIP = "skip"


class Step(Name):
    """What an order asks for."""

    LISTEN = "listen"  # open ports where the backend will
    PROBE = "probe"  # connect to those of other hosts
    GO = "go"
    STOP = "stop"


class RollCallTopic(Name):
    """What the ranks share in a round of the rendezvous, beside orders and answers."""

    WAITING = "waiting"  # the incident that says what rank 0 waits for
    STARTED = "started"  # set once the roll call is over: to True if the ranks were let go, to False if they stop
    VERDICT = "verdict"  # the incident that stops the job
    RAISED = "raised"  # a list: the incidents of the ranks that raised in init_process_group
    INITIALIZED = "initialized"  # a list: the ranks that are through init_process_group
    PRINTED = "printed"  # a list: the processes that have reported the verdict
    GONE = "gone"  # a list: those of them that have stopped using the store


class Problem(NamedTuple):
    """Something that is wrong with one process, and what to do about it."""

    summary: str
    fix: str


class Placement(Struct, frozen=True):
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


class CheckResult(Struct, frozen=True):
    """One line of ``ddp-guard doctor``."""

    name: str
    status: CheckStatus
    detail: str
    fix: str = ""
    hosts: tuple[str, ...] = ()


class Member(Struct, frozen=True):
    """A process, as it checks in to the roll call."""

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
    checks: tuple[CheckResult, ...] = ()
    fault: Incident | None = None  # what it has found and reported before it came


class Endpoint(Struct, frozen=True):
    """A port that a host has opened where ``library`` would, for the others to probe."""

    host: str
    library: Library
    address: str
    port: int
    token: str
    spare: bool = False  # on the interface that reaches the master, in case the library's own choice fails


class Instruction(Struct, frozen=True):
    """From rank 0 to one member."""

    step: Step
    for_host: int = 0  # the number of ranks on the host, for the one member that acts for it
    peer: Member | None = None  # a member on another host, if there is one
    targets: tuple[Endpoint, ...] = ()
    switch: tuple[Library, ...] = ()  # those that must use the spare interface
    hang_up: bool = False  # with GO: rank 0 cannot afford the connections during init_process_group
    reply_to: str = ""  # the topic under which the answer is expected


class Answer(Struct, frozen=True):
    """From one member to rank 0, once it has carried out an order."""

    token: str
    endpoints: tuple[Endpoint, ...] = ()
    failures: tuple[str, ...] = ()  # per target of the order: why it could not be reached, or ""
    fault: Incident | None = None


def libraries(backend: str) -> tuple[Library, ...]:
    """Which of gloo and NCCL a backend such as ``"cpu:gloo,cuda:nccl"`` uses."""
    return tuple(library for library in (Library.GLOO, Library.NCCL) if library in backend.lower())


def startup_incident(
    culprits: Iterable[int], summary: str, advice: str, rows: Iterable[Row] = (), members: Sequence[Member] = ()
) -> Incident:
    """Without ``members``, the roll call fills in the ranks that it knows of when it reports the incident."""
    ranks = states(members)
    return Incident(Kind.STARTUP, sorted(set(culprits)), Stage.STARTUP, summary, advice, ranks=ranks, rows=tuple(rows))


def states(members: Sequence[Member]) -> tuple[RankState, ...]:
    """One per rank: of two that claim it, the first."""
    first = {member.rank: member for member in reversed(members)}
    return tuple(RankState(n, first[n].host, first[n].pid, Status.WAITING, Stage.STARTUP) for n in sorted(first))
