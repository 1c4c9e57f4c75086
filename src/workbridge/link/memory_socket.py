"""Carries a link's messages between a gateway and a worker that share an event loop."""

import asyncio
from collections import deque
from typing import Self

from aiohttp import WSMessage, WSMsgType

_CLOSED_MESSAGE = WSMessage(WSMsgType.CLOSED, None, None)


class MemorySocket:
    """One end of a connection, with the two methods of a WebSocket that `Link` uses.

    A send never waits: the link's credit window bounds the unread bytes.
    """

    _peer: Self

    def __init__(self) -> None:
        self._loop = asyncio.get_running_loop()
        self._messages: deque[WSMessage] = deque()
        self._waiter: asyncio.Future[None] | None = None
        self._is_closed = False

    @classmethod
    def create_pair(cls) -> tuple[Self, Self]:
        first, second = cls(), cls()
        first._peer, second._peer = second, first
        return first, second

    async def send_bytes(self, data: bytes) -> None:
        if self._is_closed:
            raise ConnectionResetError("the connection closed")
        self._peer._deliver(WSMessage(WSMsgType.BINARY, data, None))

    async def receive(self) -> WSMessage:
        if not self._messages:
            self._waiter = self._loop.create_future()
            await self._waiter
        return self._messages.popleft()

    def close(self) -> None:
        """Close both ends. Each still receives the messages that were sent to it."""
        for end in self, self._peer:
            end._is_closed = True
            end._deliver(_CLOSED_MESSAGE)

    def _deliver(self, message: WSMessage) -> None:
        self._messages.append(message)
        if self._waiter and not self._waiter.done():
            self._waiter.set_result(None)
