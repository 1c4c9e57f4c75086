"""Parses the destinations that commands request, and the `--allow-domain` rules that match them."""

import re
from collections.abc import Container
from contextlib import suppress
from ipaddress import IPv4Address, IPv6Address, ip_address
from typing import NamedTuple, Self

type IpAddress = IPv4Address | IPv6Address

WEB_PORTS = (80, 443)
ALL_PORTS = range(1, 65536)

_AUTHORITY = re.compile(r"(?:\[(?P<v6>[0-9A-Fa-f:.]+)\]|(?P<name>[^:]+))(?::(?P<port>[0-9]{1,5}))?")
# The last label must not be numeric: the resolver reads `127.1` or `0x7f000001` as an address.
_HOST_NAME = re.compile(r"(?:[a-z0-9_-]{1,63}\.)*(?!(?:[0-9]+|0x[0-9a-f]*)\Z)[a-z0-9_-]{1,63}")


def _split_authority(authority: str) -> tuple[str, int | None]:
    match = _AUTHORITY.fullmatch(authority)
    if not match or int(match["port"] or 1) not in ALL_PORTS:
        raise ValueError(f"{authority!r} is not HOST or HOST:PORT")
    return match["v6"] or match["name"], int(match["port"]) if match["port"] else None


def _normalize_host(host: str) -> str:
    with suppress(ValueError):
        return str(ip_address(host))
    name = host.encode("idna").decode().lower().removesuffix(".")
    if len(name) > 253 or not _HOST_NAME.fullmatch(name):
        raise ValueError(f"{host!r} is not a host name")
    return name


class Destination(NamedTuple):
    host: str
    """A lowercase ASCII name or a normalized IP address, so rules can compare it as a string."""
    port: int

    @classmethod
    def parse(cls, authority: str, default_port: int) -> Self:
        """Parse `HOST` or `HOST:PORT`. Raises ValueError."""
        host, port = _split_authority(authority)
        return cls(_normalize_host(host), port or default_port)

    def format_authority(self, *default_ports: int) -> str:
        """Return `HOST:PORT`, or only `HOST` if the port is one of `default_ports`."""
        host = f"[{self.host}]" if ":" in self.host else self.host
        return host if self.port in default_ports else f"{host}:{self.port}"

    def __str__(self) -> str:
        return self.format_authority()


class DomainRule(NamedTuple):
    pattern: str
    """A normalized host, `*.SUFFIX` or `*`."""
    ports: Container[int]

    @classmethod
    def parse(cls, text: str, default_ports: Container[int] = WEB_PORTS) -> Self:
        """Parse a value of `--allow-domain` or `--deny-domain`. Raises ValueError."""
        host, port = _split_authority(text)
        if host.startswith("*."):
            host = "*." + _normalize_host(host[2:])
        elif host != "*":
            host = _normalize_host(host)
        return cls(host, (port,) if port else default_ports)

    def is_match(self, destination: Destination) -> bool:
        if destination.port not in self.ports:
            return False
        if self.pattern.startswith("*"):
            return destination.host.endswith(self.pattern[1:])
        return destination.host == self.pattern
