"""The HTTP proxy that environment variables select, for the SDK and for the worker's proxy."""

import os
from base64 import b64encode
from contextlib import suppress
from dataclasses import dataclass, field
from ipaddress import ip_address, ip_network
from typing import Self
from urllib.parse import unquote, urlsplit


@dataclass(frozen=True)
class UpstreamProxy:
    host: str
    port: int
    tls: bool
    headers: dict[str, str] = field(repr=False)

    @property
    def origin(self) -> str:
        host = f"[{self.host}]" if ":" in self.host else self.host
        return f"{'https' if self.tls else 'http'}://{host}:{self.port}"

    @classmethod
    def parse(cls, url: str) -> Self:
        parts = urlsplit(url if "://" in url else f"http://{url}")
        if parts.scheme not in ("http", "https") or not parts.hostname:
            raise ValueError("not an HTTP proxy")
        headers = {}
        if parts.username is not None:
            credentials = f"{unquote(parts.username)}:{unquote(parts.password or '')}"
            headers["Proxy-Authorization"] = f"Basic {b64encode(credentials.encode()).decode()}"
        tls = parts.scheme == "https"
        return cls(parts.hostname, parts.port or (443 if tls else 80), tls, headers)


def is_loopback(url: str) -> bool:
    host = urlsplit(url).hostname or ""
    try:
        return ip_address(host).is_loopback
    except ValueError:
        return host == "localhost"


def find_upstream_proxy(scheme: str, host: str, port: int) -> UpstreamProxy | None:
    """Return the proxy for a connection to `host` and `port`, or None for a direct connection.

    The `ValueError` for a malformed variable omits its value, which may contain a password.
    """
    name = f"{scheme}_proxy" if _get_proxy_variable(f"{scheme}_proxy") else "all_proxy"
    no_proxy_entries = _get_proxy_variable("no_proxy").replace(",", " ").lower().split()
    if not _get_proxy_variable(name) or any(
        _matches_no_proxy_entry(host, port, entry) for entry in no_proxy_entries
    ):
        return None
    try:
        return UpstreamProxy.parse(_get_proxy_variable(name))
    except ValueError:
        raise ValueError(f"{name.upper()} is not an http:// or https:// URL") from None


def _get_proxy_variable(name: str) -> str:
    return os.environ.get(name) or os.environ.get(name.upper(), "")


def _matches_no_proxy_entry(host: str, port: int, entry: str) -> bool:
    with suppress(ValueError):
        return ip_address(host) in ip_network(entry, strict=False)
    suffix = "." + entry.lstrip("*.")
    return entry == "*" or any(f".{name}".endswith(suffix) for name in (host, f"{host}:{port}"))
