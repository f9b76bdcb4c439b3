"""A job's snapshots put together: is it running, where is each rank, and who waits for whom.

Each node writes its own snapshot every few seconds, so no two show the same moment, and a node that dies leaves its
last one behind. ``summarize`` allows for both. ``status`` puts the result into words.
"""

import math
from collections.abc import Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass, replace

from lightning_ddp_guard.records import Incident, Name, RankState, Snapshot, Status

_STALE_PERIODS = 3
_STALE_SLACK = 5.0  # seconds, for a busy node and clocks that differ


class RunState(Name):
    RUNNING = "running"
    ENDED = "ended"  # with no incident
    INCIDENT = "incident"


@dataclass(frozen=True)
class Overview:
    """A whole job at one moment. The fields are those of ``status --json``."""

    run: str
    state: RunState
    world_size: int
    ranks: tuple[RankState, ...]
    written: float | None = None  # of the newest snapshot
    age: float | None = None
    waiting: tuple[int, ...] = ()
    awaited: tuple[int, ...] = ()
    stale: tuple[int, ...] = ()  # their node stopped writing while others went on
    missing: tuple[int, ...] = ()  # in no snapshot here


def summarize(snapshots: Sequence[Snapshot], now: float, gone: Collection[int] = ()) -> Overview:
    """The job as of ``now``. ``gone`` are the ranks whose processes are known not to exist."""
    newest = max(snapshots, key=lambda snapshot: snapshot.written)
    live = [each for each in snapshots if _is_fresh(each, now) and any(s.rank not in gone for s in each.ranks)]
    # Of a job that has ended, the nodes that wrote until the end count.
    fresh = live or [snapshot for snapshot in snapshots if _is_fresh(snapshot, newest.written)]
    states, seen_at, is_stale = {}, {}, {}
    for snapshot in sorted(snapshots, key=lambda snapshot: snapshot.written):
        has_stopped = snapshot not in fresh
        for state in snapshot.ranks:
            if has_stopped:  # it is taken to be where it was, and to wait for nobody
                stalled_for = state.stalled_for + newest.written - snapshot.written
                state = replace(state, status=Status.SILENT, stalled_for=stalled_for)
            if live and state.rank in gone:
                state = replace(state, status=Status.DEAD)
            states[state.rank], is_stale[state.rank] = state, has_stopped
            seen_at[state.rank] = newest.written if has_stopped else snapshot.written
    awaited = _awaited(states.values(), seen_at)
    ranks = _with_held(states.values(), awaited)
    waiting = tuple(state.rank for state in ranks if state.status == Status.WAITING)
    stale = tuple(state.rank for state in ranks if is_stale[state.rank])
    missing = tuple(rank for rank in range(newest.world_size) if rank not in states)
    phase = RunState.RUNNING if live else RunState.ENDED
    age = max(0.0, now - newest.written)
    return Overview(newest.run, phase, newest.world_size, ranks, newest.written, age, waiting, awaited, stale, missing)


def of_incident(incident: Incident) -> Overview:
    """The job when it was stopped. The culprits are the awaited ranks."""
    culprits = tuple(incident.culprits)
    ranks = _with_held(incident.ranks, culprits)
    waiting = tuple(state.rank for state in ranks if state.status == Status.WAITING and state.rank not in culprits)
    return Overview(incident.run, RunState.INCIDENT, len(ranks), ranks, waiting=waiting, awaited=culprits)


def _with_held(states: Collection[RankState], awaited: Iterable[int]) -> tuple[RankState, ...]:
    """The states in order, where a rank that stands in a collective which the awaited have not entered is waiting.

    It may say that it is running: in backward, or on a GPU, it blocks outside any call that the guard can see.
    """
    chosen = set(awaited)
    behind = min((state.reached for state in states if state.rank in chosen), default=math.inf)

    def corrected(state: RankState) -> RankState:
        is_held = state.rank not in chosen and state.reached > behind and state.stalled_for >= 1
        return replace(state, status=Status.WAITING) if is_held and state.status == Status.RUNNING else state

    return tuple(sorted(map(corrected, states), key=lambda state: state.rank))


def _is_fresh(snapshot: Snapshot, now: float) -> bool:
    return now - snapshot.written <= _STALE_PERIODS * snapshot.period + _STALE_SLACK


def _awaited(states: Collection[RankState], seen_at: Mapping[int, float]) -> tuple[int, ...]:
    """The ranks with the fewest collectives that do not wait themselves, if another waits or is ahead.

    Nodes write at different moments, so in a healthy job the older snapshot always looks behind. A rank counts only
    if it was seen behind at a time when the other had already arrived.
    """
    fewest = min((state.reached for state in states), default=0)
    first_arrival, behind = math.inf, []
    for state in states:
        if state.reached > fewest:
            first_arrival = min(first_arrival, seen_at[state.rank] - state.arrived_ago)
        elif state.status == Status.WAITING:
            first_arrival = min(first_arrival, seen_at[state.rank] - max(state.arrived_ago, state.stalled_for))
        else:
            behind.append(state.rank)
    return tuple(sorted(rank for rank in behind if first_arrival <= seen_at[rank]))
