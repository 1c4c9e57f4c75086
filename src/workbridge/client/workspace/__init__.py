"""`AsyncWorkspace`: the commands, files, history and ports of one workspace.

`validate_arguments` normalizes the arguments before a method's body runs: a path or a command is
then a `str`, and `edits` is a list of `Edit`.
"""

from collections.abc import Callable
from contextlib import AbstractAsyncContextManager

from workbridge.client.arguments import validate_arguments
from workbridge.client.errors import WorkbridgeError
from workbridge.client.request_sender import RequestSender
from workbridge.client.session import GatewaySession
from workbridge.client.streaming import forwarding
from workbridge.client.workspace.commands import CommandMethods
from workbridge.client.workspace.files import FileMethods
from workbridge.client.workspace.history import HistoryMethods


class AsyncWorkspace(CommandMethods, FileMethods, HistoryMethods):
    """A directory that a worker serves. Paths are relative to it, and times are in seconds."""

    def __init__(
        self,
        session: GatewaySession,
        workspace_id: str | None,
        worktree: str | None,
        instance_id: str | None = None,
    ) -> None:
        self._sender = RequestSender(session, workspace_id, worktree, instance_id)

    @property
    def id(self) -> str | None:
        """None until the first call, if the workspace id was omitted."""
        return self._sender.workspace_id

    def __repr__(self) -> str:
        return f"{type(self).__name__}({self.id!r})"

    async def list_ports(self) -> list[int]:
        """List the TCP ports on which commands listen in this workspace's sandbox."""
        return await forwarding.list_ports(
            self._sender.session, await self._sender.build_sandbox_query()
        )

    @validate_arguments
    def forward(
        self,
        port: int,
        local_port: int = 0,
        *,
        on_error: Callable[[WorkbridgeError], None] | None = None,
    ) -> AbstractAsyncContextManager[forwarding.PortForward]:
        """Forward `local_port` of 127.0.0.1, by default a free one, to `port` of the sandbox.

        Use it with `async with`. A connection that fails is reset, and `on_error` gets the cause.
        """
        return forwarding.forward_port(
            self._sender.session, self._sender.build_sandbox_query, port, local_port, on_error
        )
