"""A collective as the text of a journal entry, and back. Both ways are cached: a step repeats its calls."""

import json
import zlib
from functools import lru_cache
from typing import Any, NamedTuple

from lightning_ddp_guard.monitor.node import optional
from lightning_ddp_guard.records import Call, Frame

_MOST_BYTES = 728  # what a slot of the journal has room for

Site = tuple[str, int, str]  # file, line, function


class Description(NamedTuple):
    signature: int  # equal for calls that pair; calls with unknown fields may pair without it
    text: bytes
    name_digest: int


@lru_cache(maxsize=4096)
def describe(
    op: str,
    arguments: tuple[Any, ...],
    name: str,
    via: str,
    site: Site | None,
    place: tuple[str, str],
    group: str = "",
    served: frozenset[str] = frozenset(),
) -> Description:
    """What the ranks must agree on always fits. The evidence around it is cut until it does.

    ``served`` has the types of device for which the group has a backend. Ranks may differ among those, as on gloo.
    """
    dtype, count, root, reduction, shape, device = arguments
    device = device.type if device else ""
    has_backend = device in served if device and served else None
    name_digest = zlib.crc32(name.encode(errors="replace"))
    if len(json.dumps(name)) > 160:
        name = f"{name.encode('ascii', 'replace').decode()[:60]}~{name_digest:08x}"
    compared = [op, str(dtype or "").removeprefix("torch."), count, root, getattr(reduction, "name", ""), name, group]
    compared.append(has_backend)
    short_site = site and (site[0][-100:], site[1], "")
    for evidence in ([shape, via, site, *place], [None, via, short_site, *place], [None, "", None, "", ""]):
        text = json.dumps([*compared, device, *evidence], separators=(",", ":")).encode()
        if len(text) <= _MOST_BYTES:
            break
    return Description(zlib.crc32(json.dumps(compared).encode()), text, name_digest)


@lru_cache(maxsize=1024)
def read_call(text: bytes, seq: int | None, epoch: int, batch: int, number: int | None = None) -> Call:
    *compared, device, shape, via, site, stage, hook = json.loads(text)
    op, dtype, count, root, reduction, name, group, has_backend = compared
    shape = None if shape is None else tuple(shape)
    site = site and Frame(site[0], site[1], site[2], user=True)
    position = stage, hook, optional(epoch), optional(batch)
    return Call(
        seq, op, dtype, count, root, reduction, name, shape, via, site, *position, group, number, device, has_backend
    )
