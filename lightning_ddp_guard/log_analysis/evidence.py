"""What the logs of one run show together."""

from collections.abc import Sequence
from typing import TypeVar

from lightning_ddp_guard.log_analysis.formats import Message
from lightning_ddp_guard.log_analysis.runs import Run
from lightning_ddp_guard.log_analysis.scanning import WENT_ON, Hit, LogPosition
from lightning_ddp_guard.log_analysis.waits import Wait
from lightning_ddp_guard.log_analysis.writers import Writer, joint_resolver

_Fact = TypeVar("_Fact")


class Evidence:
    """The summaries of a run's files, joined, with ranks for their writers."""

    def __init__(self, runs: Sequence[Run]) -> None:
        self.runs = {run.start.source: run for run in runs}
        self.ranks = {rank for run in runs for rank in run.ranks | run.listed}
        self.late = {rank for run in runs for rank in run.late}
        self.world_size = max((run.world_size for run in runs), default=0) or None
        self.errors = [failure for run in runs for failure in run.errors.failures.all]
        self.ended_well = self.first(Message.FINISHED, Message.DONE) is not None
        if not self.ended_well:
            self.errors += [run.exits.stop for run in runs if run.exits.stop]
        self.exits = [each for run in runs for each in run.exits.kept.values()]
        named = {writer.rank for run in runs for writer, _ in run.waits if writer.rank is not None}
        self.rank_of = joint_resolver([run.resolver for run in runs], self.ranks | named, self.world_size).rank_of
        self.groups = self._by_rank([run.groups for run in runs])
        self.progress = self._by_rank([run.progress for run in runs])
        self.waits, self.nameless = self._reports()

    def examples(self, *kinds: Message) -> list[Hit]:
        """The first few messages of these kinds that differ."""
        return [hit for kind in kinds for run in self.runs.values() for hit in run.examples.get(kind, ())]

    def first(self, *kinds: Message) -> Hit | None:
        """The first message of the first of these kinds that was seen."""
        return next(iter(self.examples(*kinds)), None)

    def latest(self, kind: Message) -> list[Hit]:
        """The last message of this kind in each file."""
        return [run.latest[kind] for run in self.runs.values() if kind in run.latest]

    def lasting(self, *kinds: Message) -> Hit | None:
        """As ``first``, but not of a kind that the job got over, such as a connection that a retry made."""
        return self.first(*(kind for kind in kinds if not all(self.went_on(hit.at) for hit in self.latest(kind))))

    def went_on(self, at: LogPosition) -> bool:
        """Whether the job took further steps after this, wrote on for long, or says that it came to a good end."""
        done = not self.exits and self.finished_after(at, Message.DONE)
        wrote_on = not self.failed and self.runs[at.source].quiet_from(at) is not None
        return self.steps_after(at) >= WENT_ON or self.finished_after(at) or done or wrote_on

    def steps_after(self, at: LogPosition) -> int:
        return self.runs[at.source].end.steps - at.steps

    def rows_after(self, at: LogPosition) -> int:
        return self.runs[at.source].end.row - at.row

    def finished_after(self, at: LogPosition, kind: Message = Message.FINISHED) -> bool:
        if end := self.runs[at.source].latest.get(kind):
            return at.before(end.at)
        return not self.failed and bool(self.first(kind))  # standard output and error went to two files

    def heard(self, size: int) -> set[int]:
        """The ranks whose output is in these files. Nodes hold consecutive ranks, and each holds equally many."""
        heard: set[int] = set()
        for run in self.runs.values():
            own = run.ranks.union(rank for writer, _ in run.waits if (rank := self.rank_of(writer)) is not None)
            if len(own) > size / 2:
                return set(range(size))
            if own:
                heard.update(range(min(own), max(own) + 1))
        return heard

    @property
    def took_steps(self) -> bool:
        return any(self.steps_after(run.start) for run in self.runs.values())

    @property
    def failed(self) -> bool:
        """Whether a process is known to have waited in vain, or to have ended badly."""
        return bool(self.waits or self.nameless or self.exits)

    @property
    def reports(self) -> list[Wait]:
        """The waits of all ranks, and one that names no rank."""
        return [*self.waits.values(), *filter(None, [self.nameless])]

    @property
    def first_timeouts(self) -> list[LogPosition]:
        """Where each log first reports a timeout."""
        moments = sorted((wait.at for wait in self.reports if wait.timed_out), key=lambda at: -at.row)
        return list({at.source: at for at in moments}.values())

    def _by_rank(self, facts: Sequence[dict[Writer, _Fact]]) -> dict[int, _Fact]:
        """The first fact for each rank."""
        ranked = [(self.rank_of(writer), fact) for each in facts for writer, fact in each.items()]
        return {rank: fact for rank, fact in reversed(ranked) if rank is not None}

    def _reports(self) -> tuple[dict[int, Wait], Wait | None]:
        """Each rank's first report, and the first that names no rank."""
        labelled: dict[int | None, Wait] = {}
        others: dict[int | None, Wait] = {}
        for run in self.runs.values():
            for (writer, has_label), wait in run.waits.items():
                waits, rank = labelled if has_label else others, self.rank_of(writer)
                if wait.says_more_than(waits.get(rank)):
                    waits[rank] = wait
        # The C++ runtime repeats a report without its label, which must not count twice.
        echoes = {(wait.member, wait.seq) for wait in labelled.values()}
        own = {rank: wait for rank, wait in others.items() if (wait.member, wait.seq) not in echoes} | labelled
        return dict(sorted((rank, wait) for rank, wait in own.items() if rank is not None)), others.get(None)
