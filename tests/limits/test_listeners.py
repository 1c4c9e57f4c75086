"""Idle connections, open requests and large bodies cannot stop a daemon from serving others."""

import gzip
import json
import re
import resource
import socket
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, suppress
from pathlib import Path

import psutil
import pytest

from tests.gateway.dashboard.viewers import create_token
from tests.harness.api import EXECUTE, OPERATIONS
from tests.harness.daemons import OWNER_TOKEN, Daemon, reserve_port
from tests.harness.waiting import WAIT_TIMEOUT, wait_until
from workbridge.protocol.control import SOCKET_NAME
from workbridge.unix_sockets import open_socket_address

DESCRIPTOR_LIMIT_PREFIX = ("prlimit", "--nofile=1024")
CONNECTION_COUNT = 1100
MIB = 2**20


@pytest.fixture(scope="module")
def up(module_harness):
    hard_limit = resource.getrlimit(resource.RLIMIT_NOFILE)[1]
    resource.setrlimit(resource.RLIMIT_NOFILE, (min(hard_limit, 8192), hard_limit))
    return module_harness.start_up(prefix=DESCRIPTOR_LIMIT_PREFIX)


def open_connections(stack, address, data, count=CONNECTION_COUNT):
    connections = []
    for _ in range(count):
        family = socket.AF_UNIX if isinstance(address, str) else socket.AF_INET
        connections.append(connection := stack.enter_context(socket.socket(family)))
        connection.connect(address)
        with suppress(ConnectionError):
            connection.sendall(data)
    return connections


def build_request_head(method, path, *headers):
    return "\r\n".join([f"{method} {path} HTTP/1.1", "Host: localhost", *headers, "\r\n"]).encode()


@pytest.mark.parametrize(
    "data",
    [
        b"",
        b"GET /healthz HTTP/1.1\r\nHo",
        build_request_head("GET", "/healthz") + b"GET /",
        build_request_head("POST", "/v1/exec/programmatic", "Content-Length: 100"),
    ],
    ids=["nothing", "half a header", "keep-alive", "no body"],
)
def test_idle_connections_to_the_gateway_fail_no_call_and_drop_no_link(up, data):
    with ExitStack() as stack:
        open_connections(stack, ("127.0.0.1", up.port), data)
        assert up.api.run_for_stdout("echo served") == "served\n"
    assert "link_down" not in up.log


def test_idle_connections_to_the_control_socket_fail_no_call(module_harness, up):
    with ExitStack() as stack:
        address = stack.enter_context(open_socket_address(next(up.state.rglob(SOCKET_NAME))))
        open_connections(stack, address, b'{"ty')
        assert up.api.run_for_stdout("echo served") == "served\n"
        assert module_harness.run_cli("requests", state=up.state).returncode == 0


def test_a_principals_long_polls_leave_it_listing_and_cancelling_and_others_everything(
    module_harness, up
):
    other_api = up.api.with_changes(token=create_token(module_harness, up))
    operation_id = up.api.start("sleep 100", detached=True)
    up.api.wait_for_state(operation_id, "running")
    path = f"/v1{OPERATIONS}/{operation_id}?waitMs=60000"
    with ExitStack() as stack:
        head = build_request_head("GET", path, f"Authorization: Bearer {OWNER_TOKEN}")
        open_connections(stack, ("127.0.0.1", up.port), head)
        assert other_api.run_for_stdout("echo served") == "served\n"
        response = up.api.call_command("true")
        assert response.code == "WORKER_QUEUE_FULL"
        assert "ulimit -n" in response.json["message"]
        assert up.api.call_command("true", {"Idempotency-Key": "k"}).json["outcome"] == "unknown"
        assert operation_id in [listed["operationId"] for listed in up.api.list_operations()]
        doctor = module_harness.run_cli("doctor", up.root, state=up.state)
        assert re.search("overload: gateway-requests.*ulimit -n", doctor.stdout)
        up.api.cancel(operation_id)
        wait_until(lambda: up.api.call_command("true").status == 200)


def test_idle_connections_to_the_mcp_server_fail_no_call(module_harness, up):
    port = reserve_port()
    arguments = ["mcp", "--http", "--port", port, "--url", up.url]
    server = module_harness.create_daemon(
        Daemon, arguments, up.state, prefix=DESCRIPTOR_LIMIT_PREFIX
    )
    server.start(wait=False).wait_for_log("serving MCP")
    api = up.api.with_changes(url=f"http://127.0.0.1:{port}")
    ping = {"jsonrpc": "2.0", "id": 1, "method": "ping"}
    headers = {"Accept": "application/json, text/event-stream"}
    assert api.post("/mcp", ping, headers).status == 200
    with ExitStack() as stack:
        open_connections(stack, ("127.0.0.1", port), b"POST /mcp HTTP/1.1\r\nHo")
        assert api.post("/mcp", ping, headers).status == 200


def read_peak_memory(pid):
    return int(re.search(r"VmHWM:\s+(\d+)", Path(f"/proc/{pid}/status").read_text())[1]) * 1024


def test_concurrent_large_bodies_share_one_memory_budget(up):
    body = json.dumps(up.api.build_body("read_file", path="README.md")).encode().ljust(8 * MIB)
    head = build_request_head(
        "POST",
        f"/v1{EXECUTE}",
        f"Authorization: Bearer {OWNER_TOKEN}",
        f"Content-Length: {len(body)}",
    )

    def finish_request(connection):
        connection.settimeout(WAIT_TIMEOUT)
        connection.sendall(body)
        return connection.recv(12)

    initial_bytes = psutil.Process(up.pid).memory_info().rss
    with ExitStack() as stack, ThreadPoolExecutor(100) as executor:
        connections = open_connections(stack, ("127.0.0.1", up.port), head, 100)
        assert set(executor.map(finish_request, connections)) == {b"HTTP/1.1 200"}
    assert read_peak_memory(up.pid) - initial_bytes < 250 * MIB
    wait_until(lambda: psutil.Process(up.pid).memory_info().rss - initial_bytes < 30 * MIB)


def test_a_compressed_body_is_not_inflated(up):
    body = gzip.compress(json.dumps(up.api.build_body("read_file", path="README.md")).encode())
    headers = {"Content-Encoding": "gzip"}
    assert "Content-Encoding" in up.api.post(EXECUTE, body, headers).expect_json(400)["error"]

    process = psutil.Process(up.pid)
    body = gzip.compress(bytes(MIB)) * 2000
    initial_cpu_seconds = sum(process.cpu_times()[:2])
    with socket.create_connection(("127.0.0.1", up.port), WAIT_TIMEOUT) as connection:
        headers = ("Content-Encoding: gzip", f"Content-Length: {len(body)}", "Connection: close")
        connection.sendall(build_request_head("POST", f"/v1{EXECUTE}", *headers) + body)
        assert b"".join(iter(lambda: connection.recv(4096), b"")).startswith(b"HTTP/1.1 401")
    assert sum(process.cpu_times()[:2]) - initial_cpu_seconds < 0.5
