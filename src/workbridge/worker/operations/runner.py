"""Runs the work in a `Start` frame: a file tool, a command, a job or a program.

A read has no effects and is not journalled. Every other operation goes through `_run_mutation`,
calls `_begin_effects` immediately before its first effect, and has no process left when
`_run_mutation` ends. History records what changes between those two points.
"""

import os
import time
from collections.abc import AsyncIterator, Awaitable, Callable
from contextlib import AbstractAsyncContextManager, AsyncExitStack, closing
from functools import partial

import msgspec

from workbridge.protocol.claims import Pool
from workbridge.protocol.errors import Failure
from workbridge.protocol.link.command_io import COMMAND_IO_FEATURE
from workbridge.protocol.link.frames import Start
from workbridge.protocol.operation_types import summarize_work
from workbridge.protocol.output import STDERR
from workbridge.protocol.results import CommandResult, ToolResult
from workbridge.protocol.tools import (
    DiffChanges,
    EditFile,
    ExecuteCommand,
    HistoryRequest,
    ImportFile,
    ListChanges,
    ReadBytes,
    ReadRequest,
    WriteBytes,
    WriteFile,
)
from workbridge.protocol.work import RunJob, RunProgram, Work
from workbridge.threads import ThreadUnavailableError
from workbridge.worker.channel.changes_command import ChangesCommand
from workbridge.worker.channel.job_command import JobCommand, LaunchContextStore
from workbridge.worker.channel.rpc_client import RpcClient
from workbridge.worker.channel.server import ChannelRegistration, ChannelServer
from workbridge.worker.channel.shell_peer import ShellPeer
from workbridge.worker.execution.command import Command, check_cwd
from workbridge.worker.files import FileTools
from workbridge.worker.history.models import Requester
from workbridge.worker.history.service import HistoryService, OperationRecording, RegisteredCheckout
from workbridge.worker.history.tools import HistoryTools, count_changes
from workbridge.worker.link.streams import StreamServer
from workbridge.worker.masking.service import MaskingService
from workbridge.worker.operations.command_streams import CommandStreams, prepare_command
from workbridge.worker.operations.hints import CommandHints
from workbridge.worker.operations.operation import OperationPhase, WorkerOperation
from workbridge.worker.operations.program import ProgramRun
from workbridge.worker.operations.reports import RescheduleError
from workbridge.worker.operations.transfers import TransferService
from workbridge.worker.sandbox.interface import ExitStatus, ProcessSpec, SandboxBusyError, Sandboxes
from workbridge.worker.workdir import Workdir
from workbridge.worker.workspaces.environments import resolve_action
from workbridge.worker.workspaces.registry import WorkspaceRegistry
from workbridge.worker.worktrees.metadata import find_head

JOB_TIMED_OUT = "workbridge: the job reached its time limit; set it with: job start --timeout 2h"
WARNING_PREFIX = "workbridge: history: "

_work_decoder = msgspec.json.Decoder(Work)


class OperationRunner:
    def __init__(
        self,
        workspaces: WorkspaceRegistry,
        sandboxes: Sandboxes,
        file_tools: FileTools,
        channel_server: ChannelServer,
        history: HistoryService | None,
        masking: MaskingService,
        transfers: TransferService,
        streams: StreamServer,
    ) -> None:
        self._streams = streams
        streams.features.add(COMMAND_IO_FEATURE)
        self._masking = masking
        self._transfers = transfers
        self._history = history
        self._workspaces = workspaces
        self._sandboxes = sandboxes
        self._file_tools = file_tools
        self._channel_server = channel_server
        self._launches = LaunchContextStore()
        self._hints = CommandHints()

    async def run_operation(self, operation: WorkerOperation, start: Start) -> ToolResult:
        """Run `start.work`. `reports.build_error_report` interprets any exception."""
        try:
            work: Work = _work_decoder.decode(start.work)
        except msgspec.DecodeError as error:
            raise Failure("WORKER_MISMATCH", f"The worker is too old for this: {error}") from None
        self._workspaces.check_allowed(work.operation, start.claim.key.workspace)
        timeout_ms = start.timeout_ms
        if isinstance(work, ExecuteCommand) and work.environment_action:
            environment = self._workspaces.environments.get(start.claim.key.workspace)
            work, timeout_ms = resolve_action(environment, work, timeout_ms)
        can_write = not isinstance(work, ReadRequest | ReadBytes | ListChanges | DiffChanges)
        # A `job wait` changes nothing, and must not be credited with its job's changes.
        can_write = can_write and start.claim.pool is not Pool.WATCH
        async with self._workspaces.use_workdir(
            start.claim.key, start.principal, on_wait=operation.suspend_if_supported
        ) as workdir:
            _end_wait(operation)
            checkout = await self._open_history(operation, workdir) if can_write else None
            async with self._masking.track_operation(
                workdir, can_write=can_write, is_detached=start.claim.pool is Pool.DETACHED
            ):
                if isinstance(work, ReadRequest):
                    return await self._file_tools.run_tool(workdir, work)
                if isinstance(work, ReadBytes):
                    return await self._transfers.read_bytes(workdir, work, start.principal)
                if isinstance(work, HistoryRequest):
                    return await self._run_history_tool(operation, workdir, work, start)
                operation.principal = start.principal
                if self._history and checkout:
                    operation.recording = OperationRecording(
                        self._history,
                        checkout,
                        operation.id,
                        start.principal,
                        work.operation,
                        summarize_work(work),
                    )
                return await self._run_mutation(operation, workdir, work, timeout_ms)

    async def _open_history(
        self, operation: WorkerOperation, workdir: Workdir
    ) -> RegisteredCheckout | None:
        """Wait for the first scan of `workdir`. Return None if history is off."""
        if not self._history:
            return None
        checkout = self._history.register_checkout(workdir)
        if not checkout.preparation.done():
            await self._masking.refresh(workdir)  # Its first scan runs meanwhile.
            # Only the holder of a lock delays other operations.
            suspend = partial(operation.suspend_if_supported, for_snapshot=True)
            await checkout.wait_until_scanned(suspend if operation.claim.takes_lock else None)
            _end_wait(operation)
        return checkout

    async def _run_history_tool(
        self, operation: WorkerOperation, workdir: Workdir, work: HistoryRequest, start: Start
    ) -> ToolResult:
        requester = Requester(start.principal, start.is_owner)
        tools = await HistoryTools.open(self._history, workdir, requester)
        if isinstance(work, ListChanges):
            return await tools.list_changes(work)
        if isinstance(work, DiffChanges):
            return await tools.diff(work)
        async with self._guard_writes(operation, workdir, is_undo=True):
            await self._begin_effects(operation)  # An undo records itself.
            try:
                operation.schedule_started_frame()
                result, operation.changes = await tools.undo(work, operation.id)
            except ThreadUnavailableError:
                operation.rollback_start()
                raise
        return result

    async def _run_mutation(
        self,
        operation: WorkerOperation,
        workdir: Workdir,
        work: ExecuteCommand | ImportFile | WriteBytes | WriteFile | EditFile,
        timeout_ms: int,
    ) -> ToolResult:
        """Run `work`, and return once its last process has exited."""
        try:
            match work:
                case ExecuteCommand():
                    return await self._execute(operation, workdir, work, timeout_ms)
                case ImportFile():
                    chunks = self._download_import(operation, work)
                    async with self._guard_writes(operation, workdir):
                        return await self._file_tools.import_file(workdir, work, chunks)
                case WriteBytes():
                    async with self._guard_writes(operation, workdir):
                        await self._begin_effects(operation)
                        operation.schedule_started_frame()
                        return await self._transfers.write_bytes(workdir, work, operation.principal)
                case _:
                    return await self._write_file(operation, workdir, work)
        except SandboxBusyError, ThreadUnavailableError:
            # In this phase, both guarantee that nothing ran or will run. They are raised before
            # the task yields, so no `Started` frame was sent and the operation can be declined.
            if operation.phase is OperationPhase.JOURNALLED:
                operation.rollback_start()
            raise
        finally:
            if operation.recording:
                summary = await operation.recording.finish()
                operation.changes = count_changes(summary)
                # A file tool's result has no stderr, but its operation's output does.
                for warning in () if isinstance(work, ExecuteCommand) else summary.warnings:
                    operation.append_output(STDERR, f"{WARNING_PREFIX}{warning}\n".encode())

    async def _write_file(
        self, operation: WorkerOperation, workdir: Workdir, work: WriteFile | EditFile
    ) -> ToolResult:
        async def record_changes() -> None:
            await guarded_block.aclose()  # First, as history must see what the guard reverts.
            if operation.recording:
                await operation.recording.finish()

        async with AsyncExitStack() as guarded_block:
            await guarded_block.enter_async_context(self._guard_writes(operation, workdir))
            await self._begin_effects(operation)
            operation.schedule_started_frame()
            return await self._file_tools.run_tool(workdir, work, record_changes)

    def _guard_writes(
        self, operation: WorkerOperation, workdir: Workdir, *, is_undo: bool = False
    ) -> AbstractAsyncContextManager[None]:
        """Quarantine the auto-run files that the worker itself writes inside the block."""

        def report(message: str) -> None:
            operation.append_output(STDERR, os.fsencode(f"workbridge: {message}\n"))

        guard = self._sandboxes.guards.get_guard(workdir)
        return (guard.guard_undo if is_undo else guard.guard_writes)(workdir.root, report)

    async def _begin_effects(self, operation: WorkerOperation) -> None:
        """Every mutating operation calls this once, immediately before its first effect."""
        if operation.recording:
            await operation.recording.begin()
        operation.journal_start()

    async def _download_import(
        self, operation: WorkerOperation, request: ImportFile
    ) -> AsyncIterator[bytes]:
        """Yield the upload. An import has no effect, and can be cancelled, until its last byte."""
        async for chunk in RpcClient(operation.call_gateway).read_upload(
            request.source, request.bytes
        ):
            yield chunk
        await self._begin_effects(operation)
        operation.schedule_started_frame()

    async def _execute(
        self, operation: WorkerOperation, workdir: Workdir, work: ExecuteCommand, timeout_ms: int
    ) -> CommandResult:
        if work.cwd:
            check_cwd(workdir, work.cwd)
        command = Command(timeout_ms, work.max_output_bytes, operation)
        if isinstance(work, RunProgram):
            return await self._run_program(operation, workdir, command, work)
        if isinstance(work, RunJob):
            result = await self._run_job(operation, workdir, command, work)
        else:
            result = await self._run_command(operation, workdir, command, work)
        if operation.should_report_lane_git:
            result.lane_git = await find_head(self._sandboxes, workdir)
        return result

    async def _run_command(
        self, operation: WorkerOperation, workdir: Workdir, command: Command, work: ExecuteCommand
    ) -> CommandResult:
        start_time = time.monotonic()
        with self._register_channel(operation, workdir, command) as environment:
            spec = ProcessSpec(work.command, environment, work.cwd or "")
            spec = prepare_command(work, command, spec)
            operation.readers.is_reader_expected = work.await_reader
            exit_status = await self._run_shell(
                operation, workdir, command, lambda: spec, command.wait
            )
        if work.terminal:  # Hints are for agents.
            return command.build_result(work.workspace_id, exit_status)
        for hint in self._hints.select_hints(
            operation.principal,
            workdir.key,
            work.command,
            # The message of a timeout names `job` already.
            run_seconds=0 if command.timeout.has_expired else time.monotonic() - start_time,
            removed_line_count=operation.recording.changes.removed if operation.recording else 0,
        ):
            command.append_message(hint)
        return command.build_result(work.workspace_id, exit_status)

    async def _run_program(
        self, operation: WorkerOperation, workdir: Workdir, command: Command, work: RunProgram
    ) -> CommandResult:
        program = ProgramRun(work, command, operation, workdir, self._channel_server)

        def build_spec() -> ProcessSpec:
            return ProcessSpec(program.build_launch_command(), environment)

        with self._register_channel(operation, workdir, command, program) as environment:
            exit_status = await self._run_shell(
                operation, workdir, command, build_spec, program.wait_for_exit
            )
        return await program.collect_result(self._sandboxes, exit_status)

    async def _run_job(
        self, operation: WorkerOperation, workdir: Workdir, command: Command, job: RunJob
    ) -> CommandResult:
        """Run `job` with the working directory and environment of its `job start` command."""
        spec = self._launches.build_spec(job.launch, job.command)

        async def wait_for_exit() -> ExitStatus:
            # No sooner, because a declined job needs it again.
            self._launches.delete_context(job.launch)
            return await command.wait()

        with self._register_channel(operation, workdir, command) as environment:
            exit_status = await self._run_shell(
                operation, workdir, command, lambda: spec._replace(env=environment), wait_for_exit
            )
        return command.build_result(job.workspace_id, exit_status, JOB_TIMED_OUT)

    async def _run_shell(
        self,
        operation: WorkerOperation,
        workdir: Workdir,
        command: Command,
        build_spec: Callable[[], ProcessSpec],
        wait_for_exit: Callable[[], Awaitable[ExitStatus]],
    ) -> ExitStatus:
        """Start `command` in `workdir`'s sandbox, and await `wait_for_exit`.

        Any process that remains is killed, also if the task is cancelled.
        """
        with closing(await self._sandboxes.acquire(workdir, build_spec)) as executor:
            await self._begin_effects(operation)
            command.start(executor)
            if command.input:  # The gateway opens no stream to the command before `Started`.
                operation.schedule_started_frame(0)
            operation.readers.start_waiting()
            with CommandStreams(operation, command.input).bind(self._streams):
                exit_status = await operation.wait_for_shell(wait_for_exit(), command.cancel)
        if operation.recording:
            for warning in (await operation.recording.finish()).warnings:
                command.append_message(WARNING_PREFIX + warning)
        return exit_status

    def _register_channel(
        self,
        operation: WorkerOperation,
        workdir: Workdir,
        command: Command,
        program: ProgramRun | None = None,
    ) -> ChannelRegistration:
        """Let the processes of `command` call `job`, `changes` and the verbs of `program`.

        Entering the registration returns the environment variables that they need for that.
        """

        async def handle_job(peer: ShellPeer) -> None:
            arguments = await peer.receive_arguments()
            rpc_client = RpcClient(operation.call_gateway)
            await JobCommand(rpc_client, command.timeout, self._launches).serve(peer, arguments)

        async def handle_changes(peer: ShellPeer) -> None:
            arguments = await peer.receive_arguments()
            has_lock = operation.claim.takes_lock
            changes = ChangesCommand(
                self._history, workdir, operation.id, operation.principal, has_lock=has_lock
            )
            if arguments[:1] != [b"undo"]:
                await changes.serve(peer, arguments)
                return
            guard = self._sandboxes.guards.get_guard(workdir)
            # The calling command receives the same messages when it exits.
            async with guard.guard_undo(workdir.root, lambda message: None):
                await changes.serve(peer, arguments)

        return self._channel_server.register_handlers(
            workdir,
            {
                b"job": handle_job,
                b"changes": handle_changes,
                **(program.shell_handlers if program else {}),
            },
            program.file_handlers if program else {},
        )


def _end_wait(operation: WorkerOperation) -> None:
    """Raise `RescheduleError` if `operation` released its slot while it waited for its checkout."""
    operation.stop_waiting()
    if operation.phase is OperationPhase.SUSPENDED:
        raise RescheduleError
