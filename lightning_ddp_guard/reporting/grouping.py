"""Ranks that are alike, taken together, so that a report on 1,024 ranks is as short as one on three."""

import os
import re
from collections import defaultdict
from collections.abc import Callable, Collection, Hashable, Iterable, Sequence
from dataclasses import dataclass
from itertools import groupby, takewhile

from lightning_ddp_guard.diagnosis.pairing import signature
from lightning_ddp_guard.records.state import Call, Frame, RankState
from lightning_ddp_guard.records.wording import name_ranks

_BEFORE, _AFTER = 4, 1  # collectives shown on each side of the divergence
_MOST_BARS = 12
_WRAPPER = re.compile(r"torch/(_dynamo/eval_frame|_compile)\.py$")


@dataclass(frozen=True)
class Group:
    """Ranks that are alike, and the first of them. ``marked`` ones are the culprits, or the awaited."""

    states: tuple[RankState, ...]
    marked: bool

    @property
    def first(self) -> RankState:
        return self.states[0]

    @property
    def name(self) -> str:
        return name_ranks((state.rank for state in self.states), most=3)


def group(states: Iterable[RankState], marked: Collection[int], key: Callable[[RankState], Hashable]) -> list[Group]:
    """Marked ranks first, then the smaller groups: what stands out matters most."""
    alike: dict[tuple[bool, Hashable], list[RankState]] = defaultdict(list)
    chosen = set(marked)
    for state in sorted(states, key=lambda state: state.rank):
        alike[state.rank in chosen, key(state)].append(state)
    groups = [Group(tuple(members), is_marked) for (is_marked, _), members in alike.items()]
    return sorted(groups, key=lambda each: (not each.marked, len(each.states)))


def cut(groups: Sequence[Group], most: int) -> tuple[list[Group], str]:
    """At most ``most`` groups, the largest among them for comparison, and the ranks left out, in words."""
    if len(groups) <= most:
        return list(groups), ""
    largest = max(range(most - 1, len(groups)), key=lambda n: len(groups[n].states))
    rest = [state.rank for n in range(most - 1, len(groups)) if n != largest for state in groups[n].states]
    return [*groups[: most - 1], groups[largest]], name_ranks(rest)


@dataclass(frozen=True)
class Timeline:
    """Groups of ranks against the collectives around the divergence."""

    seqs: tuple[int, ...]
    groups: tuple[Group, ...]

    def cells(self, state: RankState) -> list[Call | str]:
        """Per collective, the rank's call or why there is none."""
        calls = {call.seq: call for call in state.collectives}
        reached = max([state.reached, *(seq + 1 for seq in calls if seq is not None)])
        beyond = "not entered" if state.status != "absent" else "unknown"
        return [calls.get(seq) or ("entered, not recorded" if seq < reached else beyond) for seq in self.seqs]


def timeline(states: Sequence[RankState], marked: Collection[int], divergence: int | None) -> Timeline:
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
        frames = takewhile(lambda frame: not _in_watch(frame), _from_user(state.stack))
        return tuple((os.path.basename(f.file), f.function, f.line if f.user else 0) for f in frames), state.error

    return group((state for state in states if state.stack), marked, likeness)


def folded(stack: Sequence[Frame]) -> list[tuple[bool, list[Frame]]]:
    """Runs of frames, and whether each deserves showing: the user's own, and the innermost that is no mere wrapper."""
    innermost = next((frame for frame in reversed(stack) if not _WRAPPER.search(frame.file)), None)
    return [(shown, list(run)) for shown, run in groupby(stack, lambda frame: frame.user or frame is innermost)]


def _from_user(stack: Sequence[Frame]) -> Sequence[Frame]:
    """What calls the user's first frame is the launcher's, and differs between a parent and its children."""
    return stack[next((n for n, frame in enumerate(stack) if frame.user), 0) :]


def _in_watch(frame: Frame) -> bool:
    """Where within the guard a rank waits is chance."""
    return "lightning_ddp_guard/watch/" in frame.file or "lightning_ddp_guard/monitor/" in frame.file


@dataclass(frozen=True)
class Bar:
    group: Group
    low: int
    high: int

    @property
    def text(self) -> str:
        return name_span(self.low, self.high)


def bars(states: Sequence[RankState], marked: Collection[int], count: Callable[[RankState], int]) -> list[Bar]:
    """One bar per rank if they are few, else per count, else per range of counts."""
    counts = {count(state) for state in states}
    low, high = min(counts, default=0), max(counts, default=0)
    width = 1 if len(counts) <= _MOST_BARS else (high - low) // _MOST_BARS + 1
    groups = group(states, marked, lambda state: state.rank if len(states) <= 8 else (count(state) - low) // width)
    found = [Bar(each, min(map(count, each.states)), max(map(count, each.states))) for each in groups]
    return sorted(found, key=lambda bar: bar.group.first.rank if len(states) <= 8 else bar.low)


def batch_counts(states: Sequence[RankState], marked: Collection[int]) -> dict[str, list[Bar]]:
    """Batches per rank: in the pass at hand, and in the last finished one of each sort where ranks differ in it."""
    charts = {"in the current pass": bars(states, marked, lambda state: state.batches)}
    finished: dict[str, tuple[list[RankState], Callable[[RankState], int]]] = {
        "in the last training epoch": ([s for s in states if s.train_passes], lambda state: state.train_batches),
        "in the last evaluation pass": ([s for s in states if s.eval_passes], lambda state: state.eval_batches),
    }
    for title, (done, count) in finished.items():
        if len(set(map(count, done))) > 1:
            charts[title] = bars(done, marked, count)
    return {title: chart for title, chart in charts.items() if any(bar.high for bar in chart)}


def name_span(low: object, high: object) -> str:
    return str(low) if low == high else f"{low} to {high}"


def name_contents(call: Call) -> str:
    """Return ``4 x float32, sum, root 0``."""
    parts = (
        " x ".join(filter(None, (f"{call.count:,}" if call.count is not None else "", call.dtype))),
        call.reduction,
        f"root {call.root}" if call.root is not None else "",
    )
    return ", ".join(filter(None, parts))
