"""Runs around every handler: routes, counts open calls for a drain, and maps exceptions.

It is the handler of aiohttp's low-level server, which makes fewer calls than a `web.Application`.
"""

import asyncio
import logging
from collections.abc import Sequence
from contextlib import suppress

from aiohttp import HttpVersion11, web

from workbridge import logs
from workbridge.gateway.app import Gateway
from workbridge.gateway.http.connection_share import get_connection, has_idempotency_key
from workbridge.gateway.http.rejection_log import RequestRejectionLog
from workbridge.gateway.http.responses import abort_connection, build_error_response
from workbridge.gateway.http.routing import Handler, Request, Router, RouteSpec, ServerContext
from workbridge.gateway.http.websockets import is_websocket_request
from workbridge.gateway.operations.admission import build_store_failure
from workbridge.gateway.store.database import StoreError
from workbridge.limits.byte_budget import ByteBudget
from workbridge.protocol.errors import Failure, build_unknown_outcome_error

DRAIN_POLL_SECONDS = 0.02


class RequestMiddleware:
    def __init__(self, gateway: Gateway, routes: Sequence[RouteSpec]) -> None:
        self.open_call_count = 0
        """The requests in progress, except links and streams, for which a drain does not wait."""
        self._gateway = gateway
        self._router = Router(routes)
        self._context = ServerContext(
            routes, ByteBudget("gateway"), RequestRejectionLog(gateway.audit_log)
        )
        self._rejection_log = RequestRejectionLog(gateway.audit_log)

    async def handle_request(self, request: Request) -> web.StreamResponse:
        request.gateway, request.context = self._gateway, self._context
        handler = self._router.handlers.get((request.method, request.rel_url.raw_path))
        handler = handler or await self._router.match_pattern(request)
        if connection := get_connection(request):
            connection.record_request()
        is_call = not is_websocket_request(request)
        self.open_call_count += is_call
        try:
            try:
                if request.headers.get("Expect") and request.version == HttpVersion11:
                    await _send_continue(request)
                if "X-API-Key" in request.headers and request.path.startswith("/v1/"):
                    raise _build_api_key_failure(request)
                response = await handler(request)
            except Exception as error:
                if isinstance(error, Failure) and error.code == "UNAUTHENTICATED":
                    self._rejection_log.log_rejection(error.safe_message, request.remote)
                response = _handle_exception(request, handler, error)
            if is_call and self._gateway.operations.draining:
                await _send_and_close(request, response)
            return response
        finally:
            self.open_call_count -= is_call
            if connection:
                connection.release()


async def _send_continue(request: Request) -> None:
    if request.headers["Expect"].lower() != "100-continue":
        raise Failure("BAD_REQUEST", "The Expect header must be `100-continue`.")
    await request.writer.write(b"HTTP/1.1 100 Continue\r\n\r\n")
    request.writer.output_size = 0  # the final response has not started


async def _send_and_close(request: Request, response: web.StreamResponse) -> None:
    """Write all of `response` to the socket, so that a draining process does not exit before."""
    response.force_close()
    with suppress(ConnectionError):
        await response.prepare(request)
        await response.write_eof()
    while request.transport and request.transport.get_write_buffer_size():
        await asyncio.sleep(DRAIN_POLL_SECONDS)


def _build_api_key_failure(request: Request) -> Failure:
    return Failure(
        "BAD_REQUEST" if "Authorization" in request.headers else "UNAUTHENTICATED",
        "X-API-Key is not accepted; send only `Authorization: Bearer <token>`. "
        "LibreChat does so once CODEAPI_AUTH_PROVIDER is librechat-jwt.",
    )


def _handle_exception(request: Request, handler: Handler, error: Exception) -> web.Response:
    """Return the response for `error`. If another response has started, abort the connection."""
    response = build_error_response(_convert_to_failure(request, handler, error).to_body())
    if isinstance(error, web.HTTPMethodNotAllowed):
        response.headers["Allow"] = error.headers["Allow"]
    if request.writer.output_size:
        abort_connection(request)
    return response


def _convert_to_failure(request: Request, handler: Handler, error: Exception) -> Failure:
    match error:
        case Failure():
            return error
        case StoreError():
            logs.log_event("store_failed", logging.WARNING, cause=error)
            # An earlier request with the same idempotency key may have been accepted.
            return build_store_failure(error, has_idempotency_key(request) or error.maybe_applied)
        case web.HTTPNotFound():
            return Failure("UNKNOWN_RESOURCE", "No such route. The API's base URL ends in /v1.")
        case web.HTTPMethodNotAllowed():
            allowed_methods = ", ".join(sorted(error.allowed_methods))
            return Failure("METHOD_NOT_ALLOWED", f"This route takes {allowed_methods}.")
        case web.HTTPClientError():
            return Failure("BAD_REQUEST", error.text or error.reason)
    if not isinstance(error, ConnectionError):
        logs.logger.error("unexpected error in %s", handler.__name__, exc_info=error)
    return build_unknown_outcome_error("The gateway hit an unexpected error")
