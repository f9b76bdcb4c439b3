"""Records to JSON and back. What comes from a store or a file is checked against the field types, never unpickled."""

import dataclasses
import json
import types
import typing
from collections.abc import Callable
from functools import cache
from typing import Any, TypeVar

T = TypeVar("T")


def encode(value: object, indent: int | None = None) -> str:
    """Return JSON for a record, or for plain data that holds records."""
    return json.dumps(value, default=vars, indent=indent, separators=None if indent else (",", ":"))


def decode(kind: type[T], data: object) -> T:
    """Build ``kind`` from parsed JSON. Unknown fields are ignored; wrong or missing ones raise ValueError."""
    return typing.cast("T", _decoder(typing.cast("Any", kind))(data))


@cache
def _decoder(kind: Any) -> Callable[[Any], Any]:
    origin, arguments = typing.get_origin(kind), typing.get_args(kind)
    if dataclasses.is_dataclass(kind):
        return _record_decoder(kind)
    if origin in (types.UnionType, typing.Union):
        present = _decoder(arguments[0])
        return lambda data: None if data is None else present(data)
    if origin in (tuple, list):
        item = _decoder(arguments[0])
        return lambda data: origin(map(item, _expect(data, list)))
    if origin is typing.Literal:
        return lambda data: _expect(data, str)
    if kind is float:
        return lambda data: float(data) if type(data) is int else _expect(data, float)
    return lambda data: _expect(data, kind)


def _record_decoder(kind: Any) -> Callable[[Any], Any]:
    fields = {name: _decoder(hint) for name, hint in typing.get_type_hints(kind).items()}

    def build(data: Any) -> Any:
        values = {name: fields[name](value) for name, value in _expect(data, dict).items() if name in fields}
        try:
            return kind(**values)
        except TypeError:
            required = [field.name for field in dataclasses.fields(kind) if field.default is dataclasses.MISSING]
            raise ValueError(f"{kind.__name__} lacks {', '.join(n for n in required if n not in values)}") from None

    return build


def _expect(data: Any, kind: type) -> Any:
    if type(data) is not kind:
        raise ValueError(f"expected {kind.__name__}, found {type(data).__name__}")
    return data
