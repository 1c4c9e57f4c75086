"""Joins a TCP connection to a stream. Both endpoints of a forwarded port use it."""

import asyncio
import socket
import struct
from contextlib import suppress

from workbridge.link.stream import Stream
from workbridge.protocol.errors import Failure
from workbridge.protocol.link.streams import MAX_DATA_BYTES
from workbridge.tasks import wait_for_event, wait_for_first


def set_reset_on_close(connection: socket.socket, is_enabled: bool = True) -> None:
    """Make `close` send RST, so that the peer cannot take it for the end of the data."""
    with suppress(OSError):  # macOS rejects options on a connection that was reset
        connection.setsockopt(socket.SOL_SOCKET, socket.SO_LINGER, struct.pack("ii", is_enabled, 0))


async def _receive(connection: socket.socket) -> bytes:
    try:  # uvloop's `sock_recv` registers the socket with epoll even if data is waiting.
        return connection.recv(MAX_DATA_BYTES)
    except BlockingIOError:
        return await asyncio.get_running_loop().sock_recv(connection, MAX_DATA_BYTES)


async def relay_connection(stream: Stream, connection: socket.socket) -> None:
    """Copy both directions to their ends. A half-close is passed on.

    Raises `OSError` or `Failure`, after which closing the non-blocking `connection` resets it.
    """
    loop, has_sent_all = asyncio.get_running_loop(), asyncio.Event()

    async def copy_to_stream() -> None:
        with suppress(Failure):  # `copy_to_connection` first delivers the data that has arrived
            while data := await _receive(connection):
                await stream.write(data)
            await stream.finish()
        has_sent_all.set()
        await loop.create_future()

    async def copy_to_connection() -> None:
        try:
            while data := await stream.read():
                await loop.sock_sendall(connection, data)
            connection.shutdown(socket.SHUT_WR)
        except OSError:
            await has_sent_all.wait()  # A server may respond and close before it has read all.
            raise
        await wait_for_first(stream.wait_for_failure(), wait_for_event(has_sent_all, None))

    set_reset_on_close(connection)
    connection.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
    await wait_for_first(copy_to_connection(), copy_to_stream())
    set_reset_on_close(connection, is_enabled=False)
