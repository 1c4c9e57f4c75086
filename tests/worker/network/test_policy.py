"""Parsing and matching of the network allow-list."""

from ipaddress import ip_address

import pytest

from workbridge.upstream import find_upstream_proxy
from workbridge.worker.network.destinations import Destination
from workbridge.worker.network.policy import NetworkPolicy, is_public_address
from workbridge.worker.network.registries import REGISTRIES
from workbridge.worker.network.rejections import RequestRejectedError
from workbridge.worker.network.settings import NetworkSettings


@pytest.mark.parametrize(
    ("rule", "authority", "is_allowed"),
    [
        ("a.test", "a.test:443", True),
        ("A.test", "a.TEST.:80", True),
        ("a.test", "a.test:22", False),
        ("a.test", "b.a.test:443", False),
        ("a.test:22", "a.test:22", True),
        ("a.test:22", "a.test:443", False),
        ("*.a.test", "c.b.a.test:443", True),
        ("*.a.test", "a.test:443", False),
        ("*.a.test", "ba.test:443", False),
        ("*.a.test", "b.a.test.other.test:443", False),
        ("*", "any.test:443", True),
        ("bücher.test", "xn--bcher-kva.test:443", True),
        ("[::1]:81", "[0:0::1]:81", True),
    ],
)
def test_a_rule_allows_exactly_what_it_names(rule, authority, is_allowed):
    policy = NetworkPolicy(NetworkSettings(allow_domain=(rule,)))
    assert policy.is_allowed(Destination.parse(authority, 443)) is is_allowed


@pytest.mark.parametrize(
    ("deny_rule", "allowed_ports"), [("a.test", []), ("*.test", []), ("a.test:443", [80, 8443])]
)
def test_a_deny_rule_without_a_port_covers_every_port(deny_rule, allowed_ports):
    policy = NetworkPolicy(NetworkSettings(allow_domain=("*", "*:8443"), deny_domain=(deny_rule,)))
    ports = [port for port in (80, 443, 8443) if policy.is_allowed(Destination("a.test", port))]
    assert ports == allowed_ports


@pytest.mark.parametrize(
    "authority", ["", "a.test:0", "a.test:65536", "u@a.test", "a b", "127.1", "0x7f000001", "a..b"]
)
def test_an_ambiguous_host_is_not_a_destination(authority):
    with pytest.raises(ValueError):
        Destination.parse(authority, 443)


def test_only_internet_addresses_are_public():
    private_addresses = (
        "127.0.0.1 0.0.0.0 10.1.2.3 172.16.0.1 192.168.1.1 169.254.1.1 100.64.0.1 224.0.0.1 "
        ":: ::1 fe80::1 fd00::1 ff02::1 ::ffff:127.0.0.1 ::10.0.0.1 64:ff9b::a00:1 2002:a00:1::"
    )
    assert [
        address for address in private_addresses.split() if is_public_address(ip_address(address))
    ] == []
    assert all(
        is_public_address(ip_address(address))
        for address in ("11.0.0.1", "2600::1", "64:ff9b::b00:1")
    )


def test_registries_are_allowed_by_their_flag_which_the_error_names():
    destination = Destination(REGISTRIES["Python"][0], 443)
    assert NetworkPolicy(NetworkSettings(allow_registries=True)).is_allowed(destination)
    with pytest.raises(RequestRejectedError, match="--allow-registries"):
        NetworkPolicy(NetworkSettings()).check_destination(destination)


@pytest.mark.parametrize(
    ("field", "value"),
    [
        ("allow_domain", "https://a.test"),
        ("allow_domain", "a.test/path"),
        ("allow_domain", "a.*.test"),
        ("allow_address", "10.0.0.1/8"),
        ("allow_host_port", 0),
        ("allow_host_port", 61080),
    ],
)
def test_an_invalid_setting_names_its_flag(field, value):
    with pytest.raises(ValueError, match="--" + field.replace("_", "-")):
        NetworkSettings(**{field: (value,)})


@pytest.mark.parametrize(
    ("host", "is_direct"),
    [("corp.test", True), ("a.corp.test", True), ("acorp.test", False), ("10.2.3.4", True)],
)
def test_the_owners_no_proxy_is_honoured(monkeypatch, host, is_direct):
    monkeypatch.setenv("https_proxy", "proxy.test:3128")
    monkeypatch.setenv("no_proxy", ".corp.test, 10.0.0.0/8")
    assert (find_upstream_proxy("https", *Destination(host, 443)) is None) is is_direct
