"""Decides which destinations commands may connect to, and at which resolved addresses."""

import socket
from ipaddress import IPv4Address, IPv6Address, IPv6Network, ip_address, ip_network

from workbridge.worker.network.destinations import (
    ALL_PORTS,
    WEB_PORTS,
    Destination,
    DomainRule,
    IpAddress,
)
from workbridge.worker.network.registries import REGISTRIES
from workbridge.worker.network.rejections import ApprovalRequiredError, RequestRejectedError
from workbridge.worker.network.settings import NetworkSettings

_NAT64 = IPv6Network("64:ff9b::/96")
_GLOBAL_UNICAST = IPv6Network("2000::/3")
_REGISTRY_RULES = [DomainRule(host, WEB_PORTS) for hosts in REGISTRIES.values() for host in hosts]


class NetworkPolicy:
    """An immutable allow-list. A reload replaces the instance."""

    def __init__(self, settings: NetworkSettings) -> None:
        self.host_ports = frozenset(settings.allow_host_port)
        self._rules = [DomainRule.parse(domain) for domain in settings.allow_domain]
        if settings.allow_registries:
            self._rules += _REGISTRY_RULES
        self._deny_rules = {
            domain: DomainRule.parse(domain, ALL_PORTS) for domain in settings.deny_domain
        }
        self._networks = [ip_network(network) for network in settings.allow_address]

    def is_allowed(self, destination: Destination) -> bool:
        is_listed = any(rule.is_match(destination) for rule in self._rules)
        return is_listed and not self.find_deny_rule(destination)

    def find_deny_rule(self, destination: Destination) -> str | None:
        """Return the value of `--deny-domain` that matches `destination`, if any."""
        rules = self._deny_rules
        return next((domain for domain in rules if rules[domain].is_match(destination)), None)

    def is_address_listed(self, address: IpAddress) -> bool:
        return any(address in network for network in self._networks)

    def check_destination(self, destination: Destination) -> None:
        """Raise an error that names the enabling flag, unless `destination` is allowed."""
        if self.is_allowed(destination):
            return
        if self.find_deny_rule(destination):
            raise RequestRejectedError(f"The machine's owner has denied access to {destination}")
        target = destination.format_authority(*WEB_PORTS)
        flags = f"--allow-domain {target}"
        if any(rule.is_match(destination) for rule in _REGISTRY_RULES):
            flags += " or --allow-registries"
        raise ApprovalRequiredError(
            f"{destination} is not on the network allow-list. "
            f"The machine's owner can allow it with {flags}",
            "host",
            target,
        )

    def filter_addresses(
        self, destination: Destination, addresses: list[IpAddress]
    ) -> list[IpAddress]:
        """Return the allowed `addresses` of `destination`. Raise an error if there are none."""
        port = destination.port
        if allowed := [address for address in addresses if self._is_address_allowed(address, port)]:
            return allowed
        raise ApprovalRequiredError(
            f"{destination} resolves to {addresses[0]}, a private or local address. "
            f"The machine's owner can allow it with --allow-address {addresses[0]}",
            "address",
            str(addresses[0]),
        )

    def _is_address_allowed(self, address: IpAddress, port: int) -> bool:
        return (
            self.is_address_listed(address)
            or any(rule.pattern == str(address) and port in rule.ports for rule in self._rules)
            or (is_public_address(address) and not _is_own_address(address))
        )


def is_public_address(address: IpAddress) -> bool:
    if isinstance(address, IPv6Address):
        if address in _NAT64:
            return is_public_address(IPv4Address(int(address) & 0xFFFFFFFF))
        if address not in _GLOBAL_UNICAST or address.sixtofour:
            return False
    return address.is_global and not address.is_multicast


def _is_own_address(address: IpAddress) -> bool:
    """The machine's own public address would expose every service that listens on 0.0.0.0."""
    family = socket.AF_INET if address.version == 4 else socket.AF_INET6
    try:
        with socket.socket(family, socket.SOCK_DGRAM) as probe:
            probe.connect((str(address), 9))  # Selects a route. No packet is sent.
            return ip_address(probe.getsockname()[0]) == address
    except OSError:
        return False
