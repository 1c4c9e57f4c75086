"""HTTP/1.1 on one connection, and forwarding between two connections.

A connection carries one request, so no unchecked request can follow a checked one. h11 serializes
every message again, so the server cannot parse its boundaries differently (request smuggling).
"""

import asyncio
import socket
from collections.abc import AsyncIterator, Awaitable, Callable, Iterable
from contextlib import suppress
from typing import Self

import h11

from workbridge.tasks import wait_for_first
from workbridge.worker.network.rejections import RequestRejectedError
from workbridge.worker.sandbox.sockets.listeners import reclaimable_timeout

type Headers = list[tuple[bytes, bytes]]
type RequestHandler = Callable[[HttpPeer, h11.Request], Awaitable[None]]

CHUNK_BYTES = 256 * 1024
_HEADER_TIMEOUT_S = 60
_LINGER_TIMEOUT_S = 5
_HALF_CLOSED_TIMEOUT_S = 300

_HOP_BY_HOP_HEADERS = frozenset(
    b"connection proxy-connection keep-alive te trailer upgrade expect host "
    b"proxy-authorization proxy-authenticate".split()
)


def get_header(message: h11.Request | h11.Response, name: bytes) -> str:
    """Return the first value of the lowercase `name`, or an empty string."""
    return next((value for key, value in message.headers if key == name), b"").decode("latin-1")


def get_end_to_end_headers(
    message: h11.Request | h11.Response, excluded_names: Iterable[bytes] = ()
) -> Headers:
    """Return the headers of `message` that a proxy forwards, and `Connection: close`."""
    excluded_names = _HOP_BY_HOP_HEADERS.union(excluded_names)
    if get_header(message, b"transfer-encoding"):
        excluded_names |= {b"content-length"}
    headers = [
        item for item in message.headers.raw_items() if item[0].lower() not in excluded_names
    ]
    return [*headers, (b"Connection", b"close")]


class HttpPeer:
    """The remote end of a connection. `role` is the worker's: `h11.SERVER` towards a command.

    As a context manager it closes the connection, or aborts it after an exception.
    """

    def __init__(
        self,
        reader: asyncio.StreamReader,
        writer: asyncio.StreamWriter,
        role: type[h11.CLIENT] | type[h11.SERVER],
    ) -> None:
        self.reader = reader
        self.writer = writer
        self.protocol = h11.Connection(role, max_incomplete_event_size=CHUNK_BYTES)

    @classmethod
    async def from_accepted_socket(cls, connection: socket.socket) -> Self:
        # Detached, because the caller closes `connection` and only the transport may close it.
        owned_socket = socket.socket(fileno=connection.detach())
        reader, writer = await asyncio.open_connection(sock=owned_socket, limit=CHUNK_BYTES)
        return cls(reader, writer, h11.SERVER)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, exception_type: type[BaseException] | None, *_: object) -> None:
        if exception_type is None:
            self.writer.close()
        else:
            self.writer.transport.abort()

    async def send(self, *events: h11.Event) -> None:
        if self.writer.is_closing():
            raise ConnectionResetError("the connection is closed")
        for event in events:
            self.writer.write(self.protocol.send(event) or b"")
        await self.writer.drain()

    async def receive_event(self) -> object:
        while (event := self.protocol.next_event()) is h11.NEED_DATA:
            self.protocol.receive_data(await self.reader.read(CHUNK_BYTES))
        return event

    async def receive_response(self) -> h11.Response:
        """Return the status and headers of the final response, skipping 1xx responses."""
        while isinstance(event := await self.receive_event(), h11.InformationalResponse):
            pass
        if not isinstance(event, h11.Response):
            raise ConnectionResetError("the connection was closed without a response")
        return event

    async def iter_body(self) -> AsyncIterator[bytes]:
        if self.protocol.they_are_waiting_for_100_continue:
            await self.send(h11.InformationalResponse(status_code=100, headers=[]))
        while isinstance(event := await self.receive_event(), h11.Data):
            yield event.data

    async def read_body(self, max_bytes: int) -> bytes:
        content = bytearray()
        async for chunk in self.iter_body():
            content += chunk
            if len(content) > max_bytes:
                raise RequestRejectedError(f"The body exceeds the limit of {max_bytes} bytes", 413)
        return bytes(content)

    async def send_body(self, body: bytes | AsyncIterator[bytes]) -> None:
        if isinstance(body, bytes):
            await self.send(h11.Data(body))
        else:
            async for chunk in body:
                await self.send(h11.Data(chunk))
        await self.send(h11.EndOfMessage())

    async def send_response(
        self, status: int, content_type: str, content: bytes, reason: str = ""
    ) -> None:
        headers = [
            ("Content-Type", content_type),
            ("Content-Length", str(len(content))),
            ("Connection", "close"),
        ]
        await self.send(h11.Response(status_code=status, reason=reason, headers=headers))
        await self.send_body(content)

    async def send_error(self, error: RequestRejectedError) -> None:
        # The message is also the reason phrase, because pip shows only the status line.
        await self.send_response(error.status, "text/plain", f"{error}\n".encode(), str(error))

    async def discard_unread_input(self) -> None:
        """Call before closing: unread input causes a TCP reset, which can lose the response."""
        if self.protocol.their_state is h11.SEND_BODY and not self.writer.is_closing():
            self.writer.write_eof()
            with suppress(TimeoutError):
                async with asyncio.timeout(_LINGER_TIMEOUT_S):
                    await self.wait_for_eof()

    async def wait_for_eof(self) -> None:
        while await self.reader.read(CHUNK_BYTES):
            pass


async def serve_request(connection: socket.socket, handler: RequestHandler) -> None:
    """Read one request from a command's `connection`, pass it to `handler`, and close."""
    with (
        suppress(OSError, h11.ProtocolError),
        await HttpPeer.from_accepted_socket(connection) as client,
    ):
        try:
            async with reclaimable_timeout(_HEADER_TIMEOUT_S):
                request = await client.receive_event()
        except h11.RemoteProtocolError:
            await client.send_error(RequestRejectedError("This port accepts only HTTP", 400))
            return
        if isinstance(request, h11.Request):
            await handler(client, request)
            await client.discard_unread_input()


async def forward_request(
    client: HttpPeer,
    server: HttpPeer,
    request: h11.Request,
    body: bytes | AsyncIterator[bytes] | None = None,
    get_response_headers: Callable[[h11.Response], Headers] = get_end_to_end_headers,
) -> None:
    """Send `request` to `server`, and stream the response to `client`.

    `body` defaults to the client's own. Returns early if the client disconnects.
    """

    async def send_request_body() -> None:
        # A server may respond, and close the connection, before it has read the body.
        with suppress(OSError):
            await server.send_body(client.iter_body() if body is None else body)
        await client.wait_for_eof()

    async def forward_response() -> None:
        try:
            response = await server.receive_response()
        except OSError, h11.ProtocolError:
            host = get_header(request, b"host")
            raise RequestRejectedError(f"{host} sent no valid response", 502) from None
        await client.send(
            h11.Response(
                status_code=response.status_code,
                reason=response.reason,
                headers=get_response_headers(response),
            )
        )
        await client.send_body(server.iter_body())

    await server.send(request)
    await wait_for_first(forward_response(), send_request_body())


async def splice_connections(client: HttpPeer, server: HttpPeer) -> None:
    """Copy bytes in both directions, propagating a half-close, until both directions end.

    A client that has exited looks the same as one that has half-closed. So after its end of file,
    both connections are aborted if `server` sends nothing for `_HALF_CLOSED_TIMEOUT_S`.
    """
    has_progress = asyncio.Event()

    async def copy_stream(source: HttpPeer, sink: HttpPeer) -> None:
        chunk = source.protocol.trailing_data[0] or await source.reader.read(CHUNK_BYTES)
        while chunk and not sink.writer.is_closing():
            sink.writer.write(chunk)
            await sink.writer.drain()
            has_progress.set()
            chunk = await source.reader.read(CHUNK_BYTES)
        if sink.writer.is_closing() or not sink.writer.can_write_eof():
            sink.writer.close()
        else:
            sink.writer.write_eof()

    async def copy_to_server() -> None:
        try:
            await copy_stream(client, server)
        except OSError:
            server.writer.close()

    async def abort_when_idle() -> None:
        await upload_task
        with suppress(TimeoutError):
            while True:
                has_progress.clear()
                async with reclaimable_timeout(_HALF_CLOSED_TIMEOUT_S):
                    await has_progress.wait()
        client.writer.transport.abort()
        server.writer.transport.abort()

    upload_task = asyncio.create_task(copy_to_server())
    timeout_task = asyncio.create_task(abort_when_idle())
    try:
        await copy_stream(server, client)
        await upload_task
    finally:
        upload_task.cancel()
        timeout_task.cancel()
