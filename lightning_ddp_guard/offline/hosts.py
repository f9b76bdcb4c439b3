"""Servers by name: which one a URL points at, and whether ``keep_online`` spares it.

Offline mode knows a server by its origin, ``scheme://host[:port]``. That holds no secret, so it may be printed.
"""

import re
from collections.abc import Iterable
from urllib.parse import urlsplit

_DEFAULT_PORTS = {"http": 80, "https": 443}
_VALID = "Valid: 'sentry.example.org', 'sentry.example.org:9000', or a URL."


def parse_hosts(given: Iterable[str] | str) -> tuple[str, ...]:
    """Reduce hosts, ``host:port`` pairs, URLs and DSNs, listed or parted by commas, to ``host[:port]``."""
    if isinstance(given, str) or not isinstance(given, Iterable):
        given = [given]
    hosts: list[str] = []
    for entry in given:
        hosts += map(_host_and_port, str(entry).replace(",", " ").split())
        if not isinstance(entry, str) or not all(hosts):
            raise ValueError(f"keep_online holds {entry!r}, which is not a host. {_VALID}")
    return tuple(hosts)


def origin(url: str) -> str:
    """The origin of ``url``, or an empty string if it is not an HTTP URL."""
    scheme, _, rest = url.strip().partition("://")
    if scheme.lower() in _DEFAULT_PORTS and (place := _host_and_port(rest)):
        return f"{scheme.lower()}://{place}"
    return ""


def spared(url: str, keep_online: Iterable[str]) -> bool:
    """Whether ``url`` is on one of these hosts or under it, and on its port if one is named."""
    target = urlsplit(origin(url))
    if not target.hostname:
        return False
    port = target.port or _DEFAULT_PORTS[target.scheme]
    hosts = [urlsplit(f"//{entry}") for entry in keep_online]
    return any(f".{target.hostname}".endswith(f".{host.hostname}") and host.port in (None, port) for host in hosts)


def _host_and_port(text: str) -> str:
    """``host[:port]`` of a URL or of a bare host, or an empty string if ``text`` is neither."""
    try:
        parts = urlsplit(text if "://" in text else f"//{text.lstrip('*.')}")
        host, port = (parts.hostname or "").rstrip("."), parts.port
    except ValueError:
        return ""
    if not re.fullmatch(r"[\w.:-]+", host):
        return ""
    if ":" in host:
        host = f"[{host}]"
    return f"{host}:{port}" if port else host
