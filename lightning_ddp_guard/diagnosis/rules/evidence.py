"""What the rules share: who waits, and how an incident is put together."""

import sys
from collections.abc import Sequence

from msgspec import Struct

from lightning_ddp_guard._deadlines import TIMING
from lightning_ddp_guard.records import (
    Call,
    Caller,
    Checking,
    Frame,
    Incident,
    Kind,
    Location,
    RankState,
    Row,
    Status,
    join_known,
    name_position,
    name_ranks,
    name_site,
    tables,
)

States = Sequence[RankState]  # of all ranks, or of some

ACTIVE = (Status.RUNNING, Status.WAITING, Status.SILENT)  # still in the guarded call, as far as is known

# What a message's table says of a rank, where that is not its status itself.
_WORDS = {
    Status.FAILED: "raised",
    Status.SILENT: "no heartbeat",
    Status.ABSENT: "out of reach",
    Status.LEFT: "returned",
}


class Cause(Struct, frozen=True):
    """The part of an incident that depends on why the ranks disagree."""

    culprits: States
    summary: str
    advice: str
    at: Call | None = None  # the call whose stage and position the message gives, if not the culprit's
    repaired: str = ""  # what ValSyncCheck would repair here, as the object of a sentence
    in_training: str = ""  # what TrainSyncCheck would do about it, as the rest of a sentence

    def advice_for(self, states: States) -> str:
        """With a callback only for a Trainer in which it does not repair already."""
        checking = {state.facts.val_check for state in states} - {""}
        if self.in_training and checking and not any(state.facts.train_check for state in states):
            return f"{self.advice} TrainSyncCheck() {self.in_training}: add it to the Trainer's callbacks."
        if self.repaired and checking == {Checking.ABSENT}:
            return f"{self.advice} ValSyncCheck() repairs {self.repaired}: add it to the Trainer's callbacks."
        if self.repaired and checking == {Checking.AUDITS}:
            return f"{self.advice} With repair=True, ValSyncCheck repairs {self.repaired}."
        return self.advice


def is_held_up(state: RankState) -> bool:
    """Whether the rank is waiting for others, or was until the backend gave up."""
    waits = state.status == Status.WAITING or waits_on_device(state)
    return state.link_error or (waits and not has_busy_device(state))


def has_busy_device(state: RankState) -> bool:
    """Whether the rank's device is still at work of its own, in front of every collective that it has in flight."""
    return 0 < (state.in_flight or 0) <= state.unreached


def waits_on_device(state: RankState) -> bool:
    """On NCCL a rank does not wait in the call, but wherever it next reads its device."""
    is_alive = state.status in (Status.RUNNING, Status.WAITING)
    return is_alive and bool(state.in_flight) and state.stalled_for >= TIMING.on_device


def who(states: States) -> str:
    """Return ``rank 3`` or ``ranks 0-2, 5``."""
    return name_ranks(state.rank for state in states)


def call_cells(call: Call, detail: str = "") -> tuple[str, ...]:
    """The columns of a call: operation, what is special about it, who made it, and where."""
    if call.via == Caller.GUARD:
        return "ddp-guard's own exchange", call.name, name_site(call.site)
    return f"{call.op} {detail}".strip(), _origin(call), name_site(call.site)


def _origin(call: Call) -> str:
    """The call as the user would know it from their own code. A metric's name starts with ``self.``."""
    if call.via == Caller.COMPUTE and call.name:
        return f"{call.name}.compute()"
    if call.via == Caller.LOG and call.name.startswith("self."):
        return f"self.log(..., {call.name})"
    if call.via == Caller.LOG and call.name:
        return f"self.log({call.name!r})"
    if call.via == Caller.SHARDED_BLOCK and call.name:
        return f"the block {call.name}"
    if call.via == Caller.GATHER_ALL:
        return call.via
    if call.site and not call.name and not call.via:
        return call.site.code
    return join_known(call.name, call.via)


def _activity(state: RankState, least: int) -> tuple[str, ...]:
    if has_busy_device(state) and state.status in ACTIVE:
        return "its device is busy", name_position(state), ""
    if state.last_call and (is_held_up(state) or (state.status == Status.RUNNING and state.reached > least)):
        op, *rest = call_cells(state.last_call)
        return f"waiting in {op}", *rest
    place = "" if state.status in (Status.ABSENT, Status.LEFT) else name_position(state)
    return _WORDS.get(state.status, state.status), place, name_site(state.site)


def rows_of(states: States, least: int = sys.maxsize) -> tuple[Row, ...]:
    """One row for each set of ranks that are doing the same. One that has got beyond ``least`` is waiting."""
    alike = tables.group_by(states, lambda state: _activity(state, least))
    return tuple(Row(tuple(state.rank for state in members), cells) for cells, members in alike.items())


def locate(*sites: Frame | None) -> Location | None:
    """The first of these sites that is known."""
    return next((Location(site.file, site.line) for site in sites if site), None)


def blame(kind: Kind, culprits: States, states: States, summary: str, advice: str) -> Incident:
    """An incident that takes its place and line from where the culprits are now."""
    first, blamed = culprits[0], {state.rank for state in culprits}
    others = [state for state in states if state.rank not in blamed]
    is_behind = any(state.reached > first.reached for state in others)
    location = locate(*(state.site for state in culprits))
    ranks = tuple(states)
    where = name_position(first)
    rows = rows_of(culprits) + rows_of(others, first.reached)
    divergence = first.reached if is_behind else None
    return Incident(kind, sorted(blamed), first.stage, summary, advice, location, ranks, where, rows, divergence)
