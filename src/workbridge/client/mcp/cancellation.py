"""Cancels unfinished tool calls when the server shuts down.

A client never receives the operation id of an unfinished call. Cancelling the call makes the SDK
cancel its operation, or log the id if the gateway does not confirm the cancellation.
"""

import asyncio
from typing import Any

import anyio
from mcp import MCPError
from mcp.server.context import CallNext, HandlerResult, ServerRequestContext
from mcp.types import CONNECTION_CLOSED


class ActiveToolCalls:
    """MCP middleware that runs every tool call in a cancel scope."""

    def __init__(self) -> None:
        self._finished_events: dict[anyio.CancelScope, asyncio.Event] = {}
        self._is_closed = False

    async def __call__(
        self, ctx: ServerRequestContext[Any, Any], call_next: CallNext
    ) -> HandlerResult:
        if ctx.method != "tools/call":
            return await call_next(ctx)
        if not self._is_closed:
            with anyio.CancelScope() as cancel_scope:
                self._finished_events[cancel_scope] = asyncio.Event()
                try:
                    return await call_next(ctx)
                finally:
                    self._finished_events.pop(cancel_scope).set()
        raise MCPError(CONNECTION_CLOSED, "The call was cancelled: the MCP server is shutting down")

    async def cancel_all(self) -> None:
        """Reject new calls, cancel the active ones, and wait until they have returned."""
        self._is_closed = True
        for cancel_scope in self._finished_events:
            cancel_scope.cancel()
        for finished in list(self._finished_events.values()):
            await finished.wait()
