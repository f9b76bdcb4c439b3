"""Which of a job's failures came first.

The order of the lines is weak evidence: logs are buffered, merged and split, and SLURM reports an out-of-memory kill
long after it. So failures are sifted by what can cause what, and their order decides only among equals:

1. What the job survived is dropped, and so is what followed from a wait or from the scheduler's stop.
2. Of the rest, the strongest are the causes: an error, else a death, else a sign such as a stuck watchdog.
3. Those that are alike are one cause. If it names no rank, it takes one from the weaker failures that it explains.
"""

import re
from collections.abc import Sequence

from msgspec import Struct, structs

from lightning_ddp_guard.diagnosis.failures import NAMED, Blame, FailureKind, Strength, signal_of
from lightning_ddp_guard.log_analysis.evidence import Evidence
from lightning_ddp_guard.log_analysis.formats import Message
from lightning_ddp_guard.log_analysis.scanning import MOST_STEPS, WENT_ON
from lightning_ddp_guard.log_analysis.seen import Proof, SeenFailure
from lightning_ddp_guard.records import group_by

_MOST_CAUSES = 4
_UNREACHABLE = (Message.NCCL_CONNECT, Message.GLOO_CONNECT, Message.STORE_CONNECT)
_CLOSING_STEPS = 2 * WENT_ON  # as a script ends, each of its bars is drawn once more
_CLOSING_ROWS = 12  # that may follow the error in which a file ends
# What a process gets from the pipe or socket of one that has died, or from an extension that another failed to build.
_OTHER_END_GONE = re.compile(
    r"EOFError|BrokenPipe|Connection(Reset|Refused)Error|FileNotFoundError.* or directory$"
    r"|ImportError: \S*/torch_extensions/\S*( cannot open|$)"
)


class RootCause(Struct, frozen=True):
    """Failures that are alike, and that nothing else explains. An exception that the table lacks has the kind None."""

    kind: FailureKind | None
    first: SeenFailure
    ranks: dict[int, SeenFailure]
    unnamed: int = 0  # processes that raised it with no rank on their lines

    @property
    def place(self) -> str:
        """Where it first shows, which may be before the message that names it."""
        return _earliest([self.first, *self.ranks.values()]).at.place


def find_causes(evidence: Evidence) -> list[RootCause]:
    """The failures inside the job that nothing else in the log explains, the earliest first."""
    failures = _without_aftermath(evidence, _lasting(evidence))
    failures = _first_of_each_rank(evidence, _confirmed(evidence, failures))
    strength = min(map(_strength, failures), default=Strength.VAGUE)
    unreachable = evidence.lasting(*_UNREACHABLE)
    if strength == Strength.VAGUE or (strength == Strength.SIGN and unreachable):
        return []
    strongest = [failure for failure in failures if _strength(failure) == strength]
    names = {failure.kind.name for failure in strongest if failure.kind}
    causes = _grouped(evidence, [failure for failure in strongest if not _gives_way(failure, names)])
    return _with_ranks(evidence, causes, failures)[:_MOST_CAUSES]


def find_stops(evidence: Evidence) -> list[RootCause]:
    """The scheduler's or the terminal's reasons for ending the job."""
    return _grouped(evidence, [stop for stop in _stops(evidence) if _strength(stop) != Strength.VAGUE])


def find_vague(evidence: Evidence) -> list[RootCause]:
    """A failure that says little, if at least it came before every other sign of trouble."""
    vague = [error for error in evidence.errors if _strength(error) == Strength.VAGUE and not error.is_stop]
    vague = [error for error in vague if not _survived(evidence, error) and not error.follows]
    vague += [stop for stop in _stops(evidence) if _strength(stop) == Strength.VAGUE]
    return _grouped(evidence, vague)[:1] if _came_first(evidence, vague) else []


def find_any(evidence: Evidence) -> list[RootCause]:
    """For a job that failed of no cause in the log: the first error after which it got no further, whatever it is."""
    last = [error for error in evidence.errors if not error.is_stop and not _survived(evidence, error)]
    last = [error for error in last if error.kind is None or error.follows or error.proof >= Proof.OUTERMOST]
    last = [error for error in last if error.proof >= Proof.OUTERMOST or evidence.exits]
    last = [error for error in last if not error.is_report]
    if surest := max((error.proof for error in last), default=None):
        return _grouped(evidence, [error for error in last if error.proof == surest])[:1]
    return []


def _came_first(evidence: Evidence, failures: Sequence[SeenFailure]) -> bool:
    """Whether in each file one of these stands before every wait and every exit."""
    trouble = [wait.at for wait in evidence.reports] + [each.failure.at for each in evidence.exits]
    starts = {failure.at.source: failure.at for failure in sorted(failures, key=lambda failure: -failure.at.row)}
    return all(at.source in starts and starts[at.source].before(at) for at in trouble)


def _strength(failure: SeenFailure) -> Strength:
    if failure.kind:
        return failure.kind.strength
    # Inside a collective, any exception may come from a peer's absence.
    if failure.op not in ("", "backward") or _OTHER_END_GONE.match(failure.text):
        return Strength.SIGN
    return Strength.CAUSE


def _gives_way(failure: SeenFailure, names: set[str]) -> bool:
    return failure.kind is not None and not names.isdisjoint(failure.kind.gives_way_to)


def _stops(evidence: Evidence) -> list[SeenFailure]:
    """A scheduler leaves a job time for more steps, so only a good end shows that the job outlived its stop."""
    stops = [stop for stop in evidence.errors if stop.is_stop and not evidence.finished_after(stop.at)]
    return [stop for stop in stops if not stop.raised or evidence.steps_after(stop.at) < MOST_STEPS]


def _lasting(evidence: Evidence) -> list[SeenFailure]:
    """The errors that the job did not survive, and the exits whose status says something."""
    errors = [error for error in evidence.errors if not error.follows and not error.is_stop]
    lasting = [error for error in errors if not _survived(evidence, error)]
    if not any(error.raised for error in lasting) and _exited_on_error(evidence):
        # Until the launcher notices, other ranks may go on loading or accumulating.
        lasting += [error for error in errors if error.raised and evidence.steps_after(error.at) < MOST_STEPS]
    return lasting + [each.failure for each in evidence.exits if each.failure.kind]


def _survived(evidence: Evidence, error: SeenFailure) -> bool:
    is_weak = error.follows or _strength(error) >= (Strength.SIGN if error.raised else Strength.DEATH)
    if is_weak and not error.site and not evidence.failed and evidence.ended_well:
        return True  # connections break and workers die as a job shuts down
    if error.proof >= Proof.OUTERMOST:
        finished = not evidence.failed and evidence.finished_after(error.at)
        if error.proof == Proof.OUTERMOST:
            return finished or evidence.steps_after(error.at) >= _CLOSING_STEPS
        return finished or (not evidence.failed and evidence.steps_after(error.at) >= MOST_STEPS)
    return evidence.went_on(error.at)


def _exited_on_error(evidence: Evidence) -> bool:
    """Whether a process ended as Python does after an uncaught exception, and not because it had waited."""
    exits = [each for each in evidence.exits if signal_of(each.status) is None]
    return any(evidence.rank_of(each.failure.writer) not in evidence.waits for each in exits)


def _without_aftermath(evidence: Evidence, failures: Sequence[SeenFailure]) -> list[SeenFailure]:
    """Without what follows from a wait or a stop."""
    waits, timeouts = evidence.waits, evidence.first_timeouts
    stops = [stop.first.at for stop in find_stops(evidence)]
    if _came_first(evidence, _stops(evidence)):  # then no launcher stopped the job for a failure in this log
        stops = [stop.first.at for stop in _grouped(evidence, _stops(evidence))]
    first_exits = {each.failure.at for each in evidence.exits if each.first}

    def is_aftermath(failure: SeenFailure) -> bool:
        rank, kind, at = evidence.rank_of(failure.writer), failure.kind, failure.at
        # An exception with no rank may be any rank's.
        writers = range(evidence.world_size or 0) if rank is None and failure.raised else [rank]
        if writers and all(each in waits and waits[each].at.before(at) for each in writers):
            return True
        if kind and kind.strength == Strength.CAUSE:
            return False
        if any(stop.before(at) or (failure.proof == Proof.EXITED and not at.before(stop)) for stop in stops):
            return True
        by_launcher = kind is NAMED["killed"] and failure.proof == Proof.EXITED and at not in first_exits
        if rank is not None and _strength(failure) < Strength.SIGN and not by_launcher:
            return False
        return any(timeout.before(at) for timeout in timeouts)

    return [failure for failure in failures if not is_aftermath(failure)]


def _confirmed(evidence: Evidence, failures: Sequence[SeenFailure]) -> list[SeenFailure]:
    """Without those that a healthy job may print too, unless the way in which the job ended bears them out."""
    sure = [failure for failure in failures if not _is_doubtful(failure)]
    died = any(_strength(failure) <= Strength.DEATH and failure.proof > Proof.LOGGED for failure in sure)
    exited = _exited_on_error(evidence)
    logged = [failure for failure in failures if _is_doubtful(failure) and failure.proof == Proof.LOGGED]
    gists = {failure.gist for failure in sure}
    failed = exited or evidence.reports or evidence.lasting(Message.STORE_SHORT, *_UNREACHABLE)
    # Other processes may have logged the same error as they ended.
    sure += [failure for failure in logged if failure.gist in gists or (failed and not died)]
    if not (failed or sure) and not evidence.ended_well:
        # The file ends in it. With no traceback, nothing at all may follow.
        for each in logged:
            if evidence.rows_after(each.repeated_at or each.at) <= (_CLOSING_ROWS if each.site else 1):
                sure.append(each)
    if not sure and exited and not evidence.reports:
        sure += [failure for failure in failures if failure.kind]
    return sure


def _is_doubtful(failure: SeenFailure) -> bool:
    if failure.kind is None:
        return failure.proof < Proof.OUTERMOST
    return failure.kind.survivable and failure.proof == Proof.MENTIONED


def _first_of_each_rank(evidence: Evidence, failures: Sequence[SeenFailure]) -> list[SeenFailure]:
    """A process dies of one error: its first of a known kind, or else its first. It may have caught a lack, though."""
    kept = []
    for rank, own in group_by(failures, lambda failure: evidence.rank_of(failure.writer)).items():
        first = min(filter(_is_fatal, own), key=lambda failure: (failure.kind is None, failure.at.row), default=None)
        # Errors with no rank may be of different processes.
        kept += [failure for failure in own if rank is None or not _is_fatal(failure) or failure is first]
    return kept


def _is_fatal(failure: SeenFailure) -> bool:
    may_be_caught = failure.kind is not None and failure.kind.survivable and failure.proof == Proof.LOGGED
    return failure.raised and not may_be_caught


def _grouped(evidence: Evidence, failures: Sequence[SeenFailure]) -> list[RootCause]:
    # Where processes printed at once, a text may be cut short or run on.
    gists = sorted({failure.gist for failure in failures})
    stems: dict[str, str] = {}
    for before, gist in zip(["\n", *gists], gists, strict=False):
        stem = stems.get(before, before)
        stems[gist] = stem if ":" in stem and gist.startswith(stem) else gist
    groups = group_by(failures, lambda failure: stems[failure.gist]).values()
    causes = [_cause(evidence, alike) for alike in groups][: 8 * _MOST_CAUSES]
    # Where the log shows no order, a kind that the table knows goes first.
    firsts = [cause.first.at for cause in causes]
    return sorted(causes, key=lambda cause: (sum(at.before(cause.first.at) for at in firsts), cause.kind is None))


def _cause(evidence: Evidence, alike: Sequence[SeenFailure]) -> RootCause:
    first = _earliest(alike)
    if first.kind is None:  # the words that most processes agree on
        texts = group_by(alike, lambda failure: (failure.text, failure.then)).values()
        best = max(texts, key=lambda same: (bool(same[0].then), not same[0].garbled, sum(each.copies for each in same)))
        first = structs.replace(best[0], at=first.at)
    unnamed = [failure for failure in alike if failure.raised and evidence.rank_of(failure.writer) is None]
    # A process may log its error and then raise it.
    copies = [sum(each.copies for each in same) for same in group_by(unnamed, lambda failure: failure.proof).values()]
    ranks, count = _by_rank(evidence, alike), max(copies, default=0)
    # A parent passes on the error of only the first of them.
    return RootCause(first.kind, first, ranks if count <= len(ranks) else {}, count)


def _by_rank(evidence: Evidence, failures: Sequence[SeenFailure]) -> dict[int, SeenFailure]:
    """The first of these failures for each rank that they name."""
    alike = group_by(failures, lambda failure: evidence.rank_of(failure.writer))
    return {rank: own[0] for rank, own in alike.items() if rank is not None}


def _earliest(failures: Sequence[SeenFailure]) -> SeenFailure:
    earliest = failures[0]
    for failure in failures:
        if failure.at.before(earliest.at):
            earliest = failure
    return earliest


def _with_ranks(evidence: Evidence, causes: list[RootCause], failures: Sequence[SeenFailure]) -> list[RootCause]:
    """Add to the first cause the deaths that it explains. If it names no rank, unknown errors and exits may."""
    first, *others = causes
    if first.kind and first.kind.blame != Blame.RANK:
        return causes
    names = {first.kind.name} if first.kind else set()
    deaths = [failure for failure in failures if _strength(failure) == Strength.DEATH or _gives_way(failure, names)]
    unknown = [failure for failure in failures if failure.kind is None]
    ranks = first.ranks
    if not ranks and not first.first.raised:
        # A rank's own words come first: SLURM may mark every task of a step that ran out of memory.
        printed = [failure for failure in deaths + unknown if failure.proof != Proof.EXITED]
        ranks = _by_rank(evidence, printed) or _by_rank(evidence, deaths) or _first_exit(evidence, first.first)
        others = [cause for cause in others if cause.kind]
    elif not ranks and first.unnamed == 1 and not any(cause.unnamed for cause in others):
        ranks = _by_rank(evidence, deaths) or _first_exit(evidence, first.first)
    earlier = {rank: death for rank, death in _by_rank(evidence, deaths).items() if rank in ranks}
    ranks = ranks | {rank: death for rank, death in earlier.items() if death.at.before(ranks[rank].at)}
    return [structs.replace(first, ranks=ranks), *others]


def _first_exit(evidence: Evidence, error: SeenFailure) -> dict[int, SeenFailure]:
    """The rank that failed first without having waited. Unless others may have raised this error too."""
    statuses = {evidence.rank_of(each.failure.writer): each.status for each in evidence.exits}
    failed = [rank for rank in statuses if rank is not None and rank not in evidence.waits]
    rivals = [rank for rank in failed[1:] if evidence.nameless or signal_of(statuses[rank]) is None]
    return {failed[0]: error} if failed and not rivals else {}
