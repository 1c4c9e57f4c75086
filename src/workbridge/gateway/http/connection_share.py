"""Gives each principal a share of the gateway's connections for requests that can take long."""

from typing import cast

from workbridge.gateway.http.routing import Request
from workbridge.gateway.http.websockets import is_websocket_request
from workbridge.limits.connections import LimitedConnection
from workbridge.protocol.api.documents import DURABLE_ID_HEADER, IDEMPOTENCY_HEADER
from workbridge.protocol.errors import Failure, build_unknown_outcome_error


def get_connection(request: Request) -> LimitedConnection | None:
    """Return None if the client has disconnected."""
    transport = request.transport
    return cast(LimitedConnection, transport.get_protocol()) if transport else None


def has_idempotency_key(request: Request) -> bool:
    return IDEMPOTENCY_HEADER in request.headers or DURABLE_ID_HEADER in request.headers


def claim_connection(request: Request, principal: str) -> None:
    """Claim the connection of `request`. Beyond `principal`'s share, raise unless it is short."""
    if not (connection := get_connection(request)) or connection.try_claim(principal):
        return
    if not _is_short_request(request):
        cause = connection.limiter.report_exceeded_share(principal)
        if has_idempotency_key(request):  # An earlier request with that key may have been accepted.
            raise build_unknown_outcome_error(cause)
        raise Failure("WORKER_QUEUE_FULL", f"{cause}. Nothing ran; try again soon.")


def _is_short_request(request: Request) -> bool:
    """Whether `request` lists, reads a status, cancels or deletes."""
    if request.method == "GET":
        return "waitMs" not in request.query and not is_websocket_request(request)
    return request.method == "DELETE" or request.path.endswith("/cancel")
