"""What a worker reads from its sockets: the proxy, the channel, the sandbox and the control socket.

Every connection is a socket pair, so no input causes a lookup or a connection to an address.
"""

import asyncio
import socket
import struct
from contextlib import ExitStack
from pathlib import Path
from types import SimpleNamespace
from unittest.mock import Mock

import h11
import msgspec

from tests.fuzzing.fuzzer import Target
from workbridge.protocol import control
from workbridge.protocol.claims import IsolationKey
from workbridge.protocol.tools import DiffChanges
from workbridge.worker.channel import inside, job_command
from workbridge.worker.channel.changes_command import ChangesCommand
from workbridge.worker.channel.server import ChannelServer
from workbridge.worker.control.server import ControlServer
from workbridge.worker.network.destinations import DomainRule
from workbridge.worker.network.http_peer import HttpPeer
from workbridge.worker.network.proxy import SandboxProxy
from workbridge.worker.network.settings import CHANNEL_PORT
from workbridge.worker.sandbox.inside import wire

WORKDIR = SimpleNamespace(key=IsolationKey("repo"))
SECRET_PLACEHOLDER = b"S" * 32


class MockConnections(ExitStack):
    """Creates socket pairs, and closes them on exit."""

    def connect(self, data, should_half_close=True):
        """Return a socket from which `data` can be read. What is written to it is discarded."""
        local, remote = map(self.enter_context, socket.socketpair())
        remote.sendall(data)
        if should_half_close:
            remote.shutdown(socket.SHUT_WR)
        local.setblocking(False)
        loop = asyncio.get_running_loop()

        def discard_input():
            try:
                if remote.recv(2**16):
                    return
            except ConnectionResetError:
                pass
            loop.remove_reader(remote)

        loop.add_reader(remote, discard_input)
        self.callback(loop.remove_reader, remote)
        return local


async def run_proxy(request, response, should_half_close):
    """Return whether the proxy forwarded `request` without a rejection."""
    rejections, servers = [], []
    with MockConnections() as connections:

        async def open_tunnel(destination, policy, tls=False):
            streams = await asyncio.open_connection(sock=connections.connect(response))
            servers.append(HttpPeer(*streams, h11.CLIENT))
            return servers[-1]

        async def open_http(destination, policy):
            return await open_tunnel(destination, policy), None

        dialer = SimpleNamespace(open_tunnel=open_tunnel, open_http=open_http)
        rejection_log = SimpleNamespace(record=rejections.append)
        proxy = SandboxProxy(lambda: None, dialer, rejection_log, request_approval=None)
        await proxy.serve_http(connections.connect(request, should_half_close))
        await asyncio.sleep(0)  # A transport closes in the next iteration.
    return bool(servers) and not rejections


PROXY_REQUESTS = [
    b"GET http://example.test/a?b=c HTTP/1.1\r\nHost: example.test\r\nAccept: */*\r\n\r\n",
    b"CONNECT example.test:443 HTTP/1.1\r\nHost: example.test:443\r\n\r\n\x16\x03\x01",
    b"PUT https://[2001:db8::1]:8443/ HTTP/1.0\r\nContent-Length: 4\r\n\r\nbody",
    b"POST http://192.0.2.1:80 HTTP/1.1\r\nHost: x\r\nExpect: 100-continue\r\n"
    b"Transfer-Encoding: chunked\r\n\r\n4;a=b\r\nbody\r\n0\r\nTrailer: x\r\n\r\n",
]
PROXY_RESPONSES = [
    b"HTTP/1.1 200 OK\r\nContent-Length: 4\r\nConnection: keep-alive\r\n\r\nbody",
    b"HTTP/1.1 100 Continue\r\n\r\nHTTP/1.1 404 Not Found\r\nTransfer-Encoding: chunked\r\n\r\n"
    b"4\r\nbody\r\n0\r\n\r\n",
    b"HTTP/1.0 301 Moved\r\nLocation: /a\r\n folded\r\n\r\nuntil the end",
]


async def proxy_request(request):
    return await run_proxy(request, PROXY_RESPONSES[0], should_half_close=True)


async def proxy_response(response):
    return await run_proxy(PROXY_REQUESTS[0], response, should_half_close=False)


def parse_domain_rule(data):
    DomainRule.parse(data.decode(errors="surrogateescape"))


class UnixSocketWithTcpOptions(socket.socket):
    def setsockopt(self, *arguments):
        pass


async def run_channel(data, listener_key):
    messages = []

    async def receive_shell_call(peer):
        messages.append((await peer.receive_arguments(), await peer.request_context(2**16)))

    async def receive_file_call(peer):
        messages.append(await peer.receive(2**20))

    server = ChannelServer(has_private_network=True)
    serve_connection = server.configure_sandbox(WORKDIR, Path("/run")).listeners[listener_key]
    handlers = {b"call": receive_shell_call}, {b"call": receive_file_call}
    with (
        server.register_handlers(WORKDIR, *handlers) as variables,
        MockConnections() as connections,
    ):
        data = data.replace(SECRET_PLACEHOLDER, variables[inside.SECRET_VARIABLE].encode(), 1)
        with UnixSocketWithTcpOptions(fileno=connections.connect(data).detach()) as connection:
            connection.setblocking(False)
            await serve_connection(connection)
    return bool(messages)


async def serve_shell_channel(data):
    return await run_channel(data, CHANNEL_PORT)


async def serve_file_channel(data):
    return await run_channel(data, "channel")


def parse_job_arguments(data):
    job_command._parse_start_arguments(data.decode(errors="replace").split("\0"))


def parse_changes_arguments(data):
    options = data.decode(errors="replace").split("\0")
    ChangesCommand._parse_request(SimpleNamespace(_workdir=WORKDIR), DiffChanges, options)


def receive_sandbox_responses(data):
    local, remote = socket.socketpair()
    with local, remote:
        remote.sendall(data)
        remote.close()
        while wire.receive_response(local).type != wire.ResponseType.EXITED:
            pass


async def serve_control_request(line):
    requests = []

    async def record_request(request):
        requests.append(request)

    server = ControlServer(controller=None, request_stop=None, dashboard_link=None)
    server._handle_request = record_request
    with MockConnections() as connections:
        reader, writer = await asyncio.open_connection(sock=connections.connect(line))
        await server._serve_connection(Mock(), reader, writer)
        writer.transport.abort()
        await asyncio.sleep(0)
    return bool(requests)


SHELL_MESSAGES = SECRET_PLACEHOLDER + b"\x0012\x003\0call\0start\0make\0/work\n\0A=b\0C=d\0\0"
FILE_MESSAGES = b"".join(
    inside.encode_message(0, payload) for payload in (SECRET_PLACEHOLDER + b"\0call", b'{"a":1}')
)
SANDBOX_RESPONSES = struct.pack(
    "6i8s3i",
    *(wire.ResponseType.READY, 0, 0),
    *(wire.ResponseType.FAILED, 2, 8, b"no shell"),
    *(wire.ResponseType.EXITED, 0, 0),
)
CONTROL_REQUESTS = [
    control.GetStatus(),
    control.ListRequests("repo", is_watching=True),
    control.Decide("example.test", is_allowed=True, workspace="repo"),
    control.AddWorkspace("id=/directory"),
]
JOB_ARGUMENTS = [b"--timeout=1.5m\0--\0make\0test", b"--timeout\x0090\0sleep 1"]
CHANGES_ARGUMENTS = [b"op_" + b"0" * 29 + b"\0--stat\0--\0src/a.py\0./b"]

TARGETS = [
    Target(proxy_request, PROXY_REQUESTS, input_count=100),
    Target(proxy_response, PROXY_RESPONSES, input_count=60),
    Target(parse_domain_rule, [b"*.example.test:8080", b"[2001:db8::1]:1"], (ValueError,)),
    Target(serve_shell_channel, [SHELL_MESSAGES], (ConnectionError,), input_count=60),
    Target(serve_file_channel, [FILE_MESSAGES], (ConnectionError,), input_count=60),
    Target(parse_job_arguments, JOB_ARGUMENTS, (ValueError,)),
    Target(parse_changes_arguments, CHANGES_ARGUMENTS, (ValueError,)),
    Target(receive_sandbox_responses, [SANDBOX_RESPONSES], (EOFError,)),
    Target(
        serve_control_request,
        [msgspec.json.encode(request) for request in CONTROL_REQUESTS],
        codec=msgspec.json,
        input_count=80,
    ),
]
