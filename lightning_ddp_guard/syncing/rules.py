"""The findings on logged values and on metrics: pure functions of what every rank logged or held."""

import functools
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence

import numpy as np

from lightning_ddp_guard.records import Finding, Location, group_by, name_ranks
from lightning_ddp_guard.records.findings import NOT_CERTAIN, NOT_REPAIRED, REPAIRED, VERDICTS
from lightning_ddp_guard.syncing.columns import GatheredValue, ValueSpec

ActiveRanks = Callable[[int | None], set[int]]  # those that had batches of a loader, or for None of any

GATHER_FIRST = (
    "Use a torchmetrics object, or call gather_all() on every rank and score what it returns: "
    "outputs = gather_all(torch.cat(self.outputs))."
)
_MOST_LINES = 5


def listing(lines: list[str]) -> str:
    """A finding's detail, cut short if it is long."""
    if len(lines) > _MOST_LINES:
        lines = [*lines[:_MOST_LINES], f"and {len(lines) - _MOST_LINES} more"]
    return "\n".join(lines)


def absent_ranks(values: Iterable[GatheredValue], active: ActiveRanks) -> Iterator[tuple[GatheredValue, list[int]]]:
    """Each value, with the ranks that had batches and did not log it."""
    expected = functools.cache(lambda loader: np.fromiter(active(loader), np.int64))
    for value in values:
        yield value, sorted(np.setdiff1d(expected(value.spec.call.dataloader_idx), value.ranks, True).tolist())


def keys_differ(
    values: Iterable[GatheredValue],
    active: ActiveRanks,
    repaired: bool,
    is_whole: Callable[[GatheredValue], bool] = lambda _: True,
) -> Iterator[Finding]:
    """Some ranks lack a synced value. Only those in ``active(loader)`` count, since the others had no batches.

    Reducing it over the others repairs it only if it ``is_whole``, and leaves out no samples that belong in it.
    """
    gaps = [gap for gap in absent_ranks((value for value in values if value.spec.synced), active) if gap[1]]
    for whole, group in sorted(group_by(gaps, lambda gap: not repaired or is_whole(gap[0])).items()):
        yield _keys_differ(group, repaired, whole)


def _keys_differ(gaps: Sequence[tuple[GatheredValue, list[int]]], repairing: bool, is_whole: bool) -> Finding:
    value, absent = gaps[0]
    spec, logged = value.spec, name_ranks(value.ranks.tolist())
    summary = f"{logged} logged {spec.call.label()!r} to be synced, and {name_ranks(absent)} did not."
    fix = "Each value was reduced by name, over the ranks that logged it."
    if not is_whole:
        fix = f"If it is computed from the samples of {logged} alone, it is not the value of the whole set. "
        fix += score_the_whole(spec)
    if not repairing:
        fix = (
            "Lightning pairs synced values by position, so they get mixed up or the job hangs. Log the same names "
            "on every rank, or use GuardedDDP with ValSyncCheck(repair=True)."
        )
    lines = [f"{each.spec.call.label()!r}: not on {name_ranks(ranks)}" for each, ranks in gaps if len(gaps) > 1]
    repaired, certain = repairing and is_whole, is_whole
    return Finding("keys-differ", summary, fix, listing(lines), repaired, spec.location, tuple(absent), certain)


def score_the_whole(spec: ValueSpec) -> str:
    """How to mend a value that leaves out some ranks' samples."""
    if spec.from_end:
        return GATHER_FIRST
    return "Log it on every rank, with sync_dist=True and without rank_zero_only."


def order_differs(orders: Sequence[list[str]]) -> Iterator[Finding]:
    """Where Lightning does the syncing, the same names in another order are as bad as other names."""
    if ranks := [rank for rank, order in enumerate(orders) if order != orders[0] and set(order) == set(orders[0])]:
        ours, theirs = next(pair for pair in zip(orders[0], orders[ranks[0]], strict=False) if pair[0] != pair[1])
        summary = f"Rank 0 logged {ours!r} where {name_ranks(ranks)} logged {theirs!r}, and Lightning mixed the two."
        fix = "Log synced names in the same order on every rank, or use GuardedDDP with ValSyncCheck(repair=True)."
        yield Finding("keys-differ", summary, fix, ranks=tuple(ranks))


def unsynced_values(values: Iterable[GatheredValue], repairing: bool) -> Iterator[Finding]:
    """Values without ``sync_dist`` differ: one finding for each verdict, the gravest first."""
    groups: dict[str, list[GatheredValue]] = {verdict: [] for verdict in reversed(VERDICTS)}
    for value in values:
        spec = value.spec
        if spec.synced or spec.call.rank_zero_only or value.agree:
            continue
        verdict = NOT_CERTAIN if spec.call.declines_sync else NOT_REPAIRED
        if repairing and spec.reducible:
            verdict = REPAIRED
        if spec.monitor or not (verdict == REPAIRED or spec.training or spec.from_start):
            groups[verdict].append(value)
    for verdict, group in groups.items():
        if group:
            group.sort(key=lambda value: (not value.spec.monitor, not value.spec.from_end))  # the most urgent first
            yield _unsynced_value(group, verdict, repairing)


def _unsynced_value(group: list[GatheredValue], verdict: str, repairing: bool) -> Finding:
    value, spec = group[0], group[0].spec
    ranked = value.values.argsort(kind="stable")
    low, high = (f"{value.values[row]:.6g} on rank {value.ranks[row]}" for row in (ranked[0], ranked[-1]))
    summary = f"{spec.call.label()!r} is logged without sync_dist, is {low} but {high}"
    if spec.monitor:
        summary += f", and it steers {spec.monitor}"
    fix = "Log it with sync_dist=True, or with rank_zero_only=True if rank 0's value is the one you want."
    if any(each.spec.from_end for each in group):
        fix = (
            f"A mean of the ranks' scores is not the score of the whole set. {GATHER_FIRST} sync_dist=True is enough "
            "only with batch_size= for a plain mean over the samples, or with reduce_fx for a sum, minimum or maximum. "
            "For a figure that has nothing to do with the samples, pass rank_zero_only=True."
        )
    repaired, certain = verdict == REPAIRED, verdict != NOT_CERTAIN
    if repaired:
        fix = "It was reduced over the ranks. Log it with sync_dist=True."
    elif not certain:
        fix = f"Each rank keeps its own value, as sync_dist=False asks. If you did not mean that: {fix}"
    elif spec.monitor and repairing:
        fix = f"Every rank was given rank {value.ranks[0]}'s value. {fix}"
    detail = listing([f"so is {other.spec.call.label()!r}" for other in group[1:]])
    return Finding("unsynced-value", f"{summary}.", fix, detail, repaired, spec.location, certain=certain)


# Metric objects


def metric_absent(spec: ValueSpec, ranks: list[int]) -> Finding:
    """A logged metric object cannot be synced, because these ranks do not have it."""
    summary = (
        f"The metric {spec.call.attribute!r}, logged as {spec.call.label()!r}, does not exist on "
        f"{name_ranks(ranks)}, so the value is that of one rank's samples."
    )
    fix = "Create every metric in __init__ or setup, on all ranks."
    return Finding("keys-differ", summary, fix, location=spec.location, ranks=tuple(ranks))


def unreduced_state(name: str, states: Iterable[str], location: Location | None) -> Finding:
    """Tensor states without ``dist_reduce_fx`` were synced into a row for each rank, and ``compute`` returned such."""
    summary = (
        f"The metric {name!r} has no dist_reduce_fx for {', '.join(map(repr, sorted(states)))}, and its compute() "
        "returned one row for each rank. So it seems to score the ranks one by one, and not the whole set."
    )
    fix = 'Say in add_state() how the ranks\' values make one: dist_reduce_fx="sum", "min", "max" or "cat".'
    return Finding("unreduced-state", summary, fix, location=location, certain=False)


def mean_of_unequal_shares(name: str, state: str, location: Location | None) -> Finding:
    """A state that is reduced by ``"mean"`` differs between ranks that updated it unequally often."""
    summary = (
        f'The metric {name!r} reduces {state!r} by "mean", so every rank counts the same, although they made '
        "different numbers of updates."
    )
    fix = 'If the state is a mean over samples, keep a total and a count in its place, both with dist_reduce_fx="sum".'
    return Finding("unreduced-state", summary, fix, location=location, certain=False)


def gathered_twice(name: str, location: Location | None) -> Finding:
    """After a gather, every rank's states were the same, and merging them changed the result."""
    summary = f"The metric {name!r} was fed the same gathered samples on every rank, and then gathered them once more."
    fix = "Each sample counts once for each rank. Feed it only the rank's own, or make it with sync_on_compute=False."
    return Finding("gathered-twice", summary, fix, location=location, certain=False)


def own_sync_differs(by_rank: Sequence[Mapping[ValueSpec, str]]) -> Iterator[Finding]:
    """A logged metric has a sync of its own, and yet the ranks computed different values."""
    for spec, first in by_rank[0].items() if by_rank else ():
        if ranks := [rank for rank, theirs in enumerate(by_rank) if theirs.get(spec, first) != first]:
            summary = (
                f"{spec.call.label()!r} is {first} on rank 0 but {by_rank[ranks[0]][spec]} on rank {ranks[0]}. The "
                f"metric {spec.call.attribute!r} has a sync of its own, which seems to do nothing."
            )
            fix = "Leave the sync to torchmetrics, and give each state a dist_reduce_fx."
            yield Finding("unreduced-state", summary, fix, location=spec.location, certain=False)
