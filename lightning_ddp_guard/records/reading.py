"""An incident or a snapshot, read from an open file. msgspec checks each field against its record's annotations."""

import json
import os
import re
from typing import Annotated, Any

from msgspec import Meta, Struct, convert

from lightning_ddp_guard.records.incident import FORMAT, MOST_RANKS, Incident, Snapshot
from lightning_ddp_guard.records.opening import Source, Unreadable

_LARGEST = 256 * 2**20  # about 10,000 ranks with full stacks
_RECORD_NAME = re.compile(r"(incident|status-.*)\.json(\.\w+)?")
_RECORD_START = re.compile(r'\s*\{(\s*"format"\s*:\s*\d|.*"culprits"\s*:|.*"written"\s*:[^,]*,\s*"period")', re.S)


class _Ranges(Struct):
    """A number outside its range is damage, and would make a page or a table endless."""

    world_size: Annotated[int, Meta(gt=0, le=MOST_RANKS)] = 1
    written: Annotated[float, Meta(ge=0, lt=1e11)] = 0
    stalled_for: Annotated[float, Meta(gt=-1e308, lt=1e308)] = 0


def is_record(source: Source) -> bool:
    """Whether this is an incident or a snapshot, and not a log, going by its name or its first lines."""
    return bool(_RECORD_NAME.fullmatch(os.path.basename(source.name)) or _RECORD_START.match(source.head[:2000]))


def read_record(source: Source) -> tuple[Incident | Snapshot, dict[str, Any]]:
    """Return the incident or snapshot in ``source``, and the JSON as it stands."""
    data = _parse(source)
    if not isinstance(data, dict) or type(data.get("format")) is not int or data["format"] < 1:
        raise Unreadable(f"{source.name} is not a report of ddp-guard: it has no valid `format` field.")
    if data["format"] > FORMAT:
        newer = f"format {data['format']}, newer than this version reads ({FORMAT})"
        raise Unreadable(f"{source.name} is in {newer}: upgrade lightning-ddp-guard.")
    try:
        entries = convert(data.get("ranks") or [], list[dict[str, Any]])
        ranks = [_with_defaults(entry, place) for place, entry in enumerate(entries)]
        convert([data, *ranks], list[_Ranges])
        kind: type[Incident | Snapshot] = Snapshot if "period" in data else Incident
        return convert(data | {"ranks": ranks}, kind), data
    except (ValueError, OverflowError) as error:
        raise Unreadable(f"{source.name} is damaged: {error}.") from None


def _parse(source: Source) -> Any:
    blocks, size = [], 0
    for block in source.blocks:
        blocks.append(block)
        size += len(block)
        if max(size, source.size) > _LARGEST:
            raise Unreadable(f"{source.name} is too large for a report: the limit is {_LARGEST >> 20} MiB.")
    try:
        return json.loads("".join(blocks))
    except (ValueError, RecursionError) as error:
        raise Unreadable(f"{source.name} is truncated or is not JSON: {error}.") from None


def _with_defaults(entry: dict[str, Any], place: int) -> dict[str, Any]:
    """What msgspec has no annotation for: a null is a field left out, and ``rank`` defaults to the entry's place."""
    return {"rank": place} | {name: value for name, value in entry.items() if value is not None}
