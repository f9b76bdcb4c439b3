"""Read Sentry's envelope format: a line of JSON, then for each item a line of JSON and its payload.

sentry-sdk's ``Envelope`` holds the result and writes it. Its own reader cannot serve for files that may be damaged: it
takes a payload that was cut short for a whole one, loses whatever follows a blank line or a wrong length, and does not
say what is wrong with a file that it refuses.
"""

import io
import json
from typing import Any

from sentry_sdk.envelope import Envelope, Item

_JSON_ITEMS = ("event", "transaction")


def kind_of(envelope: Envelope) -> str:
    """The type of the item that the others accompany."""
    types = [str(item.type) for item in envelope.items]
    return next((name for name in types if name in _JSON_ITEMS), types[0])


def parse(data: bytes) -> Envelope:
    """Raises ValueError, with the cause, unless ``data`` is a whole envelope."""
    if not data.strip():
        raise ValueError("it is empty")
    stream = io.BytesIO(data)
    envelope = Envelope(_json_object(stream.readline(), "first line"))
    for line in filter(bytes.strip, stream):
        headers = _json_object(line, f"header of item {len(envelope.items) + 1}")
        envelope.add_item(Item(_read_payload(headers, stream, len(data)), headers))
    if not envelope.items:
        raise ValueError("it holds no item")
    return envelope


def _read_payload(headers: dict[str, Any], stream: io.BytesIO, size: int) -> bytes:
    kind, length = headers.get("type"), headers.get("length")
    if not isinstance(kind, str):
        raise ValueError("an item has no type")
    if length is None:
        payload = stream.readline().rstrip(b"\n")
    elif type(length) is not int or length < 0:
        raise ValueError(f"its {kind} has the length {length!r}")
    elif len(payload := stream.read(min(length, size))) < length:
        raise ValueError(f"its {kind} is cut short, at {len(payload)} of {length} bytes")
    elif stream.readline().strip():
        raise ValueError(f"its {kind} is longer than the {length} bytes that it declares")
    if kind in _JSON_ITEMS:
        _json_object(payload, kind)
    return payload


def _json_object(data: bytes, what: str) -> dict[str, Any]:
    """msgspec cannot serve: it refuses the lone surrogates that sentry-sdk writes for the odd bytes of a file name."""
    try:
        value: dict[str, Any] = {**json.loads(data)}
        json.dumps(value, allow_nan=False)  # sentry-sdk refuses to write NaN, and must not fail halfway through a send
    except (ValueError, TypeError, RecursionError):
        raise ValueError(f"its {what} is not a JSON object") from None
    return value
