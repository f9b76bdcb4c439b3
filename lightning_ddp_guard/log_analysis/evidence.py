"""What is kept of a log: a few facts per rank and per kind of message, so that memory does not grow with its length."""

import os
import re
from collections import Counter
from collections.abc import Iterable

from msgspec import Struct, field, structs

from lightning_ddp_guard.log_analysis.formats import Message
from lightning_ddp_guard.log_analysis.scanning import Hit, Scanner
from lightning_ddp_guard.records import if_known
from lightning_ddp_guard.records.incident import MOST_RANKS

_MOST_EXAMPLES = 16
_LIBRARY = re.compile(r"(site|dist)-packages|[/\\]lib[/\\]python\d|^<|[/\\]bin[/\\]\w+$")
_EXCEPTION_NAME = re.compile(r"[\w.]*")
# Errors that a rank gets because of another one.
_SYMPTOM = re.compile(
    r"gloo|nccl|Dist\w*Error|monitoredBarrier|ChildFailed|SignalException"
    r"|signal: Terminated|GuardError|^RuntimeError: (\[|$)",
    re.I,
)
_LOOPS = {"evaluation_loop.py": "evaluation", "prediction_loop.py": "prediction", "model_checkpoint.py": "checkpoint"}


class Trace(Struct, frozen=True):
    """What a traceback has shown so far."""

    site: str = ""  # the innermost line of the user's code
    op: str = ""  # the function of torch.distributed that was called
    stage: str = ""


class Wait(Struct, frozen=True):
    """One rank's report that a collective did not end."""

    backend: str
    place: str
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
    ranks: set[int] = field(default_factory=set)  # those that wrote anything
    world_size: int | None = None
    alone: int = 0  # processes that announced a world of one
    labelled: dict[int, Wait] = field(default_factory=dict)  # by torch's `[rank3]` label
    unlabelled: dict[int, Wait] = field(default_factory=dict)  # by the rank within the group, or a launcher's label
    nameless: Wait | None = None  # the first report that names no rank at all
    groups: dict[int, int] = field(default_factory=dict)  # rank: the process group in which it timed out
    progress: dict[int, tuple[int, int]] = field(default_factory=dict)  # rank: collectives entered, and finished
    late: set[int] = field(default_factory=set)  # named by monitored_barrier
    raised: dict[int, tuple[str, str]] = field(default_factory=dict)  # rank: its own exception, and the place
    exits: dict[int, tuple[int, str]] = field(default_factory=dict)  # rank: exit code, and the place
    restarted: set[str] = field(default_factory=set)  # logs in which the job started again after a timeout
    _traces: dict[int | None, Trace] = field(default_factory=dict)

    def read(self, source: str, blocks: Iterable[str]) -> None:
        """Add one log."""
        self.sources.append(source)
        self._traces.clear()
        scanner = Scanner(source)
        for hit in scanner.scan(blocks):
            self._count(hit)
            if source not in self.restarted and (note := getattr(self, f"_note_{hit.kind.name.lower()}", None)):
                note(hit)
        self.ranks |= scanner.ranks

    def first(self, *kinds: Message) -> Hit | None:
        """The first message of the first of these kinds that was seen."""
        return next((self.examples[kind][0] for kind in kinds if kind in self.examples), None)

    @property
    def waits(self) -> dict[int, Wait]:
        """Each rank's first report. The C++ runtime repeats a report without its label, which must not count twice."""
        echoes = {(wait.member, wait.seq) for wait in self.labelled.values()}
        others = {rank: wait for rank, wait in self.unlabelled.items() if (wait.member, wait.seq) not in echoes}
        return dict(sorted((others | self.labelled).items()))

    def _count(self, hit: Hit) -> None:
        self.counts[hit.kind] += 1
        kept = self.examples.setdefault(hit.kind, [])
        if len(kept) < _MOST_EXAMPLES and all(hit.text != other.text for other in kept):
            kept.append(hit)

    def _wait(self, hit: Hit, wait: Wait) -> None:
        """Keep a rank's first report, but a timeout over a lost connection."""
        rank = _writer(hit)
        if rank is None:
            self.nameless = self.nameless or wait
            return
        waits = self.unlabelled if hit.rank is None else self.labelled
        if rank not in waits or (wait.timed_out and not waits[rank].timed_out):
            waits[rank] = wait

    def _note_nccl_timeout(self, hit: Hit) -> None:
        work = hit.values["work"]
        numbers = {name: int(value) for name, value in re.findall(r"(\w+)=(\d{1,18}),", work)}
        seq, numel_in, numel_out = map(numbers.get, ("SeqNum", "NumelIn", "NumelOut"))
        op_type, ms = re.search(r"OpType=(\w+)", work), re.search(r"\(ms\)=(\d{1,18})", work)
        op = op_type[1] if op_type else ""
        seconds = int(ms[1]) / 1000 if ms else None
        self._wait(hit, Wait("NCCL", hit.place, op, seq, numel_in, numel_out, seconds, int(hit.values["member"])))

    def _note_nccl_first_call(self, hit: Hit) -> None:
        self._wait(hit, self._traced(hit, Wait("NCCL", hit.place, op="its first collective")))

    def _note_nccl_progress(self, hit: Hit) -> None:
        if (rank := _writer(hit)) is not None:
            self.groups.setdefault(rank, int(hit.values["group"]))

    def _note_nccl_dump(self, hit: Hit) -> None:
        if (rank := _writer(hit)) is not None:
            self.progress.setdefault(rank, (int(hit.values["entered"]), int(hit.values["finished"])))

    def _note_gloo_timeout(self, hit: Hit) -> None:
        self._wait(hit, self._traced(hit, Wait("gloo", hit.place, seconds=int(hit.values["ms"]) / 1000)))

    def _note_gloo_closed(self, hit: Hit) -> None:
        self._wait(hit, self._traced(hit, Wait("gloo", hit.place, timed_out=False)))

    def _note_barrier(self, hit: Hit) -> None:
        self.late.update(int(rank) for rank in hit.values["late"].split(",") if 0 < len(rank) <= 6)
        wait = Wait("gloo", hit.place, op="monitored_barrier", seconds=int(hit.values["ms"]) / 1000)
        self.labelled[hit.rank or 0] = self._traced(hit, wait)

    def _note_member(self, hit: Hit) -> None:
        rank, size = int(hit.values["number"]) - 1, int(hit.values["size"])
        if not 0 <= rank < size <= MOST_RANKS:
            return
        # A rank that starts after its own timeout is a restart. Any other rank may be from a log joined to this one.
        wait = self.labelled.get(rank) or self.unlabelled.get(rank)
        if wait and wait.place.startswith(f"{hit.source}:"):
            self.restarted.add(hit.source)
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
        if (rank := _first_rank(hit.values.get("who", hit.rank))) is not None:
            self.ranks.add(rank)
            self.exits.setdefault(rank, (int(hit.values["code"]), hit.place))

    def _note_traceback(self, hit: Hit) -> None:
        self._traces[_writer(hit)] = Trace()

    def _note_frame(self, hit: Hit) -> None:
        rank, file, function = _writer(hit), hit.values["file"], hit.values["function"]
        trace, name = self._traces.get(rank, Trace()), os.path.basename(file.replace("\\", "/"))
        if name == "distributed_c10d.py":
            trace = structs.replace(trace, op=trace.op or function)
        elif function in ("backward", "_engine_run_backward"):
            trace = structs.replace(trace, op="backward")
        elif not _LIBRARY.search(file):
            trace = structs.replace(trace, site=f"{name}:{hit.values['line']}", op="")
        self._traces[rank] = structs.replace(trace, stage=_LOOPS.get(name, trace.stage))

    def _note_error(self, hit: Hit) -> None:
        # Only torch's label shows that an exception went uncaught: a launcher's is also on those that were logged.
        rank, text = hit.rank, hit.lead + hit.text
        ends_traceback = rank in self._traces and _EXCEPTION_NAME.fullmatch(hit.lead)
        if rank is not None and ends_traceback and not _SYMPTOM.search(text):
            site = self._traces[rank].site
            self.raised.setdefault(rank, (text[:160] + if_known(" ({})", site), hit.place))

    def _traced(self, hit: Hit, wait: Wait) -> Wait:
        """Add what the traceback that ends in this message has shown."""
        trace = self._traces.get(_writer(hit), Trace())
        return structs.replace(wait, op=wait.op or trace.op, site=trace.site, stage=trace.stage)


def _writer(hit: Hit) -> int | None:
    """The best word on who wrote a message: torch's label, the message itself, then the launcher's label."""
    return _first_rank(hit.rank, hit.values.get("member"), hit.task)


def _first_rank(*numbers: int | str | None) -> int | None:
    """The first of these that can be a rank."""
    return next((int(number) for number in numbers if number is not None and 0 <= int(number) < MOST_RANKS), None)
