"""Runs a program: a bash script whose tool functions block until the caller sends their results.

The script runs once, in one bash process, and is never replayed. The launch command first stages
the script and the input files. A second command collects the output files after the last process
has exited, so that neither `exec`, nor a trap, nor a background process can interfere with that.

Files pass through the channel's Python client, which takes longer to start than five commands.
So both commands first try the case without files in the shell, and leave all else to that client.
"""

import asyncio
import secrets
import shlex
from contextlib import closing, suppress

from workbridge.protocol.results import CommandResult
from workbridge.protocol.work import RunProgram
from workbridge.worker.channel import idle_detection, program_files
from workbridge.worker.channel.peer import ChannelPeer
from workbridge.worker.channel.rpc_client import RpcClient
from workbridge.worker.channel.server import ChannelServer, VerbHandlers
from workbridge.worker.channel.shell_peer import ShellPeer
from workbridge.worker.channel.tool_calls import ProgramAbortedError, ToolCallBatcher
from workbridge.worker.execution.command import Command
from workbridge.worker.operations.operation import WorkerOperation
from workbridge.worker.sandbox.interface import (
    ExitStatus,
    ProcessSpec,
    SandboxBrokenError,
    SandboxBusyError,
    Sandboxes,
)
from workbridge.worker.workdir import Workdir

# A program holds its isolation key's lock, and every key has its own /tmp, so one name is enough.
PROGRAM_DIRECTORY = '"$TMPDIR/workbridge-program"'
COLLECTION_TIMEOUT_MS = 600_000
_SCRIPT_PATH = f"{PROGRAM_DIRECTORY}/{program_files.SCRIPT_NAME}"
# With up to 4 bytes per character, the launch command fits into one argument of `bash -c`.
_MAX_INLINE_CHARACTERS = 30_000


class ProgramRun:
    """The caller starts `command`, then calls `wait_for_exit` and `collect_result`."""

    def __init__(
        self,
        work: RunProgram,
        command: Command,
        operation: WorkerOperation,
        workdir: Workdir,
        channel_server: ChannelServer,
    ) -> None:
        self._work = work
        self._command = command
        self._operation = operation
        self._workdir = workdir
        self._channel_server = channel_server
        self._rpc_client = RpcClient(operation.call_gateway)
        self._tool_calls = ToolCallBatcher(work.functions, self._rpc_client, command.timeout)
        self._is_staged = False
        self._is_inline = False
        self._data_directory_name = f"data-{secrets.token_hex(4)}"
        self._data_directory = f"{PROGRAM_DIRECTORY}/{self._data_directory_name}"
        self.shell_handlers: VerbHandlers[ShellPeer] = {b"tool": self._tool_calls.serve_call}
        self.file_handlers: VerbHandlers[ChannelPeer] = {b"stage": self._stage_files}

    def build_launch_command(self) -> str:
        """Return the shell command that stages the files and then executes the script."""
        client = self._channel_server.get_client_command(self._workdir)
        directories = f"{PROGRAM_DIRECTORY} {self._data_directory}"
        stage = f"{client} stage {directories}"
        script = shlex.quote(self._build_script())
        self._is_inline = (
            not self._work.inputs and len(script) <= _MAX_INLINE_CHARACTERS and "\0" not in script
        )
        if self._is_inline:  # `mkdir` fails if a killed worker has left the directory.
            write = f"command -p mkdir {directories} && printf %s {script} >{_SCRIPT_PATH}"
            stage = f"{{ {write}; }} 2>/dev/null || {stage}"
        variable = f"LIBRECHAT_CODE_DATA_DIR={self._data_directory}"
        return f'{stage} && {variable} exec "$BASH" {_SCRIPT_PATH}'

    async def wait_for_exit(self) -> ExitStatus:
        """Relay tool calls until the last process has exited."""
        if (pid := self._command.supervisor_pid) and idle_detection.can_sample_descendants(pid):
            self._tool_calls.supervisor_pid = pid
        relay_task = asyncio.create_task(self._relay_tool_calls())
        try:
            exit_status = await self._command.wait()
        finally:
            relay_task.cancel()
            await asyncio.wait([relay_task])
        if relay_task.cancelled():
            return exit_status
        return ExitStatus(1, notes=[*exit_status.notes, relay_task.result()])

    async def collect_result(self, sandboxes: Sandboxes, exit_status: ExitStatus) -> CommandResult:
        """Upload the output files if `exit_status` is 0, and delete the program's directory."""
        collection = program_files.ArtifactCollector(
            self._rpc_client, self._work, exit_status.status == 0
        )

        def build_spec() -> ProcessSpec:
            client = self._channel_server.get_client_command(self._workdir)
            parent, data = PROGRAM_DIRECTORY, self._data_directory
            delete_if_empty = (
                f"[[ ! -L {parent} && ! -L {data} && -d {data} ]] && "
                f"command -p rm -df {data} {_SCRIPT_PATH} {parent}"
            )
            command = f"{delete_if_empty} || exec {client} collect {parent} {data}"
            return ProcessSpec(command, environment)

        with (
            suppress(
                SandboxBusyError, SandboxBrokenError
            ),  # `collection` then reports that it failed.
            self._channel_server.register_handlers(
                self._workdir, {}, {b"collect": collection.serve}
            ) as environment,
            closing(await sandboxes.acquire(self._workdir, build_spec)) as executor,
        ):
            collector = Command(COLLECTION_TIMEOUT_MS)
            collector.start(executor)
            collector_exit = await self._operation.wait_for_shell(
                collector.wait(), collector.cancel
            )
            collection.is_complete |= collector_exit.status == 0
        for message in await collection.publish_artifacts():
            self._command.append_message(message)
        return self._command.build_result(self._work.workspace_id, exit_status)

    def _build_script(self) -> str:
        """Prepend the tool functions to the first line, which preserves the line numbers."""
        definitions = (
            self._channel_server.build_tool_function(self._workdir, name)
            for name in self._work.functions
        )
        return "".join(definitions) + self._work.command

    async def _stage_files(self, peer: ChannelPeer) -> None:
        """Send the script and the input files, once. A long transfer restarts the timeout."""
        if self._is_staged:
            return
        self._is_staged = True
        if not self._is_inline:  # Otherwise the program itself may be the caller.
            self._command.timeout.stop()
        await program_files.send_program_files(
            peer, self._rpc_client, self._work, self._build_script(), self._data_directory_name
        )
        if not self._is_inline:
            self._command.timeout.restart()

    async def _relay_tool_calls(self) -> str:
        """Run until the program must be ended, then terminate it and return a line for stderr."""
        try:
            await self._tool_calls.run_rounds()
        except ProgramAbortedError as cause:
            return f"workbridge: {cause}"
        finally:
            self._command.cancel()
