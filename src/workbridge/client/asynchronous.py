"""The entry point of the SDK for asyncio."""

import hashlib
import re
from collections.abc import AsyncGenerator, Callable, Sequence
from copy import copy
from dataclasses import replace
from typing import Self

from workbridge.client.arguments import validate_arguments, validate_operation_arguments
from workbridge.client.errors import NotStartedArgumentError, WorkbridgeError
from workbridge.client.operation import AsyncOperation
from workbridge.client.request_sender import list_workspaces
from workbridge.client.session import RECONNECT_TIMEOUT_SECONDS, GatewayCall, GatewaySession
from workbridge.client.transport import Transport
from workbridge.client.workspace import AsyncWorkspace
from workbridge.protocol.api.documents import (
    Capabilities,
    OperationDocument,
    OperationList,
    State,
    WorkspaceDocument,
)
from workbridge.text_input import read_variable

# The blocking client imports this module too, and must not load aiohttp.
lazy from workbridge.client.transport.asynchronous import AiohttpTransport

MAX_PAGE_SIZE = 500


class AsyncClient:
    """A connection to a gateway, for one event loop. Use it with `async with`.

    `url` and `token` default to WORKBRIDGE_URL and WORKBRIDGE_TOKEN, and then to the gateway that
    `workbridge up` started on this machine. While the gateway is unreachable, a call retries for
    `reconnect_timeout` seconds, and passes its first error to `on_retry`. `worker_id`, by default
    WORKBRIDGE_WORKER, is needed only with a credential that may use several workers.
    """

    # An interrupted caller waits for the cancellation of its operation, so this is short.
    _cancel_timeout = 2.0

    @validate_arguments
    def __init__(
        self,
        url: str | None = None,
        token: str | None = None,
        *,
        worker_id: str | None = None,
        reconnect_timeout: float = RECONNECT_TIMEOUT_SECONDS,
        on_retry: Callable[[WorkbridgeError], None] | None = None,
    ) -> None:
        self._session = GatewaySession(
            transport=self._create_transport(),
            url=url,
            token=token,
            worker_id=worker_id or read_variable("WORKBRIDGE_WORKER") or None,
            reconnect_timeout=reconnect_timeout,
            cancel_timeout=self._cancel_timeout,
            on_retry=on_retry,
        )

    @staticmethod
    def _create_transport() -> Transport:
        return AiohttpTransport()

    @property
    def url(self) -> str:
        return self._session.get_address().url

    @validate_arguments
    def with_token(self, token: str) -> Self:
        """Return a client that authenticates with `token` and shares this client's connections."""
        client = copy(self)
        client._session = replace(self._session, token=token)
        return client

    @validate_arguments
    def workspace(
        self,
        workspace_id: str | None = None,
        *,
        worktree: str | None = None,
        conversation: str | None = None,
    ) -> AsyncWorkspace:
        """Return `workspace_id`, or the only workspace. `worktree` selects `.worktrees/NAME`.

        `conversation` is any name, and selects the caller's conversation worktree for that name.
        64 lowercase hex digits are sent as `workspaceInstanceId`, and another name as its SHA-256.
        """
        if conversation and worktree:
            raise NotStartedArgumentError(
                "Give `worktree` or `conversation`, not both", "BAD_REQUEST"
            )
        if conversation and not re.fullmatch("[0-9a-f]{64}", conversation):
            conversation = hashlib.sha256(conversation.encode()).hexdigest()
        return AsyncWorkspace(self._session, workspace_id, worktree, conversation)

    @validate_operation_arguments
    def operation(self, operation_id: str) -> AsyncOperation:
        """Return a handle for `operation_id`, which any process may have started."""
        return AsyncOperation(self._session, operation_id)

    async def workspaces(self) -> list[WorkspaceDocument]:
        """List the workspaces that the token may use, with their slots and queue lengths."""
        return await list_workspaces(self._session)

    @validate_arguments
    async def operations(
        self,
        *,
        state: State | Sequence[State] = (),
        workspace_id: str | None = None,
        unsuccessful: bool = False,
        limit: int | None = None,
    ) -> AsyncGenerator[OperationDocument]:
        """Yield the operations that the token may see, newest first, without their results.

        `unsuccessful` selects those that failed, timed out, crashed or exited non-zero.
        """
        cursor, yielded_count = None, 0
        while limit is None or yielded_count < limit:
            query = {
                "state": ",".join(state) or None,
                "workspaceId": workspace_id,
                "unsuccessful": "true" if unsuccessful else None,
                "limit": MAX_PAGE_SIZE
                if limit is None
                else min(limit - yielded_count, MAX_PAGE_SIZE),
                "cursor": cursor,
            }
            page = await self._session.fetch(
                GatewayCall(route="operations", query=query), OperationList
            )
            for document in page.operations:
                yield document
            yielded_count += len(page.operations)
            if not (cursor := page.next_cursor):
                return

    async def capabilities(self) -> Capabilities:
        """Return the gateway's time limits."""
        return await self._session.fetch(GatewayCall(route="capabilities"), Capabilities)

    async def close(self) -> None:
        """Close the connections. Operations continue."""
        await self._session.transport.close()

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *exception: object) -> None:
        await self.close()
