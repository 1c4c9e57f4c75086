"""Sets up the MCP server's process: its imports, its event loop and its shutdown."""

import asyncio
import gc
import os
import signal
import socket
import sys
from collections.abc import Collection, Coroutine
from typing import Any

import anyio
import pydantic

from workbridge import AsyncClient
from workbridge.event_loop import run_event_loop
from workbridge.limits.log_buffer import flush_output

# The `mcp` library must be imported after `_defer_library_setup`.
lazy from workbridge.client.mcp.access import WorkspaceAccess
lazy from workbridge.client.mcp.cancellation import ActiveToolCalls
lazy from workbridge.client.mcp.server import build_server
lazy from workbridge.client.mcp.transport.http import serve_http

RECONNECT_TIMEOUT_SECONDS = 30
# MCP clients send SIGKILL 2 s after SIGTERM.
SHUTDOWN_TIMEOUT_SECONDS = 1.5


class _McpGatewayClient(AsyncClient):
    # A cancelled tool call does not wait for this, so it can outlast a gateway restart.
    _cancel_timeout = 600.0


def serve_mcp(
    url: str | None,
    workspace_ids: Collection[str],
    listener: socket.socket | None,
    allowed_origins: Collection[str] = (),
) -> None:
    """Serve streamable HTTP on `listener`, or stdio if it is None.

    At the end of stdin, or on a termination signal, the unfinished calls are cancelled.
    """
    _defer_library_setup()
    client = _McpGatewayClient(url, reconnect_timeout=RECONNECT_TIMEOUT_SECONDS)
    server = build_server(WorkspaceAccess(client, workspace_ids))
    active_calls = ActiveToolCalls()
    # The library's own middleware is for tracing and for `requestState`, which are not used.
    server.middleware[:] = [active_calls]
    serving = (
        serve_http(server, client, listener, allowed_origins)
        if listener
        else server.run_stdio_async()
    )
    gc.freeze()
    gc.enable()
    run_event_loop(_serve_until_stopped(serving, client, active_calls))


def _defer_library_setup() -> None:
    """Make the libraries import a module, and build a model's validator, only at first use.

    By default `mcp` imports its client and every transport, and builds every message type of every
    protocol version, which is over half of the start-up time.
    """
    pydantic.BaseModel.model_config["defer_build"] = True
    sys.set_lazy_imports_filter(lambda importer, *_: not importer.startswith("workbridge"))
    sys.set_lazy_imports("all")


async def _serve_until_stopped(
    serving: Coroutine[Any, Any, None], client: AsyncClient, active_calls: ActiveToolCalls
) -> None:
    loop = asyncio.get_running_loop()
    received_signals: asyncio.Queue[int] = asyncio.Queue()

    def handle_signal(signal_number: int, _: object) -> None:
        loop.call_soon_threadsafe(received_signals.put_nowait, signal_number)

    for signal_number in signal.Signals:
        is_ignored = signal.getsignal(signal_number) == signal.SIG_IGN  # as under nohup
        if signal_number.name in ("SIGTERM", "SIGINT", "SIGHUP") and not is_ignored:
            try:
                loop.add_signal_handler(signal_number, received_signals.put_nowait, signal_number)
            except NotImplementedError:  # Windows
                signal.signal(signal_number, handle_signal)
    signal_task = asyncio.create_task(received_signals.get())
    server_task = asyncio.create_task(serving)
    await asyncio.wait([signal_task, server_task], return_when=asyncio.FIRST_COMPLETED)

    await active_calls.cancel_all()
    with anyio.move_on_after(SHUTDOWN_TIMEOUT_SECONDS):
        await client.close()  # waits for the cancellations, which log their ids if they time out
    if signal_task.done():
        flush_output(timeout=0.2)
        # A normal exit would wait for the thread that is blocked reading stdin.
        signal.signal(signal_task.result(), signal.SIG_DFL)
        signal.raise_signal(signal_task.result())
        os._exit(128 + signal_task.result())  # process 1 of a container ignores the signal
    await server_task
