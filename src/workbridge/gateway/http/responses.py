"""Builds JSON and error responses, and streams a slow one so that no proxy times it out."""

from collections.abc import Awaitable, Callable, Mapping

import msgspec
from aiohttp import web

from workbridge.gateway.http.routing import Request
from workbridge.protocol.errors import ERRORS, RETRY_AFTER_SECONDS, ErrorBody

JSON_MEDIA_TYPE = "application/json"
# How long a handler waits for a result before it calls `stream_with_keep_alive`.
MAX_FIRST_BYTE_SECONDS = 45.0
KEEP_ALIVE_SECONDS = 15.0

type Headers = Mapping[str, str] | None


def build_json_response(value: object, status: int = 200, headers: Headers = None) -> web.Response:
    """`value` is encoded as JSON, unless it is `bytes`, which are already JSON."""
    body = value if isinstance(value, bytes) else msgspec.json.encode(value)
    return web.Response(body=body, status=status, headers=headers, content_type=JSON_MEDIA_TYPE)


def build_error_response(error: ErrorBody, headers: Headers = None) -> web.Response:
    response = build_json_response(error, ERRORS[error.code].status, headers)
    if error.retryable:
        response.headers["Retry-After"] = str(RETRY_AFTER_SECONDS)
    if error.code == "UNAUTHENTICATED":
        response.headers["WWW-Authenticate"] = "Bearer"
    return response


def abort_connection(request: Request) -> None:
    """Close at once, so that the client cannot mistake a partial response for a complete one."""
    if request.transport:
        request.transport.abort()


async def stream_with_keep_alive(
    request: Request,
    headers: Mapping[str, str],
    wait_for_body: Callable[[float], Awaitable[bytes | None]],
) -> web.StreamResponse:
    """Send status 200 at once, then spaces, which JSON parsers skip, and finally the body.

    `wait_for_body` takes a timeout in seconds and returns None when that expires. If it raises,
    the middleware aborts the connection.
    """
    interval = min(KEEP_ALIVE_SECONDS, request.gateway.settings.request_budget_seconds)
    response = web.StreamResponse(
        headers={**headers, "Content-Type": JSON_MEDIA_TYPE, "X-Accel-Buffering": "no"}
    )
    await response.prepare(request)
    await response.write(b" ")
    while (body := await wait_for_body(interval)) is None:
        await response.write(b" ")
    await response.write_eof(body)
    return response
