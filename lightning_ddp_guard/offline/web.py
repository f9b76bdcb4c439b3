"""One HTTP request, by way of the proxy that the user's other programs would take."""

import os
import urllib.request
from urllib.parse import unquote, urlsplit

import certifi
import urllib3

from lightning_ddp_guard.compat.sentry import Connection


def proxy_for(url: str, way: Connection) -> str:
    """The proxy of a Sentry client's options, or of the environment unless NO_PROXY exempts ``url``; or none."""
    parts = urlsplit(url)
    own = way.https_proxy if parts.scheme == "https" and way.https_proxy is not None else way.http_proxy
    if own is not None:
        return own
    proxies = urllib.request.getproxies()
    if urllib.request.proxy_bypass(parts.netloc):
        return ""
    return proxies.get(parts.scheme) or proxies.get("all") or (proxies.get("http", "") if way.sentry else "")


def open_pool(url: str, way: Connection, timeout: float) -> urllib3.PoolManager:
    """A pool that neither retries nor follows redirects, and so talks to the server of ``url`` alone."""
    authorities = way.ca_certs or os.environ.get("SSL_CERT_FILE") or os.environ.get("REQUESTS_CA_BUNDLE")
    authorities = authorities or certifi.where()
    proxy = proxy_for(url, way)
    if not proxy:
        return urllib3.PoolManager(ca_certs=authorities, retries=False, timeout=timeout)
    proxy = proxy if "://" in proxy else f"http://{proxy}"
    login = urlsplit(proxy).netloc.rpartition("@")[0]
    headers = urllib3.make_headers(proxy_basic_auth=unquote(login) or None) | dict(way.proxy_headers)
    return urllib3.ProxyManager(proxy, proxy_headers=headers, ca_certs=authorities, retries=False, timeout=timeout)
