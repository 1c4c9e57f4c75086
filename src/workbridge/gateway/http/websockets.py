"""Accepts and closes the WebSocket of a stream."""

from collections.abc import AsyncIterator
from contextlib import asynccontextmanager

from aiohttp import web

from workbridge.gateway.http.routing import Request
from workbridge.protocol.errors import Failure
from workbridge.protocol.link.streams import HEARTBEAT_SECONDS, MAX_STREAM_MESSAGE_BYTES

CLOSE_TIMEOUT_SECONDS = 2.0


def is_websocket_request(request: Request) -> bool:
    return request.headers.get("Upgrade", "").lower() == "websocket"


def check_websocket_request(request: Request) -> None:
    if not is_websocket_request(request):
        raise Failure("BAD_REQUEST", "This route is a WebSocket: send `Upgrade: websocket`.")


@asynccontextmanager
async def accept_websocket(request: Request) -> AsyncIterator[web.WebSocketResponse]:
    socket = web.WebSocketResponse(
        compress=False,
        max_msg_size=MAX_STREAM_MESSAGE_BYTES,
        heartbeat=HEARTBEAT_SECONDS,
        timeout=CLOSE_TIMEOUT_SECONDS,
    )
    await socket.prepare(request)
    yield socket
    await socket.close(drain=False)
