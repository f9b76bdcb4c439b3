"""Where sentry-sdk 1, 2 and 3 differ, and its private names. Nothing here imports it before the user has."""

import functools
import inspect
import sys
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from types import ModuleType
from typing import Any

from lightning_ddp_guard._patching import Patches

TRANSPORT_MODULE = "sentry_sdk.transport"

_HTTP_TRANSPORTS = ("BaseHttpTransport", "HttpTransport", "AsyncHttpTransport")
# The `_send` methods see what was queued before the patch. Only 1.x sends bare events.
_ENVELOPE_METHODS, _EVENT_METHODS = ("capture_envelope", "_send_envelope"), ("capture_event", "_send_event")

Taker = Callable[[Mapping[str, Any], Callable[[], bytes]], bool]


@dataclass(frozen=True)
class Connection:
    """How a client reaches its server, beyond what the environment says. An empty proxy means none."""

    sentry: bool = False  # Sentry's clients take HTTP_PROXY for HTTPS too
    http_proxy: str | None = None
    https_proxy: str | None = None
    proxy_headers: tuple[tuple[str, str], ...] = ()
    ca_certs: str | None = None


def connection(options: Mapping[str, Any]) -> Connection:
    headers = tuple((options.get("proxy_headers") or {}).items())
    return Connection(True, options.get("http_proxy"), options.get("https_proxy"), headers, options.get("ca_certs"))


def global_options() -> Mapping[str, Any] | None:
    """The options of the client that ``sentry_sdk.init`` made, if there is one and it has somewhere to send to."""
    sdk = sys.modules.get("sentry_sdk")
    if hasattr(sdk, "get_client"):
        client = sdk.get_client()  # type: ignore[union-attr]
    else:
        client = sdk.Hub.current.client if sdk and hasattr(sdk, "Hub") else None
    return client.options if getattr(client, "transport", None) else None


def filter_events(processor: Callable[..., Any]) -> None:
    """Pass every later event through ``processor``."""
    scope = sys.modules["sentry_sdk.scope"]
    if processor not in scope.global_event_processors:
        scope.add_global_event_processor(processor)


def divert(patches: Patches, transports: ModuleType, take: Taker) -> None:
    """Offer ``take`` every envelope of every client with a stock HTTP transport, or one derived from it."""
    found = [
        (owner, name)
        for owner in (getattr(transports, class_name, object) for class_name in _HTTP_TRANSPORTS)
        for name in (*_ENVELOPE_METHODS, *_EVENT_METHODS)
        if name in vars(owner) and not inspect.iscoroutinefunction(vars(owner)[name])
    ]
    if not found:
        raise LookupError("this release has none of the known HTTP transports")
    for owner, name in found:
        serialize = _serialize_event if name in _EVENT_METHODS else lambda envelope: envelope.serialize()
        patches.replace(owner, name, functools.partial(_diverted, take, serialize))


def _diverted(take: Taker, serialize: Callable[[Any], bytes], send: Callable[..., Any]) -> Callable[..., Any]:
    @functools.wraps(send)
    def diverted(transport: Any, *args: Any, **kwargs: Any) -> Any:
        payload = next(iter((*args, *kwargs.values())))
        return None if take(transport.options, lambda: serialize(payload)) else send(transport, *args, **kwargs)

    return diverted


def _serialize_event(event: Mapping[str, Any]) -> bytes:
    envelope = sys.modules["sentry_sdk.envelope"].Envelope(headers={"event_id": event.get("event_id")})
    envelope.add_event(event)
    return bytes(envelope.serialize())
