"""What is kept of a log: a few facts per rank and per kind of message, so that memory does not grow with its length."""

import re
from collections import Counter
from collections.abc import Iterable

from msgspec import Struct, field, structs

from lightning_ddp_guard.log_analysis.errors import WENT_ON, Errors, Exits
from lightning_ddp_guard.log_analysis.formats import Message
from lightning_ddp_guard.log_analysis.scanning import Hit, LogPosition, Scanner
from lightning_ddp_guard.log_analysis.writers import RankResolver, as_rank, writer_of
from lightning_ddp_guard.records.incident import MOST_RANKS

SET_UP = "its first collective"  # in which NCCL waits for the first rank of the group to set it up
_MOST_EXAMPLES = 16
# An error that holds one of these messages is no failure of its own, or has a verdict of its own.
_EXPLAINED = (Message.NCCL_CONNECT, Message.GLOO_CONNECT, Message.STORE_CONNECT, Message.STORE_SHORT, Message.NO_GPU)


class Wait(Struct, frozen=True):
    """One rank's report that a collective did not end."""

    backend: str
    at: LogPosition
    op: str = ""
    seq: int | None = None
    numel_in: int | None = None
    numel_out: int | None = None
    seconds: float | None = None
    member: int | None = None  # its rank within the group
    timed_out: bool = True  # else its peer hung up
    site: str = ""
    stage: str = ""

    @property
    def plain_op(self) -> str:
        """``allgather`` for NCCL's ``ALLGATHER`` and Python's ``all_gather`` alike."""
        return self.op.lower().replace("_", "")

    @property
    def group_size(self) -> int | None:
        """The number of ranks, if the sizes show it: a gather returns one share per rank, and a scatter takes one."""
        share, whole = sorted((self.numel_in or 0, self.numel_out or 0))
        if not self.plain_op.startswith(("allgather", "reducescatter")) or not share or whole % share:
            return None
        return whole // share if 1 < whole // share <= MOST_RANKS else None


class Evidence(Struct):
    """What the logs of one job have shown so far.

    Every message is counted, and the first few of each kind are kept. Where a kind of message says more, a method named
    ``_note_<kind>`` takes that down.
    """

    sources: list[str] = field(default_factory=list)
    counts: Counter[Message] = field(default_factory=Counter)
    examples: dict[Message, list[Hit]] = field(default_factory=dict)  # the first few of each kind that differ
    latest: dict[Message, Hit] = field(default_factory=dict)
    lines: dict[str, int] = field(default_factory=dict)  # log: its length
    steps: dict[str, int] = field(default_factory=dict)  # log: the progress that was counted in it
    ranks: set[int] = field(default_factory=set)  # those that wrote anything
    world_size: int | None = None
    alone: int = 0  # processes that announced a world of one
    labelled: dict[int, Wait] = field(default_factory=dict)  # by torch's `[rank3]` label
    unlabelled: dict[int, Wait] = field(default_factory=dict)  # by the rank within the group, or a launcher's label
    nameless: Wait | None = None  # the first report that names no rank at all
    groups: dict[int, int] = field(default_factory=dict)  # rank: the process group in which it timed out
    progress: dict[int, tuple[int, int]] = field(default_factory=dict)  # rank: collectives entered, and finished
    late: set[int] = field(default_factory=set)  # named by monitored_barrier
    errors: Errors = field(default_factory=Errors)
    exits: Exits = field(default_factory=Exits)
    resolver: RankResolver = field(default_factory=RankResolver)
    restarted: set[str] = field(default_factory=set)  # logs in which the job started again after a timeout

    def read(self, source: str, blocks: Iterable[str]) -> None:
        """Add one log."""
        self.sources.append(source)
        scanner = Scanner(source)
        for hit in scanner.scan(blocks):
            self._count(hit)
            if source not in self.restarted:
                self._note(hit)
        self.errors.end_file()
        self.ranks |= scanner.ranks
        self.steps[source] = scanner.progress.steps
        self.lines[source] = scanner.lines
        if self.resolver.locals_are_ranks:
            self.resolver.note_extent({*self.ranks, *self.waits}, self.world_size, len(self.sources))

    def first(self, *kinds: Message) -> Hit | None:
        """The first message of the first of these kinds that was seen."""
        return next((self.examples[kind][0] for kind in kinds if kind in self.examples), None)

    def lasting(self, *kinds: Message) -> Hit | None:
        """As ``first``, but not of a kind that the job got over, such as a connection that a retry made."""
        seen = [kind for kind in kinds if kind in self.latest]
        return self.first(*(kind for kind in seen if not self.went_on(self.latest[kind].at)))

    def went_on(self, at: LogPosition, steps: int = WENT_ON) -> bool:
        """Whether the job took further steps after this, or came to a good end."""
        return self.steps[at.source] - at.steps >= steps or self.finished_after(at)

    def finished_after(self, at: LogPosition) -> bool:
        if (end := self.latest.get(Message.FINISHED)) is None:
            return False
        if end.at.source == at.source:
            return at.before(end.at)
        return not self.failed  # standard output and error went to two files

    @property
    def failed(self) -> bool:
        """Whether a process is known to have waited in vain, or to have ended badly."""
        return bool(self.labelled or self.unlabelled or self.nameless or self.exits.any)

    @property
    def reports(self) -> list[Wait]:
        """The waits of all ranks, and one that names no rank."""
        return [*self.waits.values(), *filter(None, [self.nameless])]

    @property
    def first_timeouts(self) -> list[LogPosition]:
        """Where each log first reports a timeout."""
        moments = sorted((wait.at for wait in self.reports if wait.timed_out), key=lambda at: -at.line)
        return list({at.source: at for at in moments}.values())

    @property
    def waits(self) -> dict[int, Wait]:
        """Each rank's first report. The C++ runtime repeats a report without its label, which must not count twice."""
        echoes = {(wait.member, wait.seq) for wait in self.labelled.values()}
        others = {rank: wait for rank, wait in self.unlabelled.items() if (wait.member, wait.seq) not in echoes}
        return dict(sorted((others | self.labelled).items()))

    def _count(self, hit: Hit) -> None:
        self.counts[hit.kind] += 1
        self.latest[hit.kind] = hit
        kept = self.examples.setdefault(hit.kind, [])
        if len(kept) < _MOST_EXAMPLES and all(hit.text != other.text for other in kept):
            kept.append(hit)

    def _note(self, hit: Hit) -> None:
        self.resolver.note(hit)
        self.errors.note(hit)
        self.exits.note(hit)
        if hit.kind in _EXPLAINED:
            self.errors.explain(hit)
        elif note := getattr(self, f"_note_{hit.kind.name.lower()}", None):
            note(hit)

    def _writer(self, hit: Hit) -> int | None:
        """The best word on who wrote a message: torch's label, the message itself, then the launcher's label."""
        return self.resolver.rank_of(writer_of(hit))

    def _wait(self, hit: Hit, wait: Wait) -> None:
        """Keep a rank's first report, but a timeout over a lost connection."""
        self.errors.explain(hit, fully=wait.timed_out)
        rank = self._writer(hit)
        if rank is None:
            if self.nameless is None or (wait.timed_out and not self.nameless.timed_out):
                self.nameless = wait
            return
        waits = self.unlabelled if hit.labels.rank is None else self.labelled
        if rank not in waits or (wait.timed_out and not waits[rank].timed_out):
            waits[rank] = wait

    def _note_nccl_timeout(self, hit: Hit) -> None:
        work = hit.values["work"]
        numbers = {name: int(value) for name, value in re.findall(r"(\w+)=(\d{1,18}),", work)}
        seq, numel_in, numel_out = map(numbers.get, ("SeqNum", "NumelIn", "NumelOut"))
        op_type, ms = re.search(r"OpType=(\w+)", work), re.search(r"\(ms\)=(\d{1,18})", work)
        op = op_type[1] if op_type else ""
        seconds = int(ms[1]) / 1000 if ms else None
        self._wait(hit, Wait("NCCL", hit.at, op, seq, numel_in, numel_out, seconds, int(hit.values["member"])))

    def _note_nccl_first_call(self, hit: Hit) -> None:
        gone = re.search(r"Connection (reset|was likely closed)|Broken pipe|ailed to recv", hit.trail)
        wait = Wait("NCCL", hit.at, SET_UP, member=int(hit.values["member"]), timed_out=not gone)
        self._wait(hit, self._traced(hit, wait))

    def _note_nccl_progress(self, hit: Hit) -> None:
        if (rank := self._writer(hit)) is not None:
            self.groups.setdefault(rank, int(hit.values["group"]))

    def _note_nccl_dump(self, hit: Hit) -> None:
        if (rank := self._writer(hit)) is not None:
            self.progress.setdefault(rank, (int(hit.values["entered"]), int(hit.values["finished"])))

    def _note_gloo_timeout(self, hit: Hit) -> None:
        self._wait(hit, self._traced(hit, Wait("gloo", hit.at, seconds=int(hit.values["ms"]) / 1000)))

    def _note_gloo_closed(self, hit: Hit) -> None:
        self._wait(hit, self._traced(hit, Wait("gloo", hit.at, timed_out=False)))

    def _note_peer_lost(self, hit: Hit) -> None:
        if self.errors.explain(hit):
            self._wait(hit, self._traced(hit, Wait("NCCL", hit.at, timed_out=False)))

    def _note_barrier(self, hit: Hit) -> None:
        self.late.update(int(rank) for rank in hit.values["late"].split(",") if 0 < len(rank) <= 6)
        wait = Wait("gloo", hit.at, op="monitored_barrier", seconds=int(hit.values["ms"]) / 1000)
        self.labelled[hit.labels.rank or 0] = self._traced(hit, wait)

    def _note_member(self, hit: Hit) -> None:
        rank, size = int(hit.values["number"]) - 1, int(hit.values["size"])
        if not 0 <= rank < size <= MOST_RANKS:
            return
        # A rank that starts after its own timeout is a restart. Any other rank may be from a log joined to this one.
        wait = self.labelled.get(rank) or self.unlabelled.get(rank)
        if wait and wait.at.source == hit.at.source:
            self.restarted.add(hit.at.source)
            return
        self.ranks.add(rank)
        self.alone += size == 1
        self._grow_world(size)

    def _note_size(self, hit: Hit) -> None:
        self._grow_world(int(hit.values["size"]))

    def _note_peers(self, hit: Hit) -> None:
        self._grow_world(int(hit.values["peers"]) + 1)

    def _grow_world(self, size: int) -> None:
        if 0 < size <= MOST_RANKS:
            self.world_size = max(size, self.world_size or 0)

    def _note_exit(self, hit: Hit) -> None:
        if (rank := as_rank(hit.values.get("who"))) is not None:
            self.ranks.add(rank)

    def _note_ray_worker(self, hit: Hit) -> None:
        self._note_exit(hit)

    def _traced(self, hit: Hit, wait: Wait) -> Wait:
        """Add what the traceback that ends in this message has shown."""
        trace = self.errors.trace_of(hit)
        return structs.replace(wait, op=wait.op or trace.op, site=trace.site, stage=trace.stage)
