"""Which of a job's failures came first.

The order of the lines is weak evidence: logs are buffered, merged and split, and SLURM reports an out-of-memory kill
long after it. So failures are sifted by what can cause what, and their order decides only among equals:

1. What the job survived is dropped, and so is what followed from a wait or from the scheduler's stop.
2. Of the rest, the strongest are the causes: an error, else a death, else a sign such as a stuck watchdog.
3. A cause that names no rank takes it from the weaker failures that it explains.
"""

import re
from collections.abc import Sequence

from msgspec import Struct

from lightning_ddp_guard.diagnosis.failures import NAMED, Blame, FailureKind, Strength, signal_of
from lightning_ddp_guard.log_analysis.errors import Proof, SeenFailure
from lightning_ddp_guard.log_analysis.evidence import Evidence
from lightning_ddp_guard.log_analysis.formats import Message
from lightning_ddp_guard.log_analysis.scanning import MOST_STEPS
from lightning_ddp_guard.records import group_by

# What a process gets from the pipe or socket of one that has died, such as its DataLoader worker.
_OTHER_END_GONE = re.compile(r"EOFError|BrokenPipe|Connection(Reset|Refused)Error|FileNotFoundError.* or directory$")


class RootCause(Struct, frozen=True):
    """The failures of one kind that nothing else explains. An exception that the table lacks has the kind None."""

    kind: FailureKind | None
    first: SeenFailure
    ranks: dict[int, SeenFailure]

    @property
    def place(self) -> str:
        """Where it first shows, which may be before the message that names it."""
        return _earliest([self.first, *self.ranks.values()]).at.place


def find_causes(evidence: Evidence) -> list[RootCause]:
    """The failures inside the job that nothing else in the log explains, the earliest first."""
    failures = _without_aftermath(evidence, _lasting(evidence))
    failures = _first_of_each_rank(evidence, _confirmed(evidence, failures))
    strength = min(map(_strength, failures), default=Strength.VAGUE)
    unreachable = evidence.lasting(Message.NCCL_CONNECT, Message.GLOO_CONNECT, Message.STORE_CONNECT)
    if strength == Strength.VAGUE or (strength == Strength.SIGN and unreachable):
        return []
    strongest = [failure for failure in failures if _strength(failure) == strength]
    names = {failure.kind.name for failure in strongest if failure.kind}
    causes = _grouped(evidence, [failure for failure in strongest if not _gives_way(failure, names)])
    return _with_ranks(evidence, causes, failures)


def find_stops(evidence: Evidence) -> list[RootCause]:
    """The scheduler's or the terminal's reasons for ending the job."""
    return _grouped(evidence, [stop for stop in _stops(evidence) if _strength(stop) != Strength.VAGUE])


def find_vague(evidence: Evidence) -> list[RootCause]:
    """A failure that says little, if at least it came before every other sign of trouble."""
    vague = [failure for failure in _lasting(evidence) + _stops(evidence) if _strength(failure) == Strength.VAGUE]
    trouble = [wait.at for wait in evidence.reports] + [each.failure.at for each in evidence.exits.all]
    causes = _grouped(evidence, vague)
    starts = {failure.at.source: failure.at for failure in reversed(vague)}
    if all(at.source in starts and starts[at.source].before(at) for at in trouble):
        return causes[:1]
    return []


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
    """A job takes steps until it is killed, so only a good end shows that it outlived a stop, by being requeued."""
    return [stop for stop in evidence.errors.failures if stop.is_stop and not evidence.finished_after(stop.at)]


def _lasting(evidence: Evidence) -> list[SeenFailure]:
    """The errors that the job did not survive, and the exits whose status says something."""
    errors = [error for error in evidence.errors.failures if not error.follows and not error.is_stop]
    lasting = [error for error in errors if not _survived(evidence, error)]
    if not any(error.proof > Proof.MENTIONED for error in lasting) and _exited_on_error(evidence):
        # Until the launcher notices, other ranks may go on loading or accumulating.
        logged = [error for error in errors if error.proof == Proof.LOGGED]
        lasting += [error for error in logged if not evidence.went_on(error.at, MOST_STEPS)]
    return lasting + [each.failure for each in evidence.exits.all if each.failure.kind]


def _survived(evidence: Evidence, error: SeenFailure) -> bool:
    if error.proof == Proof.UNCAUGHT:
        return not evidence.failed and evidence.finished_after(error.at)
    if _strength(error) >= Strength.SIGN and not evidence.failed and evidence.first(Message.FINISHED):
        return True  # connections break as a job shuts down
    return evidence.went_on(error.at)


def _exited_on_error(evidence: Evidence) -> bool:
    """Whether a process ended as Python does after an uncaught exception, and not because it had waited."""
    waits, resolver = evidence.waits, evidence.resolver
    exits = [each for each in evidence.exits.all if signal_of(each.status) is None]
    return any(resolver.rank_of(each.failure.writer) not in waits for each in exits)


def _without_aftermath(evidence: Evidence, failures: Sequence[SeenFailure]) -> list[SeenFailure]:
    """Without what follows from a wait or a stop."""
    waits, timeouts = evidence.waits, evidence.first_timeouts
    stops = [stop.first.at for stop in find_stops(evidence)]

    def is_aftermath(failure: SeenFailure) -> bool:
        rank, kind, at = evidence.resolver.rank_of(failure.writer), failure.kind, failure.at
        if rank is not None and rank in waits and waits[rank].at.before(at):
            return True
        if kind and kind.strength == Strength.CAUSE:
            return False
        if any(stop.before(at) or (failure.proof == Proof.EXITED and not at.before(stop)) for stop in stops):
            return True
        if rank is not None and _strength(failure) < Strength.SIGN and not _launcher_may_have_killed(evidence, failure):
            return False
        return any(timeout.before(at) for timeout in timeouts)

    return [failure for failure in failures if not is_aftermath(failure)]


def _launcher_may_have_killed(evidence: Evidence, failure: SeenFailure) -> bool:
    return failure.kind is NAMED["killed"] and failure.proof == Proof.EXITED and not evidence.exits.is_first(failure)


def _confirmed(evidence: Evidence, failures: Sequence[SeenFailure]) -> list[SeenFailure]:
    """Without those that a healthy job may print too, unless the way in which the job ended bears them out."""
    sure = [failure for failure in failures if not _is_doubtful(failure)]
    died = any(_strength(failure) <= Strength.DEATH and failure.proof > Proof.LOGGED for failure in sure)
    exited = _exited_on_error(evidence)
    if not died and (exited or evidence.reports):
        sure += [failure for failure in failures if _is_doubtful(failure) and failure.proof == Proof.LOGGED]
    if not sure and exited and not evidence.reports:
        sure += [failure for failure in failures if failure.kind]
    return sure


def _is_doubtful(failure: SeenFailure) -> bool:
    if failure.kind is None:
        return failure.proof < Proof.UNCAUGHT
    return failure.kind.survivable and failure.proof == Proof.MENTIONED


def _first_of_each_rank(evidence: Evidence, failures: Sequence[SeenFailure]) -> list[SeenFailure]:
    """Without the errors that a process raised after its first known one."""
    kept = []
    for rank, own in group_by(failures, lambda failure: evidence.resolver.rank_of(failure.writer)).items():
        known = [failure for failure in own if failure.kind and failure.raised]
        first = min(known, key=lambda failure: failure.at.line, default=None)
        for failure in own:
            later = failure.raised and first is not None and first.at.before(failure.at)
            if not later or (failure.kind and rank is None):  # errors with no rank may be of different processes
                kept.append(failure)
    return kept


def _grouped(evidence: Evidence, failures: Sequence[SeenFailure]) -> list[RootCause]:
    kinds = group_by(failures, lambda failure: failure.kind)
    causes = [RootCause(kind, _earliest(alike), _by_rank(evidence, alike)) for kind, alike in kinds.items()]
    # Where the log shows no order, a kind that the table knows goes first.
    firsts = [cause.first.at for cause in causes]
    return sorted(causes, key=lambda cause: (sum(at.before(cause.first.at) for at in firsts), cause.kind is None))


def _by_rank(evidence: Evidence, failures: Sequence[SeenFailure]) -> dict[int, SeenFailure]:
    """The first of these failures for each rank that they name."""
    alike = group_by(failures, lambda failure: evidence.resolver.rank_of(failure.writer))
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
    if not ranks:
        # A rank's own words come first: SLURM may mark every task of a step that ran out of memory.
        printed = [failure for failure in deaths + unknown if failure.proof != Proof.EXITED]
        ranks = _by_rank(evidence, printed) or _by_rank(evidence, deaths) or _first_exit(evidence, first.first)
        others = [cause for cause in others if cause.kind]
    earlier = {rank: death for rank, death in _by_rank(evidence, deaths).items() if rank in ranks}
    ranks = ranks | {rank: death for rank, death in earlier.items() if death.at.before(ranks[rank].at)}
    return [RootCause(first.kind, first.first, ranks), *others]


def _first_exit(evidence: Evidence, error: SeenFailure) -> dict[int, SeenFailure]:
    """The rank that failed first without having waited. With a nameless report about, it must be the only one."""
    waits = evidence.waits
    ranks = [evidence.resolver.rank_of(each.failure.writer) for each in evidence.exits.all]
    failed = list(dict.fromkeys(rank for rank in ranks if rank is not None and rank not in waits))
    if not failed or (evidence.nameless and len(failed) > 1):
        return {}
    return {failed[0]: error}
