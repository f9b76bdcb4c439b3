"""Which rank a launcher's number stands for.

Only torch's ``[rank3]`` is certain. srun's tasks are ranks when srun starts the ranks itself, and nodes when it starts
torchrun. A local rank is the rank only on the first node. The log shows which holds, but perhaps only at its end.
"""

from collections.abc import Sequence

from msgspec import Struct, field

from lightning_ddp_guard.log_analysis.formats import Message
from lightning_ddp_guard.log_analysis.scanning import Hit
from lightning_ddp_guard.records.incident import MOST_RANKS

MOST_WRITERS = 2**14  # whose errors are kept. Processes may come and go for as long as a job runs.
_LARGEST_NODE = 8


class Writer(Struct, frozen=True):
    """A process, by whatever numbers a message gives it."""

    rank: int | None = None
    task: int | None = None  # a launcher's label on its lines
    srun_task: int | None = None  # in srun's own report
    local: int | None = None
    pid: int | None = None
    host: str = ""


class RankResolver(Struct):
    """Tells a ``Writer``'s rank, from what the logs have shown of the launchers' numbers."""

    pids: dict[int, int] = field(default_factory=dict)  # pid: rank
    labels_are_ranks: bool = True
    srun_starts_ranks: bool = True
    locals_are_ranks: bool = True

    def note(self, hit: Hit) -> None:
        labels, values = hit.labels, hit.values
        if hit.kind in (Message.NODE_LAUNCHER, Message.FIRST_EXIT, Message.EXIT):
            self.srun_starts_ranks = False
        if hit.kind == Message.NODE_LAUNCHER and labels.task is not None and "[default" not in hit.lead:
            self.labels_are_ranks = False  # a node's launcher has this label, and so have all its ranks
        if None not in (labels.rank, labels.task) and labels.rank != labels.task and not labels.inherited:
            self.labels_are_ranks = False
        if "who" in values and values.get("local", values["who"]) != values["who"]:
            self.labels_are_ranks = self.locals_are_ranks = False
        if "pid" in values and (rank := as_rank(values.get("who"))) is not None and len(self.pids) < MOST_RANKS:
            self.pids[int(values["pid"])] = rank

    def rank_of(self, writer: Writer) -> int | None:
        guesses = [writer.rank]
        if writer.pid is not None:
            guesses.append(self.pids.get(writer.pid))
        if self.labels_are_ranks:
            guesses.append(writer.task)
        if self.srun_starts_ranks:
            guesses.append(writer.srun_task)
        if self.locals_are_ranks:
            guesses.append(writer.local)
        return as_rank(*guesses)


def joint_resolver(files: Sequence[RankResolver], ranks: set[int], world_size: int | None) -> RankResolver:
    """What holds for all files. Local ranks count as ranks only in what looks like the one log of one node."""
    one_node = len(files) == 1 and max(*ranks, (world_size or 1) - 1, 0) < _LARGEST_NODE and min(ranks, default=0) <= 1
    return RankResolver(
        {pid: rank for each in files for pid, rank in each.pids.items()},
        all(each.labels_are_ranks for each in files),
        all(each.srun_starts_ranks for each in files),
        one_node and files[0].locals_are_ranks,
    )


def writer_of(hit: Hit) -> Writer:
    """Who wrote a message. Its rank within a group is its rank only where torch has put no label."""
    labels = hit.labels
    if (rank := as_rank(labels.rank, hit.values.get("member"))) is not None:
        return Writer(rank)
    return Writer(task=labels.task, pid=labels.pid, host=labels.host)


def subject_of(hit: Hit) -> Writer:
    """The process of which a launcher speaks."""
    pid = int(hit.values["pid"]) if "pid" in hit.values else None
    return Writer(as_rank(hit.values.get("who")), local=as_rank(hit.values.get("local")), pid=pid)


def subjects_of(hit: Hit) -> tuple[Writer, ...]:
    """The same for a message that may list several ranks."""
    listed = [as_rank(number[:9]) for number in hit.values.get("ranks", "").split(",") if number]
    return tuple(map(Writer, listed)) or (subject_of(hit),)


def as_rank(*numbers: int | str | None) -> int | None:
    """The first of these that can be a rank."""
    return next((int(number) for number in numbers if number is not None and 0 <= int(number) < MOST_RANKS), None)
