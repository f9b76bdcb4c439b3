"""Servers by name: which one a URL points at, and whether ``keep_online`` spares it."""

import re
from collections.abc import Iterable
from urllib.parse import urlsplit

_DEFAULT_PORTS = {"http": 80, "https": 443}


def parse_hosts(given: Iterable[str] | str) -> tuple[str, ...]:
    """Reduce hosts, ``host:port`` pairs, URLs and DSNs, listed or parted by commas, to ``host[:port]``."""
    entries = list(given) if isinstance(given, Iterable) and not isinstance(given, str) else [given]
    for entry in entries:
        if not isinstance(entry, str) or not all(map(_host_and_port, entry.replace(",", " ").split())):
            raise ValueError(
                f"keep_online holds {entry!r}, which is not a host. "
                "Valid: 'sentry.example.org', 'sentry.example.org:9000', or a URL."
            )
    return tuple(_host_and_port(word) for entry in entries for word in entry.replace(",", " ").split())


def origin(url: str) -> str:
    """``scheme://host[:port]``, without any key or password. Empty if ``url`` is not an HTTP URL."""
    scheme, _, rest = url.strip().partition("://")
    place = _host_and_port(rest) if scheme.lower() in _DEFAULT_PORTS else ""
    return f"{scheme.lower()}://{place}" if place else ""


def spared(url: str, keep_online: Iterable[str]) -> bool:
    """Whether ``url`` is on one of these hosts or under it, and on its port if one is named."""
    target = urlsplit(origin(url))
    if not target.hostname:
        return False
    port = target.port or _DEFAULT_PORTS[target.scheme]
    return any(
        f".{target.hostname}".endswith(f".{host.hostname}") and host.port in (None, port)
        for host in (urlsplit(f"//{entry}") for entry in keep_online)
    )


def _host_and_port(text: str) -> str:
    try:
        parts = urlsplit(text if "://" in text else f"//{text.lstrip('*.')}")
        host, port = (parts.hostname or "").rstrip("."), parts.port
    except ValueError:
        return ""
    if not re.fullmatch(r"[\w.:-]+", host):
        return ""
    return (f"[{host}]" if ":" in host else host) + (f":{port}" if port else "")
