"""Authentication and request cancellation for the streamable HTTP transport.

Clients of MCP revisions before 2026-07-28 cancel a call by posting `notifications/cancelled`. The
MCP library ignores that in stateless mode, where every POST is a separate connection, so this
middleware matches the notification to the request in progress.

Clients that share a token use the same request ids. The response to `initialize` therefore has a
random `Mcp-Session-Id`, which a client repeats in its requests. No state is stored for it.
"""

import re
import secrets
from collections import deque
from collections.abc import Collection, Iterator
from contextlib import contextmanager
from typing import NamedTuple

import anyio
import msgspec
from starlette.datastructures import Headers
from starlette.responses import JSONResponse, Response
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from workbridge import AsyncClient, WorkbridgeError
from workbridge.client.mcp.access import CLIENT_SCOPE_KEY
from workbridge.limits.byte_budget import ByteBudget, get_body_timeout
from workbridge.limits.connections import LimitedConnection
from workbridge.protocol.fields import KIB, MIB

# A file of 1 MiB may take 6 MiB as JSON.
MAX_BODY_BYTES = 8 * MIB
# A body up to this size is read before authentication, which needs the gateway: a cancellation must
# also work while the gateway is unreachable.
MAX_UNAUTHENTICATED_BODY_BYTES = 64 * KIB
# The key of the request's `LimitedConnection` in `scope["state"]`.
CONNECTION_STATE_KEY = "workbridge.connection"
SESSION_ID_HEADER = "mcp-session-id"
_LOOPBACK_ORIGIN = re.compile(r"https?://(localhost|127\.0\.0\.1|\[::1\])(:\d+)?")


class _CancelParams(msgspec.Struct, rename="camel"):
    request_id: int | str | None = None


class _JsonRpcEnvelope(msgspec.Struct):
    method: str | None = None
    id: int | str | None = None
    params: _CancelParams | None = None


class _RequestKey(NamedTuple):
    token: str
    session_id: str | None
    request_id: str


class McpHttpMiddleware:
    """Passes a request to `app` if the gateway accepts its token, with a client for that token."""

    def __init__(
        self, app: ASGIApp, client: AsyncClient, allowed_origins: Collection[str] = ()
    ) -> None:
        """A request's `Origin` must be absent, a loopback address or in `allowed_origins`."""
        self._allowed_origins = {origin.lower().rstrip("/") for origin in allowed_origins}
        self._app = app
        self._client = client
        self._body_budget = ByteBudget("mcp-server")
        self._active_requests: dict[anyio.CancelScope, _RequestKey] = {}

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] != "http":
            return await self._app(scope, receive, send)
        connection: LimitedConnection = scope["state"][CONNECTION_STATE_KEY]
        connection.record_request()
        try:
            await self._handle_request(scope, receive, send)
        finally:
            connection.release()

    async def _handle_request(self, scope: Scope, receive: Receive, send: Send) -> None:
        headers = Headers(scope=scope)
        if not all(map(self._is_origin_allowed, headers.getlist("origin"))):
            message = "That Origin is not allowed; list it with `workbridge mcp --allow-origin`"
            return await JSONResponse({"error": message}, 403)(scope, receive, send)
        scheme, _, credentials = headers.get("authorization", "").partition(" ")
        token = credentials if scheme.lower() == "bearer" else ""
        is_chunked = "transfer-encoding" in headers
        size = MAX_BODY_BYTES if is_chunked else int(headers.get("content-length", 0))
        if size <= MAX_UNAUTHENTICATED_BODY_BYTES:
            envelope, receive = await _peek_envelope(receive)
        elif rejection := await self._authenticate(scope, token):
            return await rejection(scope, receive, send)
        else:
            async with self._body_budget.reserve(token, size := min(size, MAX_BODY_BYTES)):
                with anyio.move_on_after(get_body_timeout(size)) as timeout:
                    envelope, receive = await _peek_envelope(receive)
            if timeout.cancelled_caught:
                rejection = JSONResponse({"error": "The body arrived too slowly"}, 408)
                return await rejection(scope, receive, send)

        session_id = headers.get(SESSION_ID_HEADER)
        if envelope.method == "notifications/cancelled" and envelope.params:
            key = _RequestKey(token, session_id, str(envelope.params.request_id))
            if self._cancel_request(key):
                return await Response(status_code=202)(scope, receive, send)

        writer = _ResponseWriter(send, should_add_session_id=envelope.method == "initialize")
        with self._track_request(_RequestKey(token, session_id, str(envelope.id))):
            app = await self._authenticate(scope, token) or self._app
            return await app(scope, receive, writer.send_message)
        return await writer.finish_cancelled_response()

    def _is_origin_allowed(self, origin: str) -> bool:
        return origin.lower() in self._allowed_origins or bool(_LOOPBACK_ORIGIN.fullmatch(origin))

    async def _authenticate(self, scope: Scope, token: str) -> Response | None:
        """Store a client for `token` in `scope`, or return the error response."""
        if CLIENT_SCOPE_KEY in scope:
            return None
        try:
            client = self._client.with_token(token)
            await client.workspaces()
        except WorkbridgeError as error:
            return _build_rejection(error)
        connection: LimitedConnection = scope["state"][CONNECTION_STATE_KEY]
        if not connection.try_claim(token):
            return JSONResponse({"error": connection.limiter.report_exceeded_share(token)}, 429)
        scope[CLIENT_SCOPE_KEY] = client
        return None

    @contextmanager
    def _track_request(self, key: _RequestKey) -> Iterator[None]:
        """Run the block until it ends, or until `_cancel_request` is called with `key`."""
        with anyio.CancelScope() as cancel_scope:
            self._active_requests[cancel_scope] = key
            try:
                yield
            finally:
                del self._active_requests[cancel_scope]

    def _cancel_request(self, key: _RequestKey) -> bool:
        """Cancel the request with `key`, and return whether one was in progress."""
        cancel_scopes = [scope for scope, other in self._active_requests.items() if other == key]
        for cancel_scope in cancel_scopes:
            cancel_scope.cancel()
        return bool(cancel_scopes)


class _ResponseWriter:
    """Wraps an ASGI `send`, so that a response that was interrupted can still be completed."""

    def __init__(self, send: Send, *, should_add_session_id: bool) -> None:
        self._send = send
        self._should_add_session_id = should_add_session_id
        self._has_started = self._has_finished = False

    async def send_message(self, message: Message) -> None:
        is_start = message["type"] == "http.response.start"
        if is_start and self._should_add_session_id:
            header = (SESSION_ID_HEADER.encode(), secrets.token_hex(16).encode())
            message["headers"] = [*message["headers"], header]
        await self._send(message)
        self._has_started = True
        self._has_finished = not (is_start or message.get("more_body"))

    async def finish_cancelled_response(self) -> None:
        """End the event stream without a result, as MCP specifies for a cancelled request."""
        if not self._has_started:
            headers = [(b"content-type", b"text/event-stream")]
            await self._send({"type": "http.response.start", "status": 200, "headers": headers})
        if not self._has_finished:
            await self._send({"type": "http.response.body"})


async def _peek_envelope(receive: Receive) -> tuple[_JsonRpcEnvelope, Receive]:
    """Decode the request body. Also return a `receive` that yields the same body again."""
    messages: deque[Message] = deque()
    body = bytearray()
    while len(body) <= MAX_BODY_BYTES:
        messages.append(message := await receive())
        body += message.get("body", b"")
        if not message.get("more_body"):
            break

    async def replay_message() -> Message:
        return messages.popleft() if messages else await receive()

    try:
        return msgspec.json.decode(body, type=_JsonRpcEnvelope), replay_message
    except ValueError, RecursionError:  # the MCP library rejects the body
        return _JsonRpcEnvelope(), replay_message


def _build_rejection(error: WorkbridgeError) -> Response:
    if error.retryable:
        return JSONResponse({"error": "The Workbridge gateway is unavailable"}, 503)
    return JSONResponse(
        {"error": "Send a valid Workbridge token as `Authorization: Bearer TOKEN`"},
        401,
        headers={"WWW-Authenticate": "Bearer"},
    )
