"""An ``Overview`` in words: a headline, who waits for whom, and a table of the ranks."""

import shlex
import time
from collections.abc import Collection, Iterable, Iterator, Sequence

from lightning_ddp_guard._durations import format_duration
from lightning_ddp_guard.records import Incident, RankState, Stage, Status, tables
from lightning_ddp_guard.records.wording import join_known, name_ranks, name_seconds, name_site, name_stage, plural
from lightning_ddp_guard.reporting.grouping import Group, cut, group, name_span
from lightning_ddp_guard.reporting.message import indented
from lightning_ddp_guard.reporting.overview import Overview, RunState, of_incident

_MOST_ROWS = 16
_TITLES = ("", "host", "state", "stage", "epoch", "batch", "since progress", "data", "compute", "step", "at")


def render(overview: Overview, every_rank: bool = False) -> str:
    """A run that has no incident."""
    lines = [*remarks(overview), "", *rank_table(overview.ranks, overview.awaited, every_rank)]
    return "\n".join([f"ddp-guard: {headline(overview)}", *indented(lines)])


def render_stopped(incident: Incident, path: str, every_rank: bool = False) -> str:
    """A run that the guard has stopped, whose report is at ``path``."""
    table = rank_table(of_incident(incident).ranks, incident.culprits, every_rank)
    lines = indented([f"Full report: ddp-guard explain {shlex.quote(path)}", "", *table])
    return "\n".join([f"ddp-guard: the job was stopped: {incident.summary}   [{incident.kind}]", *lines])


def headline(overview: Overview) -> str:
    size = f"{overview.world_size} {plural(overview.world_size, 'rank', 'ranks')}"
    age = format_duration(overview.age or 0)
    if overview.state == RunState.RUNNING:
        return f"run {overview.run} is running on {size}, as of {age} ago"
    clock = time.strftime("%Y-%m-%d %H:%M:%S", time.localtime(overview.written))
    return f"run {overview.run} ({size}) is no longer running; last seen {age} ago, at {clock}"


def remarks(overview: Overview) -> Iterator[str]:
    """Who waits for whom, and what the snapshots leave open."""
    yield _who_waits(overview)
    if overview.stale:
        yield f"The node of {name_ranks(overview.stale)} stopped writing while others went on: dead, or frozen."
    if overview.missing:
        yield f"No snapshot of {name_ranks(overview.missing)} here: other nodes may write to disks of their own."
    if overview.state != RunState.RUNNING:
        yield "It left no incident, so it was killed from outside or is frozen. This is where the ranks last were."


def _who_waits(overview: Overview) -> str:
    is_, are = ("is", "are") if overview.state == RunState.RUNNING else ("was", "were")
    if not overview.waiting and overview.awaited:
        return f"The others {are} ahead of {name_ranks(overview.awaited)}."
    if not overview.waiting:
        return f"No rank {is_} waiting for another."
    they_are = f"{name_ranks(overview.waiting).capitalize()} {plural(len(overview.waiting), is_, are)}"
    if overview.awaited:
        return f"{they_are} waiting for {name_ranks(overview.awaited)}."
    if all(state.section == Stage.IDLE for state in overview.ranks):
        return f"{they_are} idle."
    return f"{they_are} in a collective, and no rank {'here ' if overview.missing else ''}is known to be behind."


def rank_table(states: Sequence[RankState], marked: Collection[int], every_rank: bool = False) -> list[str]:
    """A row per rank or, for many, per group of ranks in the same place. ``>`` points at the marked ones."""
    if not states:
        return []
    if every_rank or len(states) <= _MOST_ROWS:
        groups, rest = sorted(group(states, marked, lambda state: state.rank), key=lambda each: each.first.rank), ""
    else:
        alike = group(states, marked, lambda state: (state.status, name_stage(state), state.hook, name_doing(state)))
        groups, rest = cut(alike, _MOST_ROWS)
    rows = [_row(each) for each in groups]
    header = [title if any(row[n] for row in rows) else "" for n, title in enumerate(_TITLES)]
    lines = tables.align([header, *rows])
    return [*lines, f"{rest}: see --all"] if rest else lines


def name_doing(state: RankState) -> str:
    """The hook, the collective in which the rank waits, and its line or error."""
    call, op, site = state.last_call, "", state.site
    # If the rank has got further than its journal, it waits in a call that was not recorded.
    if call and state.status == Status.WAITING and (call.seq is None or call.seq + 1 >= state.reached):
        op, site = call.op, site or call.site
    return join_known(state.hook, op, name_site(site), state.error.partition("\n")[0][:100])


def _row(each: Group) -> tuple[str, ...]:
    hosts = {state.host for state in each.states}
    stalls = [state.stalled_for for state in each.states]
    return (
        ("> " if each.marked else "  ") + each.name,
        plural(len(hosts), each.first.host, f"{len(hosts)} hosts"),
        each.first.status,
        name_stage(each.first),
        _span(state.epoch for state in each.states),
        _span(state.batch for state in each.states),
        name_span(format_duration(min(stalls)), format_duration(max(stalls))),
        *name_paces(each.states),
        name_doing(each.first),
    )


def name_paces(states: Iterable[RankState]) -> list[str]:
    """The time that a training step spends on data, on computing and in all, where TrainSyncCheck measures it."""
    paces = [(pace.data, pace.compute, pace.step) for state in states if (pace := state.facts.pace)]
    spans = [name_span(name_seconds(min(part)), name_seconds(max(part))) for part in zip(*paces, strict=True)]
    return spans or ["", "", ""]


def _span(values: Iterable[int | None]) -> str:
    known = [value for value in values if value is not None]
    return name_span(min(known), max(known)) if known else ""
