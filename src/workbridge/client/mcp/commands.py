"""The tools that run and follow commands. Their docstrings are what the model reads."""

from collections.abc import AsyncIterator
from contextlib import asynccontextmanager, suppress
from dataclasses import dataclass
from typing import Annotated

import anyio
from mcp.server.mcpserver import Context
from mcp.server.mcpserver.exceptions import ToolError
from mcp.types import CallToolResult
from pydantic import Field

from workbridge import AsyncOperation, NotStarted, OutcomeUnknown, StillRunning
from workbridge.client.errors import GATEWAY_UNREACHABLE, ArgumentError, WorkbridgeError
from workbridge.client.mcp.access import (
    CALL_TIMEOUT_SECONDS,
    MAX_WAIT_SECONDS,
    WorkspaceAccess,
    WorkspaceName,
    translate_errors,
)
from workbridge.client.mcp.history import list_changed_files
from workbridge.client.mcp.report import CommandReport, CommandReportBuilder
from workbridge.client.operation import cancel_abandoned

# More than the retained output needs. It limits the reads for a command that prints continuously.
MAX_PAGES = 32
CANCEL_WAIT_SECONDS = 5
INPUT_WAIT_SECONDS = 2
MAX_LISTED_OPERATIONS = 50

ReportResult = Annotated[CallToolResult, CommandReport]
OperationId = Annotated[str, Field(min_length=1, description="As `run` returned it.")]
Cursor = Annotated[str, Field(description="From the last result, to skip output already seen.")]
WaitSeconds = Annotated[
    float, Field(ge=0, description=f"Seconds to wait for its end; at most {MAX_WAIT_SECONDS}.")
]


@dataclass(frozen=True)
class CommandTools:
    access: WorkspaceAccess

    async def run(
        self,
        context: Context,
        command: Annotated[str, Field(description="Bash text.")],
        cwd: Annotated[str | None, Field(description="A directory, relative to the root.")] = None,
        timeout_seconds: Annotated[
            float | None,
            Field(gt=0, allow_inf_nan=False, description="When to kill it. Default: an hour."),
        ] = None,
        wait_seconds: WaitSeconds = MAX_WAIT_SECONDS,
        detached: Annotated[
            bool,
            Field(description="Let other commands and edits overlap it. For servers and watchers."),
        ] = False,
        workspace: WorkspaceName = None,
        open_stdin: Annotated[
            bool,
            Field(description="Keep its stdin open for `send_input`. Use a short wait_seconds."),
        ] = False,
    ) -> ReportResult:
        """Run a bash command in the workspace, and return its output and exit code.

        A command may take hours. If it outlasts this call it keeps running, and the result has its
        operation_id and the output so far: call `wait`, and do not run it again.

        Each command is a fresh shell at the root, with no terminal or input. It is usually
        sandboxed: no network unless the owner allows it, and no writing outside the workspace, HOME
        and /tmp. Commands and edits in one workspace run one at a time. Background processes end
        with the command, so start a server with detached=true, a short wait_seconds and no `&`.
        """
        start_time = anyio.current_time()
        async with translate_errors(), self._explain_timeout_limit(context, timeout_seconds):
            operation = await self.access.get_workspace(context, workspace).start(
                command, cwd=cwd, timeout=timeout_seconds, detached=detached, open_stdin=open_stdin
            )
        try:
            return await _wait_and_report(
                self.access, context, operation, "0", wait_seconds, start_time
            )
        except anyio.get_cancelled_exc_class():
            # The call has no result, so the model never receives the operation id.
            await cancel_abandoned(operation)
            raise

    @asynccontextmanager
    async def _explain_timeout_limit(
        self, context: Context, timeout_seconds: float | None
    ) -> AsyncIterator[None]:
        """If `timeout_seconds` is rejected, name it and the gateway's limit in the same unit."""
        try:
            yield
        except NotStarted as error:
            if error.code == "BAD_REQUEST" and timeout_seconds:
                limits = await self.access.get_client(context).capabilities()
                if timeout_seconds > (limit := limits.max_operation_timeout_ms / 1000):
                    message = f"`timeout_seconds` must be at most {limit:.12g}"
                    raise NotStarted(message, error.code) from error
            raise

    async def wait(
        self,
        context: Context,
        operation_id: OperationId,
        cursor: Cursor = "0",
        wait_seconds: WaitSeconds = MAX_WAIT_SECONDS,
    ) -> ReportResult:
        """Wait for a command that `run` left running, and return its new output.

        It returns as soon as the command ends. If the command is still running, call it again.
        """
        operation = self.access.get_client(context).operation(operation_id)
        return await _wait_and_report(
            self.access, context, operation, cursor, wait_seconds, anyio.current_time()
        )

    async def send_input(
        self,
        context: Context,
        operation_id: OperationId,
        text: Annotated[str, Field(description="Sent as it is: end a line with a newline.")] = "",
        close_stdin: Annotated[bool, Field(description="End its input after the text.")] = False,
        cursor: Cursor = "0",
        wait_seconds: WaitSeconds = INPUT_WAIT_SECONDS,
    ) -> ReportResult:
        """Write to the stdin of a command that `run` started with open_stdin=true.

        It returns the new output as `wait` does.
        """
        start_time = anyio.current_time()
        operation = self.access.get_client(context).operation(operation_id)
        with anyio.move_on_after(MAX_WAIT_SECONDS / 2) as scope:
            try:
                document = await operation.poll(INPUT_WAIT_SECONDS, cursor="0")
                self.access.check_operation(document)
                if document.state == "queued":
                    raise ToolError("Nothing was sent: the command is queued. Call `wait` first.")
                if text:
                    await operation.write(text)
                if close_stdin:
                    await operation.close_stdin()
            except WorkbridgeError as error:
                raise ToolError(f"{error.code}: {error}") from error
        if scope.cancelled_caught:
            raise ToolError("The input was not confirmed in time. Any part of it may have arrived.")
        return await _wait_and_report(
            self.access, context, operation, cursor, wait_seconds, start_time
        )

    async def cancel(
        self, context: Context, operation_id: OperationId, cursor: Cursor = "0"
    ) -> ReportResult:
        """Stop a queued or running command and all its processes, and return its last output."""
        start_time = anyio.current_time()
        operation = self.access.get_client(context).operation(operation_id)
        async with translate_errors():
            if self.access.workspace_ids:
                self.access.check_operation(await operation.poll())
            await operation.cancel()
        return await _wait_and_report(
            self.access, context, operation, cursor, CANCEL_WAIT_SECONDS, start_time
        )

    async def list_workspaces(self, context: Context) -> str:
        """List the workspaces (directories) that you can use, and what runs or queues in each."""
        client = self.access.get_client(context)
        self.access.forget_default_workspace()
        async with translate_errors():
            workspaces = await client.workspaces()
            listing = client.operations(state=["running", "queued"], limit=MAX_LISTED_OPERATIONS)
            active_operations = [document async for document in listing]
        lines = []
        for workspace in workspaces:
            if not self.access.is_allowed(workspace.id):
                continue
            attributes = [
                "online" if workspace.online else "offline",
                f"sandbox: {workspace.sandbox}",
            ]
            attributes += [f"root: {workspace.root}"] * bool(workspace.root)
            attributes += ["read-only"] * ("write_file" not in workspace.operations)
            attributes += ["no commands"] * ("execute_command" not in workspace.operations)
            attributes += [f"{workspace.running} running", f"{workspace.queued} queued"]
            lines.append(f"{workspace.id} ({', '.join(attributes)})")
            lines += [
                f"  {document.operation_id} {document.state}: {document.summary!r}"
                for document in reversed(active_operations)
                if document.workspace_id == workspace.id
            ]
        return "\n".join(lines) or "[No workspaces: no worker has connected.]"


async def _wait_and_report(
    access: WorkspaceAccess,
    context: Context,
    operation: AsyncOperation,
    cursor: str,
    wait_seconds: float,
    start_time: float,
) -> CallToolResult:
    """Wait for `operation`, and report it. The result has its id even if the gateway is down."""
    builder = CommandReportBuilder(operation.id, cursor)
    remaining_seconds = start_time + min(wait_seconds, MAX_WAIT_SECONDS) - anyio.current_time()
    with anyio.CancelScope(deadline=start_time + CALL_TIMEOUT_SECONDS) as scope:
        try:
            await _collect_output(access, operation, builder, remaining_seconds)
        except (OutcomeUnknown, ArgumentError) as error:
            if error.code not in (GATEWAY_UNREACHABLE, "STORE_UNAVAILABLE"):
                raise ToolError(f"{error.code}: {error}") from error
            builder.incomplete_reason = f"The command is not affected by this: {error}\n"
    if scope.cancelled_caught:
        builder.incomplete_reason = "The gateway timed out. The command is not affected."
    if builder.document:
        builder.changed_files = await list_changed_files(
            access.get_client(context), builder.document
        )
    return builder.build_result()


async def _collect_output(
    access: WorkspaceAccess,
    operation: AsyncOperation,
    builder: CommandReportBuilder,
    wait_seconds: float,
) -> None:
    deadline = anyio.current_time() + wait_seconds
    # A quick command needs only this request, which returns at its first output or at its end.
    document = await operation.poll(wait_seconds, cursor=builder.cursor)
    access.check_operation(document)
    if not document.ended:
        with suppress(StillRunning):
            await operation.join(deadline - anyio.current_time())
        document = await operation.poll(cursor=builder.cursor)
    for _ in range(MAX_PAGES):
        builder.document = document
        if page := document.output:
            builder.add_page(page)
        if not (page and page.more):
            return
        document = await operation.poll(cursor=builder.cursor)
    if builder.document and builder.document.ended:
        builder.incomplete_reason = "It has ended, and has more output."
