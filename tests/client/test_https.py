"""A gateway behind TLS with a private certificate authority, reached through an HTTP proxy."""

import base64
import socket
import subprocess
import sys

import pytest

from tests.harness.daemons import ADMIN_TOKEN, OWNER_TOKEN
from tests.worker.network.servers import (
    BaseHandler,
    UpstreamProxyHandler,
    create_certificate,
    run_server,
    splice_sockets,
)
from tests.worker.sandbox_fixture import UNSET_PROXY_VARIABLES, clear_network_variables
from workbridge import AsyncClient, Client, NotStarted
from workbridge.client.transport.proxy import find_proxy

URL = "https://gateway.test"
ASYNC_PROGRAM = """
import asyncio, pathlib, workbridge
async def main():
    async with workbridge.AsyncClient() as client:
        print((await client.workspace().run(["cat", pathlib.Path("README.md")])).stdout, end="")
asyncio.run(main())
"""


class TlsTerminator(BaseHandler):
    def handle(self):
        splice_sockets(
            self.connection, socket.create_connection(("127.0.0.1", self.server.gateway))
        )


def test_pairing_the_link_and_both_clients_work_through_a_proxy(harness):
    gateway = harness.start_gateway()
    tls, authority = create_certificate(harness.directory, "gateway.test")
    (harness.directory / "netrc").write_text("default login someone password else\n")
    with (
        run_server(TlsTerminator, tls=tls, gateway=gateway.port) as tls_terminator,
        run_server(UpstreamProxyHandler, routes={"gateway.test:443": tls_terminator.port}) as proxy,
    ):
        env = UNSET_PROXY_VARIABLES | {
            "HTTPS_PROXY": f"http://me:s%40cret@127.0.0.1:{proxy.port}",
            "SSL_CERT_FILE": authority,
            "NETRC": harness.directory / "netrc",
            "WORKBRIDGE_URL": URL,
            "WORKBRIDGE_TOKEN": OWNER_TOKEN,
            "CODEAPI_BRIDGE_TOKEN": ADMIN_TOKEN,
        }
        state = harness.make_unique_path("state")
        pair = harness.run_cli("invite", "--worker-id", "local", env=env).stdout.split()[1:]
        assert pair[:2] == ["pair", f"{URL}/v1"]
        without_authority = harness.run_cli(*pair, state=state, env=env | {"SSL_CERT_FILE": None})
        assert "CERTIFICATE_VERIFY_FAILED" in without_authority.stderr
        assert harness.run_cli(*pair, state=state, env=env).returncode == 0
        harness.start_worker(state, env=env)
        assert harness.run_cli("exec", "cat README.md", env=env).stdout == "# repo\n"
        program = [sys.executable, "-c", ASYNC_PROGRAM]
        assert (
            subprocess.check_output(program, env=harness.build_environment(state, env))
            == b"# repo\n"
        )
    proxy_credentials = "Basic " + base64.b64encode(b"me:s@cret").decode()
    credentials = {
        (headers["Proxy-Authorization"], headers["Authorization"]) for _, headers in proxy.seen
    }
    assert credentials == {(proxy_credentials, None)}


async def test_a_call_that_the_proxy_rejects_has_not_started(monkeypatch):
    clear_network_variables(monkeypatch)
    with run_server(UpstreamProxyHandler, routes={}) as proxy:
        monkeypatch.setenv("https_proxy", f"127.0.0.1:{proxy.port}")
        with pytest.raises(NotStarted, match="403"):
            Client(URL, "token", reconnect_timeout=0).workspace("api").run("true")
        async with AsyncClient(URL, "token", reconnect_timeout=0) as client:
            with pytest.raises(NotStarted, match="403"):
                await client.workspace("api").run("true")


def test_only_https_to_another_machine_goes_through_the_proxy(monkeypatch):
    clear_network_variables(monkeypatch)
    monkeypatch.setenv("HTTPS_PROXY", "http://proxy.test")
    monkeypatch.setenv("NO_PROXY", ".inside.test")
    assert find_proxy(URL).origin == "http://proxy.test:80"
    direct_urls = [
        "http://gateway.test",
        "https://a.inside.test:8443",
        "https://[::1]",
        "https://127.0.0.1",
    ]
    assert [find_proxy(url) for url in direct_urls] == [None] * 4
    monkeypatch.setenv("HTTPS_PROXY", "socks5://me:secret@proxy.test:1080")
    with pytest.raises(NotStarted, match="Only an http:// proxy"):
        find_proxy(URL)


@pytest.mark.parametrize("url", ["https://a..test", "gateway.test:8750", "https://:443"])
def test_a_malformed_url_is_rejected_before_anything_is_sent(url):
    with pytest.raises(NotStarted, match="must look like"):
        Client(url, "token").workspaces()
