"""What the rules share: who waits, and how an incident is put together."""

import sys
from collections import defaultdict
from collections.abc import Sequence

from lightning_ddp_guard.records.incident import Incident, Location, Row
from lightning_ddp_guard.records.names import Kind
from lightning_ddp_guard.records.state import Call, Frame, RankState
from lightning_ddp_guard.records.wording import name_position, name_ranks, name_site

IDLE = "idle"


def is_held_up(state: RankState) -> bool:
    """Whether the rank is waiting for others, or was until the backend gave up."""
    return state.status == "waiting" or state.link_error


def who(states: Sequence[RankState]) -> str:
    return name_ranks(state.rank for state in states)


def conjugate(states: Sequence[RankState], one: str, many: str) -> str:
    return f"{who(states)} {one if len(states) == 1 else many}"


def last_call(state: RankState) -> Call | None:
    return state.collectives[-1] if state.collectives else None


def call_cells(call: Call, detail: str = "") -> tuple[str, ...]:
    """The columns of a call: operation, what is special about it, who made it, and where."""
    if call.via == "compute()" and call.name:
        source = f"{call.name}.compute()"
    elif call.via == "self.log" and call.name:
        source = f"self.log(..., {call.name})" if call.name.startswith("self.") else f"self.log({call.name!r})"
    else:
        source = ", ".join(filter(None, (call.name, call.via))) or (call.site.code if call.site else "")
    return f"{call.op} {detail}".strip(), source, name_site(call.site)


def _activity(state: RankState, least: int) -> tuple[str, ...]:
    call = last_call(state)
    if call and (is_held_up(state) or (state.status == "running" and state.reached > least)):
        op, *rest = call_cells(call)
        return f"waiting in {op}", *rest
    words = {"failed": "raised", "silent": "no heartbeat", "absent": "out of reach", "left": "returned"}
    place = "" if state.status in ("absent", "left") else name_position(state)
    return words.get(state.status, state.status), place, name_site(state.site)


def rows_of(states: Sequence[RankState], least: int = sys.maxsize) -> tuple[Row, ...]:
    """One row for each set of ranks that are doing the same. One that has got beyond ``least`` is waiting."""
    alike = defaultdict(list)
    for state in states:
        alike[_activity(state, least)].append(state.rank)
    return tuple(Row(tuple(ranks), cells) for cells, ranks in alike.items())


def locate(*sites: Frame | None) -> Location | None:
    return next((Location(site.file, site.line) for site in sites if site), None)


def blame(
    kind: Kind, culprits: Sequence[RankState], states: Sequence[RankState], summary: str, advice: str
) -> Incident:
    """An incident that takes its place and line from where the culprits are now."""
    first, blamed = culprits[0], {state.rank for state in culprits}
    others = [state for state in states if state.rank not in blamed]
    return Incident(
        kind=kind,
        culprits=sorted(blamed),
        stage=first.stage,
        summary=summary,
        advice=advice,
        location=locate(*(state.site for state in culprits)),
        ranks=tuple(states),
        where=name_position(first),
        rows=rows_of(culprits) + rows_of(others, first.reached),
        divergence=first.reached if any(state.reached > first.reached for state in others) else None,
    )
