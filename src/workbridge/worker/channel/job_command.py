"""Implements the `job` command. Its process in the sandbox only relays arguments and output."""

import asyncio
import os
import re
import secrets
import shlex
import signal
from contextlib import suppress
from itertools import groupby

from workbridge.protocol.durations import parse_duration
from workbridge.protocol.errors import Failure
from workbridge.protocol.fields import MIB, OPERATION_ID
from workbridge.protocol.link.rpc import (
    AwaitContention,
    CancelJob,
    JobInfo,
    JobPage,
    ListJobs,
    MarkRead,
    ReadJob,
    StartJob,
)
from workbridge.tasks import wait_for_first
from workbridge.worker.channel import inside
from workbridge.worker.channel.rpc_client import RpcClient
from workbridge.worker.channel.shell_peer import ShellPeer
from workbridge.worker.execution.timeout import CommandTimeout
from workbridge.worker.sandbox.interface import ProcessSpec

_USAGE = """\
usage: job start [--timeout 2h] 'COMMAND'   run it in the background, and print its id
       job wait ID     print new output; exit with its status, or 75 if it is still running
       job logs ID     print all of its output so far
       job cancel ID   stop it
       job list        show your jobs in this workspace"""

_USAGE_STATUS = 2
_STILL_RUNNING_STATUS = 75
_TIMEOUT_STATUS = 124
# `job wait` returns this long before the timeout of the command that runs it.
_TIMEOUT_MARGIN_S = 1.0
_MAX_CONTEXT_BYTES = MIB
_MAX_STORED_BYTES = 64 * MIB


class LaunchContextStore:
    """Stores the launch context of each queued job: its working directory and environment.

    A context may contain secrets, so it stays on the worker. The gateway gets only its id.
    """

    def __init__(self) -> None:
        self._contexts: dict[str, bytes] = {}
        self._total_bytes = 0

    def add_context(self, context: bytes) -> str:
        launch_id = secrets.token_hex(16)
        self._contexts[launch_id] = context
        self._total_bytes += len(context)
        # Evict the oldest, because nothing deletes the context of a job cancelled in the queue.
        while self._total_bytes > _MAX_STORED_BYTES:
            self.delete_context(next(iter(self._contexts)))
        return launch_id

    def build_spec(self, launch_id: str, command: str) -> ProcessSpec:
        """Return the spec that runs `command` in the context `launch_id`."""
        if launch_id not in self._contexts:
            raise Failure(
                "INVALID_REQUEST",
                "The worker lost the job's variables while it was queued, probably in a restart. "
                "Nothing ran; start it again.",
            )
        directory, *entries = os.fsdecode(self._contexts[launch_id]).split("\0")
        variables = dict(entry.partition("=")[::2] for entry in entries)
        return ProcessSpec(command, cwd=directory, caller_env=variables, inherits_env=False)

    def delete_context(self, launch_id: str) -> None:
        self._total_bytes -= len(self._contexts.pop(launch_id, b""))


class JobCommand:
    """One invocation of `job`. `command_timeout` belongs to the command that invokes it."""

    def __init__(
        self,
        rpc_client: RpcClient,
        command_timeout: CommandTimeout,
        launch_contexts: LaunchContextStore,
    ) -> None:
        self._rpc_client = rpc_client
        self._command_timeout = command_timeout
        self._launch_contexts = launch_contexts

    async def serve(self, peer: ShellPeer, arguments: list[bytes]) -> None:
        """Serve the `job` verb."""
        try:
            status = await self._run_subcommand(peer, [argument.decode() for argument in arguments])
        except ValueError as error:
            await peer.print_stderr(f"job: {error}\n{_USAGE}")
            status = _USAGE_STATUS
        await peer.send_exit(status)

    async def _run_subcommand(self, peer: ShellPeer, arguments: list[str]) -> int:
        match arguments:
            case ["help"] | ["--help" | "-h"] | [_, "--help" | "-h"]:
                await peer.print_stdout(_USAGE)
            case ["start", *start_arguments]:
                command, timeout_ms = _parse_start_arguments(start_arguments)
                await peer.print_stdout(await self._start_job(peer, command, timeout_ms))
            case ["wait", job_id]:
                return await self._wait_for_job(peer, _validate_job_id(job_id))
            case ["logs", job_id]:
                await self._print_logs(peer, _validate_job_id(job_id))
            case ["cancel", job_id]:
                job = await self._rpc_client.call(CancelJob(_validate_job_id(job_id)), JobInfo)
                await peer.print_stdout(_format_job_row(job))
            case ["list"]:
                for job in await self._rpc_client.call(ListJobs(), list[JobInfo]):
                    await peer.print_stdout(_format_job_row(job))
            case _:
                raise ValueError("invalid arguments")
        return 0

    async def _start_job(self, peer: ShellPeer, command: str, timeout_ms: int | None) -> str:
        context = await peer.request_context(_MAX_CONTEXT_BYTES)
        launch_id = self._launch_contexts.add_context(context)
        try:
            return str(await self._rpc_client.call(StartJob(launch_id, command, timeout_ms), str))
        except Failure:
            self._launch_contexts.delete_context(launch_id)
            raise

    async def _print_logs(self, peer: ShellPeer, job_id: str) -> None:
        page = await self._rpc_client.call(ReadJob(job_id, 0), JobPage)
        await _print_page(peer, page)
        end_cursor = page.total  # Fixed, or a job that prints faster would make the loop endless.
        while page.cursor < end_cursor:
            page = await self._rpc_client.call(ReadJob(job_id, page.cursor), JobPage)
            await _print_page(peer, page)

    async def _wait_for_job(self, peer: ShellPeer, job_id: str) -> int:
        # Completes when another operation waits for this command's lock or slot.
        contention_task = asyncio.create_task(self._rpc_client.call(AwaitContention()))
        try:
            page: JobPage = await self._rpc_client.call(ReadJob(job_id, None), JobPage)
            while True:
                if page.chunks or page.omitted_bytes:
                    await _print_page(peer, page)
                    await peer.flush_output()
                    await self._rpc_client.call(MarkRead(job_id, page.cursor))
                has_ended = page.job.state not in ("queued", "running")
                if has_ended and page.cursor >= page.total:
                    return await _report_exit_status(peer, page.job)
                # An ended job's remaining output is finite, so contention does not interrupt it.
                interrupt_task = None if has_ended else contention_task
                if not (next_page := await self._wait_for_page(peer, page, interrupt_task)):
                    break
                page = next_page
        finally:
            is_contended = contention_task.done()
            contention_task.cancel()
            await asyncio.gather(contention_task, return_exceptions=True)
        state = "it has ended, and has more output" if has_ended else "still running"
        if page.job.state == "queued":
            state += " (queued for a slot)"
        if is_contended:
            state += ", and other work is waiting for this command"
        await peer.print_stderr(
            f"job: {state}. Run `job wait {job_id}` again, as a command of its own."
        )
        return _STILL_RUNNING_STATUS

    async def _wait_for_page(
        self, peer: ShellPeer, previous_page: JobPage, interrupt_task: asyncio.Task[object] | None
    ) -> JobPage | None:
        """Return None on timeout, if `peer` disconnects, or once `interrupt_task` is done."""
        timeout = self._command_timeout.get_remaining_seconds() - _TIMEOUT_MARGIN_S
        if timeout <= 0 or (interrupt_task and interrupt_task.done()):
            return None

        async def wait_for_interrupt() -> None:
            if interrupt_task:
                await asyncio.wait([interrupt_task], timeout=timeout)
            else:
                await asyncio.sleep(timeout)

        request = ReadJob(previous_page.job.id, previous_page.cursor, block=True)
        page: JobPage | None = await wait_for_first(
            self._rpc_client.call(request, JobPage),
            wait_for_interrupt(),
            peer.wait_for_disconnect(),
        )
        return page


def _parse_start_arguments(arguments: list[str]) -> tuple[str, int | None]:
    """Return the shell command and the timeout in milliseconds. Raises ValueError."""
    timeout_ms = None
    if arguments and arguments[0].startswith("--timeout="):
        arguments = [*arguments[0].split("=", 1), *arguments[1:]]
    if len(arguments) > 1 and arguments[0] == "--timeout":
        timeout_ms = max(1, round(min(parse_duration(arguments[1]), 1e9) * 1000))
        arguments = arguments[2:]
    if arguments and arguments[0] == "--":
        arguments = arguments[1:]
    elif arguments and arguments[0].startswith("-"):
        raise ValueError(f"{arguments[0]} is not an option, or lacks its value")
    if not arguments:
        raise ValueError("COMMAND is missing")
    return arguments[0] if len(arguments) == 1 else shlex.join(arguments), timeout_ms


def _validate_job_id(job_id: str) -> str:
    if not re.fullmatch(OPERATION_ID, job_id):
        raise ValueError(f"{job_id!r} is not a job's id")
    return job_id


async def _print_page(peer: ShellPeer, page: JobPage) -> None:
    if page.omitted_bytes:
        await peer.print_stderr(f"job: {page.omitted_bytes} bytes of output were omitted here")
    # One large write costs the client much less than many small ones.
    for stream, chunks in groupby(page.chunks, lambda chunk: chunk.stream):
        await peer.write_output(stream, b"".join(chunk.data for chunk in chunks))


def _format_job_row(job: JobInfo) -> str:
    command = " ".join(job.command.split())[:80]
    state = job.ending if job.state == "completed" else job.state
    return f"{job.id}  {state:<9}  {job.seconds:5.0f}s  {command}"


async def _report_exit_status(peer: ShellPeer, job: JobInfo) -> int:
    """Return the status that a shell would report, and print what that status cannot express."""
    exit_reason = job.ending or ""
    if job.error:
        await peer.print_stderr(f"job: it has no exit status. {job.error}")
        return inside.FAILURE_STATUS
    if job.state == "cancelled":
        await peer.print_stderr("job: it was cancelled")
    if exit_reason == "timed out":
        return _TIMEOUT_STATUS
    with suppress(KeyError):
        return 128 + signal.Signals[exit_reason]
    if exit_reason.startswith("exit "):
        return int(exit_reason.removeprefix("exit "))
    return 0 if exit_reason == "ok" else 128
