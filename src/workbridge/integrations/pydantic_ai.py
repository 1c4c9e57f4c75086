"""A workspace as a workspace backend of Pydantic AI."""

import re
import secrets
import shlex
from collections.abc import Mapping, Sequence
from contextlib import aclosing

import anyio
from pydantic_ai.workspaces import (
    CommandResult,
    WorkspaceOutputLimitError,
    WorkspaceRef,
    WorkspaceTimeoutError,
    WorkspaceUnavailableError,
)
from pydantic_ai.workspaces.protocol import validate_timeout

from workbridge import AsyncClient, AsyncOperation, NotStarted
from workbridge.client.results import get_exit_status
from workbridge.integrations import _shell

PROVIDER = "workbridge"
MAX_OUTPUT_CHARACTERS = 10 * 2**20
CANCEL_TIMEOUT_SECONDS = 5
# Pydantic AI expects background processes to outlive their command, and a worker ends them with
# the operation. So the script marks the command's end on both streams, and `cat` then keeps the
# operation running until every process that inherited descriptor 9 has exited.
_SCRIPT = """\
exec 7>&1 8>&2 2>/dev/null
{{ (exec -- {command}) 9>&1 >&7 2>&8 7>&- 8>&-; status=$?
  printf '{marker}%03d' $status >&7; printf '{marker}%03d' $status >&8; }} | command -p cat"""


class WorkbridgeBackend:
    """Runs commands in a workspace of `client`: `workspace_id`, that of `ref`, or the only one.

    Pydantic AI derives the file operations from commands.
    """

    def __init__(
        self,
        client: AsyncClient,
        workspace_id: str | None = None,
        *,
        ref: WorkspaceRef | None = None,
    ) -> None:
        if ref and (ref.provider != PROVIDER or workspace_id not in (None, ref.id)):
            raise ValueError(f"`ref` is {ref!r}, which names another provider or workspace")
        self._client = client
        self._workspace = client.workspace(ref.id if ref else workspace_id)
        self._directory: str | None = None
        self._max_timeout: float | None = None

    @property
    def ref(self) -> WorkspaceRef | None:
        workspace_id = self._workspace.id
        return WorkspaceRef(provider=PROVIDER, id=workspace_id) if workspace_id else None

    async def working_dir(self) -> str:
        if self._directory is None:
            result = await (await self._start_command("pwd -P")).wait()
            self._directory = result.check().stdout.removesuffix("\n")
        return self._directory

    async def realpath(self, path: str) -> str:
        result = await (await self._start_command(f"realpath -m -- {shlex.quote(path)}")).wait()
        _shell.check_file_result(result, path)
        return result.stdout.removesuffix("\n")

    async def run(
        self,
        command: str | Sequence[str],
        *,
        shell: bool = False,
        env: Mapping[str, str] | None = None,
        timeout: float | None = None,
    ) -> CommandResult:
        validate_timeout(timeout)
        if isinstance(command, str) != shell:
            raise TypeError("`command` must be a string with shell=True, and otherwise a sequence")
        argv = ["/bin/sh", "-c", command] if isinstance(command, str) else command
        marker = secrets.token_hex(16)
        script = _SCRIPT.format(command=shlex.join(argv), marker=marker)
        operation = await self._start_command(script, env)
        output = {"stdout": "", "stderr": ""}
        try:
            with anyio.move_on_after(timeout):
                exit_status = await self._read_output(operation, marker, output)
                return CommandResult(exit_code=exit_status, **output)
            raise WorkspaceTimeoutError(f"The command timed out after {timeout} s", **output)
        except BaseException:
            with anyio.move_on_after(CANCEL_TIMEOUT_SECONDS, shield=True):
                await operation.cancel()
            raise

    async def _start_command(
        self, command: str, env: Mapping[str, str] | None = None
    ) -> AsyncOperation:
        try:
            self._max_timeout = self._max_timeout or (
                (await self._client.capabilities()).max_operation_timeout_ms / 1000
            )
            # Detached, because Pydantic AI reads and writes files while a command runs.
            return await self._workspace.start(
                command, env=env, detached=True, timeout=self._max_timeout
            )
        except NotStarted as error:
            if error.retryable or isinstance(error, ValueError):
                raise
            raise WorkspaceUnavailableError(str(error)) from error

    async def _read_output(
        self, operation: AsyncOperation, marker: str, output: dict[str, str]
    ) -> int:
        """Fill `output` with each stream up to `marker`, and return the command's exit status."""
        marker_pattern, exit_statuses = re.compile(marker + r"(\d{3})"), {}
        async with aclosing(operation.stream()) as chunks:
            async for chunk in chunks:
                if chunk.stream in exit_statuses:
                    continue
                text = output[chunk.stream]
                if chunk.omitted_bytes or len(text) > MAX_OUTPUT_CHARACTERS:
                    message = "The command printed too much. Redirect its output to a file."
                    raise WorkspaceOutputLimitError(message, limit=MAX_OUTPUT_CHARACTERS, **output)
                search_start = max(len(text) - len(marker) - 3, 0)
                text += chunk.text
                if match := marker_pattern.search(text, search_start):
                    text, exit_statuses[chunk.stream] = text[: match.start()], int(match[1])
                output[chunk.stream] = text
                if len(exit_statuses) == len(output):
                    return exit_statuses["stdout"]
        # The script was killed. This raises if the workspace has gone too.
        await self._start_command("true")
        return get_exit_status(await operation.wait())
