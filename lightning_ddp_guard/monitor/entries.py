"""A call as the bytes of a journal entry, and back."""

import json
import zlib
from functools import lru_cache
from typing import Any, NamedTuple

from lightning_ddp_guard.monitor.journal import DESCRIPTION_BYTES, NONE, SESSION_SHIFT, Entry
from lightning_ddp_guard.records.state import Call, Frame

_INDEX = (1 << SESSION_SHIFT) - 1


class Described(NamedTuple):
    signature: int  # equal for calls that pair; calls with unknown fields may pair without it
    description: bytes
    name_digest: int


def index_of(position: int) -> int:
    """A position within its session."""
    return position & _INDEX


@lru_cache(maxsize=4096)
def describe(
    op: str, arguments: tuple[Any, ...], name: str, via: str, site: tuple[str, int, str] | None, place: tuple[str, str]
) -> Described:
    """Cached, so that a step that repeats its calls formats nothing."""
    dtype, count, root, reduction, shape = arguments
    dtype = str(dtype).removeprefix("torch.") if dtype is not None else ""
    name_digest = zlib.crc32(name.encode(errors="replace"))
    if len(json.dumps(name)) > 160:
        name = f"{name.encode('ascii', 'replace').decode()[:60]}~{name_digest:08x}"
    compared = [op, dtype, count, root, getattr(reduction, "name", ""), name]
    signature = zlib.crc32(json.dumps(compared).encode())
    shape = list(shape) if shape is not None else None
    short = site and (site[0][-100:], site[1], "")
    for evidence in ([shape, via, site, *place], [None, via, short, *place], [None, "", None, "", ""]):
        description = json.dumps(compared + evidence, separators=(",", ":")).encode()
        if len(description) <= DESCRIPTION_BYTES:
            break
    return Described(signature, description, name_digest)


@lru_cache(maxsize=1024)
def read(entry: Entry | None, position: int | None) -> Call | None:
    """None for a missing entry, or one caught in mid-write."""
    if entry is None:
        return None
    try:
        op, dtype, count, root, reduction, name, shape, via, site, stage, hook = json.loads(entry.description)
    except ValueError:
        return None
    return Call(
        seq=None if position is None else index_of(position),
        op=op,
        dtype=dtype,
        count=count,
        root=root,
        reduction=reduction,
        name=name,
        shape=None if shape is None else tuple(shape),
        via=via,
        site=Frame(site[0], site[1], site[2], user=True) if site else None,
        stage=stage,
        hook=hook,
        epoch=optional(entry.epoch),
        batch=optional(entry.batch),
    )


def optional(word: int) -> int | None:
    return None if word == NONE else word
