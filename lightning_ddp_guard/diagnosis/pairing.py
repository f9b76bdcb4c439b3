"""Which collectives may pair, and where the ranks first fail to.

The backend pairs the ranks' calls by their order alone, so calls with the same sequence number must agree. A field
that a rank could not record is unknown and agrees with anything: only a proved difference counts.
"""

from collections.abc import Container, Iterable, Sequence
from operator import attrgetter

from msgspec import Struct

from lightning_ddp_guard.records import Call, Name, RankState, Status, tables

ABORTED = "Aborted"  # faulthandler's name for SIGABRT, with which gloo answers a message of the wrong size


class Field(Name):
    """The fields of a ``Call`` that must agree, in order of what explains most.

    Call sites, shapes and barrier names are left out: right programs differ in them.
    """

    OP = "op"
    NAME = "name"
    HAS_BACKEND = "has_backend"
    DTYPE = "dtype"
    COUNT = "count"
    ROOT = "root"
    REDUCTION = "reduction"


_FIELDS = tuple(Field)
_UNKNOWN = (None, "")
_Calls = list[tuple[Call, RankState]]  # each with the rank that made it

# A call's values of those fields. Calls with equal signatures pair.
signature = attrgetter(*map(str, Field))


def difference(a: Call, b: Call) -> Field | None:
    """The field that keeps two calls from pairing, or None if they can."""
    for field, left, right in zip(_FIELDS, signature(a), signature(b), strict=True):
        if left != right and left not in _UNKNOWN and right not in _UNKNOWN:
            return field
    return None


class Side(Struct, frozen=True):
    """Ranks that made the same call. ``call`` is that of the first."""

    call: Call
    states: tuple[RankState, ...]

    @property
    def ranks(self) -> tuple[int, ...]:
        return tuple(state.rank for state in self.states)


class Divergence(Struct, frozen=True):
    """A collective on which the ranks disagree: its sequence number, the field that differs, and two sides or more."""

    seq: int
    field: Field
    sides: tuple[Side, ...]

    @property
    def calls(self) -> list[Call]:
        return [side.call for side in self.sides]


def states_of(sides: Iterable[Side]) -> list[RankState]:
    return [state for side in sides for state in side.states]


def was_aborted_by_gloo(state: RankState) -> bool:
    """Whether the rank may have died of a message of the wrong size. NCCL aborts a rank for its device's errors."""
    return state.status == Status.DEAD and state.error == ABORTED and state.in_flight is None


def first_divergence(states: Sequence[RankState], stuck_in: Container[int] = ()) -> Divergence | None:
    """The earliest collective on which the journals disagree. At a seq in ``stuck_in``, any difference counts."""
    aborted_in = {state.last_call.seq for state in states if was_aborted_by_gloo(state) and state.last_call}
    for seq, calls in sorted(_by_seq(states).items()):
        variants = list(tables.group_by(calls, lambda made: signature(made[0])).values())
        if len(variants) == 1:
            continue
        sides = _as_sides(_merged(variants))
        if len(sides) > 1:
            return _divergence(seq, sides)
        if seq in aborted_in or seq in stuck_in:  # they might have paired, but the backend has shown that they did not
            return Divergence(seq, Field.OP, _as_sides(variants))
    return None


def divergence_in_a_group(states: Sequence[RankState], latest_only: bool) -> Divergence | None:
    """A collective of a subgroup, or of a second backend, on which its members disagree."""
    made = [(call, state) for state in states for call in state.collectives[-1 if latest_only else 0 :] if call.group]
    by_call = tables.group_by(made, lambda each: (each[0].number or 0, each[0].group))
    for (number, _), calls in sorted(by_call.items()):
        sides = _as_sides(_merged(list(tables.group_by(calls, lambda made: signature(made[0])).values())))
        if len(sides) > 1:
            return _divergence(number, sides)
    return None


def _divergence(seq: int, sides: tuple[Side, ...]) -> Divergence:
    fields = {difference(sides[0].call, side.call) for side in sides[1:]}
    # A side's first call may leave unknown the very field in which another of its calls differs.
    return Divergence(seq, next((field for field in Field if field in fields), Field.OP), sides)


def first_slip(divergence: Divergence) -> Divergence | None:
    """Where the ranks fell out of step before a proved divergence.

    An extra barrier pairs with the next barrier of the others, and so on, until two calls happen not to fit. Calls from
    different places prove nothing by themselves, but an unbroken run of them up to a divergence leads to its cause.
    """
    states = states_of(divergence.sides)
    journals, place = _by_seq(states), attrgetter("via", "hook", "stage", "epoch", "batch")
    slip = None
    for seq in reversed(range(divergence.seq)):
        calls = journals.get(seq, [])
        places = tables.group_by(calls, lambda made: place(made[0]))
        if len(places) < 2 and _is_shifted(calls, journals.get(seq + 1, [])):
            places = tables.group_by(calls, lambda made: (made[0].site,))
        if len(places) < 2 or len(calls) < len(states):
            break
        slip = Divergence(seq, Field.OP, _as_sides(places.values()))
    return slip


def _is_shifted(calls: _Calls, following: _Calls) -> bool:
    """With no Trainer only the lines tell places apart: whether a rank comes to one a call later than the others do."""
    sites = {state.rank: call.site for call, state in calls if call.site and not state.facts.val_check}
    passed = set(sites.values())
    return any(call.site in passed and call.site != sites.get(state.rank) for call, state in following)


def _by_seq(states: Sequence[RankState]) -> dict[int, _Calls]:
    """The calls of the world group, by sequence number."""
    calls = [(call, state) for state in states for call in state.collectives]
    return {seq: made for seq, made in tables.group_by(calls, lambda made: made[0].seq).items() if seq is not None}


def _merged(variants: list[_Calls]) -> list[_Calls]:
    """Merge variants that can pair. The best known go first, so that a vague call cannot bridge two that differ."""
    groups: list[_Calls] = []
    for variant in sorted(variants, key=lambda variant: sum(part in _UNKNOWN for part in signature(variant[0][0]))):
        for group in groups:
            if not any(difference(variant[0][0], other) for other, _ in group):
                group.extend(variant)
                break
        else:
            groups.append(list(variant))
    return groups


def _as_sides(groups: Iterable[_Calls]) -> tuple[Side, ...]:
    sides = [Side(group[0][0], tuple(sorted((s for _, s in group), key=lambda s: s.rank))) for group in groups]
    return tuple(sorted(sides, key=lambda side: side.ranks))
