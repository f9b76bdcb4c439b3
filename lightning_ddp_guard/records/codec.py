"""Records to JSON and back. What comes from a store or a file is checked against the field types, never unpickled.

msgspec converts and validates. The text itself is left to ``json``, because msgspec's JSON refuses the lone surrogates
that stand for the odd bytes of a file name, and turns an infinite limit into null.
"""

import json
from typing import Any, TypeVar

from lightning_ddp_guard.records.redaction import mask_logins, unmask_logins

T = TypeVar("T")


def encode(value: object, indent: int | None = None) -> str:
    """Return JSON for a record, or for plain data that holds records."""
    return mask_logins(json.dumps(value, default=_fields, indent=indent, separators=None if indent else (",", ":")))


def decode(kind: type[T], text: str | bytes) -> T:
    """Build ``kind`` from JSON. Unknown fields are ignored; wrong or missing ones raise ValueError."""
    import msgspec  # here, since offline mode's child processes import this module and may lack it

    return msgspec.convert(json.loads(unmask_logins(text)), kind)


def _fields(record: Any) -> dict[str, Any]:
    """``msgspec.to_builtins`` would leave out the fields that a decoded dataclass took from its defaults."""
    return {name: getattr(record, name) for name in getattr(record, "__struct_fields__", None) or record.__match_args__}
