"""The value of ``state/<node>``: compressed JSON, in which the calls and stacks that ranks share stand once."""

import json
import time
import zlib
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import lru_cache
from typing import Any

from msgspec import convert

from lightning_ddp_guard.records.codec import encode
from lightning_ddp_guard.records.state import Call, Frame, RankState


@dataclass(frozen=True)
class Sighting:
    """A rank's state in its own session. Ranks may be in different ones: see ``Observer.align``."""

    session: int
    is_open: bool
    left_at: int  # where its previous session ended, while this one is open
    failed_in: int  # the session of `state.error`
    state: RankState


@dataclass(frozen=True)
class Answer:
    line: str | None = None  # see Wire.open_line
    sightings: Sequence[Sighting] = ()
    survey: int = 0  # the one that this answers
    dropped: Sequence[str] = ()  # from the store's host: the lines that have closed
    written: float = 0.0


def publish(store: Any, node: int, answer: Answer) -> None:
    store.set(f"state/{node}", pack(answer))


def pack(answer: Answer) -> bytes:
    records: dict[Call | Frame, int] = {}

    def refer(items: Sequence[Call | Frame]) -> list[int]:
        return [records.setdefault(item, len(records)) for item in items]

    sightings = [
        [replace(each, state=replace(state, stack=(), collectives=())), refer(state.stack), refer(state.collectives)]
        for each in answer.sightings
        for state in (each.state,)
    ]
    fields = [answer.line, sightings, answer.survey, answer.dropped, time.time(), list(map(encode, records))]
    return zlib.compress(encode(fields).encode(), 1)


def unpack(value: bytes) -> Answer:
    """Raises ValueError or zlib.error."""
    line, rows, survey, dropped, written, records = json.loads(zlib.decompress(value))
    sightings = []
    for fields, stack, calls in rows:
        each = convert(fields, Sighting)
        state = replace(
            each.state,
            stack=tuple(_record(Frame, records[number]) for number in stack),
            collectives=tuple(_record(Call, records[number]) for number in calls),
        )
        sightings.append(replace(each, state=state))
    return Answer(line, sightings, survey, dropped, written)


@lru_cache(maxsize=1024)
def _record(kind: Any, text: str) -> Any:
    return convert(json.loads(text), kind)
