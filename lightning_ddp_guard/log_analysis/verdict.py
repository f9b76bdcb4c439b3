"""What is concluded from a log, and its table, in which ranks of which the log says the same share a row."""

from collections.abc import Collection, Sequence

from msgspec import Struct

from lightning_ddp_guard.log_analysis.suspects import Sides
from lightning_ddp_guard.records import group_by, if_known, join_known, name_ranks

Rows = tuple[tuple[str, ...], ...]
_MOST_ROWS = 12


class Verdict(Struct, frozen=True):
    """One fault in a log. The fields are those of ``explain --json``."""

    kind: str
    summary: str
    meaning: list[str]
    advice: list[str]
    cannot_tell: list[str]
    seen_at: str  # "train.log:118"
    rows: Rows = ()
    waiting: tuple[int, ...] = ()
    suspects: tuple[int, ...] = ()
    world_size: int | None = None
    cause: str | None = None  # a name from the table of failure kinds


class EarlierRun(Struct, frozen=True):
    """A run that a later one follows in its file."""

    source: str
    number: int  # from 1
    lines: tuple[int, int]
    summary: str  # of its first verdict, if it has one


class Explanation(Struct, frozen=True):
    """All that ``explain`` says of a job's logs. The verdicts are on the last run of each."""

    logs: list[str]
    verdicts: list[Verdict]
    earlier_runs: list[EarlierRun]


def rows_of_sides(sides: Sides, silence: str, without: Collection[int] = ()) -> Rows:
    """The proved suspects, the ranks that waited (the largest group first), and the silent ones."""
    proved = {rank: proof for rank, proof in sides.proved.items() if rank not in without}
    spoke = {rank: text for rank, text in sides.spoke.items() if rank not in without}
    alike = group_by((rank for rank in sides.waits if rank not in without), lambda rank: _cells(sides, rank))
    waited = [(name_ranks(ranks), *cells) for cells, ranks in sorted(alike.items(), key=lambda pair: -len(pair[1]))]
    if blocked := sides.blocked.difference(without):
        waited.append((name_ranks(blocked), "waiting", "in a collective when told of the timeout, or aborted"))
    rows = (*rows_of_ranks(proved, "suspect"), *rows_of_ranks(spoke, "printed"), *_capped(waited))
    if silent := set(sides.silent).difference(without):
        return (*rows, (name_ranks(silent), silence))
    return rows


def rows_of_ranks(texts: dict[int, str], role: str) -> Rows:
    alike = group_by(sorted(texts), lambda rank: texts[rank])
    return _capped([(name_ranks(ranks), role, text) for text, ranks in alike.items()])


def _capped(rows: Sequence[tuple[str, ...]]) -> Rows:
    if len(rows) <= _MOST_ROWS:
        return tuple(rows)
    return (*rows[:_MOST_ROWS], (f"and {len(rows) - _MOST_ROWS} more",))


def _cells(sides: Sides, rank: int) -> tuple[str, str]:
    wait, sizes = sides.waits[rank], ""
    if wait.numel_in is not None and wait.numel_out is not None:
        sizes = f"{wait.numel_in:,} in, {wait.numel_out:,} out"
    group = if_known("group {}", sides.groups.get(rank))
    call = join_known(wait.op, group, if_known("number {}", wait.seq), sizes, wait.site)
    return "timed out" if wait.timed_out else "lost its peer", call
