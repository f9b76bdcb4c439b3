"""The findings on torchmetrics objects whose states do not add up to the whole when they are synced."""

import functools
from collections.abc import Mapping, Sequence
from typing import Any

from torch import Tensor
from torchmetrics import Metric

from lightning_ddp_guard.compat.torch import metrics as compat
from lightning_ddp_guard.records import Finding, Location
from lightning_ddp_guard.syncing.code_scan import reachable_uses
from lightning_ddp_guard.syncing.reduction import ValueSpec

# A compute() that names one of these may be merging the rows itself, as that of PearsonCorrCoef does.
_MERGING = frozenset(
    {"sum", "nansum", "prod", "min", "max", "amin", "amax", "any", "all", "logsumexp", "dot", "einsum"}
    | {"ndim", "dim", "numel", "shape", "size", "len", "zip", "unbind", "cat", "dim_zero_cat", "flatten"}
    | {"dim_zero_sum", "dim_zero_mean", "dim_zero_min", "dim_zero_max"}
)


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
