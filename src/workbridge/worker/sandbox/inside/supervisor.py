"""Runs commands one at a time, enforces their limits and kills the processes that they leave.

A supervisor is reused because forking Python and copying a mount namespace would cost more than
bash does. No process or secret passes from one command to the next: the supervisor reports an exit
only when it has no child left, and no command can signal it, trace it or read its memory.
"""

import fcntl
import os
import select
import signal
import socket
import sys
import time
from contextlib import suppress

from . import linux
from .command_input import open_input
from .process_tree import ProcessTree
from .shell import Shell, WaitingShell, check_shell
from .wire import (
    ExitReason,
    ProcessSpec,
    RequestType,
    ResponseType,
    SandboxSetup,
    receive_request,
    send_response,
)

_MIN_LIMIT_CHECK_INTERVAL_SECONDS = 0.1
_MAX_LIMIT_CHECK_INTERVAL_SECONDS = 0.5
_LIMIT_CHECK_CPU_FRACTION = 0.05
# The worker enforces a timeout first. This one matters if the worker is suspended or stalled.
_TIMEOUT_GRACE_SECONDS = 0.25
_CANNOT_EXECUTE_STATUS = 126
_BACK_TO_BACK_SECONDS = 0.008
_SPAWN_DELAY_SECONDS = 0.0015
_LARGE_PIPE_BYTES = 256 << 10


def open_sigchld_pipe() -> int:
    """Return a descriptor that becomes readable when a child of this process exits."""
    reader, writer = os.pipe()
    os.set_blocking(writer, False)
    signal.set_wakeup_fd(writer, warn_on_full_buffer=False)
    signal.signal(signal.SIGCHLD, lambda *_: None)
    return reader


class CommandSupervisor:
    def __init__(
        self, channel: socket.socket, setup: SandboxSetup, process_tree: ProcessTree
    ) -> None:
        """`channel` is the socket to the worker."""
        self._channel = channel
        self._setup = setup
        self._terminal: int | None = None
        self._deadline = 0.0
        self._process_tree = process_tree
        self._sigchld_pipe = open_sigchld_pipe()
        os.environ.clear()
        os.environ.update(setup["environment"])
        self._shell_type = WaitingShell if WaitingShell.is_supported(setup) else Shell

    def serve_forever(self) -> None:
        """Raises `EOFError` or `ConnectionError` when the worker disconnects or dies."""
        check_shell(self._setup)
        is_first = True
        while True:
            if self._serve_command(is_first) > _BACK_TO_BACK_SECONDS:
                # The next bash is not needed soon, and would compete with the result for a core.
                time.sleep(_SPAWN_DELAY_SECONDS)
            is_first = False

    def _serve_command(self, is_first: bool) -> float:
        """Prepare a shell and run the next command. Returns the seconds until that arrived."""
        idle_since = time.monotonic()
        readers, writers = map(list, zip(os.pipe(), os.pipe(), strict=True))
        shell = self._shell_type(self._setup, writers)
        # The first `READY` proves that every step works. Later ones are sent early, so that the
        # worker journals its operation while bash starts.
        if is_first:
            shell.prepare()
            # `F_GETOWN` gives the worker this pid in its own pid namespace.
            with suppress(OSError):
                fcntl.fcntl(readers[0], fcntl.F_SETOWN, os.getpid())
        for reader in readers:
            fcntl.fcntl(reader, fcntl.F_SETFL, os.O_NONBLOCK)
        send_response(self._channel, ResponseType.READY, descriptors=readers)
        for reader in readers:
            os.close(reader)
        if not is_first:
            shell.prepare()
        # Skip a request that was sent before the worker received the previous `EXITED`.
        while (request := receive_request(self._channel)[0])[0] != RequestType.RUN:
            pass
        idle_seconds = time.monotonic() - idle_since
        self._deadline = time.monotonic() + request[1]
        status, exit_reason = self._run_command(shell, ProcessSpec(*request[2:]), writers)
        if self._terminal is not None:
            os.close(self._terminal)
            self._terminal = None
        send_response(self._channel, ResponseType.EXITED, status, exit_reason)
        for writer in writers:  # Only now, or the end of file would wake the worker first.
            os.close(writer)
        return idle_seconds

    def _run_command(
        self, shell: Shell, spec: ProcessSpec, output_pipes: list[int]
    ) -> tuple[int, int]:
        """Return the exit status and the `ExitReason`, once no process of the command is left."""
        shared_memory, exit_reason = self._process_tree.shared_memory, ExitReason.NORMAL
        shared_memory.begin_command()
        try:
            self._start_shell(shell, spec)
        except Exception as error:
            if shell.pid:  # a waiting shell is still running
                self._process_tree.kill_remaining(shell.pid)
            message = f"workbridge: cannot start bash: {error}\n"
            os.write(output_pipes[1], message.encode(errors="replace"))
            return _CANNOT_EXECUTE_STATUS, ExitReason.NORMAL
        try:
            status, exit_reason = self._wait_for_shell(shell.pid, output_pipes)
        finally:
            had_background_processes = self._process_tree.kill_remaining(shell.pid)
            shared_memory.end_command(has_exceeded_limit=exit_reason == ExitReason.MEMORY_LIMIT)
        if had_background_processes and exit_reason == ExitReason.NORMAL:
            exit_reason = ExitReason.BACKGROUND_KILLED
        return status, exit_reason

    def _start_shell(self, shell: Shell, spec: ProcessSpec) -> None:
        if not (spec.has_stdin or spec.terminal):
            shell.run(spec)
            return
        worker_end, command_end = open_input(spec)
        try:
            send_response(self._channel, ResponseType.INPUT, descriptors=[worker_end])
            shell.run(spec, command_end)
            if spec.terminal:  # A command may close its terminal, and then open /dev/tty.
                self._terminal = os.dup(command_end)
        finally:
            os.close(worker_end)
            os.close(command_end)

    def _wait_for_shell(self, shell_pid: int, output_pipes: list[int]) -> tuple[int, int]:
        """Forward signals and enforce the limits until the shell exits."""
        small_pipes = list(output_pipes) if sys.platform == "linux" else []
        exit_reason, channel_descriptor = ExitReason.NORMAL, self._channel.fileno()
        next_check_time = time.monotonic() + _MIN_LIMIT_CHECK_INTERVAL_SECONDS
        while True:
            timeout = max(0, next_check_time - time.monotonic())
            readable = select.select((self._sigchld_pipe, channel_descriptor), (), (), timeout)[0]
            if self._sigchld_pipe in readable:
                os.read(self._sigchld_pipe, 4096)
                if (status := _reap_children(shell_pid)) is not None:
                    return status, exit_reason
            if channel_descriptor in readable:
                request_type, value = receive_request(self._channel)[0]
                if request_type == RequestType.SET_TIMEOUT:
                    self._deadline = time.monotonic() + value
                else:
                    self._process_tree.send_signal(shell_pid, value)
            if time.monotonic() >= next_check_time:
                while small_pipes:
                    _enlarge_pipe(small_pipes.pop())
                cpu_time_before = time.process_time()
                if exceeded_limit := self._find_exceeded_limit():
                    exit_reason = exceeded_limit
                    self._process_tree.send_signal(shell_pid, signal.SIGKILL)
                interval = (time.process_time() - cpu_time_before) / _LIMIT_CHECK_CPU_FRACTION
                interval = max(interval, _MIN_LIMIT_CHECK_INTERVAL_SECONDS)
                interval = min(interval, _MAX_LIMIT_CHECK_INTERVAL_SECONDS)
                next_check_time = time.monotonic() + interval

    def _find_exceeded_limit(self) -> int | None:
        if time.monotonic() > self._deadline + _TIMEOUT_GRACE_SECONDS:
            return ExitReason.TIMEOUT
        return self._process_tree.find_exceeded_limit()


def _enlarge_pipe(pipe: int) -> None:
    """Let the worker read heavy output in fewer calls.

    Pipe buffers have a quota per user, so only long-running commands get large ones.
    """
    with suppress(OSError):
        fcntl.fcntl(pipe, linux.F_SETPIPE_SZ, _LARGE_PIPE_BYTES)


def _reap_children(shell_pid: int) -> int | None:
    """Reap exited children, including orphans. Returns the shell's exit status if it is one."""
    while True:
        pid, wait_status = os.waitpid(-1, os.WNOHANG)
        if pid == shell_pid:
            return os.waitstatus_to_exitcode(wait_status)
        if pid == 0:
            return None
