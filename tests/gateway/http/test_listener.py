"""The listening socket's options, and its record of connections without a request."""

import asyncio
import socket
from contextlib import asynccontextmanager

from aiohttp import web

from workbridge.gateway.http.listener import Listener
from workbridge.limits import connections

LINUX_TCP_USER_TIMEOUT = 18


@asynccontextmanager
async def connect_to_listener(stall_timeout_ms=1000):
    """Yield a listener, a client's writer and the server's protocol for that connection."""
    http_server, listener = web.Server(None), Listener()
    await listener.open(http_server, "127.0.0.1", 0, stall_timeout_ms)
    _, writer = await asyncio.open_connection(*listener.address)
    try:
        await wait_until(lambda: http_server.connections)
        yield listener, writer, http_server.connections[0]
    finally:
        writer.close()
        listener.close()
        await http_server.shutdown()


async def wait_until(condition):
    async with asyncio.timeout(30):
        while not condition():
            await asyncio.sleep(0.005)


async def test_the_stall_timeout_is_set_on_a_python_build_without_its_constant(monkeypatch):
    monkeypatch.delattr(socket, "TCP_USER_TIMEOUT", raising=False)
    async with connect_to_listener(stall_timeout_ms=12_345) as (_, _, protocol):
        accepted_socket = protocol.transport.get_extra_info("socket")
        assert accepted_socket.getsockopt(socket.IPPROTO_TCP, LINUX_TCP_USER_TIMEOUT) == 12_345


async def test_a_connection_is_new_until_its_first_request():
    async with connect_to_listener() as (listener, _, protocol):
        assert listener.has_new_connection()
        protocol.transport.get_protocol().record_request()
        assert not listener.has_new_connection()


async def test_a_connection_that_closes_without_a_request_is_forgotten():
    async with connect_to_listener() as (listener, writer, _):
        writer.close()
        await wait_until(lambda: not listener.has_new_connection())


async def test_a_connection_with_half_a_request_is_closed_after_the_timeout(monkeypatch):
    monkeypatch.setattr(connections, "FIRST_REQUEST_TIMEOUT_SECONDS", 0.5)
    async with connect_to_listener() as (_, writer, protocol):
        writer.write(b"GET / HTTP/1.1\r\nHo")
        await wait_until(lambda: protocol.transport is None)
