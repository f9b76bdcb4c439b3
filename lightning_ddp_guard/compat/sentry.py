"""Where sentry-sdk 1, 2 and 3 differ, and its private names. Nothing here imports it before the user has.

For that reason the names are no ``Feature``. ``divert`` checks them when the script imports the SDK, and its caller
warns if they are missing.
"""

import functools
import inspect
import sys
from collections.abc import Callable, Mapping
from types import ModuleType
from typing import Any

TRANSPORT_MODULE = "sentry_sdk.transport"

_HTTP_TRANSPORTS = ("BaseHttpTransport", "HttpTransport", "AsyncHttpTransport")
# The `_send` methods see what was queued before the patch. Only 1.x has those that take bare events.
_SENDING_METHODS = ("capture_envelope", "_send_envelope", "capture_event", "_send_event")

# Given a client's options and an Envelope, it returns whether it has dealt with it, so that the client must not.
Taker = Callable[[Mapping[str, Any], Any], bool]


def global_options() -> Mapping[str, Any] | None:
    """The options of the client that ``sentry_sdk.init`` made, if there is one and it has somewhere to send to."""
    sdk: Any = sys.modules.get("sentry_sdk")
    client: Any = None
    if hasattr(sdk, "get_client"):
        client = sdk.get_client()
    elif hasattr(sdk, "Hub"):  # 1.x
        client = sdk.Hub.current.client
    return client.options if getattr(client, "transport", None) else None


def allows_source(options: Mapping[str, Any]) -> bool:
    """Whether the client may send lines of source. Release 3 has moved that setting."""
    lines = (options.get("data_collection") or {}).get("frame_context_lines")
    return lines != 0 and bool(options.get("include_source_context", True))


def filter_events(processor: Callable[..., Any]) -> None:
    """Pass every later event through ``processor``."""
    scope = sys.modules["sentry_sdk.scope"]
    if processor not in scope.global_event_processors:
        scope.add_global_event_processor(processor)


def ignore_logger(name: str) -> None:
    """Have the logging integration make no events or breadcrumbs of that logger's records."""
    integration = sys.modules.get("sentry_sdk.integrations.logging")
    ignore = getattr(integration, "ignore_logger_for_events", None) or getattr(integration, "ignore_logger", None)
    if ignore is not None:
        ignore(name)


def divert(transports: ModuleType, take: Taker) -> None:
    """Offer ``take`` every envelope of every client with a stock HTTP transport, or one derived from it.

    The classes are patched, and not the clients, since a library's private client cannot be found.
    """
    owners = [getattr(transports, name, object) for name in _HTTP_TRANSPORTS]
    found = [(owner, name) for owner in owners for name in _SENDING_METHODS if name in vars(owner)]
    found = [(owner, name) for owner, name in found if not inspect.iscoroutinefunction(vars(owner)[name])]
    if not found:
        raise LookupError("this release has none of the known HTTP transports")
    for owner, name in found:
        setattr(owner, name, _diverted(vars(owner)[name], take))


def _diverted(send: Callable[..., Any], take: Taker) -> Callable[..., Any]:
    @functools.wraps(send)  # not wrapt, which a child process may lack
    def diverted(transport: Any, *args: Any, **kwargs: Any) -> Any:
        payload = next(iter((*args, *kwargs.values())))
        return None if take(transport.options, _as_envelope(payload)) else send(transport, *args, **kwargs)

    return diverted


def _as_envelope(payload: Any) -> Any:
    if not isinstance(payload, Mapping):
        return payload
    envelope = sys.modules["sentry_sdk.envelope"].Envelope(headers={"event_id": payload.get("event_id")})
    envelope.add_event(payload)
    return envelope
