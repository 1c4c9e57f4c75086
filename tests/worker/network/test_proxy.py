"""Real clients in a sandbox, through the proxy to servers on the loopback interface."""

import asyncio
import base64
import socket
from ipaddress import ip_address

import pytest

from tests.worker.network.servers import (
    EchoHandler,
    UpstreamProxyHandler,
    create_certificate,
    run_server,
)
from tests.worker.sandbox_fixture import clear_network_variables, open_sandbox_fixture
from workbridge.worker.network import dialer
from workbridge.worker.network.settings import PROXY_PORT

LOOPBACK_ADDRESSES = ("127.0.0.1",)


@pytest.fixture(autouse=True)
def resolved_names(monkeypatch):
    """The host names that were resolved. `*.site.test` is loopback, and no other name exists."""
    clear_network_variables(monkeypatch)
    host_names = []

    async def resolve_host(host):
        host_names.append(host)
        if host != "127.0.0.1" and not host.endswith(".site.test"):
            raise socket.gaierror("no such name")
        return [ip_address("127.0.0.1")]

    monkeypatch.setattr(dialer, "resolve_host", resolve_host)
    return host_names


@pytest.fixture
def site():
    with run_server(EchoHandler) as server:
        yield server


@pytest.fixture
def tls_site(tmp_path, monkeypatch):
    context, ca_path = create_certificate(tmp_path, "www.site.test", "remote.test")
    monkeypatch.setenv("CURL_CA_BUNDLE", str(ca_path))
    monkeypatch.setenv("SSL_CERT_FILE", str(ca_path))
    with run_server(EchoHandler, tls=context) as server:
        yield server


def build_allow_settings(*servers):
    domains = tuple(f"*.site.test:{server.port}" for server in servers)
    return {"allow_domain": domains, "allow_address": LOOPBACK_ADDRESSES}


async def test_a_new_command_reaches_an_allowed_domain_without_retrying(tmp_path, site):
    async with open_sandbox_fixture(tmp_path, allow=build_allow_settings(site)) as sandbox:
        for index in range(50):
            if index % 10 == 0:
                await sandbox.sandboxes.discard(sandbox.workdir)
            assert await sandbox.get_output(f"curl -sS http://www.site.test:{site.port}") == "hello"


async def test_large_bodies_are_intact_in_both_directions(tmp_path, site, tls_site):
    async with open_sandbox_fixture(
        tmp_path, allow=build_allow_settings(site, tls_site)
    ) as sandbox:
        await sandbox.get_output("head -c 8M /dev/urandom > sent")
        for curl_arguments in (
            f"http://www.site.test:{site.port}",
            f"http://www.site.test:{site.port} -H 'Transfer-Encoding: chunked'",
            f"https://www.site.test:{tls_site.port}",
        ):
            await sandbox.get_output(f"curl -sS --data-binary @sent {curl_arguments} | cmp - sent")


async def test_a_rejection_is_reported_even_if_the_client_hides_it(tmp_path, resolved_names):
    async with open_sandbox_fixture(tmp_path) as sandbox:
        for scheme in ("https", "http"):
            stderr = await sandbox.get_failure_stderr(
                f"curl -sf {scheme}://www.site.test/ 2>/dev/null"
            )
            assert "--allow-domain www.site.test" in stderr
        assert (await sandbox.run("true")).stderr == ""
    assert resolved_names == []


async def test_an_allowed_name_may_not_resolve_to_a_private_address(tmp_path, site):
    async with open_sandbox_fixture(
        tmp_path, allow={"allow_domain": (f"*:{site.port}",)}
    ) as sandbox:
        for host in ("www.site.test", "127.0.0.1"):
            for tunnel_option in ("", "--proxytunnel"):
                command = f"curl -sf --noproxy '' {tunnel_option} http://{host}:{site.port}"
                assert "--allow-address 127.0.0.1" in await sandbox.get_failure_stderr(command)
    assert site.seen == []


async def test_the_checked_host_replaces_the_host_header(tmp_path, site, resolved_names):
    async with open_sandbox_fixture(tmp_path, allow=build_allow_settings(site)) as sandbox:
        await sandbox.get_output(
            f"curl -sf -H 'Host: other.test' http://www.site.test:{site.port}/a?b"
        )
    [(path, headers)] = site.seen
    assert (path, headers["Host"]) == ("/a?b", f"www.site.test:{site.port}")
    assert resolved_names == ["www.site.test"]


async def test_a_reload_applies_to_a_command_that_is_running(tmp_path, site):
    fetch_command = f"curl -sf http://www.site.test:{site.port}"
    async with open_sandbox_fixture(tmp_path) as sandbox:
        fetch_task = asyncio.create_task(
            sandbox.get_output(f"until {fetch_command}; do touch rejected; sleep 0.02; done")
        )
        while not (sandbox.workdir.root / "rejected").exists() and not fetch_task.done():
            await asyncio.sleep(0.01)
        sandbox.update_network(**build_allow_settings(site))
        assert await fetch_task == "hello"
        sandbox.update_network()
        assert "--allow-domain" in await sandbox.get_failure_stderr(fetch_command)


async def test_only_the_allowed_host_port_is_on_the_sandboxs_loopback(tmp_path, site):
    with run_server(EchoHandler) as other_site:
        async with open_sandbox_fixture(
            tmp_path, allow={"allow_host_port": (site.port,)}
        ) as sandbox:
            assert await sandbox.get_output(f"curl -sS localhost:{site.port}") == "hello"
            # 7 is ECONNREFUSED, from the sandbox's loopback. The proxy would have returned 403.
            assert (await sandbox.run(f"curl -s localhost:{other_site.port}")).exit_code == 7
            sandbox.update_network()
            assert "removed by a reload" in await sandbox.get_failure_stderr(
                f"curl -s localhost:{site.port}"
            )


async def test_a_host_port_added_by_a_reload_is_available_to_the_next_command(tmp_path, site):
    async with open_sandbox_fixture(tmp_path) as sandbox:
        await sandbox.get_failure_stderr(f"echo kept > /tmp/mark; curl -s localhost:{site.port}")
        sandbox.update_network(allow_host_port=(site.port,))
        assert (
            await sandbox.get_output(f"cat /tmp/mark; curl -sS localhost:{site.port}")
            == "kept\nhello"
        )


async def test_the_upstream_proxy_is_used_and_its_password_stays_outside(
    tmp_path, tls_site, monkeypatch
):
    with run_server(UpstreamProxyHandler, routes={"remote.test:443": tls_site.port}) as upstream:
        for name in ("http_proxy", "HTTPS_PROXY"):
            monkeypatch.setenv(name, f"http://me:s%40cret@127.0.0.1:{upstream.port}")
        async with open_sandbox_fixture(tmp_path, allow={"allow_domain": ("*.test",)}) as sandbox:
            assert (
                await sandbox.get_output("curl -sS https://remote.test http://remote.test/x")
                == "hellohello"
            )
            assert "upstream proxy returned HTTP 403" in await sandbox.get_failure_stderr(
                "curl -s https://denied.test"
            )
            assert "--allow-address" in await sandbox.get_failure_stderr(
                "curl -s https://www.site.test"
            )
            assert "cret" not in await sandbox.get_output("env")
    assert [path for path, _ in upstream.seen] == [
        "remote.test:443",
        "http://remote.test/x",
        "denied.test:443",
    ]
    authorization = "Basic " + base64.b64encode(b"me:s@cret").decode()
    assert {headers["Proxy-Authorization"] for _, headers in upstream.seen} == {authorization}
    assert tls_site.seen[0][1]["Proxy-Authorization"] is None


async def test_an_upstream_proxy_may_use_tls(tmp_path, monkeypatch):
    context, ca_path = create_certificate(tmp_path, "proxy.site.test")
    monkeypatch.setenv("SSL_CERT_FILE", str(ca_path))
    with run_server(UpstreamProxyHandler, tls=context) as upstream:
        monkeypatch.setenv("all_proxy", f"https://proxy.site.test:{upstream.port}")
        async with open_sandbox_fixture(
            tmp_path, allow={"allow_domain": ("remote.test",)}
        ) as sandbox:
            assert await sandbox.get_output("curl -sS http://remote.test") == "hello"
            monkeypatch.setenv("all_proxy", "socks5://me:secret@proxy.site.test")
            stderr = await sandbox.get_failure_stderr("curl -sf http://remote.test")
    assert "ALL_PROXY is not an http" in stderr
    assert "secret" not in stderr


async def test_raw_requests_get_exactly_one_response(tmp_path, site, tls_site):
    http_request = f"GET http://www.site.test:{site.port}/ HTTP/1.1\\r\\nHost: x\\r\\n\\r\\n"
    async with open_sandbox_fixture(
        tmp_path, allow=build_allow_settings(site, tls_site)
    ) as sandbox:
        for request_text, status in [
            ("nonsense\\r\\n\\r\\n", "400"),
            ("GET / HTTP/1.0\\r\\n\\r\\n", "400"),
            ("CONNECT a..b:443 HTTP/1.0\\r\\n\\r\\n", "400"),
            (f"GET https://www.site.test:{tls_site.port}/ HTTP/1.0\\r\\n\\r\\n", "200"),
            (http_request * 2, "200"),
        ]:
            response = await sandbox.get_output(
                f"exec 3<>/dev/tcp/127.0.0.1/{PROXY_PORT};"
                f"cat <(printf '{request_text}') >&3; cat <&3; :"
            )
            assert response.split()[1] == status
    assert len(site.seen) == 1
