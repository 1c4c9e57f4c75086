"""Authenticates git to the relay on the host network, where every user can connect to its port."""

import secrets

import h11

from workbridge.worker.network.http_peer import HttpPeer, RequestHandler, get_header
from workbridge.worker.network.rejections import RequestRejectedError


def require_secret(handler: RequestHandler) -> tuple[RequestHandler, str]:
    """Return a wrapper of `handler`, and the header line without which it rejects a request."""
    secret = secrets.token_urlsafe()

    async def handle_request(client: HttpPeer, request: h11.Request) -> None:
        received_secret = get_header(request, b"workbridge-pass")
        if secrets.compare_digest(received_secret.encode(), secret.encode()):
            await handler(client, request)
        else:
            await client.send_error(RequestRejectedError("This port is for Workbridge's commands"))

    return handle_request, f"Workbridge-Pass: {secret}"
