"""Proxies a request to the replica that has its worker's link.

The caller's own credential is passed on and checked again, so replicas share no secret.
"""

import io

import aiohttp
from aiohttp import web
from yarl import URL

from workbridge.gateway.http.routing import Request
from workbridge.gateway.http.websockets import accept_websocket, is_websocket_request
from workbridge.link.stream import build_stream_error
from workbridge.link.stream_socket import receive_messages, send_messages
from workbridge.protocol.link.streams import HEARTBEAT_SECONDS, MAX_STREAM_MESSAGE_BYTES
from workbridge.tasks import wait_for_first

# Marks a proxied request, which is never proxied again.
PROXIED_HEADER = "X-Workbridge-Proxied"
CONNECT_TIMEOUT_SECONDS = 3.0
# Longer than any wait of a route that uses a stream.
READ_TIMEOUT_SECONDS = 120.0

_CONNECTION_HEADERS = frozenset(
    (
        "connection",
        "content-encoding",
        "expect",
        "host",
        "keep-alive",
        "transfer-encoding",
        "upgrade",
    )
)


async def proxy_request(
    request: Request, replica_url: str, body: bytes | None = None
) -> web.StreamResponse:
    """Return the response of the replica at `replica_url`. `body` replaces the request's own."""
    url = URL(replica_url.removesuffix("/").removesuffix("/v1") + request.raw_path, encoded=True)
    headers = {
        name: value
        for name, value in request.headers.items()
        if name.lower() not in _CONNECTION_HEADERS
        and not name.lower().startswith(("sec-websocket-", "content-length"))
    }
    headers[PROXIED_HEADER] = "1"
    timeout = aiohttp.ClientTimeout(connect=CONNECT_TIMEOUT_SECONDS, sock_read=READ_TIMEOUT_SECONDS)
    try:
        async with aiohttp.ClientSession(headers=headers, timeout=timeout) as session:
            if is_websocket_request(request):
                return await _proxy_websocket(request, session, url)
            return await _proxy_http(request, session, url, body)
    except (aiohttp.ClientError, OSError) as error:
        raise build_stream_error(
            f"the replica that has the worker's link failed ({type(error).__name__}); "
            "if this persists, check its --advertise-url"
        ) from None


async def _proxy_websocket(
    request: Request, session: aiohttp.ClientSession, url: URL
) -> web.StreamResponse:
    async with (
        session.ws_connect(
            url, max_msg_size=MAX_STREAM_MESSAGE_BYTES, heartbeat=HEARTBEAT_SECONDS
        ) as upstream,
        accept_websocket(request) as socket,
    ):
        await wait_for_first(
            send_messages(upstream, receive_messages(socket)),
            send_messages(socket, receive_messages(upstream)),
        )
    return socket


async def _proxy_http(
    request: Request, session: aiohttp.ClientSession, url: URL, body: bytes | None
) -> web.StreamResponse:
    data = (
        io.BytesIO(body) if body is not None else request.content if request.body_exists else None
    )
    async with session.request(request.method, url, data=data, allow_redirects=False) as upstream:
        response = web.StreamResponse(status=upstream.status)
        for name, value in upstream.headers.items():
            if name.lower() not in _CONNECTION_HEADERS:
                response.headers.add(name, value)
        await response.prepare(request)
        async for chunk in upstream.content.iter_any():
            await response.write(chunk)
    return response
