"""Serves streamable HTTP with uvicorn."""

import asyncio
import socket
from collections.abc import Collection, Generator
from contextlib import contextmanager
from typing import Any, cast

import uvicorn
from mcp.server.mcpserver import MCPServer
from mcp.server.transport_security import TransportSecuritySettings
from uvicorn.protocols.http.auto import AutoHTTPProtocol

from workbridge import AsyncClient
from workbridge.client.mcp.transport.http_middleware import (
    CONNECTION_STATE_KEY,
    MAX_BODY_BYTES,
    McpHttpMiddleware,
)
from workbridge.limits.connections import ConnectionLimiter, LimitedConnection, get_descriptor_limit


class _UvicornServer(uvicorn.Server):
    @contextmanager
    def capture_signals(self) -> Generator[None]:
        """Install no signal handlers: `serve_mcp` has its own."""
        yield


async def serve_http(
    server: MCPServer,
    client: AsyncClient,
    listener: socket.socket,
    allowed_origins: Collection[str],
) -> None:
    app = server.streamable_http_app(
        stateless_http=True,
        max_request_body_size=MAX_BODY_BYTES,
        # The middleware checks `Origin`. A proxy or a container may use any `Host`.
        transport_security=TransportSecuritySettings(enable_dns_rebinding_protection=False),
    )
    # Each request also needs a connection to the gateway.
    limiter = ConnectionLimiter("mcp-server", get_descriptor_limit() // 3)

    def create_protocol(app_state: dict[str, Any], **arguments: Any) -> asyncio.Protocol:
        connection = LimitedConnection(limiter)
        app_state = app_state | {CONNECTION_STATE_KEY: connection}
        return connection.wrap(AutoHTTPProtocol(app_state=app_state, **arguments))  # type: ignore[call-arg]

    config = uvicorn.Config(
        McpHttpMiddleware(app, client, allowed_origins),
        http=cast(type[asyncio.Protocol], create_protocol),
        log_config=None,
        ws="none",
    )
    await _UvicornServer(config).serve([listener])
