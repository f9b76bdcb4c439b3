"""Ranks that are alike, taken together, so that a report on 1,024 ranks is as short as one on three."""

import os
import re
from collections.abc import Callable, Collection, Hashable, Iterable, Sequence
from itertools import groupby, takewhile

from msgspec import Struct

from lightning_ddp_guard.diagnosis.pairing import signature
from lightning_ddp_guard.records import Call, Frame, Pace, RankState, Status, tables, wording

_BEFORE, _AFTER = 4, 1  # collectives shown on each side of the divergence
_MOST_BARS = 12
_FEW_RANKS = 8  # up to this many get a bar each
# Incidents are read long after they were written, and the monitor's folder is watch/ in those of version 0.1.0.
_MONITOR = re.compile(r"lightning_ddp_guard/(monitor|watch)/")
_WRAPPER = re.compile(r"torch/(_dynamo/eval_frame|_compile)\.py$")


class Group(Struct, frozen=True):
    """Ranks that are alike, and the first of them. ``marked`` ones are the culprits, or the awaited."""

    states: tuple[RankState, ...]
    marked: bool

    @property
    def first(self) -> RankState:
        return self.states[0]

    @property
    def name(self) -> str:
        return wording.name_ranks((state.rank for state in self.states), most=3)


def group(states: Iterable[RankState], marked: Collection[int], key: Callable[[RankState], Hashable]) -> list[Group]:
    """Marked ranks first, then the smaller groups: what stands out matters most."""
    chosen = set(marked)
    in_order = sorted(states, key=lambda state: state.rank)
    alike = tables.group_by(in_order, lambda state: (state.rank in chosen, key(state)))
    groups = [Group(tuple(members), is_marked) for (is_marked, _), members in alike.items()]
    return sorted(groups, key=lambda each: (not each.marked, len(each.states)))


def cut(groups: Sequence[Group], most: int) -> tuple[list[Group], str]:
    """At most ``most`` groups, the largest among them for comparison, and the ranks left out, in words."""
    if len(groups) <= most:
        return list(groups), ""
    largest = max(range(most - 1, len(groups)), key=lambda n: len(groups[n].states))
    rest = [state.rank for n in range(most - 1, len(groups)) if n != largest for state in groups[n].states]
    return [*groups[: most - 1], groups[largest]], wording.name_ranks(rest)


class Timeline(Struct, frozen=True):
    """Groups of ranks against the collectives around the divergence."""

    seqs: tuple[int, ...]
    groups: tuple[Group, ...]

    def cells(self, state: RankState) -> list[Call | str]:
        """Per collective, the rank's call or why there is none."""
        calls = {call.seq: call for call in state.collectives}
        reached = max([state.reached, *(seq + 1 for seq in calls if seq is not None)])
        beyond = "unknown" if state.status == Status.ABSENT else "not entered"
        return [calls.get(seq, "entered, not recorded") if seq < reached else beyond for seq in self.seqs]


def timeline(states: Sequence[RankState], marked: Collection[int], divergence: int | None) -> Timeline:
    """The collectives around ``divergence``, or the last ones. Ranks are alike if they made the same calls there."""
    known = sorted({call.seq for state in states for call in state.collectives if call.seq is not None})
    if divergence is None:
        seqs = known[-(_BEFORE + 1 + _AFTER) :]
    else:
        before, after = [seq for seq in known if seq < divergence], [seq for seq in known if seq > divergence]
        seqs = [*before[-_BEFORE:], divergence, *after[:_AFTER]]
    empty = Timeline(tuple(seqs), ())

    def likeness(state: RankState) -> Hashable:
        return tuple(cell if isinstance(cell, str) else (signature(cell), cell.site) for cell in empty.cells(state))

    return Timeline(empty.seqs, tuple(group(states, marked, likeness)))


def stacks(states: Iterable[RankState], marked: Collection[int]) -> list[Group]:
    """Stacks are alike if they pass the same lines of the user's code and the same functions of libraries."""

    def likeness(state: RankState) -> Hashable:
        # What calls the user's first frame is the launcher's, and differs between a parent and its children.
        start = next((n for n, frame in enumerate(state.stack) if frame.user), 0)
        # Where within the guard a rank waits is chance.
        frames = takewhile(lambda frame: not _MONITOR.search(frame.file), state.stack[start:])
        return tuple((os.path.basename(f.file), f.function, f.line if f.user else 0) for f in frames), state.error

    return group((state for state in states if state.stack), marked, likeness)


def folded(stack: Sequence[Frame]) -> list[tuple[bool, list[Frame]]]:
    """Runs of frames, and whether each deserves showing: the user's own, and the innermost that is no mere wrapper."""
    innermost = next((frame for frame in reversed(stack) if not _WRAPPER.search(frame.file)), None)
    return [(shown, list(run)) for shown, run in groupby(stack, lambda frame: frame.user or frame is innermost)]


class Bar(Struct, frozen=True):
    """One bar of a chart: some ranks, and the lowest and highest of their counts."""

    group: Group
    low: int
    high: int


def _bars(states: Sequence[RankState], marked: Collection[int], count: Callable[[RankState], int]) -> list[Bar]:
    """One bar per rank if they are few, else per count, else per range of counts."""

    def bar(each: Group) -> Bar:
        return Bar(each, min(map(count, each.states)), max(map(count, each.states)))

    if len(states) <= _FEW_RANKS:
        return sorted(map(bar, group(states, marked, lambda state: state.rank)), key=lambda bar: bar.group.first.rank)
    counts = set(map(count, states))
    low, high = min(counts), max(counts)
    width = 1 if len(counts) <= _MOST_BARS else (high - low) // _MOST_BARS + 1
    return sorted(map(bar, group(states, marked, lambda state: (count(state) - low) // width)), key=lambda bar: bar.low)


def batch_counts(states: Sequence[RankState], marked: Collection[int]) -> dict[str, list[Bar]]:
    """Batches per rank: in the pass at hand, and in the last finished one of each sort where ranks differ in it."""
    charts = {"in the current pass": _bars(states, marked, lambda state: state.batches)}
    finished: dict[str, tuple[list[RankState], Callable[[RankState], int]]] = {
        "in the last training epoch": ([s for s in states if s.train_passes], lambda state: state.train_batches),
        "in the last evaluation pass": ([s for s in states if s.eval_passes], lambda state: state.eval_batches),
    }
    for title, (done, count) in finished.items():
        if len(set(map(count, done))) > 1:
            charts[title] = _bars(done, marked, count)
    return {title: chart for title, chart in charts.items() if any(bar.high for bar in chart)}


def paces(states: Sequence[RankState]) -> list[tuple[RankState, Pace]]:
    """The ranks whose pace is known: all in order or, of many, the slowest and then the median one."""
    known = [(state, state.facts.pace) for state in states if state.facts.pace]
    if len(known) <= _MOST_BARS:
        return known
    known.sort(key=lambda pair: -pair[1].data - pair[1].compute)
    return [*known[: _MOST_BARS - 1], known[max(len(known) // 2, _MOST_BARS - 1)]]


def name_span(low: object, high: object) -> str:
    """Return ``12`` or ``12 to 14``."""
    return str(low) if low == high else f"{low} to {high}"


def name_contents(call: Call) -> str:
    """Return ``4 x float32, sum, root 0``."""
    size = wording.join_known(wording.if_known("{:,}", call.count), call.dtype, between=" x ")
    return wording.join_known(size, call.reduction, wording.if_known("root {}", call.root))
