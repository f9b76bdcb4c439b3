"""The findings on logged values: pure functions of every rank's shares."""

import math
from collections.abc import Callable, Iterable, Iterator, Mapping

from lightning_ddp_guard.evaluation.shares import Key, Share
from lightning_ddp_guard.records.findings import Finding
from lightning_ddp_guard.records.wording import name_ranks

Shares = Mapping[int, Share]

_MOST_LINES = 5


def _key(shares: Shares) -> Key:
    return shares[min(shares)].key


def _label(shares: Shares) -> str:
    return _key(shares).logged.label()


def _lines(lines: list[str]) -> str:
    more = [f"and {len(lines) - _MOST_LINES} more"] if len(lines) > _MOST_LINES else []
    return "\n".join(lines[:_MOST_LINES] + more)


def keys_differ(
    values: Iterable[Shares], active: Callable[[int | None], set[int]], repaired: bool
) -> Iterator[Finding]:
    """``active(loader)`` is the ranks that had batches: that the others logged nothing is no news."""
    gaps = [
        (shares, absent)
        for shares in values
        if _key(shares).synced and (absent := active(_key(shares).logged.loader) - shares.keys())
    ]
    if not gaps:
        return
    shares, absent = gaps[0]
    yield Finding(
        "keys-differ",
        f"{name_ranks(shares)} logged {_label(shares)!r} to be synced, and {name_ranks(absent)} did not.",
        "Each value was reduced by name, over the ranks that logged it."
        if repaired
        else "Lightning pairs synced values by position, so they get mixed up or the job hangs. Log the same names "
        "on every rank, or use GuardedDDP with ValSyncCheck(repair=True).",
        _lines([f"{_label(shares)!r}: not on {name_ranks(absent)}" for shares, absent in gaps]) if gaps[1:] else "",
        repaired,
        _key(shares).location,
        tuple(sorted(absent)),
    )


def order_differs(orders: list[list[str]]) -> Iterator[Finding]:
    """Where Lightning does the syncing, the same names in another order are as bad as other names."""
    if ranks := [rank for rank, order in enumerate(orders) if order != orders[0] and set(order) == set(orders[0])]:
        ours, theirs = next(pair for pair in zip(orders[0], orders[ranks[0]], strict=False) if pair[0] != pair[1])
        yield Finding(
            "keys-differ",
            f"Rank 0 logged {ours!r} where {name_ranks(ranks)} logged {theirs!r}, and Lightning mixed the two.",
            "Log synced names in the same order on every rank, or use GuardedDDP with ValSyncCheck(repair=True).",
            ranks=tuple(ranks),
        )


def metric_absent(key: Key, ranks: list[int]) -> Finding:
    return Finding(
        "keys-differ",
        f"The metric {key.logged.attribute!r}, logged as {key.logged.label()!r}, does not exist on "
        f"{name_ranks(ranks)}, so the value is that of one rank's samples.",
        "Create every metric in __init__ or setup, on all ranks.",
        location=key.location,
        ranks=tuple(ranks),
    )


def unsynced_values(values: Iterable[Shares], repairing: bool) -> Iterator[Finding]:
    groups: dict[bool, list[Shares]] = {False: [], True: []}
    for shares in values:
        key = _key(shares)
        if key.synced or key.logged.rank_zero_only or _agree(shares):
            continue
        repaired = repairing and key.reducible
        if key.steers or not (repaired or key.training or key.span == "start"):
            groups[repaired].append(shares)
    for repaired, group in groups.items():
        if group:
            group.sort(key=lambda shares: not _key(shares).steers)
            yield _unsynced_value(group, repaired, repairing)


def _agree(shares: Shares) -> bool:
    first, *others = (share.value for share in shares.values())
    return all(
        math.isclose(first, other, rel_tol=1e-6) or (math.isnan(first) and math.isnan(other)) for other in others
    )


def _unsynced_value(group: list[Shares], repaired: bool, repairing: bool) -> Finding:
    shares = group[0]
    key = _key(shares)
    ranked = sorted(shares, key=lambda rank: shares[rank].value)
    low, high = (f"{shares[rank].value:.6g} on rank {rank}" for rank in (ranked[0], ranked[-1]))
    steering = f", and it steers {key.steers}" if key.steers else ""
    if repaired:
        fix = "It was reduced over the ranks. Log it with sync_dist=True."
    else:
        fix = f"Every rank was given rank {min(shares)}'s value. " if key.steers and repairing else ""
        fix += "Log it with sync_dist=True, or with rank_zero_only=True if rank 0's value is the one you want."
    return Finding(
        "unsynced-value",
        f"{_label(shares)!r} is logged without sync_dist, is {low} but {high}{steering}.",
        fix,
        _lines([f"so is {_label(other)!r}" for other in group[1:]]),
        repaired,
        key.location,
    )
