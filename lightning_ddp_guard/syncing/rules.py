"""The findings on logged values: pure functions of what every rank logged."""

import functools
from collections.abc import Callable, Iterable, Iterator, Sequence

import numpy as np

from lightning_ddp_guard.records import Finding, name_ranks
from lightning_ddp_guard.syncing.reduction import ByRank, ValueSpec

ActiveRanks = Callable[[int | None], set[int]]  # those that had batches of a loader, or for None of any

_MOST_LINES = 5


def _detail(lines: list[str]) -> str:
    if len(lines) > _MOST_LINES:
        lines = [*lines[:_MOST_LINES], f"and {len(lines) - _MOST_LINES} more"]
    return "\n".join(lines)


def keys_differ(values: Iterable[ByRank], active: ActiveRanks, repaired: bool) -> Iterator[Finding]:
    """Some ranks lack a synced value. Only those in ``active(loader)`` count, since the others had no batches."""
    synced = [value for value in values if value.spec.synced]
    expected = functools.cache(lambda loader: np.fromiter(active(loader), np.int64))
    missing = (np.setdiff1d(expected(each.spec.call.dataloader_idx), each.ranks, assume_unique=True) for each in synced)
    gaps = [(value, absent.tolist()) for value, absent in zip(synced, missing, strict=True) if len(absent)]
    if not gaps:
        return
    value, absent = gaps[0]
    spec = value.spec
    logged = name_ranks(value.ranks.tolist())
    summary = f"{logged} logged {spec.call.label()!r} to be synced, and {name_ranks(absent)} did not."
    fix = "Each value was reduced by name, over the ranks that logged it."
    if not repaired:
        fix = (
            "Lightning pairs synced values by position, so they get mixed up or the job hangs. Log the same names "
            "on every rank, or use GuardedDDP with ValSyncCheck(repair=True)."
        )
    lines = [f"{each.spec.call.label()!r}: not on {name_ranks(ranks)}" for each, ranks in gaps if len(gaps) > 1]
    yield Finding("keys-differ", summary, fix, _detail(lines), repaired, spec.location, tuple(sorted(absent)))


def order_differs(orders: Sequence[list[str]]) -> Iterator[Finding]:
    """Where Lightning does the syncing, the same names in another order are as bad as other names."""
    if ranks := [rank for rank, order in enumerate(orders) if order != orders[0] and set(order) == set(orders[0])]:
        ours, theirs = next(pair for pair in zip(orders[0], orders[ranks[0]], strict=False) if pair[0] != pair[1])
        summary = f"Rank 0 logged {ours!r} where {name_ranks(ranks)} logged {theirs!r}, and Lightning mixed the two."
        fix = "Log synced names in the same order on every rank, or use GuardedDDP with ValSyncCheck(repair=True)."
        yield Finding("keys-differ", summary, fix, ranks=tuple(ranks))


def metric_absent(spec: ValueSpec, ranks: list[int]) -> Finding:
    """A logged metric object cannot be synced, because these ranks do not have it."""
    summary = (
        f"The metric {spec.call.attribute!r}, logged as {spec.call.label()!r}, does not exist on "
        f"{name_ranks(ranks)}, so the value is that of one rank's samples."
    )
    fix = "Create every metric in __init__ or setup, on all ranks."
    return Finding("keys-differ", summary, fix, location=spec.location, ranks=tuple(ranks))


def unsynced_values(values: Iterable[ByRank], repairing: bool) -> Iterator[Finding]:
    """Values without ``sync_dist`` differ: one finding for those that were reduced, and one for the others."""
    groups: dict[bool, list[ByRank]] = {False: [], True: []}
    for value in values:
        spec = value.spec
        if spec.synced or spec.call.rank_zero_only or _agree(value):
            continue
        repaired = repairing and spec.reducible
        if spec.monitor or not (repaired or spec.training or spec.from_start):
            groups[repaired].append(value)
    for repaired, group in groups.items():
        if group:
            yield _unsynced_value(sorted(group, key=lambda value: not value.spec.monitor), repaired, repairing)


def _agree(value: ByRank) -> bool:
    numbers = value.values
    return np.allclose(numbers, numbers[0], rtol=1e-6, atol=0, equal_nan=True)


def _unsynced_value(group: list[ByRank], repaired: bool, repairing: bool) -> Finding:
    value, spec = group[0], group[0].spec
    ranked = value.values.argsort(kind="stable")
    low, high = (f"{value.values[row]:.6g} on rank {value.ranks[row]}" for row in (ranked[0], ranked[-1]))
    summary = f"{spec.call.label()!r} is logged without sync_dist, is {low} but {high}"
    if spec.monitor:
        summary += f", and it steers {spec.monitor}"
    fix = "Log it with sync_dist=True, or with rank_zero_only=True if rank 0's value is the one you want."
    if repaired:
        fix = "It was reduced over the ranks. Log it with sync_dist=True."
    elif spec.monitor and repairing:
        fix = f"Every rank was given rank {value.ranks[0]}'s value. {fix}"
    detail = _detail([f"so is {other.spec.call.label()!r}" for other in group[1:]])
    return Finding("unsynced-value", f"{summary}.", fix, detail, repaired, spec.location)
