"""The methods of `AsyncWorkspace` that run a command."""

from collections.abc import Mapping, Sequence

from workbridge.client.arguments import validate_arguments
from workbridge.client.operation import AsyncOperation
from workbridge.client.request_sender import RequestSender, StrPath
from workbridge.client.results import RunResult
from workbridge.client.submission import OperationSubmission
from workbridge.protocol import results

type Command = str | Sequence[StrPath]


class CommandMethods:
    _sender: RequestSender

    @validate_arguments
    async def run(
        self,
        command: Command,
        *,
        cwd: StrPath | None = None,
        timeout: float | None = None,
        queue_timeout: float | None = None,
        detached: bool | None = None,
        idempotency_key: str | None = None,
        env: Mapping[str, str] | None = None,
        stdin: str | bytes | None = None,
        terminal: tuple[int, int] | None = None,
    ) -> RunResult:
        """Run `command` once, and return its result. Interrupting this call cancels the command.

        A string is bash text; a sequence is a program and its arguments. `timeout` limits the run
        time and `queue_timeout` the time in the queue; both default to an hour. A `detached`
        command neither waits for the workspace lock nor holds it.

        `env` adds variables, and `stdin` is the whole input. With `terminal`, as (columns, rows),
        all output is stdout and the command is detached by default.
        """
        operation_id, result, changes = await self._sender.submit_command(
            lambda submission: submission.run_operation(results.CommandResult),
            command,
            cwd,
            timeout,
            queue_timeout,
            detached,
            idempotency_key,
            env=env,
            stdin=stdin,
            terminal=terminal,
        )
        return RunResult.from_result(operation_id, result, changes)

    @validate_arguments
    async def start(
        self,
        command: Command,
        *,
        cwd: StrPath | None = None,
        timeout: float | None = None,
        queue_timeout: float | None = None,
        detached: bool | None = None,
        idempotency_key: str | None = None,
        env: Mapping[str, str] | None = None,
        stdin: str | bytes | None = None,
        open_stdin: bool = False,
        terminal: tuple[int, int] | None = None,
    ) -> AsyncOperation:
        """Queue `command` as `run` does, and return immediately. It outlives this process.

        With `open_stdin` or `terminal`, the operation's `write` sends input. With a `stdin` of over
        1 MiB, this returns only once the worker has that.
        """
        return await self._sender.submit_command(
            OperationSubmission.start_operation,
            command,
            cwd,
            timeout,
            queue_timeout,
            detached,
            idempotency_key,
            env=env,
            stdin=stdin,
            open_stdin=open_stdin,
            terminal=terminal,
        )
