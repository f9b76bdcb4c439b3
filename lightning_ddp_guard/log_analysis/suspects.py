"""Who waited and who did not, in a job whose collective did not end.

A rank that reports a timeout was waiting, so the fault is seldom its own. The suspects are the first of these that the
log shows: ranks that were provably elsewhere, ranks whose call differs from the commonest, and all the others. But a
rank's silence counts only if the log would hold that rank's report had it made one.
"""

from collections import Counter

from msgspec import Struct

from lightning_ddp_guard.diagnosis.failures import signal_of
from lightning_ddp_guard.log_analysis.evidence import Evidence
from lightning_ddp_guard.log_analysis.formats import Message
from lightning_ddp_guard.log_analysis.waits import SET_UP, Wait
from lightning_ddp_guard.records import group_by

PAIRED = ("send", "recv", "coalesced")
# What FSDP and ZeRO-3 do for each module.
SHARDED = ("allgatherbase", "reducescatterbase", "allgatherintotensorcoalesced", "reducescattertensorcoalesced")
# Operations in which every rank must pass the same number of elements.
_EVEN = ("allreduce", "broadcast", "allgather", "reduce", *SHARDED)
_SIGABRT = 6


class Sides(Struct, frozen=True):
    """The ranks of the job, by what the log says of them."""

    waits: dict[int, Wait]
    typical: Wait  # the commonest report
    waiting: tuple[int, ...]
    blocked: set[int]  # no report of their own, but signs that they too were inside a collective
    proved: dict[int, str]  # rank: what shows that it was not in the collective
    differing: tuple[int, ...]
    spoke: dict[int, str]  # rank: the error that it printed in place of a timeout
    silent: tuple[int, ...]
    thin: bool  # the log is too incomplete for the silence of a rank to count against it
    size: int | None
    subgroup: bool
    groups: dict[int, str]  # rank: its process group, if the ranks timed out in several

    @property
    def suspects(self) -> tuple[int, ...]:
        return tuple(sorted(self.proved or self.differing or [*self.spoke, *(() if self.thin else self.silent)]))


def take_sides(evidence: Evidence) -> Sides | None:
    """None if no rank has reported a wait."""
    if (typical := _typical(evidence)) is None:
        return None
    waits = evidence.waits
    at_least = max({*evidence.ranks, *waits, *evidence.progress}, default=-1) + 1
    size, subgroup = _extent(evidence, typical, at_least)
    proved = dict.fromkeys(evidence.late, "did not reach monitored_barrier")
    if typical.op == SET_UP and 0 not in waits and waits and all(wait.member == rank for rank, wait in waits.items()):
        proved[0] = "did not set NCCL up for the others"
    # The C++ runtime repeats a timeout under its rank within the group, which may be another's rank in the job.
    errors = [error for error in evidence.errors if "Watchdog caught" not in error.text]
    printed = {evidence.rank_of(error.writer): error.text for error in errors}
    blocked = set(evidence.groups) - set(waits)
    for rank, (entered, finished) in evidence.progress.items():
        if entered > finished and rank not in waits:
            blocked.add(rank)
        elif rank not in waits and rank not in blocked and not subgroup:  # the counts are of the default group
            proved.setdefault(rank, f"in no collective: the last that it entered was number {entered}")
    blocked |= _aborted(evidence, typical).difference(waits, proved, printed)
    waiting = tuple(sorted({*waits, *blocked} - set(proved)))

    absent = set(range(size or at_least)).difference(waiting, proved)
    spoke = {rank: printed[rank] for rank in sorted(absent) if rank in printed}
    silent = tuple(sorted(absent.difference(spoke)))
    # With a report that names no rank, any silent rank may be its writer.
    unsure = evidence.nameless is not None or evidence.first(Message.MERGED) is not None
    # If a subgroup waited and most of the job is silent, most of those ranks are not its members.
    unsure |= subgroup and len(silent) > len(waiting)
    # A job of unknown size may have further ranks, so only a few gaps among many reports stand out.
    unsure |= size is None and len(silent) >= len(waiting)
    thin = bool(silent) and (unsure or not evidence.heard(size or at_least).issuperset(silent))
    differing, typical = _mismatch(evidence, subgroup) or ((), typical)
    groups = evidence.groups if len(set(evidence.groups.values())) > 1 else {}
    return Sides(waits, typical, waiting, blocked, proved, differing, spoke, silent, thin, size, subgroup, groups)


def _typical(evidence: Evidence) -> Wait | None:
    """The commonest report. A lost connection counts only where nobody timed out."""
    reports = evidence.reports
    if not reports and (hit := evidence.first(Message.NCCL_TIMEOUT_BARE, Message.NCCL_DUMP, Message.NCCL_PROGRESS)):
        return Wait("NCCL", hit.at)
    reports = [wait for wait in reports if wait.timed_out] or reports
    votes = Counter(map(_call, reports))
    return max(reports, key=lambda wait: votes[_call(wait)], default=None)


def _aborted(evidence: Evidence, typical: Wait) -> set[int]:
    """The ranks that ended as NCCL's watchdog ends one that waits. A launcher may show the lines of only some ranks."""
    if typical.backend != "NCCL" or not typical.timed_out:
        return set()
    aborts = [each.failure for each in evidence.exits if signal_of(each.status) == _SIGABRT]
    ranks = [evidence.rank_of(abort.writer) for abort in aborts if typical.at.before(abort.at)]
    return {rank for rank in ranks if rank is not None}


def _extent(evidence: Evidence, typical: Wait, at_least: int) -> tuple[int | None, bool]:
    """The job's size if it is known, and whether the wait was in a subgroup. The log names ``at_least`` ranks."""
    size, implied = evidence.world_size, typical.group_size
    renumbered = any(wait.member not in (None, rank) for rank, wait in evidence.waits.items())
    smaller = implied is not None and implied < max(size or 0, at_least)
    if size is None and not renumbered and not smaller:
        size = implied
    if size is not None and size < at_least:
        size = None
    return size, renumbered or smaller or len(set(evidence.groups.values())) > 1


def _call(wait: Wait) -> tuple[int | None, str, int | None]:
    """What must be the same in the reports of ranks that made the same call."""
    return wait.seq, wait.op, wait.numel_in if wait.plain_op in _EVEN else None


def _mismatch(evidence: Evidence, subgroup: bool) -> tuple[tuple[int, ...], Wait] | None:
    """At the first number under which calls differ: the ranks that left the commonest call, and that call.

    If none is commonest, all are named. Ranks rightly differ across groups, so there the log must name the group.
    """
    waits, groups = evidence.waits, evidence.groups
    # Only NCCL numbers its calls, and a send rightly differs from its receive.
    if any(wait.plain_op in PAIRED for wait in waits.values()):
        return None
    ranks = [rank for rank, wait in waits.items() if wait.seq is not None]
    if subgroup:
        ranks = [rank for rank in ranks if not groups.get(rank, "#").startswith("#")]
    places = group_by(ranks, lambda rank: (waits[rank].seq or 0, groups[rank] if subgroup else ""))
    for _, together in sorted(places.items()):
        commonest, *others = sorted(group_by(together, lambda rank: _call(waits[rank])).values(), key=len, reverse=True)
        if others:
            innocent = commonest if len(commonest) > len(others[0]) else ()
            return tuple(sorted(set(together).difference(innocent))), waits[commonest[0]]
    return None
