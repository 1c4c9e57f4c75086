"""Port forwarding into real sandboxes."""

import asyncio
import random
import re
import socket
import subprocess
from contextlib import asynccontextmanager

import pytest

from tests.harness.cluster import Cluster
from tests.harness.daemons import BIN, OWNER_TOKEN
from tests.harness.waiting import wait_until
from workbridge import AsyncClient, NotStarted
from workbridge.protocol.link.streams import WINDOW_BYTES

DATA = random.Random(0).randbytes(2 * WINDOW_BYTES)
ECHO_SERVER = """
import socket, sys
family = socket.AF_INET6 if ":" in sys.argv[1] else socket.AF_INET
with socket.create_server((sys.argv[1], int(sys.argv[2])), family=family) as server:
    print("listening", flush=True)
    while True:
        with server.accept()[0] as connection:
            connection.sendall(connection.makefile("rb").read())
"""


@pytest.fixture(scope="module")
def cluster(module_harness):
    flag = f"--conversation-worktree-root={module_harness.directory / 'conversations'}"
    return Cluster(module_harness, worker_flags=[flag])


@pytest.fixture
async def client(cluster):
    async with AsyncClient(cluster.api.url, OWNER_TOKEN) as client:
        yield client


@asynccontextmanager
async def run_echo_server(workspace, port, address="127.0.0.1"):
    """It responds only after a half-close."""
    command = ["python3", "-S", "-c", ECHO_SERVER, address, str(port)]
    operation = await workspace.start(command, detached=True)
    try:
        assert (await anext(operation.stream())).text.startswith("listening")
        yield
    finally:
        await operation.cancel()
        await operation.join()


async def request_echo(local_port, data, on_first_chunk=lambda: None):
    reader, writer = await asyncio.open_connection("127.0.0.1", local_port)
    try:
        writer.write(data)
        writer.write_eof()
        first_chunk = await reader.read(1)
        on_first_chunk()
        return first_chunk + await reader.read()
    finally:
        writer.close()


async def assert_unreachable(workspace, port):
    errors = []
    async with workspace.forward(port, on_error=errors.append) as forward:
        with pytest.raises(OSError, match=r"reset|not connected|Broken pipe|Connect call failed"):
            await request_echo(forward.local_port, b"GET / HTTP/1.0\r\n\r\n")
    assert [error.code for error in errors] == ["UNKNOWN_RESOURCE"]


@pytest.mark.parametrize("address", ["127.0.0.1", "::1"])
async def test_a_connection_survives_a_half_close_and_a_cut_link(cluster, client, address):
    workspace = client.workspace()
    async with run_echo_server(workspace, 5173, address), workspace.forward(5173) as forward:
        assert await workspace.list_ports() == [5173]
        assert await request_echo(forward.local_port, DATA, cluster.relay.cut) == DATA


async def test_the_host_and_the_workers_listeners_are_unreachable(client):
    workspace = client.workspace()
    async with run_echo_server(workspace, 5173):
        proxy_url = (await workspace.run("echo $HTTP_PROXY")).stdout
        await assert_unreachable(workspace, int(re.search(r":(\d+)/?$", proxy_url)[1]))
        with socket.create_server(("127.0.0.1", 0)) as host_server:
            await assert_unreachable(workspace, host_server.getsockname()[1])


async def test_a_refused_forward_requests_no_approval(cluster, client, module_harness):
    def list_requests_after_a_commands_refusal():
        cluster.api.run(f": </dev/tcp/127.0.0.1/{requested_port}", detached=True)
        return module_harness.run_cli("requests", state=cluster.worker.state).stdout

    with (
        socket.create_server(("127.0.0.1", 0)) as forwarded,
        socket.create_server(("127.0.0.1", 0)) as requested,
    ):
        forwarded_port, requested_port = forwarded.getsockname()[1], requested.getsockname()[1]
        async with run_echo_server(client.workspace(), 5173):
            wait_until(lambda: f":{requested_port}" in list_requests_after_a_commands_refusal())
            await assert_unreachable(client.workspace(), forwarded_port)
            assert f":{forwarded_port}" not in list_requests_after_a_commands_refusal()


async def test_a_conversations_ports_are_its_principals_alone(cluster, client, module_harness):
    created = module_harness.run_cli("token", "create", state=cluster.gateway.state)
    assert created.returncode == 0, created.stderr
    other_client = client.with_token(created.stdout.strip())
    own = client.workspace(conversation="task")
    async with run_echo_server(own, 8000), own.forward(8000) as forward:
        assert await request_echo(forward.local_port, b"own") == b"own"
        for workspace in other_client.workspace(conversation="task"), client.workspace():
            assert await workspace.list_ports() == []
            await assert_unreachable(workspace, 8000)


async def test_the_gateways_port_is_never_a_local_port(cluster, client):
    with pytest.raises(NotStarted, match="gateway's port"):
        async with client.workspace().forward(80, cluster.gateway.port):
            pass


async def test_a_worker_on_the_hosts_network_forwards_nothing(harness):
    async with AsyncClient(harness.start_up("--network=host").url, OWNER_TOKEN) as client:
        with pytest.raises(NotStarted, match="own network"):
            async with client.workspace().forward(80):
                pass


async def test_ports_are_listed_and_forwarded_as_they_open(cluster, client, module_harness):
    env = {"WORKBRIDGE_URL": cluster.api.url, "WORKBRIDGE_TOKEN": OWNER_TOKEN}
    env = module_harness.build_environment(module_harness.directory / "client-state", env)
    with (
        socket.create_server(("127.0.0.1", 0)) as occupied,
        subprocess.Popen([BIN / "workbridge", "forward"], env=env, stdout=subprocess.PIPE) as cli,
    ):
        port = occupied.getsockname()[1]
        try:
            async with run_echo_server(client.workspace(), port):
                line = cli.stdout.readline().decode()
                local_port = re.fullmatch(rf"http://127.0.0.1:(\d+) -> repo:{port}\n", line)[1]
                assert await request_echo(local_port, b"hello") == b"hello"
                wait_until(lambda: cluster.api.list_workspaces()[0].get("ports") == [port])
        finally:
            cli.terminate()
    wait_until(lambda: "ports" not in cluster.api.list_workspaces()[0])
