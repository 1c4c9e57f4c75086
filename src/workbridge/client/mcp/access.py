"""What all tools share: the caller's client, the allowed workspaces and the call timeout."""

from collections.abc import AsyncIterator, Collection
from contextlib import asynccontextmanager
from dataclasses import dataclass, field
from typing import Annotated

import anyio
from mcp.server.mcpserver import Context
from mcp.server.mcpserver.exceptions import ToolError
from pydantic import Field

from workbridge import AsyncClient, AsyncWorkspace, NotStarted, OperationDocument, WorkbridgeError
from workbridge.client.errors import GATEWAY_UNREACHABLE, OutcomeUnknown

# MCP clients time out after 60 s. A call waits for a command or a lock for MAX_WAIT_SECONDS, and
# is cancelled after CALL_TIMEOUT_SECONDS.
MAX_WAIT_SECONDS = 38
CALL_TIMEOUT_SECONDS = 42

# The key in the ASGI scope for the client that has the request's token.
CLIENT_SCOPE_KEY = "workbridge.caller"

WorkspaceName = Annotated[
    str | None, Field(description="A workspace's id. Omit it when there is only one.")
]


@dataclass
class WorkspaceAccess:
    """Selects the client and the workspace for a tool call."""

    stdio_client: AsyncClient
    workspace_ids: Collection[str] = ()
    """The workspaces that the tools may use. If it is empty, all are allowed."""
    _default_workspace: AsyncWorkspace | None = field(default=None, init=False)
    """Over stdio, the only workspace. It looks up its id once, which saves a request per call."""

    def get_client(self, context: Context) -> AsyncClient:
        request = context.request_context.request
        return self.stdio_client if request is None else request.scope[CLIENT_SCOPE_KEY]

    def is_allowed(self, workspace_id: str) -> bool:
        return not self.workspace_ids or workspace_id in self.workspace_ids

    def check_operation(self, document: OperationDocument) -> None:
        """A queued command names the holder of its slot, which may be in any workspace."""
        if not self.is_allowed(document.workspace_id):
            raise ToolError(
                f"FORBIDDEN: {document.operation_id} is in a workspace that this server does not "
                "offer.\nNothing was changed."
            )

    def get_workspace(self, context: Context, workspace_id: str | None) -> AsyncWorkspace:
        if not workspace_id and len(self.workspace_ids) == 1:
            [workspace_id] = self.workspace_ids
        if not self.is_allowed(workspace_id or ""):
            raise ToolError(f"Set `workspace` to one of: {', '.join(self.workspace_ids)}")
        client = self.get_client(context)
        if workspace_id or client is not self.stdio_client:
            self.forget_default_workspace()
            return client.workspace(workspace_id or None)
        self._default_workspace = self._default_workspace or client.workspace()
        return self._default_workspace

    def forget_default_workspace(self) -> None:
        """Check again that there is only one workspace, since the model may know of others."""
        self._default_workspace = None


@asynccontextmanager
async def translate_errors() -> AsyncIterator[None]:
    """Apply the call timeout, and convert an SDK error to a `ToolError` with retry advice."""
    try:
        with anyio.move_on_after(CALL_TIMEOUT_SECONDS) as scope:
            yield
        if scope.cancelled_caught:
            raise OutcomeUnknown("The gateway did not respond in time", GATEWAY_UNREACHABLE)
    except WorkbridgeError as error:
        raise ToolError(format_error(error)) from error


def format_error(error: WorkbridgeError) -> str:
    """Return the code and message of `error`, and what the model may safely do next."""
    if not isinstance(error, NotStarted):
        advice = "It may have taken effect, wholly or partly: check before you repeat it."
    elif error.code == "WORKSPACE_QUEUE_TIMEOUT":
        advice = (
            "Nothing was changed. `list_workspaces` shows the command that holds the workspace: "
            "`wait` for it or `cancel` it, then call again."
        )
    else:
        advice = "Nothing was changed." + " You may call again." * error.retryable
    return f"{error.code}: {error}\n{advice}"
