import socket
from ipaddress import ip_address

import pytest

from tests.worker.github.fake_github import clone_app, run_fake_github
from tests.worker.sandbox_fixture import clear_network_variables, open_sandbox_fixture
from workbridge.worker.network import dialer


@pytest.fixture
def server(tmp_path, monkeypatch):
    """The fake GitHub, which is the only host that a relay in this process can reach."""

    async def resolve_loopback_only(host):
        if host != "127.0.0.1":
            raise socket.gaierror("no such name")
        return [ip_address(host)]

    clear_network_variables(monkeypatch)
    monkeypatch.setattr(dialer, "resolve_host", resolve_loopback_only)
    monkeypatch.setenv("WORKBRIDGE_STATE_DIR", str(tmp_path / "state"))
    with run_fake_github(tmp_path / "hub") as server:
        for name, value in server.environment.items():
            monkeypatch.setenv(name, value)
        yield server


@pytest.fixture
def open_clone(tmp_path, server):
    """A function that opens a sandbox with GitHub access in a new clone of `acme/app`."""

    def open_clone(host="hub.test", permissions=(), **sandbox_settings):
        clone_app(server, tmp_path, f"git@{host}:acme/app.git")
        github_settings = {
            "github_token_command": server.token_command,
            "github_host": host,
            "github_allow": permissions,
        }
        return open_sandbox_fixture(tmp_path, github=github_settings, **sandbox_settings)

    return open_clone
