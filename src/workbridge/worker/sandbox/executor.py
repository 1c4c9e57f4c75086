"""The worker's connection to a supervisor, and the `Executor` that runs one command on it."""

import asyncio
import errno
import fcntl
import os
import signal
import socket
import time
from collections import deque
from collections.abc import Callable
from contextlib import suppress
from math import inf
from typing import Protocol

from workbridge.worker.sandbox.cgroups import Cgroup
from workbridge.worker.sandbox.failures import SupervisorFailedError, build_os_error
from workbridge.worker.sandbox.inside.wire import (
    ExitReason,
    RequestType,
    ResponseType,
    SandboxResponse,
    receive_response,
    send_request,
)
from workbridge.worker.sandbox.interface import ExitStatus, ProcessSpec, SandboxBusyError


class SupervisorLink:
    """Reads the socket continuously, so the next shell's pipes arrive before they are needed."""

    def __init__(self, channel: socket.socket, cgroup: Cgroup | None) -> None:
        self.channel = channel
        self.cgroup = cgroup
        self.is_disconnected = False
        self.pid: int | None = None
        """Set by `wait_until_ready`. It is 0 if the system does not report it."""
        self.output_pipes: list[int] = []
        """The stdout and stderr of the next or the running command."""
        self._responses: deque[SandboxResponse] = deque()
        self._waiter: asyncio.Future[None] | None = None
        self._loop = asyncio.get_running_loop()
        self._loop.add_reader(channel.fileno(), self._read_response)

    async def wait_until_ready(self) -> None:
        """Wait until the supervisor can start a command, and set `output_pipes`."""
        if self.output_pipes:
            return
        response = await self.receive_response()
        self.output_pipes = response.descriptors
        if response.type != ResponseType.READY:
            raise SupervisorFailedError(response.value, response.error_message)
        if len(self.output_pipes) != 2:
            raise build_os_error(errno.EMFILE)
        if self.pid is None:
            self.pid = 0
            with suppress(OSError):
                self.pid = fcntl.fcntl(self.output_pipes[0], fcntl.F_GETOWN)

    async def receive_response(self) -> SandboxResponse:
        """Raises `EOFError` after the supervisor and all of its processes have exited."""
        while not self._responses:
            if self.is_disconnected:
                raise EOFError
            self._waiter = self._loop.create_future()
            await self._waiter
        return self._responses.popleft()

    def close_output_pipes(self) -> None:
        while self.output_pipes:
            os.close(self.output_pipes.pop())

    def close(self) -> None:
        """Disconnect. The supervisor then kills its command and exits."""
        self._stop_reading()
        while self._responses:
            self.output_pipes += self._responses.pop().descriptors
        self.close_output_pipes()
        self.channel.close()

    def _read_response(self) -> None:
        try:
            self._responses.append(receive_response(self.channel))
        except BlockingIOError:
            return
        except EOFError:
            self._stop_reading()
        self._wake_waiter()

    def _stop_reading(self) -> None:
        if not self.is_disconnected:
            self.is_disconnected = True
            self._loop.remove_reader(self.channel.fileno())
            self._wake_waiter()

    def _wake_waiter(self) -> None:
        if self._waiter and not self._waiter.done():
            self._waiter.set_result(None)


class SupervisorPool(Protocol):
    """What an executor needs from the sandbox that owns its supervisor."""

    async def collect_exit_messages(
        self, supervisor: SupervisorLink, exit_reason: int, started_at: float
    ) -> list[str]:
        """Return the lines to add to the stderr of a command that has just exited."""

    def release_supervisor(self, supervisor: SupervisorLink, *, is_reusable: bool) -> None: ...


class SupervisedExecutor:
    """Implements `Executor` on a `supervisor` that is ready, and returns it to `pool` on close."""

    def __init__(self, supervisor: SupervisorLink, pool: SupervisorPool, spec: ProcessSpec) -> None:
        self.stdout, self.stderr = supervisor.output_pipes
        self.on_input: Callable[[int], None] = os.close
        self.supervisor_pid = supervisor.pid
        self._supervisor = supervisor
        self._pool = pool
        self._spec = spec
        self._is_running = self._is_closed = False
        self._is_reusable = True
        self._started_at = 0.0

    def start(self, timeout_seconds: float = inf) -> None:
        self._is_reusable = False
        self._started_at = time.monotonic()
        try:
            send_request(self._supervisor.channel, (RequestType.RUN, timeout_seconds, *self._spec))
        except OSError as error:
            raise SandboxBusyError(
                "the supervisor exited before it received the command"
            ) from error
        self._is_running = True

    async def wait(self) -> ExitStatus:
        supervisor = self._supervisor
        notes = []
        try:
            # After `FAILED`, the socket closes once the supervisor's processes have exited.
            while (response := await supervisor.receive_response()).type != ResponseType.EXITED:
                if response.type != ResponseType.INPUT:
                    cause = response.error_message
                    notes = [f"workbridge: the command's supervisor failed: {cause}"]
                elif response.descriptors:
                    self.on_input(response.descriptors[0])
                else:
                    notes = ["workbridge: the worker had no descriptor for the command's input"]
                    self.kill()
            status, exit_reason = response.value, response.detail
            self._is_reusable = True
        except EOFError:  # the supervisor died, and the command with it
            is_out_of_memory = supervisor.cgroup and supervisor.cgroup.has_oom_event()
            status = -signal.SIGKILL.value
            exit_reason = ExitReason.MEMORY_LIMIT if is_out_of_memory else ExitReason.NORMAL
        self._is_running = False
        notes += await self._pool.collect_exit_messages(supervisor, exit_reason, self._started_at)
        ended_background = exit_reason == ExitReason.BACKGROUND_KILLED
        return ExitStatus(status, ended_background, notes, exit_reason == ExitReason.TIMEOUT)

    def set_timeout(self, timeout_seconds: float) -> None:
        self._send_if_running(RequestType.SET_TIMEOUT, timeout_seconds)

    def terminate(self) -> None:
        self._send_if_running(RequestType.SIGNAL, signal.SIGTERM.value)

    def kill(self) -> None:
        self._send_if_running(RequestType.SIGNAL, signal.SIGKILL.value)

    def close(self) -> None:
        if self._is_closed:
            return
        self._is_closed, self._is_running = True, False
        if self._started_at:
            self._supervisor.close_output_pipes()
        self._pool.release_supervisor(self._supervisor, is_reusable=self._is_reusable)

    def _send_if_running(self, request_type: int, value: float) -> None:
        if self._is_running:
            with suppress(OSError):  # the supervisor has exited, and so has the command
                send_request(self._supervisor.channel, (request_type, value))
