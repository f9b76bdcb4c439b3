"""The findings on logged values and on metrics: pure functions of what every rank logged or held."""

import functools
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from enum import Enum, auto
from typing import Any, NamedTuple

import numpy as np
from torch import Tensor
from torchmetrics import Metric

from lightning_ddp_guard.compat.torch import metrics as compat
from lightning_ddp_guard.records import Finding, Location, group_by, name_ranks
from lightning_ddp_guard.syncing.code_scan import reachable_uses
from lightning_ddp_guard.syncing.columns import GatheredValue, ValueSpec

ActiveRanks = Callable[[int | None], set[int]]  # those that had batches of a loader, or for None of any

GATHER_FIRST = (
    "Use a torchmetrics object, or call gather_all() on every rank and score what it returns: "
    "outputs = gather_all(torch.cat(self.outputs))."
)
_MOST_LINES = 5
# A compute() that names one of these may be merging the rows itself, as that of PearsonCorrCoef does.
_MERGING = frozenset(
    {"sum", "nansum", "prod", "min", "max", "amin", "amax", "any", "all", "logsumexp", "dot", "einsum"}
    | {"ndim", "dim", "numel", "shape", "size", "len", "zip", "unbind", "cat", "dim_zero_cat", "flatten"}
    | {"dim_zero_sum", "dim_zero_mean", "dim_zero_min", "dim_zero_max"}
)


class Coverage(Enum):
    """Whose samples stand behind a value that only some ranks logged."""

    SHARE = auto()  # theirs alone, though the other ranks' belong in it
    UNKNOWN = auto()
    WHOLE = auto()  # all that belong in it


class WeightGuess(NamedTuple):
    """A value that was weighted by the samples of one loader, and what those of all loaders would have made of it."""

    spec: ValueSpec
    loader: int
    value: float
    otherwise: float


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
    coverage: Callable[[GatheredValue], Coverage] = lambda _: Coverage.WHOLE,
) -> Iterator[Finding]:
    """Some ranks lack a synced value. Only those in ``active(loader)`` count, since the others had no batches.

    Reducing it over the others repairs it only if its ``coverage`` is whole. The gravest finding comes first.
    """
    gaps = [gap for gap in absent_ranks((value for value in values if value.spec.synced), active) if gap[1]]
    groups = group_by(gaps, lambda gap: coverage(gap[0]) if repaired else Coverage.WHOLE)
    for covered in Coverage:
        if covered in groups:
            yield _keys_differ(groups[covered], repaired, covered)


def _keys_differ(gaps: Sequence[tuple[GatheredValue, list[int]]], repairing: bool, covered: Coverage) -> Finding:
    value, absent = gaps[0]
    spec, logged = value.spec, name_ranks(value.ranks.tolist())
    summary = f"{logged} logged {spec.call.label()!r} to be synced, and {name_ranks(absent)} did not."
    fix = {
        Coverage.WHOLE: "Each value was reduced by name, over the ranks that logged it.",
        Coverage.UNKNOWN: f"If it is computed from the outputs of {logged} alone, it is not the value of the whole "
        f"set. {score_the_whole(spec)}",
        Coverage.SHARE: f"It covers the samples of {logged} alone. {score_the_whole(spec)}",
    }[covered]
    if not repairing:
        fix = (
            "Lightning pairs synced values by position, so they get mixed up or the job hangs. Log the same names "
            "on every rank, or use GuardedDDP with ValSyncCheck(repair=True)."
        )
    lines = [f"{each.spec.call.label()!r}: not on {name_ranks(ranks)}" for each, ranks in gaps if len(gaps) > 1]
    repaired, certain = repairing and covered is Coverage.WHOLE, covered is not Coverage.UNKNOWN
    return Finding("keys-differ", summary, fix, listing(lines), repaired, spec.location, tuple(absent), certain)


def score_the_whole(spec: ValueSpec) -> str:
    """How to mend a value that leaves out some ranks' samples."""
    if spec.from_end:
        return GATHER_FIRST
    return "Log it on every rank, with sync_dist=True and without rank_zero_only."


def assumed_weights(guesses: Sequence[WeightGuess]) -> Iterator[Finding]:
    """A digit in a name was taken for the number of a loader, and that changed the value."""
    changed = [each for each in guesses if not np.isclose(each.value, each.otherwise, 1e-6, 0, equal_nan=True)]
    if not changed:
        return
    spec, loader, value, otherwise = changed[0]
    summary = (
        f"{spec.call.label()!r} is numbered like the loaders, so it was assumed to be a mean over loader {loader} and "
        f"weighted by each rank's samples of that loader. That gives {value:.6g}; weighted by the samples of all "
        f"loaders it would be {otherwise:.6g}."
    )
    fix = (
        "That is wrong if the number stands for something else, such as a class. To settle it, pass batch_size= to "
        "self.log, with the number of samples behind this rank's value."
    )
    lines = [f"{each.spec.call.label()!r}: {each.value:.6g}, or else {each.otherwise:.6g}" for each in changed[1:]]
    yield Finding("assumed-weights", summary, fix, listing(lines), location=spec.location, certain=False)


def order_differs(orders: Sequence[list[str]]) -> Iterator[Finding]:
    """Where Lightning does the syncing, the same names in another order are as bad as other names."""
    if ranks := [rank for rank, order in enumerate(orders) if order != orders[0] and set(order) == set(orders[0])]:
        ours, theirs = next(pair for pair in zip(orders[0], orders[ranks[0]], strict=False) if pair[0] != pair[1])
        summary = f"Rank 0 logged {ours!r} where {name_ranks(ranks)} logged {theirs!r}, and Lightning mixed the two."
        fix = "Log synced names in the same order on every rank, or use GuardedDDP with ValSyncCheck(repair=True)."
        yield Finding("keys-differ", summary, fix, ranks=tuple(ranks))


def unsynced_values(values: Iterable[GatheredValue], repairing: bool) -> Iterator[Finding]:
    """Values without ``sync_dist`` differ: one finding for those that were reduced, and one for the others."""
    groups: dict[bool, list[GatheredValue]] = {False: [], True: []}
    for value in values:
        spec = value.spec
        if spec.synced or spec.call.rank_zero_only or value.agree:
            continue
        repaired = repairing and spec.reducible
        if spec.monitor or not (repaired or spec.training or spec.from_start):
            groups[repaired].append(value)
    for repaired, group in groups.items():
        if group:
            group.sort(key=lambda value: (not value.spec.monitor, not value.spec.from_end))  # the most urgent first
            yield _unsynced_value(group, repaired, repairing)


def _unsynced_value(group: list[GatheredValue], repaired: bool, repairing: bool) -> Finding:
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
            "only for a plain mean over the samples, or with reduce_fx for a sum, minimum or maximum. For a figure "
            "that has nothing to do with the samples, pass rank_zero_only=True."
        )
    if repaired:
        fix = "It was reduced over the ranks. Log it with sync_dist=True."
    elif spec.monitor and repairing:
        fix = f"Every rank was given rank {value.ranks[0]}'s value. {fix}"
    detail = listing([f"so is {other.spec.call.label()!r}" for other in group[1:]])
    return Finding("unsynced-value", f"{summary}.", fix, detail, repaired, spec.location)


# Metric objects


def metric_absent(spec: ValueSpec, ranks: list[int]) -> Finding:
    """A logged metric object cannot be synced, because these ranks do not have it."""
    summary = (
        f"The metric {spec.call.attribute!r}, logged as {spec.call.label()!r}, does not exist on "
        f"{name_ranks(ranks)}, so the value is that of one rank's samples."
    )
    fix = "Create every metric in __init__ or setup, on all ranks."
    return Finding("keys-differ", summary, fix, location=spec.location, ranks=tuple(ranks))


def unreduced_state(metric: Metric, name: str, by_rank: Sequence[Mapping[str, Any]]) -> Finding | None:
    """A tensor state without ``dist_reduce_fx`` is synced into a row for each rank, and ``compute`` leaves it so.

    ``by_rank`` has the ranks' states. One that has not left its default on any may be a constant.
    """
    states = frozenset(
        state
        for state, value in compat.states(metric).items()
        if isinstance(value, Tensor) and compat.reduction(metric, state) is None
        if not compat.starts_empty(metric, state)
    )
    left = {
        state: location
        for state, location in (_left_in_rows(type(metric), states) if states else {}).items()
        if not all(compat.is_default(metric, state, theirs.get(state)) for theirs in by_rank)
    }
    if not left:
        return None
    listed = ", ".join(map(repr, sorted(left)))
    return Finding(
        "unreduced-state",
        f"The metric {name!r} has no dist_reduce_fx for {listed}. A sync gives such a state one row for each rank, "
        "so compute() scores the ranks one by one, and not the whole set.",
        'Say in add_state() how the ranks\' values make one: dist_reduce_fx="sum", "min", "max" or "cat".',
        location=next(iter(left.values())),
    )


@functools.lru_cache(maxsize=64)
def _left_in_rows(metric_class: type, states: frozenset[str]) -> dict[str, Location]:
    """Those of the states that the user's ``compute`` reads, unless it shows a sign of merging rows."""
    if compat.inherits_compute(metric_class):
        return {}
    uses = reachable_uses([(metric_class, "compute")])
    reads = [use for use in uses if use.names[0] == "self" and states.intersection(use.names[1:2])]
    merges = any(use.names[-1] in _MERGING or use.names == ("torch", "mean") for use in uses)
    if merges or any((use.names[-1] == "mean" and len(use.names) > 2) or use.taken_apart for use in reads):
        return {}
    return {use.names[1]: use.location for use in reads}


def sync_does_nothing(spec: ValueSpec) -> Finding:
    """A logged metric keeps states of its own, and its sync has been replaced by an empty one."""
    return Finding(
        "unreduced-state",
        f"The sync of the metric {spec.call.attribute!r} does nothing, so {spec.call.label()!r} covers only this "
        "rank's samples.",
        "Leave the sync to torchmetrics, and give each state a dist_reduce_fx.",
        location=spec.location,
    )
