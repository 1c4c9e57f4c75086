"""Runs one command on an `Executor`: reads its output, and handles timeout and cancellation."""

import asyncio
import errno
import os
import signal
from collections.abc import Mapping
from contextlib import closing
from typing import Protocol

from workbridge.protocol.errors import Failure
from workbridge.protocol.fields import KIB
from workbridge.protocol.output import (
    MAX_CHUNK_BYTES,
    STDERR,
    STDOUT,
    Stream,
    trim_incomplete_suffix,
)
from workbridge.protocol.results import CommandResult
from workbridge.worker.execution.capture import StreamCapture, truncate_streams
from workbridge.worker.execution.command_input import CommandInput
from workbridge.worker.execution.timeout import CommandTimeout
from workbridge.worker.sandbox.interface import Executor, ExitStatus, ProcessSpec, Sandboxes
from workbridge.worker.workdir import Workdir

KILL_DELAY_MS = 2000
# A chunk may also contain up to 3 bytes of an incomplete character from the previous read.
READ_BYTES = MAX_CHUNK_BYTES - 3
THROTTLE_DELAY_SECONDS = 0.001
PAUSE_POLL_SECONDS = 0.01
# A command that exits within this time needs no timer and no readers: its pipes buffer its output.
SHORT_COMMAND_SECONDS = 0.002

BACKGROUND_KILLED_MESSAGE = (
    "workbridge: background processes were ended with the command; "
    "to keep one running, use: job start 'COMMAND'"
)
TIMEOUT_MESSAGE = (
    "workbridge: the command reached its time limit; "
    "for longer work use: job start 'COMMAND', then: job wait ID"
)


class OutputSink(Protocol):
    """Receives a command's output while it runs."""

    def append_output(self, stream: Stream, data: bytes) -> None: ...

    def schedule_started_frame(self) -> None:
        """Called once the command has run for longer than `SHORT_COMMAND_SECONDS`."""

    def should_throttle(self) -> bool:
        """Whether to pause between reads of the command's output."""

    def should_wait_for_reader(self, has_exited: bool) -> bool:
        """Whether someone who follows the output is so far behind that the command must wait."""


def check_cwd(workdir: Workdir, cwd: str) -> None:
    """Reject a `cwd` outside `workdir`. This gives a clear error; the sandbox is what confines."""
    path = os.path.realpath(workdir.root / cwd)
    if not f"{path}/".startswith(f"{workdir.root}/") or not os.path.isdir(path):
        raise Failure("INVALID_PATH", f"`cwd` is not a directory inside the workspace: {cwd}")


class Command:
    """The output, timeout and cancellation of one command."""

    _executor: Executor
    _pipes: dict[Stream, int]

    def __init__(
        self,
        timeout_ms: int,
        max_output_bytes: int = 256 * KIB,
        sink: OutputSink | None = None,
    ) -> None:
        """`max_output_bytes` limits the result only. `sink` receives all of the output."""
        self.timeout = CommandTimeout(timeout_ms, self._kill_processes)
        self.input: CommandInput | None = None
        """Set before `start` if the spec has a stdin or a terminal."""
        self._max_output_bytes = max_output_bytes
        self._sink = sink
        self._read_timer: asyncio.TimerHandle | None = None
        self._loop = asyncio.get_running_loop()
        self._captures = {
            STDOUT: StreamCapture(max_output_bytes),
            STDERR: StreamCapture(max_output_bytes),
        }
        self._incomplete_characters = {STDOUT: b"", STDERR: b""}
        self._kill_timeout = CommandTimeout(KILL_DELAY_MS, self._kill_processes)
        self._is_cancellable = False

    @property
    def supervisor_pid(self) -> int | None:
        """Available after `start`."""
        return self._executor.supervisor_pid

    def start(self, executor: Executor) -> None:
        self._executor = executor
        self._pipes = {STDOUT: executor.stdout, STDERR: executor.stderr}
        executor.on_input = self._connect_input
        executor.start(self.timeout.timeout_ms / 1000)
        self.timeout.on_change = executor.set_timeout
        self._is_cancellable = True
        self.timeout.start()

    def cancel(self) -> None:
        """Send SIGTERM, and SIGKILL if the command is still running after `KILL_DELAY_MS`."""
        if self._is_cancellable:
            self._is_cancellable = False
            self._executor.terminate()
            self._kill_timeout.restart()

    async def wait(self) -> ExitStatus:
        """Read the output until the command's last process has exited."""
        try:
            exit_status = await self._read_until_exit()
        finally:
            if self.input:
                self.input.close()
        while self._sink and self._sink.should_wait_for_reader(has_exited=True):
            await asyncio.sleep(PAUSE_POLL_SECONDS)
        return exit_status

    async def _read_until_exit(self) -> ExitStatus:
        self._read_timer = self._loop.call_later(SHORT_COMMAND_SECONDS, self._start_monitoring)
        try:
            exit_status = await self._executor.wait()
        finally:
            self._is_cancellable = False
            self.timeout.stop()
            self._kill_timeout.stop()
            self._stop_reading()
        self.timeout.has_expired |= exit_status.timed_out
        for stream in self._pipes:
            while self._read_chunk(stream):
                pass
            if incomplete_character := self._incomplete_characters[stream]:
                self._emit_output(stream, incomplete_character)
        return exit_status

    def _connect_input(self, descriptor: int) -> None:
        assert self.input
        self.input.connect(descriptor)
        if self.input.terminal_size:  # The terminal is also the command's stdout.
            if self._read_timer is None:
                self._stop_reading()
            self._pipes[STDOUT] = descriptor
            if self._read_timer is None:
                self._start_reading()

    def _kill_processes(self) -> None:
        self._executor.kill()

    def _start_monitoring(self) -> None:
        self.timeout.schedule_timer()
        self._start_reading()
        if self._sink:
            self._sink.schedule_started_frame()

    def _start_reading(self) -> None:
        self._read_timer = None
        for stream, pipe in self._pipes.items():
            self._loop.add_reader(pipe, self._read_with_throttling, stream)

    def _stop_reading(self) -> None:
        if self._read_timer:
            self._read_timer.cancel()
        else:
            for pipe in self._pipes.values():
                self._loop.remove_reader(pipe)

    def _read_with_throttling(self, stream: Stream) -> None:
        """Unthrottled, heavy output would use a whole core and delay every step of other calls."""
        if self._read_chunk(stream) == b"":
            self._loop.remove_reader(self._pipes[stream])
        elif self._sink and self._sink.should_wait_for_reader(has_exited=False):
            self._stop_reading()
            self._resume_after_reader()
        elif self._sink and self._sink.should_throttle():
            self._stop_reading()
            self._read_timer = self._loop.call_later(THROTTLE_DELAY_SECONDS, self._start_reading)

    def _resume_after_reader(self) -> None:
        if self._sink and self._sink.should_wait_for_reader(has_exited=False):
            self._read_timer = self._loop.call_later(PAUSE_POLL_SECONDS, self._resume_after_reader)
        else:
            self._start_reading()

    def _read_chunk(self, stream: Stream) -> bytes | None:
        """Read and emit one chunk. Returns no bytes at end of file, and None if none is ready."""
        try:
            chunk = os.read(self._pipes[stream], READ_BYTES)
        except BlockingIOError:
            return None
        except OSError as error:
            if error.errno != errno.EIO:  # A terminal's end of file.
                raise
            return b""
        if chunk:
            data = self._incomplete_characters[stream] + chunk
            complete = trim_incomplete_suffix(data)
            self._incomplete_characters[stream] = data[len(complete) :]
            self._emit_output(stream, complete)
        return chunk

    def _emit_output(self, stream: Stream, data: bytes) -> None:
        if data:
            self._captures[stream].append(data)
            if self._sink:
                self._sink.append_output(stream, data)

    def append_message(self, line: str) -> None:
        """Append a message from the worker to stderr, on its own line."""
        separator = "" if self._captures[STDERR].is_at_line_start else "\n"
        self._emit_output(STDERR, f"{separator}{line}\n".encode(errors="replace")[:READ_BYTES])

    def build_result(
        self, workspace_id: str, exit_status: ExitStatus, timeout_message: str = TIMEOUT_MESSAGE
    ) -> CommandResult:
        """Append the final messages to stderr, and build the result. Call this once."""
        is_signalled = exit_status.status < 0
        timed_out = self.timeout.has_expired and is_signalled
        for line in exit_status.notes:
            self.append_message(line)
        if timed_out:
            self.append_message(timeout_message)
        elif exit_status.ended_background and not is_signalled:
            self.append_message(BACKGROUND_KILLED_MESSAGE)
        captures = self._captures
        stdout, stderr, truncated = truncate_streams(
            captures[STDOUT], captures[STDERR], self._max_output_bytes
        )
        return CommandResult(
            workspace_id=workspace_id,
            exit_code=None if is_signalled else exit_status.status,
            signal=_get_signal_name(-exit_status.status) if is_signalled else None,
            stdout=stdout,
            stderr=stderr,
            truncated=truncated,
            timed_out=timed_out,
        )


def _get_signal_name(signal_number: int) -> str:
    try:
        return signal.Signals(signal_number).name
    except ValueError:  # most real-time signals have no name
        return f"SIG{signal_number}"


async def run_to_exit(
    sandboxes: Sandboxes,
    workdir: Workdir,
    command: str,
    timeout_s: float,
    environment: Mapping[str, str] | None = None,
) -> CommandResult:
    """Run an internal command of the worker, which belongs to no operation, and wait for it."""
    spec = ProcessSpec(command, environment or {})
    with closing(await sandboxes.acquire(workdir, lambda: spec)) as executor:
        runner = Command(round(timeout_s * 1000))
        runner.start(executor)
        return runner.build_result(workdir.key.workspace, await runner.wait())
