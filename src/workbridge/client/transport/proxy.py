"""Selects the HTTP proxy for requests to a gateway."""

from urllib.parse import urlsplit

from workbridge.client.errors import NotStarted
from workbridge.upstream import UpstreamProxy, find_upstream_proxy, is_loopback


def find_proxy(url: str) -> UpstreamProxy | None:
    """Return the proxy for `url`. Plain HTTP uses none, because the proxy would see the token."""
    url_parts = urlsplit(url)
    host = url_parts.hostname or ""
    if url_parts.scheme != "https" or is_loopback(url):
        return None
    try:
        proxy = find_upstream_proxy("https", host, url_parts.port or 443)
        if not (proxy and proxy.tls):
            return proxy
    except ValueError:
        pass
    raise NotStarted(
        f"Only an http:// proxy can be used: change HTTPS_PROXY or ALL_PROXY, or add {host} to "
        "NO_PROXY",
        "BAD_REQUEST",
    )
