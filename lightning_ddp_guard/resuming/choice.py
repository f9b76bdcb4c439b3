"""Which checkpoint the ranks resume from, and the words for it. Every rank comes to the same choice."""

from collections.abc import Callable, Iterable, Mapping, Sequence

from msgspec import Struct

from lightning_ddp_guard.records import name_ranks
from lightning_ddp_guard.resuming.files import Condition
from lightning_ddp_guard.resuming.index import IndexEntry, ListedCheckpoint

Inspect = Callable[[ListedCheckpoint], Mapping[int, Condition]]  # by the first rank of each node


class Choice(Struct, frozen=True):
    entry: ListedCheckpoint | None
    warnings: list[str]  # of further ones that were passed over
    is_split: bool  # one of those is whole, and only some nodes can see it


def choose(attempts: Iterable[IndexEntry], inspect: Inspect) -> Choice:
    """The furthest checkpoint that is sound on every node."""
    entries = {(entry.path, entry.token): entry for attempt in attempts for entry in attempt.entries}.values()
    warnings: dict[str, str] = {}
    is_split = False
    for entry in sorted(entries, key=lambda entry: (entry.progress, entry.written, entry.path), reverse=True):
        conditions = inspect(entry)
        blind = [rank for rank, condition in conditions.items() if condition is not Condition.SOUND]
        if not blind:
            return Choice(entry, list(warnings.values()), is_split)
        if len(blind) < len(conditions):
            is_split = True
            warnings[entry.path] = (
                f"{entry.path}, of step {entry.progress[0]}, is not whole on the node of {name_ranks(blind)}. "
                "Put default_root_dir and report_dir where every node can read them, or copy it to each."
            )
        elif Condition.DAMAGED in conditions.values():
            warnings.setdefault(entry.path, f"{entry.path} is truncated or damaged, and was passed over.")
    return Choice(None, list(warnings.values()), is_split)


def why_afresh(traits: Mapping[str, str], own: Sequence[IndexEntry], all_jobs: Sequence[IndexEntry]) -> str:
    """With the nearest other job, in case the user takes it for this one."""
    if own:
        return "this job's earlier run left no sound checkpoint"
    differences = [
        sorted(trait for trait in {*traits, *attempt.traits} if traits.get(trait) != attempt.traits.get(trait))
        for attempt in all_jobs
        if attempt.entries
    ]
    if not differences:
        return "this job has no unfinished run"
    nearest = ", ".join(min(differences, key=len)[:3])
    return f"this job has no unfinished run. Another job in the same folder has, and differs in {nearest}"
