"""The settings that determine which hosts and ports commands may connect to."""

from ipaddress import ip_network
from typing import Annotated

from msgspec import Struct

from workbridge.settings import define_setting
from workbridge.worker.network.destinations import ALL_PORTS, DomainRule

# Ports of each sandbox's loopback interface, above Linux's ephemeral port range.
PROXY_PORT = 61080
GITHUB_PORT = 61081
CHANNEL_PORT = 61082


class NetworkSettings(Struct, frozen=True, kw_only=True):
    allow_domain: Annotated[
        tuple[str, ...],
        define_setting(
            "Let commands reach a host on ports 80 and 443, or on the port given. "
            "`*.example.com` is every subdomain, and `*` every public host",
            metavar="HOST[:PORT]",
        ),
    ] = ()
    deny_domain: Annotated[
        tuple[str, ...],
        define_setting(
            "Refuse a host, even if another setting allows it, and request no approval for it",
            metavar="HOST[:PORT]",
        ),
    ] = ()
    allow_registries: Annotated[
        bool, define_setting("Let commands reach the usual package and browser download hosts")
    ] = False
    allow_address: Annotated[
        tuple[str, ...],
        define_setting(
            "Let an allowed domain resolve to this private address or network",
            metavar="CIDR",
        ),
    ] = ()
    allow_host_port: Annotated[
        tuple[int, ...],
        define_setting(
            "Forward this TCP port of the sandbox's loopback to the machine's loopback",
            metavar="PORT",
        ),
    ] = ()

    def __post_init__(self) -> None:
        rules = [("--allow-domain", domain) for domain in self.allow_domain]
        for flag, domain in rules + [("--deny-domain", domain) for domain in self.deny_domain]:
            try:
                DomainRule.parse(domain)
            except ValueError:
                raise ValueError(
                    f"{flag} {domain!r} must be like example.com, *.example.com or "
                    "example.com:8443, with no scheme or path"
                ) from None
        for address in self.allow_address:
            try:
                ip_network(address)
            except ValueError as error:
                raise ValueError(f"--allow-address: {error}") from None
        for port in self.allow_host_port:
            if port not in ALL_PORTS:
                raise ValueError(f"--allow-host-port {port} must be from 1 to 65535")
            if port in (PROXY_PORT, GITHUB_PORT, CHANNEL_PORT):
                raise ValueError(f"--allow-host-port {port}: the sandbox reserves that port")
