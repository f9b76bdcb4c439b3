"""Which collectives may pair, and where the ranks first fail to."""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass

from lightning_ddp_guard.records.state import Call, RankState

# In order of what explains most. Call sites, shapes and barrier names are left out: right programs differ in them.
_COMPARED = ("op", "name", "dtype", "count", "root", "reduction")

ABORTED = "Aborted"  # faulthandler's name for SIGABRT, with which gloo answers a message of the wrong size


def difference(a: Call, b: Call) -> str | None:
    """The field that keeps two calls from pairing, or None if they can."""
    for field in _COMPARED:
        left, right = getattr(a, field), getattr(b, field)
        if left != right and left not in (None, "") and right not in (None, ""):
            return field
    return None


def signature(call: Call) -> tuple[object, ...]:
    """Calls with equal signatures pair."""
    return tuple(getattr(call, field) for field in _COMPARED)


@dataclass(frozen=True)
class Side:
    """Ranks that made the same call. ``call`` is that of the first."""

    call: Call
    states: tuple[RankState, ...]

    @property
    def ranks(self) -> tuple[int, ...]:
        return tuple(state.rank for state in self.states)


@dataclass(frozen=True)
class Divergence:
    seq: int
    field: str
    sides: tuple[Side, ...]


def first_divergence(states: Sequence[RankState]) -> Divergence | None:
    """The earliest collective on which the journals disagree."""
    made: dict[int, dict[tuple[object, ...], list[tuple[Call, RankState]]]] = defaultdict(lambda: defaultdict(list))
    for state in states:
        for call in state.collectives:
            if call.seq is not None:
                made[call.seq][signature(call)].append((call, state))
    aborted_in = {s.collectives[-1].seq for s in states if s.status == "dead" and s.error == ABORTED and s.collectives}
    for seq in sorted(seq for seq, variants in made.items() if len(variants) > 1):
        sides = _sides(list(made[seq].values()))
        if len(sides) == 1 and seq in aborted_in:  # they might have paired, but gloo has shown that they did not
            return Divergence(seq, "op", _as_sides(list(made[seq].values())))
        if len(sides) > 1:
            fields = {difference(sides[0].call, side.call) for side in sides[1:]}
            return Divergence(seq, next(field for field in _COMPARED if field in fields), sides)
    return None


def first_slip(divergence: Divergence) -> Divergence | None:
    """Where the ranks fell out of step before a proved divergence.

    An extra barrier pairs with the next barrier of the others, and so on, until two calls happen not to fit. Calls from
    different places prove nothing by themselves, but an unbroken run of them up to a divergence leads to its cause.
    """
    states = [state for side in divergence.sides for state in side.states]
    journals = [{call.seq: call for call in state.collectives} for state in states]
    slip = None
    for seq in range(divergence.seq - 1, -1, -1):
        places: dict[tuple[object, ...], list[tuple[Call, RankState]]] = defaultdict(list)
        for state, journal in zip(states, journals, strict=True):
            if call := journal.get(seq):
                places[call.via, call.hook, call.stage, call.epoch, call.batch].append((call, state))
        if len(places) < 2 or sum(map(len, places.values())) < len(states):
            break
        slip = Divergence(seq, "op", _as_sides(list(places.values())))
    return slip


def _sides(variants: list[list[tuple[Call, RankState]]]) -> tuple[Side, ...]:
    """Merge variants that can pair. The best known go first, so that a vague call cannot bridge two that differ."""
    groups: list[list[tuple[Call, RankState]]] = []
    for variant in sorted(variants, key=lambda variant: sum(part in (None, "") for part in signature(variant[0][0]))):
        call = variant[0][0]
        home = next((group for group in groups if not any(difference(call, other) for other, _ in group)), None)
        if home is None:
            groups.append(list(variant))
        else:
            home.extend(variant)
    return _as_sides(groups)


def _as_sides(groups: list[list[tuple[Call, RankState]]]) -> tuple[Side, ...]:
    sides = [Side(group[0][0], tuple(sorted((s for _, s in group), key=lambda s: s.rank))) for group in groups]
    return tuple(sorted(sides, key=lambda side: side.ranks))
