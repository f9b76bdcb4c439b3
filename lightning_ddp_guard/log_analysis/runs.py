"""Split a file into the runs of a job, and keep a summary of each that does not grow with its length.

``nohup``, ``>>``, a requeue and a launcher's restarts all add a run to the file of an earlier one. But the logs of one
run's nodes may be joined in a file too. So a line that starts a run begins a new one only if the log shows the old one
to be over. Where a launcher prints no such line, what follows its report of a failure is summed up twice, as part of
this run and as the next, until the log shows which it is.
"""

import re
from collections import Counter, deque
from collections.abc import Iterable

from msgspec import Struct, field, structs

from lightning_ddp_guard.log_analysis.exits import Exits, is_final
from lightning_ddp_guard.log_analysis.formats import Message
from lightning_ddp_guard.log_analysis.scanning import MOST_STEPS, Hit, LogPosition, Scanner
from lightning_ddp_guard.log_analysis.seen import Proof
from lightning_ddp_guard.log_analysis.tracebacks import Errors, site_of_stack
from lightning_ddp_guard.log_analysis.waits import Wait, wait_of
from lightning_ddp_guard.log_analysis.writers import RankResolver, Writer, as_rank, writer_of
from lightning_ddp_guard.records.incident import MOST_RANKS

_MOST_EXAMPLES = 16
_MOST_EARLIER = 20
_LONGEST_RUN_S = 60 * 24 * 3600  # torch's stamps have no year
# An error that holds one of these messages is no failure of its own, or has a verdict of its own.
_EXPLAINED = (
    Message.NCCL_CONNECT,
    Message.GLOO_CONNECT,
    Message.STORE_CONNECT,
    Message.STORE_SHORT,
    Message.NO_GPU,
    Message.GLOO_SIZES,
)
_TROUBLE = (Message.FAILURE, Message.ERROR, Message.ABORT, Message.EXIT, Message.FIRST_EXIT, Message.SRUN_EXIT)
_QUIET_LINES = 500  # more than a job writes as it ends, or has in its buffers
_FLUSHED_ROWS = 12  # a line from each rank of a node, and a warning at exit
_LAUNCHER = re.compile(r"torch.distributed|elastic|launch\.py|slurmstepd|srun:")
_PART = re.compile(r"(?<!dist)(?<!ddp)_$|(?:local|parallel) $", re.I)  # of the world, as in LOCAL_WORLD_SIZE
_NO_LAUNCH = re.compile(r"fail|error|exit|kill|abort|nnodes|node.rank", re.I)  # a report, or another node's command
_Process = tuple[int | None, str, str]  # its task, its host and the number that it announces


class Run(Struct):
    """What one file shows of one run. Every message is counted, and the first few of each kind are kept."""

    start: LogPosition
    end: LogPosition
    counts: Counter[Message] = field(default_factory=Counter)
    examples: dict[Message, list[Hit]] = field(default_factory=dict)
    latest: dict[Message, Hit] = field(default_factory=dict)
    raised: set[Message] = field(default_factory=set)  # the kinds that were part of an error, and no mere warning
    ranks: set[int] = field(default_factory=set)  # those that wrote anything
    listed: set[int] = field(default_factory=set)  # those that a launcher names, which may hide their lines
    world_size: int = 0
    alone: int = 0  # processes that announced a world of one
    waits: dict[tuple[Writer, bool], Wait] = field(default_factory=dict)  # by writer, and whether torch labelled it
    groups: dict[Writer, str] = field(default_factory=dict)  # the process group in which each timed out
    progress: dict[Writer, tuple[int, int]] = field(default_factory=dict)  # collectives entered, and finished
    late: set[int] = field(default_factory=set)  # named by monitored_barrier
    complaint: Hit | None = None  # the job's last line with a word for an error in it, before any exit
    errors: Errors = field(default_factory=Errors)
    exits: Exits = field(default_factory=Exits)
    resolver: RankResolver = field(default_factory=RankResolver)
    _starts: dict[str, dict[_Process, LogPosition]] = field(default_factory=dict)  # by wording and process
    _hosts: set[str] = field(default_factory=set)  # on which torchrun has summed up a failure
    _report: LogPosition | None = None  # where a launcher last reported a failure
    _has_tasks: bool = False  # a message has had a launcher's label

    def note(self, hit: Hit) -> None:
        self.counts[hit.kind] += 1
        self.latest[hit.kind] = hit
        kept = self.examples.setdefault(hit.kind, [])
        if len(kept) < _MOST_EXAMPLES and all(hit.text != other.text for other in kept):
            kept.append(hit)
        self._has_tasks |= hit.labels.task is not None
        self.resolver.note(hit)
        self.errors.note(hit)
        self.exits.note(hit)
        if hit.kind in _EXPLAINED:
            self.raised |= {hit.kind} if self.errors.explain(hit) else set()
        elif hit.kind == Message.COMPLAINT and not self.exits.kept and not _LAUNCHER.search(hit.lead + hit.trail):
            self.complaint = hit
        self._note_size(hit)
        if max(len(self.waits), len(self.groups), len(self.progress)) < 2 * MOST_RANKS:
            self._note_wait(hit)
        if is_final(hit):
            self._report = hit.at
        elif hit.kind == Message.SUMMARY and len(self._hosts) < MOST_RANKS:
            self._hosts.add(hit.values["host"])
        elif hit.kind in (Message.START, Message.MEMBER):
            self._report, (wording, process) = None, _starter(hit)
            if len(starts := self._starts.setdefault(wording, {})) < MOST_RANKS:
                starts[process] = hit.at

    def close(self, end: LogPosition) -> "Run":
        self.errors.close()
        self.end = end
        return self

    def quiet_from(self, at: LogPosition) -> LogPosition | None:
        """The last sign of trouble from here on, if the file goes on for long after it."""
        last = max([at, *(hit.at for kind, hit in self.latest.items() if kind in _TROUBLE)], key=lambda each: each.row)
        return last if self.end.line - last.line >= _QUIET_LINES else None

    def has_ended_for(self, hit: Hit) -> bool:
        """Whether a message comes from a launcher or a rank that has already ended."""
        if hit.kind == Message.SUMMARY:
            return hit.values["host"] in self._hosts
        return hit.kind in (Message.TRACEBACK, Message.NCCL_TIMEOUT) and hit.labels.rank in self.exits.ranks

    def has_ended_by(self, at: LogPosition) -> bool:
        """Whether training has gone on long after the launcher's report. On several nodes, the others may do that."""
        one_node = self.resolver.locals_are_ranks and Message.SRUN_EXIT not in self.counts
        return one_node and self._report is not None and at.steps - self._report.steps >= MOST_STEPS

    def starts_again(self, hit: Hit) -> bool:
        """Whether a message is the first line of another run."""
        if hit.labels.task is not None and not (self._has_tasks or self._starts) and self._has_raised():
            return True  # the launcher labels all of the job's lines, so an earlier command of the batch script raised
        if hit.kind == Message.COMMAND:  # torchrun has ended on the only node, and is started again
            ended = bool(self._hosts) or (self.exits.stopping and not self.exits.kept)  # a signal gets no summary
            return ended and self.resolver.locals_are_ranks and not _NO_LAUNCH.search(hit.lead + hit.trail)
        if hit.kind == Message.TRACKER_OPENED:  # the only first line of a script that has no launcher
            may_be_late_rank = self._report is None and bool(self._starts or self.ranks)
            return Message.TRACKER_CLOSED in self.counts and not may_be_late_rank and self._has_raised()
        if hit.kind not in (Message.START, Message.MEMBER):
            return False
        if self._report and self._report.clock and hit.at.clock:
            return not 0 <= self._report.clock - hit.at.clock < _LONGEST_RUN_S  # else it is another node's log
        wording, process = _starter(hit)
        if wording not in self._starts:
            return self.exits.stopping or self._report is not None
        if (before := self._starts[wording].get(process)) is None:
            return False  # another process of this run
        if self.waits or self.exits.kept or self.exits.stopping or hit.at.steps - before.steps >= MOST_STEPS // 2:
            return True
        return self._has_raised() or Message.FINISHED in self.counts

    def _has_raised(self) -> bool:
        self.errors.close()
        return any(failure.proof >= Proof.OUTERMOST for failure in self.errors.failures.all)

    def _note_size(self, hit: Hit) -> None:
        size = 0
        if hit.kind in (Message.SIZE, Message.MEMBER):
            size = int(hit.values["size"])
        elif hit.kind == Message.SETTING and not _PART.search(hit.lead) and int(hit.values["size"]) > 1:
            size = int(hit.values["size"])  # 1 is the default of a script's argument
        elif hit.kind == Message.PEERS:
            size = int(hit.values["peers"]) + 1
        elif hit.kind in (Message.EXIT, Message.RAY_WORKER) and (rank := as_rank(hit.values.get("who"))) is not None:
            self.listed.add(rank)
        if hit.kind == Message.MEMBER:
            if not 0 < int(hit.values["number"]) <= size <= MOST_RANKS:
                return
            self.ranks.add(int(hit.values["number"]) - 1)
            self.alone += size == 1
        if size <= MOST_RANKS:
            self.world_size = max(size, self.world_size)

    def _note_wait(self, hit: Hit) -> None:
        writer, labelled, values = writer_of(hit), hit.labels.rank is not None, hit.values
        if hit.kind == Message.NCCL_PROGRESS:
            # Older releases print only each rank's own count of its groups, in which 0 is the world.
            self.groups.setdefault(writer, values.get("guid") or f"#{values['group']}".replace("#0", "0"))
        elif hit.kind == Message.NCCL_DUMP:
            self.progress.setdefault(writer, (int(values["entered"]), int(values["finished"])))
        elif hit.kind == Message.NCCL_STACK and (own := self.waits.get((writer, labelled))):
            self.waits[writer, labelled] = structs.replace(own, site=own.site or site_of_stack(hit))
        elif hit.kind == Message.BARRIER:
            self.late.update(int(rank) for rank in values["late"].split(",") if 0 < len(rank) <= 6)
            writer, labelled = Writer(hit.labels.rank or 0), True
        if (wait := wait_of(hit, self.errors.trace_of(hit))) is None:
            return
        in_error = self.errors.explain(hit, fully=wait.timed_out)
        if (in_error or hit.kind != Message.PEER_LOST) and wait.says_more_than(self.waits.get((writer, labelled))):
            self.waits[writer, labelled] = wait


class Log(Struct, frozen=True):
    """One file's last run, and the runs just before it."""

    source: str
    last: Run
    earlier: list[Run]
    count: int  # of all its runs


class _Splitter:
    """Hands each message to its run."""

    def __init__(self, top: LogPosition) -> None:
        self.run, self.count = Run(top, top), 1
        self.earlier: deque[Run] = deque(maxlen=_MOST_EARLIER)
        self._sequel: Run | None = None  # what has followed the launcher's report
        self._in_summary = False

    def reach(self, at: LogPosition, ranks: set[int]) -> None:
        """Take in the lines up to here, which bear the labels of ``ranks``."""
        for run in filter(None, (self.run, self._sequel)):
            run.ranks |= ranks
        ranks.clear()
        if self._sequel and self.run.has_ended_by(at):
            # The last words of the old run's other ranks may have come after the report.
            self._begin(Run(self._sequel.start, at, ranks=self._sequel.ranks))

    def note(self, hit: Hit) -> None:
        if self.run.starts_again(hit):
            self._begin(Run(hit.at, hit.at))
        elif self._sequel and self.run.has_ended_for(hit):
            self._begin(self._sequel)
        for run in filter(None, (self.run, self._sequel)):
            run.note(hit)
        if (hit.kind == Message.EXIT and self._in_summary) or (is_final(hit) and not self._sequel):
            self._sequel, self._in_summary = Run(hit.at, hit.at), False
        self._in_summary |= hit.kind == Message.SUMMARY

    def close(self, end: LogPosition) -> Run:
        """The last run. No job trains on for long without one of its ranks, so such an end is another run's."""
        if self.earlier and self._is_flushed(end):
            self.run, self.count = self.earlier.pop(), self.count - 1
        waits = [wait.at for wait in self.run.close(end).waits.values()]
        quiet = self.run.quiet_from(max(waits, key=lambda at: at.row)) if waits else None
        if quiet and end.steps - quiet.steps >= MOST_STEPS:
            self._begin(Run(quiet, end))
        return self.run

    def _is_flushed(self, end: LogPosition) -> bool:
        """Whether the last run is only the first lines of the one before, which left a buffer as that exited."""
        banner, start = self.run.latest.get(Message.START), self.run.start
        if banner is None or end.steps > start.steps:
            return False
        if "OMP" in banner.text:
            return not banner.lead and end.row - start.row <= 2
        return Message.START not in self.earlier[-1].counts and end.row - start.row <= _FLUSHED_ROWS

    def _begin(self, run: Run) -> None:
        self.earlier.append(self.run.close(run.start))
        self.run, self._sequel, self.count = run, None, self.count + 1


def read_log(source: str, blocks: Iterable[str]) -> Log:
    scanner, runs = Scanner(source), _Splitter(LogPosition(source, line=1, row=0, steps=0))
    for hit in scanner.scan(blocks):
        runs.reach(hit.at, scanner.ranks)
        runs.note(hit)
    runs.reach(scanner.end, scanner.ranks)
    return Log(source, runs.close(scanner.end), list(runs.earlier), runs.count)


def _starter(hit: Hit) -> tuple[str, _Process]:
    """The wording of a line that starts a run, and what tells its process from the others that print it."""
    return re.sub(r"[\d\s]", "", hit.text), (hit.labels.task, hit.labels.host, hit.values.get("number", ""))
