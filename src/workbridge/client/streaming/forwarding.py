"""Forwards a port of the caller's loopback to a sandbox, with one stream for each connection."""

import socket
from collections.abc import AsyncIterator, Awaitable, Callable, Mapping
from contextlib import asynccontextmanager, suppress
from typing import NamedTuple
from urllib.parse import urlsplit
lazy import asyncio

from workbridge.client.errors import NotStarted, WorkbridgeError
from workbridge.client.session import GatewayCall, GatewaySession
from workbridge.protocol.link.ports import PortList

# The blocking client imports this module too, and must not load asyncio or aiohttp.
lazy from workbridge.client.streaming.streams import open_stream
lazy from workbridge.link.tcp_relay import relay_connection, set_reset_on_close
lazy from workbridge.tasks import BackgroundTasks

LOOPBACK_ADDRESS = "127.0.0.1"
_ACCEPT_RETRY_SECONDS = 0.1


class PortForward(NamedTuple):
    port: int
    """The port in the sandbox."""
    local_port: int

    @property
    def url(self) -> str:
        return f"http://{LOOPBACK_ADDRESS}:{self.local_port}"


async def list_ports(session: GatewaySession, query: Mapping[str, object]) -> list[int]:
    return (await session.fetch(GatewayCall(route="ports", query=query), PortList)).ports


@asynccontextmanager
async def forward_port(
    session: GatewaySession,
    build_query: Callable[[], Awaitable[Mapping[str, object]]],
    port: int,
    local_port: int,
    on_error: Callable[[WorkbridgeError], None] | None,
) -> AsyncIterator[PortForward]:
    """Listen on `local_port` during the block. `build_query` selects the sandbox."""
    loop, tasks = asyncio.get_running_loop(), BackgroundTasks()

    async def serve_connection(connection: socket.socket) -> None:
        try:
            with suppress(OSError):  # The local program has reset the connection.
                async with open_stream(session, f"ports/{port}", query) as stream:
                    await relay_connection(stream, connection)
        except WorkbridgeError as error:
            if on_error:
                on_error(error)

    def start_serving(connection: socket.socket) -> None:
        set_reset_on_close(connection)
        tasks.spawn(serve_connection(connection)).add_done_callback(lambda _: connection.close())

    async def accept_forever() -> None:
        while True:
            try:
                connection, _ = await loop.sock_accept(listener)
            except OSError:  # usually, no descriptor is available
                await asyncio.sleep(_ACCEPT_RETRY_SECONDS)
            else:
                start_serving(connection)

    # A page from the sandbox could otherwise read what the dashboard stores for that origin.
    if local_port == urlsplit(session.get_address().url).port:
        raise NotStarted(f"Local port {local_port} is the gateway's port", "BAD_REQUEST")
    query = await build_query()
    await list_ports(session, query)  # It raises if this sandbox can never be reached.
    with socket.create_server((LOOPBACK_ADDRESS, local_port)) as listener:
        listener.setblocking(False)
        tasks.spawn(accept_forever())
        try:
            yield PortForward(port, listener.getsockname()[1])
        finally:
            await tasks.close()
