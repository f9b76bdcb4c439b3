"""Which checkpoint the ranks resume from, and the words for it. Every rank comes to the same choice."""

from collections.abc import Callable, Collection, Iterable, Mapping, Sequence

from msgspec import Struct

from lightning_ddp_guard.records import name_ranks
from lightning_ddp_guard.resuming.files import Condition, Contents
from lightning_ddp_guard.resuming.index import IndexEntry, ListedCheckpoint

Inspect = Callable[[ListedCheckpoint], Mapping[int, Condition]]  # by the first rank of each node

_MOST_NAMED = 3


class Choice(Struct, frozen=True):
    entry: ListedCheckpoint | None
    warnings: list[str]  # of further ones that were passed over
    is_split: bool  # one of those is whole, and only some nodes can see it


def differences(mine: Mapping[str, str], theirs: Mapping[str, str]) -> list[str]:
    """The parts of the set-up that two attempts both know, and disagree on."""
    return [name for name in mine if theirs.get(name, mine[name]) != mine[name]]


def name_differences(names: Sequence[str]) -> str:
    return ", ".join(names[:_MOST_NAMED])


def own_attempts(attempts: Iterable[IndexEntry], setup: Mapping[str, str], living: Collection[str]) -> list[IndexEntry]:
    """Those whose work this attempt may take. ``living`` has the origins of the runs that are still going on."""
    return [each for each in attempts if each.origin not in living and not differences(setup, each.setup)]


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


def prefers_lightnings(lightnings: Contents, own: ListedCheckpoint | None) -> bool:
    """Whether the checkpoint that Lightning has found is taken. It is, unless the index has one that is as good."""
    if lightnings.condition is not Condition.SOUND:
        return False
    return own is None or (lightnings.step > own.progress[0] and not lightnings.has_nan)


def why_afresh(
    me: IndexEntry, same_job: Sequence[IndexEntry], living: Collection[str], others: Callable[[], list[IndexEntry]]
) -> str:
    """With the nearest run that was passed over, in case the user takes it for this one."""
    with_work = [each for each in same_job if each.entries]
    if alike := [each for each in with_work if not differences(me.setup, each.setup)]:
        if any(each.origin in living for each in alike):
            return "another run of this job is still going on, and its checkpoints are its own"
        return "this job's earlier run left no sound checkpoint"
    if not with_work and own_attempts(same_job, me.setup, living):
        return "this job's earlier run left no sound checkpoint"
    gaps = [differences(me.setup, each.setup) for each in with_work] or [
        sorted(trait for trait in {*me.traits, *each.traits} if me.traits.get(trait) != each.traits.get(trait))
        for each in others()
        if each.entries
    ]
    if not gaps:
        return "this job has no unfinished run"
    nearest = name_differences(min(gaps, key=len))
    return f"this job has no unfinished run. Another job in the same folder has, and differs in {nearest}"
