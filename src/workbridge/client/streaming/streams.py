"""The client's endpoint of a stream, on a WebSocket that is reopened whenever it closes."""

import asyncio
import secrets
import time
from collections.abc import AsyncIterator, Mapping
from contextlib import asynccontextmanager
from copy import copy

import aiohttp

from workbridge.client.errors import WorkbridgeError, build_error
from workbridge.client.session import (
    INITIAL_BACKOFF_SECONDS,
    MAX_BACKOFF_SECONDS,
    GatewayCall,
    GatewaySession,
)
from workbridge.client.transport import HttpRequest, HttpResponse, NoResponseError
from workbridge.client.transport.asynchronous import AiohttpTransport
from workbridge.client.transport.proxy import find_proxy
from workbridge.link.stream import Stream, build_stream_error
from workbridge.link.stream_socket import MessageQueue, receive_messages
from workbridge.protocol.errors import Failure
from workbridge.protocol.link.streams import HEARTBEAT_SECONDS, MAX_STREAM_MESSAGE_BYTES
from workbridge.tasks import wait_for_first

CLOSE_TIMEOUT_SECONDS = 2.0


class _WebSocketTransport(AiohttpTransport):
    """Sends a request as a WebSocket handshake, so that `GatewaySession.send` can retry it."""

    socket: aiohttp.ClientWebSocketResponse

    async def send(self, request: HttpRequest) -> HttpResponse:
        if self._session is None:
            self._session = aiohttp.ClientSession(middlewares=[_raise_rejection])
        proxy = find_proxy(request.url)
        try:
            async with asyncio.timeout(request.read_timeout):
                self.socket = await self._session.ws_connect(
                    request.url,
                    headers=request.headers,
                    max_msg_size=MAX_STREAM_MESSAGE_BYTES,
                    heartbeat=HEARTBEAT_SECONDS,
                    timeout=aiohttp.ClientWSTimeout(ws_close=CLOSE_TIMEOUT_SECONDS),
                    proxy=proxy.origin if proxy else None,
                    proxy_headers=proxy.headers if proxy else None,
                )
        except _HandshakeRejectedError as rejection:
            return rejection.response
        except aiohttp.ClientResponseError as error:  # Its text may contain a proxy's password.
            cause = OSError(f"the WebSocket handshake failed with HTTP {error.status}")
            raise NoResponseError(cause, may_have_been_sent=False) from None
        except (aiohttp.ClientError, OSError) as error:
            raise NoResponseError(error, may_have_been_sent=False) from error
        return HttpResponse(204, {}, b"")


class _HandshakeRejectedError(aiohttp.ClientError):
    def __init__(self, response: HttpResponse) -> None:
        self.response = response


async def _raise_rejection(
    request: aiohttp.ClientRequest, handler: aiohttp.ClientHandlerType
) -> aiohttp.ClientResponse:
    """Keep the body of an error response, which `ws_connect` would discard."""
    response = await handler(request)
    if response.status >= 300:
        raise _HandshakeRejectedError(HttpResponse(response.status, {}, await response.read()))
    return response


class _StreamConnector:
    def __init__(self, session: GatewaySession, route: str, query: Mapping[str, object]) -> None:
        self.stream = Stream()
        self.connection_error: WorkbridgeError | None = None
        self._transport = _WebSocketTransport()
        self._session = copy(session)
        self._session.transport = self._transport
        self._route = route
        self._query = {**query, "stream": secrets.token_urlsafe(16)}
        self._queue: MessageQueue | None = None
        self._is_closing = False
        self._last_message_at = time.monotonic()

    async def run(self) -> None:
        """Keep the stream connected until it fails or `close` is called."""
        stream, backoff_seconds = self.stream, INITIAL_BACKOFF_SECONDS
        try:
            while True:
                query = {**self._query, "resume": "true" if stream.is_open else None}
                await self._session.send(GatewayCall(route=self._route, query=query))
                connected_at = time.monotonic()
                await self._exchange_messages(self._transport.socket)
                if self._is_closing or stream.failure or stream.is_complete:
                    return
                now = time.monotonic()
                if self._last_message_at > connected_at or now - connected_at > HEARTBEAT_SECONDS:
                    self._last_message_at, backoff_seconds = now, INITIAL_BACKOFF_SECONDS
                if now - self._last_message_at >= self._session.reconnect_timeout:
                    return
                await asyncio.sleep(backoff_seconds)
                backoff_seconds = min(2 * backoff_seconds, MAX_BACKOFF_SECONDS)
        except WorkbridgeError as error:
            self.connection_error = error
            stream.abort(build_stream_error(str(error).removesuffix(".")))
        finally:
            stream.abort(build_stream_error("its connection to the gateway closed"))
            await self._transport.close()

    def close(self) -> bool:
        """Make `run` return after the queued messages. False if there is no connection."""
        self._is_closing = True
        self.stream.abort(build_stream_error("its client closed it"))
        if self._queue:
            self._queue.close()
        return self._queue is not None

    async def _exchange_messages(self, socket: aiohttp.ClientWebSocketResponse) -> None:
        async def receive() -> None:
            async for message in receive_messages(socket):
                self._last_message_at = time.monotonic()
                self.stream.handle_message(message)

        self._queue = MessageQueue()
        self.stream.attach(self._queue.put)
        try:
            await wait_for_first(receive(), self._queue.send_to(socket))
            await socket.close()
        finally:
            self._queue = None
            self.stream.detach()


@asynccontextmanager
async def open_stream(
    session: GatewaySession, route: str, query: Mapping[str, object] = frozendict()
) -> AsyncIterator[Stream]:
    """Yield an open stream to the WebSocket `route`. It needs a running event loop.

    The stream's `Failure` leaves the block as a `WorkbridgeError`. Leaving the block before the
    stream is complete fails it at the worker.
    """
    connector = _StreamConnector(session, route, query)
    task = asyncio.create_task(connector.run())
    try:
        await connector.stream.wait_until_open()
        yield connector.stream
    except Failure as failure:
        if connector.connection_error and not connector.stream.is_open:
            raise connector.connection_error from None
        raise build_error(failure.to_body(), None) from None
    finally:
        try:
            if connector.close():
                await asyncio.wait([task], timeout=CLOSE_TIMEOUT_SECONDS)
        finally:
            task.cancel()
            await asyncio.wait([task])
