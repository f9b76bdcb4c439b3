"""A job's snapshots put together: is it running, where is each rank, and who waits for whom."""

import time
from collections.abc import Collection, Sequence
from dataclasses import dataclass, replace
from typing import Literal

from lightning_ddp_guard._durations import format_duration
from lightning_ddp_guard.records.incident import Incident, Snapshot
from lightning_ddp_guard.records.state import RankState
from lightning_ddp_guard.records.tables import align
from lightning_ddp_guard.records.wording import name_ranks, name_site, printable
from lightning_ddp_guard.reporting.grouping import Group, cut, group, name_span

_STALE_PERIODS = 3
_STALE_SLACK = 5.0  # seconds, for a busy node and clocks that differ
_MOST_ROWS = 16


@dataclass(frozen=True)
class Overview:
    """The fields are those of ``status --json``."""

    run: str
    state: Literal["running", "ended", "incident"]
    world_size: int
    ranks: tuple[RankState, ...]
    written: float | None = None  # of the newest snapshot
    age: float | None = None
    waiting: tuple[int, ...] = ()
    awaited: tuple[int, ...] = ()
    stale: tuple[int, ...] = ()  # their node stopped writing while others went on
    missing: tuple[int, ...] = ()  # in no snapshot here


def summarize(snapshots: Sequence[Snapshot], now: float, gone: Collection[int] = ()) -> Overview:
    """``gone`` are the ranks whose processes are known not to exist."""
    newest = max(snapshots, key=lambda snapshot: snapshot.written)
    live = [
        snapshot
        for snapshot in snapshots
        if not _is_stale(snapshot, now) and not all(state.rank in gone for state in snapshot.ranks)
    ]
    seen = {
        state.rank: (state, snapshot)
        for snapshot in sorted(snapshots, key=lambda s: s.written)
        for state in snapshot.ranks
    }
    fresh = {id(snapshot) for snapshot in live or [s for s in snapshots if not _is_stale(s, newest.written)]}
    stale = {rank for rank, (_, snapshot) in seen.items() if id(snapshot) not in fresh}
    # A node that has stopped writing is taken to be where it was, and no longer to wait for anybody.
    placed = [
        (
            replace(state, status="silent", stalled_for=state.stalled_for + newest.written - snapshot.written),
            newest.written,
        )
        if rank in stale
        else (state, snapshot.written)
        for rank, (state, snapshot) in sorted(seen.items())
    ]
    ranks = tuple(replace(state, status="dead") if live and state.rank in gone else state for state, _ in placed)
    awaited = _awaited([(state, moment) for state, (_, moment) in zip(ranks, placed, strict=True)])
    ranks = _with_held(ranks, awaited)
    return Overview(
        newest.run,
        "running" if live else "ended",
        newest.world_size,
        ranks,
        newest.written,
        max(0.0, now - newest.written),
        waiting=tuple(state.rank for state in ranks if state.status == "waiting"),
        awaited=awaited,
        stale=tuple(sorted(stale)),
        missing=tuple(rank for rank in range(newest.world_size) if rank not in seen),
    )


def of_incident(incident: Incident) -> Overview:
    ranks = _with_held(sorted(incident.ranks, key=lambda state: state.rank), incident.culprits)
    waiting = tuple(state.rank for state in ranks if state.status == "waiting" and state.rank not in incident.culprits)
    return Overview(incident.run, "incident", len(ranks), ranks, waiting=waiting, awaited=tuple(incident.culprits))


def _with_held(states: Sequence[RankState], awaited: Collection[int]) -> tuple[RankState, ...]:
    """A rank that stands still in a collective which the awaited have not entered is waiting, whatever it says.

    In backward, or on a GPU, it blocks outside any call that the guard can see.
    """
    chosen = set(awaited)
    behind = min((state.reached for state in states if state.rank in chosen), default=float("inf"))
    return tuple(
        replace(state, status="waiting")
        if state.status == "running" and state.rank not in chosen and state.reached > behind and state.stalled_for >= 1
        else state
        for state in states
    )


def _is_stale(snapshot: Snapshot, now: float) -> bool:
    return now - snapshot.written > _STALE_PERIODS * snapshot.period + _STALE_SLACK


def _awaited(placed: Sequence[tuple[RankState, float]]) -> tuple[int, ...]:
    """The ranks with the fewest collectives that do not wait themselves, if another waits or is ahead.

    Nodes write at different moments, so in a healthy job the older snapshot always looks behind. A rank counts only
    if it was seen behind at a time when the other had already arrived.
    """
    fewest = min((state.reached for state, _ in placed), default=0)
    arrivals = [
        moment - (state.arrived_ago if state.reached > fewest else max(state.arrived_ago, state.stalled_for))
        for state, moment in placed
        if state.reached > fewest or state.status == "waiting"
    ]
    first = min(arrivals, default=float("inf"))
    return tuple(
        state.rank
        for state, moment in placed
        if state.reached == fewest and state.status != "waiting" and first <= moment
    )


def headline(overview: Overview) -> str:
    size = f"{overview.world_size} {'rank' if overview.world_size == 1 else 'ranks'}"
    age = format_duration(overview.age or 0)
    if overview.state == "running":
        return f"run {overview.run} is running on {size}, as of {age} ago"
    clock = time.strftime("%Y-%m-%d %H:%M:%S", time.localtime(overview.written))
    return f"run {overview.run} ({size}) is no longer running; last seen {age} ago, at {clock}"


def remarks(overview: Overview) -> list[str]:
    """Who waits for whom, and what the snapshots leave open."""
    ended = overview.state != "running"
    lines = [_who_waits(overview, ended)]
    if overview.stale:
        lines.append(f"The node of {name_ranks(overview.stale)} stopped writing while others went on: dead, or frozen.")
    if overview.missing:
        lines.append(
            f"No snapshot of {name_ranks(overview.missing)} here: other nodes may write to disks of their own."
        )
    if ended:
        lines.append(
            "It left no incident, so it was killed from outside or is frozen. This is where the ranks last were."
        )
    return lines


def _who_waits(overview: Overview, ended: bool) -> str:
    awaited, waiting = name_ranks(overview.awaited), name_ranks(overview.waiting).capitalize()
    if not overview.waiting:
        if overview.awaited:
            return f"The others {'were' if ended else 'are'} ahead of {awaited}."
        return f"No rank {'was' if ended else 'is'} waiting for another."
    verb = (("is", "are"), ("was", "were"))[ended][len(overview.waiting) > 1]
    if overview.awaited:
        return f"{waiting} {verb} waiting for {awaited}."
    if all(state.section == "idle" for state in overview.ranks):
        return f"{waiting} {verb} idle."
    return f"{waiting} {verb} in a collective, and no rank {'here ' if overview.missing else ''}is known to be behind."


def render(overview: Overview, every_rank: bool = False) -> str:
    lines = [*remarks(overview), "", *rank_table(overview.ranks, overview.awaited, every_rank)]
    return printable("\n".join([f"ddp-guard: {headline(overview)}", *(f"  {line}".rstrip() for line in lines)]))


def rank_table(states: Sequence[RankState], marked: Collection[int], every_rank: bool = False) -> list[str]:
    """A row per rank or, for many, per group of ranks in the same place. ``>`` points at the marked ones."""
    rest = ""
    if every_rank or len(states) <= _MOST_ROWS:
        groups = sorted(group(states, marked, lambda state: state.rank), key=lambda each: each.first.rank)
    else:
        groups, rest = cut(
            group(states, marked, lambda s: (s.status, name_stage(s), s.hook, name_doing(s))), _MOST_ROWS
        )
    rows = [_row(each) for each in groups]
    titles = ("", "host", "state", "stage", "epoch", "batch", "since progress", "at")
    header = [title if any(row[n] for row in rows) else "" for n, title in enumerate(titles)]
    return [*align([header, *rows]), *([f"{rest}: see --all"] if rest else [])] if rows else []


def name_stage(state: RankState) -> str:
    return state.stage + (f" ({state.section})" if state.section not in ("", state.stage) else "")


def name_doing(state: RankState) -> str:
    """The hook, the collective in which the rank waits, and its line or error."""
    call = state.collectives[-1] if state.status == "waiting" and state.collectives else None
    if call and call.seq is not None and call.seq + 1 < state.reached:
        call = None  # it has since entered one that was not journalled
    site = state.site or (call.site if call else None)
    parts = (state.hook, call.op if call else "", name_site(site), state.error.partition("\n")[0][:100])
    return ", ".join(filter(None, parts))


def _row(each: Group) -> tuple[str, ...]:
    def span(values: Collection[int | None]) -> str:
        known = [value for value in values if value is not None]
        return name_span(min(known), max(known)) if known else ""

    hosts = {state.host for state in each.states}
    stalls = [state.stalled_for for state in each.states]
    return (
        ("> " if each.marked else "  ") + each.name,
        each.first.host if len(hosts) == 1 else f"{len(hosts)} hosts",
        each.first.status,
        name_stage(each.first),
        span([state.epoch for state in each.states]),
        span([state.batch for state in each.states]),
        name_span(format_duration(min(stalls)), format_duration(max(stalls))),
        name_doing(each.first),
    )
