"""Builds the requests for one workspace, and sends each as a read, a write or a command."""

import os
from collections.abc import Awaitable, Callable, Mapping, Sequence

import msgspec

from workbridge.client.arguments import build_request
from workbridge.client.errors import (
    WORKSPACE_REQUIRED,
    NotStarted,
    NotStartedArgumentError,
)
from workbridge.client.session import GatewayCall, GatewaySession
from workbridge.client.submission import OperationSubmission, convert_to_milliseconds
from workbridge.protocol import results, tools
from workbridge.protocol.api.documents import Capabilities, WorkspaceDocument, WorkspaceList
from workbridge.protocol.fields import MIB
from workbridge.protocol.link.command_io import TerminalSize

type StrPath = str | os.PathLike[str]

# More input is streamed, and not sent with the request.
MAX_INLINE_INPUT_BYTES = MIB
DEFAULT_COMMAND_TIMEOUT_MS = 3_600_000
# A read may be queued for 30 s, and may then run for another 30 s.
READ_WAIT_SECONDS = 60
# A request is validated before the network calls that provide its workspace id and upload id.
PLACEHOLDER_ID = "pending"


class RequestSender:
    def __init__(
        self,
        session: GatewaySession,
        workspace_id: str | None,
        worktree: str | None,
        instance_id: str | None,
    ) -> None:
        """If `workspace_id` is None, the first request looks up the only workspace."""
        self.session = session
        self.workspace_id = workspace_id
        self._worktree = worktree
        self._instance_id = instance_id

    async def submit_command[T](
        self,
        submit: Callable[[OperationSubmission], Awaitable[T]],
        command: object,
        cwd: object,
        timeout: float | None,
        queue_timeout: float | None,
        detached: bool | None,
        idempotency_key: str | None,
        *,
        env: Mapping[str, str] | None,
        stdin: str | bytes | None,
        open_stdin: bool = False,
        terminal: tuple[int, int] | None,
    ) -> T:
        """Pass the submission of a command to `submit`. The arguments are as for `start`."""
        assert not isinstance(stdin, str)
        if stdin and (open_stdin or terminal):
            message = "`stdin` cannot go with `open_stdin` or `terminal`: use `write`"
            raise NotStartedArgumentError(message, "BAD_REQUEST")
        streamed_input = stdin if stdin and len(stdin) > MAX_INLINE_INPUT_BYTES else b""
        request = self.build_request(
            tools.ExecuteCommand,
            command=command,
            cwd=omit_root(cwd),
            max_output_bytes=MIB,
            detached=detached,
            env=env or None,
            stdin_base64=None if streamed_input else stdin or None,
            open_stdin=open_stdin or bool(streamed_input),
            terminal=terminal and TerminalSize(*terminal),
        )

        async def submit_with_timeout(timeout_ms: int) -> T:
            request.timeout_ms = timeout_ms
            body = await self._encode_request(request)
            submission = OperationSubmission(
                self.session, body, idempotency_key, queue_timeout, streamed_input
            )
            return await submit(submission)

        if timeout is not None:
            return await submit_with_timeout(convert_to_milliseconds(timeout))
        try:
            return await submit_with_timeout(DEFAULT_COMMAND_TIMEOUT_MS)
        except NotStarted as error:
            if error.code != "BAD_REQUEST":
                raise
            # If the gateway's limit is below the default timeout, that limit is the default.
            limits = await self.session.fetch(GatewayCall(route="capabilities"), Capabilities)
            if limits.max_operation_timeout_ms >= DEFAULT_COMMAND_TIMEOUT_MS:
                raise
        return await submit_with_timeout(limits.max_operation_timeout_ms)

    async def send_read[R: results.Result](self, request: tools.Request, result_type: type[R]) -> R:
        body = await self._encode_request(request)
        # A read has no effects. Without an idempotency key, the gateway need not record it.
        call = GatewayCall(method="POST", route="execute", body=body, server_wait=READ_WAIT_SECONDS)
        return await self.session.fetch(call, result_type)

    async def send_write[R: results.Result](
        self,
        request: tools.Request,
        result_type: type[R],
        idempotency_key: str | None,
        queue_timeout: float | None,
    ) -> R:
        body = await self._encode_request(request)
        submission = OperationSubmission(self.session, body, idempotency_key, queue_timeout)
        _, result, _ = await submission.run_operation(result_type)
        return result

    def build_request[R: tools.Request](self, request_type: type[R], **fields: object) -> R:
        fields.update(protocol_version=1, workspace_id=PLACEHOLDER_ID, worktree=self._worktree)
        return build_request(request_type, fields | {"workspace_instance_id": self._instance_id})

    async def _encode_request(self, request: tools.Request) -> bytes:
        """Set the workspace id of `request`, looking it up if it was omitted, and encode it."""
        request.workspace_id = await self.resolve_id()
        return msgspec.json.encode(request)

    async def resolve_id(self) -> str:
        self.workspace_id = self.workspace_id or _get_only_workspace_id(
            await list_workspaces(self.session)
        )
        return self.workspace_id

    async def build_sandbox_query(self) -> dict[str, object]:
        return {
            "workspaceId": await self.resolve_id(),
            "workspaceInstanceId": self._instance_id,
            "worktree": self._worktree,
        }


def omit_root(path: object) -> object:
    """Return None for the workspace root, which the protocol expresses by omitting the path."""
    return None if path == "." else path


async def list_workspaces(session: GatewaySession) -> list[WorkspaceDocument]:
    return (await session.fetch(GatewayCall(route="workspaces"), WorkspaceList)).workspaces


def _get_only_workspace_id(workspaces: Sequence[WorkspaceDocument]) -> str:
    if not workspaces:
        raise NotStarted("There is no workspace: no worker has connected", "WORKER_OFFLINE")
    if len(workspaces) > 1:
        workspace_ids = ", ".join(workspace.id for workspace in workspaces)
        raise NotStarted(f"Name one of the workspaces: {workspace_ids}", WORKSPACE_REQUIRED)
    return workspaces[0].id
