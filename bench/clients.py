"""A minimal HTTP client for all measured servers, so that the client uses little CPU."""

import asyncio
import os
import re
import socket
import time
from contextlib import suppress
from urllib.parse import urlsplit

import msgspec
import psutil

from tests.harness.waiting import wait_until
from workbridge.protocol.tools import MAX_LISTED_PATHS

EXECUTE = "/workspace-tools/execute"

_CONTENT_LENGTH = re.compile(rb"\r\ncontent-length: *(\d+)", re.IGNORECASE)


class _Connection(asyncio.Protocol):
    """A connection with one request in flight. Every response must have a Content-Length."""

    def connection_made(self, transport):
        self.transport, self._response = transport, None

    def send_request(self, request):
        self._received, self._total_size = bytearray(), None
        self._response = asyncio.get_running_loop().create_future()
        self.transport.write(request)
        return self._response

    def data_received(self, data):
        self._received += data
        if self._total_size is None and (header_end := self._received.find(b"\r\n\r\n")) >= 0:
            self._body_offset = header_end + 4
            self._total_size = self._body_offset + int(
                _CONTENT_LENGTH.search(self._received, 0, header_end)[1]
            )
        if len(self._received) == self._total_size and not self._response.done():
            self._response.set_result(
                (int(self._received[9:12]), self._received[self._body_offset :])
            )

    def connection_lost(self, error):
        if self._response and not self._response.done():
            self._response.set_exception(ConnectionError("the server closed the connection"))


class HttpClient:
    """A keep-alive connection pool, with one connection per concurrent call."""

    def __init__(self, url, headers):
        self.url = url
        self._url_parts = urlsplit(url)
        self._idle_connections = []
        self.set_headers(headers)

    def set_headers(self, headers):
        fields = {"Host": self._url_parts.netloc, "Content-Type": "application/json"} | headers
        self._default_headers = _format_headers(fields)

    async def __aenter__(self):
        return self

    async def __aexit__(self, *error):
        for connection in self._idle_connections:
            connection.transport.close()

    async def send(self, method, path, data, headers=None, status=200):
        """Send the body `data`, assert the HTTP `status`, and return the response's bytes."""
        fields = self._default_headers + (_format_headers(headers) if headers else "")
        request = (
            f"{method} {self._url_parts.path}{path} HTTP/1.1\r\n"
            f"{fields}Content-Length: {len(data)}\r\n\r\n"
        ).encode() + data
        while self._idle_connections and self._idle_connections[-1].transport.is_closing():
            self._idle_connections.pop()
        connection = (
            self._idle_connections.pop() if self._idle_connections else await self._connect()
        )
        try:
            actual_status, response_body = await connection.send_request(request)
        except BaseException:
            connection.transport.close()
            raise
        self._idle_connections.append(connection)
        assert actual_status == status, (actual_status, response_body[:500])
        return response_body

    async def call(self, method, path, body=None, headers=None, status=200):
        """Like `send`, with JSON in both directions."""
        data = b"" if body is None else msgspec.json.encode(body)
        return msgspec.json.decode(await self.send(method, path, data, headers, status))

    async def _connect(self):
        address = self._url_parts.hostname, self._url_parts.port
        return (await asyncio.get_running_loop().create_connection(_Connection, *address))[1]


def _format_headers(fields):
    return "".join(f"{name}: {value}\r\n" for name, value in fields.items())


def build_tool_body(operation, workspace, **fields):
    return {"protocolVersion": 1, "operation": operation, "workspaceId": workspace} | fields


class WorkbridgeClient(HttpClient):
    def __init__(self, gateway, token=None):
        super().__init__(gateway.url, {"Authorization": f"Bearer {token or gateway.api.token}"})

    async def call_tool(self, operation, workspace="repo", headers=None, status=200, **fields):
        body = build_tool_body(operation, workspace, **fields)
        return await self.call("POST", EXECUTE, body, headers, status)

    async def call_command(self, command, workspace="repo", **options):
        result = await self.call_tool("execute_command", workspace, command=command, **options)
        assert result["exitCode"] == 0, result
        return result["stdout"]

    async def read_file(self, path, workspace="repo", **options):
        result = await self.call_tool("read_file", workspace, path=path, **options)
        return result["content"] + "\n"

    async def start_command(self, command, workspace="repo", **fields):
        headers = {"Prefer": "respond-async, wait=0"}
        fields = {"command": command, "timeoutMs": 600_000} | fields
        document = await self.call_tool("execute_command", workspace, headers, 202, **fields)
        return document["operationId"]

    async def poll_operation(self, operation_id, query="waitMs=45000"):
        return await self.call("GET", f"/workspace-tools/operations/{operation_id}?{query}")

    async def cancel_operation(self, operation_id):
        await self.call("POST", f"/workspace-tools/operations/{operation_id}/cancel")

    async def wait_for_operation(self, operation_id):
        """Return the operation's result, however long it takes."""
        while (document := await self.poll_operation(operation_id))["state"] in (
            "queued",
            "running",
        ):
            pass
        assert document["state"] == "completed", document
        return document["result"]


async def collect_pages(call_tool, directory):
    """Return the paths in all pages of `list_files`, which `call_tool` requests."""
    paths, fields = [], {"path": directory, "maxResults": MAX_LISTED_PATHS}
    while True:
        page = await call_tool("list_files", **fields)
        paths += page["paths"]
        if not page["truncated"]:
            return paths
        fields["afterPath"] = page["nextAfterPath"]


def wait_until_listening(port):
    def is_listening():
        with socket.socket() as probe:
            return probe.connect_ex(("127.0.0.1", port)) == 0

    wait_until(is_listening, f"a server on port {port}")


async def wait_for_steady_state(client, worker, roots):
    """Wait until the daemon `worker` has started a sandbox and taken a snapshot in all `roots`."""
    for root in roots:
        await client.wait_for_operation(await client.start_command("true", root.name))
    await wait_until_idle(worker)
    os.sync()


async def wait_until_idle(daemon):
    """Wait for an interval in which `daemon` and its descendants use almost no CPU.

    Return the `time.perf_counter` value at which that interval began.
    """

    def get_cpu_seconds():
        process, total = psutil.Process(daemon.pid), 0
        for member in (process, *process.children(recursive=True)):
            with suppress(psutil.NoSuchProcess):
                total += sum(member.cpu_times()[:4])
        return total

    while True:
        start_time, cpu_seconds = time.perf_counter(), get_cpu_seconds()
        await asyncio.sleep(0.2)
        if get_cpu_seconds() - cpu_seconds < 0.015:
            return start_time


def wrap_with_check(call, expected):
    """Return an async function that awaits `call` and asserts that it returns `expected`."""

    async def check(*arguments):
        result = await call(*arguments)
        assert result == expected, (result, expected)

    return check


def build_client_environment(harness, gateway, token=None):
    """Return the environment in which the CLI and the MCP server use `gateway`."""
    variables = {"WORKBRIDGE_URL": gateway.url, "WORKBRIDGE_TOKEN": token or gateway.api.token}
    return harness.build_environment(harness.directory / "client", variables)
