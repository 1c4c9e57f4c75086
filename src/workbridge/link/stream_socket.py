"""Moves a stream's messages between a WebSocket and a queue."""

import asyncio
from collections import deque
from collections.abc import AsyncIterator
from contextlib import suppress

import aiohttp

from workbridge.protocol.link.streams import WINDOW_BYTES, WINDOW_MESSAGES

# Only for annotations. A client need not load `aiohttp.web`.
lazy from workbridge.link.connection import Socket


class MessageQueue:
    """The unsent messages of one connection.

    A peer that acknowledges only what it has read cannot overflow it. An overflow closes it.
    """

    def __init__(self) -> None:
        self._messages: deque[bytes] = deque()
        self._byte_count = 0
        self._is_closed = False
        self._socket: Socket | None = None
        self._is_writing = False
        self._writer: asyncio.Task[None] | None = None
        self._writer_stopped = asyncio.Event()

    def put(self, message: bytes) -> None:
        """Queue `message`. On an idle socket, it is written before this returns."""
        if self._byte_count > 2 * WINDOW_BYTES or len(self._messages) > 2 * WINDOW_MESSAGES:
            self.close()
        if not self._is_closed:
            self._messages.append(message)
            self._byte_count += len(message)
            self._start_writer()

    def close(self) -> None:
        """Make `send_to` return after the queued messages, and drop later ones."""
        self._is_closed = True
        self._start_writer()

    async def send_to(self, socket: Socket) -> None:
        """Send the messages until the queue is closed or the connection fails."""
        self._socket = socket
        try:
            self._start_writer()
            await self._writer_stopped.wait()
        finally:
            self._socket = None
            if self._writer:
                self._writer.cancel()

    def _start_writer(self) -> None:
        if self._socket is not None and not self._is_writing:
            self._is_writing = True
            loop = asyncio.get_running_loop()
            self._writer = asyncio.Task(self._run_writer(self._socket), loop=loop, eager_start=True)

    async def _run_writer(self, socket: Socket) -> None:
        try:
            while self._messages:
                self._byte_count -= len(self._messages[0])
                await socket.send_bytes(self._messages.popleft())
        except OSError, aiohttp.ClientError:
            self._is_closed = True
        if self._is_closed:
            self._writer_stopped.set()
        else:
            self._is_writing = False


async def send_messages(socket: Socket, messages: AsyncIterator[bytes]) -> None:
    """Send `messages` until they end or the connection fails."""
    with suppress(OSError, aiohttp.ClientError):
        async for message in messages:
            await socket.send_bytes(message)


async def receive_messages(socket: Socket) -> AsyncIterator[bytes]:
    """Yield the binary messages of `socket` until it closes, fails or delivers another type."""
    with suppress(OSError):
        while (message := await socket.receive()).type is aiohttp.WSMsgType.BINARY:
            yield message.data
