"""The verdicts on failures that ended a job: a cause with all that followed from it, or a rank that just went away."""

from collections.abc import Iterator, Sequence

from msgspec import structs

from lightning_ddp_guard.diagnosis.failures import Blame
from lightning_ddp_guard.log_analysis.causes import RootCause
from lightning_ddp_guard.log_analysis.evidence import Evidence
from lightning_ddp_guard.log_analysis.seen import Proof, SeenFailure
from lightning_ddp_guard.log_analysis.suspects import Sides, take_sides
from lightning_ddp_guard.log_analysis.verdict import Rows, Verdict, rows_of_ranks, rows_of_sides
from lightning_ddp_guard.records import if_known, name_ranks, plural

_CONSEQUENCES = {
    True: "The timeouts only follow from this: a longer limit would not help.",
    False: "The lost connections only follow from this.",
}
_UNKNOWN = "This error is of no kind that ddp-guard knows."
_SECOND_HAND = "A process usually gets this error because another has failed or hung, and this log does not show which."
_LATER = "Whether this is a fault of its own, or follows from the first."
_HUNG_UP = "A rank that lost its connection was waiting for one that had raised, exited or been killed."


def of_causes(evidence: Evidence, causes: Sequence[RootCause]) -> list[Verdict]:
    """A verdict for each cause. The timeouts and lost connections are told as the consequences of the first."""
    if not causes:
        return []
    failed = {rank for cause in causes for rank in cause.ranks}
    first = of_cause(evidence, causes[0], take_sides(evidence), failed)
    later = [of_cause(evidence, cause) for cause in causes[1:]]
    return [first, *(structs.replace(each, cannot_tell=[_LATER, *each.cannot_tell]) for each in later)]


def of_cause(
    evidence: Evidence, cause: RootCause, sides: Sides | None = None, failed: set[int] | None = None
) -> Verdict:
    """``sides`` are the ranks that waited because of it, and ``failed`` those that have a verdict of their own."""
    kind, failed = cause.kind, failed or set()
    suspects = _suspects(cause, sides)
    who = name_ranks(
        suspects or cause.ranks, if_none=plural(cause.unnamed or 1, "a process", f"at least {cause.unnamed} processes")
    )
    if kind:
        summary, meaning, advice = kind.headline, [kind.meaning], [kind.fix]
        if suspects:
            summary += f" on {who}"
        elif cause.unnamed > 1 and kind.blame == Blame.RANK:
            summary += f" ({who})"
    else:
        summary = f"{who} raised {cause.first.text}" + if_known(", then {}", cause.first.then)
        meaning, advice = [_UNKNOWN], [f"Fix that error{if_known(', starting from {}', cause.first.site)}."]
        if cause.first.follows:
            summary += ", and this log does not show the failure behind it"
            meaning, advice = [_SECOND_HAND], ["Give the logs of all nodes at once: ddp-guard explain node*.log"]
        elif cause.first.proof == Proof.MENTIONED:
            advice = ["Check whether that error explains the exit."]
        elif 1 < max(len(suspects), cause.unnamed) == evidence.world_size:
            meaning.append("Every rank raised it, so it lies in what they share: the code, settings or environment.")
    table = _rows(cause, suspects)
    waiting: tuple[int, ...] = ()
    if sides:
        waiting = tuple(rank for rank in sides.waiting if rank not in failed)
        table += rows_of_sides(sides, "no report", without=failed if cause.ranks else {*failed, *suspects})
        if kind is None or kind.blame != Blame.AWAITED:
            meaning.append(_CONSEQUENCES[sides.typical.timed_out])
    return Verdict(
        _how_it_showed(cause, sides),
        summary,
        meaning,
        advice,
        list(_unknowns(evidence, cause, suspects)),
        cause.place,
        table,
        waiting,
        suspects,
        sides.size if sides else evidence.world_size,
        kind.name if kind else None,
    )


def rank_ended(evidence: Evidence) -> Verdict | None:
    """A rank exited or hung up on its peers, and the log does not say why."""
    sides, waits = take_sides(evidence), evidence.waits
    exits = [(evidence.rank_of(each.failure.writer), each) for each in evidence.exits]
    exits = [(rank, each) for rank, each in exits if rank not in waits]
    if sides:
        summary, meaning = "a rank went away while others were waiting for it", _HUNG_UP
        suspects, waiting, size, at = sides.suspects, sides.waiting, sides.size, sides.typical.at
        table = rows_of_sides(sides, "silent")
    elif exits:
        rank, ended = next((pair for pair in exits if pair[0] is not None), exits[0])
        suspects, waiting, size, at = () if rank is None else (rank,), (), evidence.world_size, ended.failure.at
        who = name_ranks(suspects, if_none="a process" + if_known(" on {}", ended.host))
        summary = f"{who} {ended.failure.text}, and this log does not show why"
        meaning = "The launcher reports only the status. A process prints its own error before that."
        last = evidence.runs[at.source].complaint
        table = ()
        if last and not evidence.went_on(last.at):
            summary = summary.replace("and this log does not show why", f"after the job printed: {last.sentence:.160}")
            meaning, at = (
                "That is the last line that speaks of an error. It is of no kind that ddp-guard knows.",
                last.at,
            )
    else:
        return None
    advice = [f"Read the last lines of {name_ranks(suspects, if_none='each rank')}, also in the other nodes' logs."]
    cannot_tell = ["Why it ended. A process that is killed, or whose node fails, prints nothing."]
    return Verdict("rank-ended", summary, [meaning], advice, cannot_tell, at.place, table, waiting, suspects, size)


def _suspects(cause: RootCause, sides: Sides | None) -> tuple[int, ...]:
    blame = cause.kind.blame if cause.kind else Blame.RANK
    awaited = sides is not None and sides.typical.timed_out
    if blame == Blame.AWAITED and sides and awaited:
        return sides.suspects if sides.silent and not sides.thin else tuple(sorted(cause.ranks))
    if blame != Blame.RANK or cause.first.follows:
        return ()
    if not cause.ranks and cause.unnamed <= 1 and sides:  # it is of the one rank that did not wait
        if len(sides.suspects) == 1 and not sides.thin:
            return sides.suspects
        if len(sides.waiting) + 1 == sides.size:
            return sides.silent
    return tuple(sorted(cause.ranks))


def _how_it_showed(cause: RootCause, sides: Sides | None) -> str:
    """The verdict's ``kind``, by which scripts know a timeout or a failed rank whatever its cause."""
    if sides and sides.typical.timed_out:
        return f"{sides.typical.backend.lower()}-timeout"
    if cause.kind is None or cause.kind.blame == Blame.RANK:
        return "rank-ended"
    raised = any(failure.proof >= Proof.UNCAUGHT for failure in cause.ranks.values())
    return "rank-ended" if raised else cause.kind.name


def _rows(cause: RootCause, suspects: Sequence[int]) -> Rows:
    """What the ranks reported, after the first message if that names none of them."""
    quotes = {rank: _quote(failure) for rank, failure in cause.ranks.items()}
    role = "suspect" if quotes.keys() <= set(suspects) else "failed"
    if any(cause.first.text == failure.text for failure in cause.ranks.values()):
        return rows_of_ranks(quotes, role)
    if suspects and not quotes:
        return ((name_ranks(suspects), role, _quote(cause.first)),)
    return (("", "reported", _quote(cause.first)), *rows_of_ranks(quotes, role))


def _quote(failure: SeenFailure) -> str:
    verb = "raised " if failure.raised else ""
    return verb + failure.text + if_known(" ({})", failure.site)


def _unknowns(evidence: Evidence, cause: RootCause, suspects: Sequence[int]) -> Iterator[str]:
    if not suspects and not cause.ranks and (cause.kind is None or cause.kind.blame == Blame.RANK):
        yield "Which ranks they were." if cause.unnamed > 1 else "Which rank it was."
    may_be_caught = cause.kind is None or cause.kind.survivable
    if may_be_caught and cause.first.proof == Proof.LOGGED and not evidence.exits:
        yield "Whether the script caught the error. The log shows no progress after it."
