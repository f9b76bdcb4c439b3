"""Sentry's envelope format: a line of JSON, then for each item a line of JSON and its payload.

sentry-sdk has a reader, but it takes a payload that was cut short for a whole one, and differs between releases.
"""

import io
import json
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

_JSON_ITEMS = ("event", "transaction")


@dataclass(frozen=True)
class Item:
    headers: Mapping[str, Any]
    payload: bytes

    @property
    def type(self) -> str:
        return str(self.headers["type"])


@dataclass(frozen=True)
class Envelope:
    headers: Mapping[str, Any]
    items: tuple[Item, ...]

    @property
    def kind(self) -> str:
        """The type of the item that the others accompany."""
        types = [item.type for item in self.items]
        return next((name for name in types if name in _JSON_ITEMS), types[0])

    @property
    def event(self) -> Mapping[str, Any]:
        """The error event, or nothing."""
        return next((_json_object(item.payload, "event") for item in self.items if item.type == "event"), {})


def parse(data: bytes) -> Envelope:
    """Raises ValueError, with the cause, unless ``data`` is a whole envelope."""
    if not data.strip():
        raise ValueError("it is empty")
    stream = io.BytesIO(data)
    headers = _json_object(stream.readline(), "first line")
    items: list[Item] = []
    for line in stream:
        if line.strip():
            items.append(_item(_json_object(line, f"header of item {len(items) + 1}"), stream, len(data)))
    if not items:
        raise ValueError("it holds no item")
    return Envelope(headers, tuple(items))


def serialize(envelope: Envelope) -> bytes:
    lines = [_json_line(envelope.headers)]
    for item in envelope.items:
        lines += [_json_line({**item.headers, "length": len(item.payload)}), item.payload]
    return b"\n".join([*lines, b""])


def addressed(envelope: Envelope, dsn: str) -> Envelope:
    """The envelope as it is spooled. A stale ``sent_at`` would make Sentry shift its times, as for a wrong clock."""
    headers = {name: value for name, value in envelope.headers.items() if name != "sent_at"}
    return Envelope({**headers, "dsn": dsn}, envelope.items)


def _item(headers: Mapping[str, Any], stream: io.BytesIO, size: int) -> Item:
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
    return Item(headers, payload)


def _json_object(data: bytes, what: str) -> dict[str, Any]:
    try:
        value = json.loads(data)
    except (ValueError, RecursionError):
        value = None
    if not isinstance(value, dict):
        raise ValueError(f"its {what} is not a JSON object")
    return value


def _json_line(value: Mapping[str, Any]) -> bytes:
    return json.dumps(value, separators=(",", ":")).encode()
