"""HTTP requests, by way of the proxy that the user's other programs would take. urllib3 reads no proxy variable.

``options`` are those of the Sentry client whose way to the server is to be taken, as given to ``sentry_sdk.init``. They
are empty for a tracker's server, where only the environment counts.
"""

import os
import urllib.request
from collections.abc import Mapping
from typing import Any
from urllib.parse import unquote, urlsplit

import certifi
import urllib3

from lightning_ddp_guard._errors import tolerating

_GATEWAY_FAILED = (407, 502, 503, 504, 511)


def answers(url: str, options: Mapping[str, Any], timeout: float) -> bool:
    """Whether the server itself answers a HEAD request, with any status. ``timeout`` does not cover the look-up."""
    with tolerating(Exception, when=f"probing {url}"), open_pool(url, options, timeout) as pool:
        status = pool.request("HEAD", f"{url}/", redirect=False).status
        # Over plain HTTP a proxy's refusal looks like the server's own.
        refused = status == 403 and url.startswith("http://") and isinstance(pool, urllib3.ProxyManager)
        return status not in _GATEWAY_FAILED and not refused
    return False


def open_pool(url: str, options: Mapping[str, Any], timeout: float) -> urllib3.PoolManager:
    """A pool that neither retries nor follows redirects, and so talks to the server of ``url`` alone."""
    from_environment = os.environ.get("SSL_CERT_FILE") or os.environ.get("REQUESTS_CA_BUNDLE")
    bundle = options.get("ca_certs") or from_environment or certifi.where()
    if not (proxy := _proxy_for(url, options)):
        return urllib3.PoolManager(ca_certs=bundle, retries=False, timeout=timeout)
    proxy = proxy if "://" in proxy else f"http://{proxy}"
    login = urlsplit(proxy).netloc.rpartition("@")[0]
    headers = urllib3.make_headers(proxy_basic_auth=unquote(login) or None) | dict(options.get("proxy_headers") or {})
    return urllib3.ProxyManager(proxy, proxy_headers=headers, ca_certs=bundle, retries=False, timeout=timeout)


def _proxy_for(url: str, options: Mapping[str, Any]) -> str | None:
    """The proxy of a Sentry client's options, or of the environment unless NO_PROXY exempts ``url``; or none."""
    parts = urlsplit(url)
    for name in (f"{parts.scheme}_proxy", "http_proxy"):
        if options.get(name) is not None:  # an empty one means none
            return str(options[name])
    proxies = {} if urllib.request.proxy_bypass(parts.netloc) else urllib.request.getproxies()
    last_resort = proxies.get("http") if "dsn" in options else None  # Sentry takes HTTP_PROXY for HTTPS too
    return proxies.get(parts.scheme) or proxies.get("all") or last_resort
