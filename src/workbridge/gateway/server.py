"""Starts a gateway's HTTP server, and stops it without failing the calls that are open."""

import asyncio
import logging
import re
import socket
import time
import warnings
from collections.abc import AsyncIterator
from contextlib import AsyncExitStack, asynccontextmanager, suppress
from functools import partial
from typing import Any, cast

from aiohttp import BadContentDispositionHeader, BadContentDispositionParam, web

from workbridge import logs
from workbridge.gateway.app import Gateway
from workbridge.gateway.http import ROUTES
from workbridge.gateway.http.listener import Listener
from workbridge.gateway.http.middleware import DRAIN_POLL_SECONDS, RequestMiddleware
from workbridge.gateway.http.routing import Request
from workbridge.gateway.maintenance import run_periodically
from workbridge.gateway.settings import GatewaySettings
from workbridge.gateway.store import open_database
from workbridge.gateway.store.database import StoreError
from workbridge.gateway.store.shared_clock import adopt_store_clock
from workbridge.protocol.link.frames import MAX_MISSED_PINGS
from workbridge.state import SetupError
from workbridge.tasks import BackgroundTasks

# Longer than a proxy keeps an idle connection, so that it is the proxy that closes it.
IDLE_CONNECTION_SECONDS = 3630
# How long a drain waits for the first request on an accepted connection.
FIRST_REQUEST_SECONDS = 5.0


class _MalformedRequestFilter(logging.Filter):
    """Drops aiohttp's log records of malformed requests, whose text may include a token."""

    def filter(self, record: logging.LogRecord) -> bool:
        return not (record.exc_info and hasattr(record.exc_info[1], "code"))


class Server:
    """The HTTP server of `gateway`. Use `run_server` to start and close one."""

    def __init__(self, gateway: Gateway) -> None:
        self.gateway = gateway
        self._listener = Listener()
        self._middleware = RequestMiddleware(gateway, ROUTES)
        logging.getLogger("aiohttp.server").addFilter(_MalformedRequestFilter())
        for warning in BadContentDispositionHeader, BadContentDispositionParam:
            warnings.simplefilter("ignore", warning)  # it would print an upload's name, unescaped
        http_server = web.Server(
            cast(Any, self._middleware.handle_request),
            request_factory=partial(Request, loop=asyncio.get_running_loop()),
            handler_cancellation=True,
            access_log=None,
            auto_decompress=False,  # It would inflate a body before its caller is authenticated.
            keepalive_timeout=IDLE_CONNECTION_SECONDS,
        )
        self._runner = web.ServerRunner(http_server, shutdown_timeout=0.1)

    async def listen(self) -> None:
        settings = self.gateway.settings
        await self._runner.setup()
        assert self._runner.server
        link_timeout_ms = MAX_MISSED_PINGS * settings.ping_interval_ms
        stall_timeout_ms = max(settings.request_budget_ms, link_timeout_ms)
        await self._listener.open(
            self._runner.server, settings.host, settings.port, stall_timeout_ms
        )

    @property
    def url(self) -> str:
        """The API's base URL for clients on this machine."""
        host, port = self._listener.address
        host = {"0.0.0.0": "127.0.0.1", "::": "::1"}.get(host, host)
        return f"http://{f'[{host}]' if ':' in host else host}:{port}/v1"

    async def advertise_url(self) -> None:
        """Store the URL at which other replicas reach this one, to proxy streams to it."""
        gateway, (host, port) = self.gateway, self._listener.address
        url = gateway.settings.advertise_url or self.url
        if not re.fullmatch(r"https?://[^\s/?#@]+(/v1)?/?", url):
            raise SetupError("--advertise-url must have the form http://HOST:PORT.")
        if not gateway.settings.advertise_url and host in ("0.0.0.0", "::"):
            # A container's host name resolves only inside it, to its address on the network.
            with suppress(OSError):
                address = await asyncio.to_thread(socket.gethostbyname, socket.gethostname())
                url = f"http://{address}:{port}"
        gateway.maintenance.advertised_url = url
        with suppress(StoreError):  # The next heartbeat stores it.
            await gateway.store.workers.record_heartbeat(gateway.dispatchers.gateway_id, url)

    async def drain(self) -> None:
        """Stop accepting, end long-polls, and wait up to `drain_timeout_ms` for open calls."""
        self.gateway.operations.drain()
        await self._listener.close_gracefully()
        logs.log_event("gateway_draining", open_calls=self._middleware.open_call_count)
        first_request_deadline, idle_poll_count = time.monotonic() + FIRST_REQUEST_SECONDS, 0
        with suppress(TimeoutError):
            async with asyncio.timeout(self.gateway.settings.drain_timeout_ms / 1000):
                # A single poll may fall between a request's arrival and its handler's start.
                while idle_poll_count < 2:
                    await asyncio.sleep(DRAIN_POLL_SECONDS)
                    is_busy = self._middleware.open_call_count or (
                        time.monotonic() < first_request_deadline
                        and self._listener.has_new_connection()
                    )
                    idle_poll_count = 0 if is_busy else idle_poll_count + 1

    async def close(self) -> None:
        """Close all connections, stop the gateway's tasks, and deregister it from the store."""
        gateway = self.gateway
        self._listener.close()
        await gateway.dispatchers.close()
        await self._runner.cleanup()
        await gateway.operations.close()
        gateway.ended_operations.flush()
        await gateway.audit_log.close()
        with suppress(StoreError):
            await gateway.store.workers.remove_gateway(gateway.dispatchers.gateway_id)


@asynccontextmanager
async def run_server(settings: GatewaySettings) -> AsyncIterator[Server]:
    """Open the database and yield a listening server. Raises `SetupError` if it cannot start."""
    async with AsyncExitStack() as stack:
        database = await open_database(settings.store.database_url, serving=True)
        stack.push_async_callback(database.close)
        try:
            await adopt_store_clock(database)
        except StoreError as error:
            raise SetupError(f"Cannot read the database: {error}") from None
        gateway = Gateway(settings, database)
        server, background_tasks = Server(gateway), BackgroundTasks()
        stack.push_async_callback(server.close)
        stack.push_async_callback(background_tasks.close)
        try:
            await gateway.maintenance.check_replicas()
        except StoreError as error:
            raise SetupError(f"Cannot write to the database: {error}") from None
        await server.listen()
        if database.is_shared:
            await server.advertise_url()
        background_tasks.spawn(gateway.maintenance.run_replica_checks())
        background_tasks.spawn(gateway.maintenance.run_sweeps())
        background_tasks.spawn(run_periodically(gateway.audit_log.flush))
        background_tasks.spawn(run_periodically(database.run_maintenance))
        background_tasks.spawn(run_periodically(gateway.operations.enforce_revocations))
        yield server
