"""The types through which the rest of the worker uses sandboxes, whatever the backend."""

import socket
from collections.abc import Awaitable, Callable, Mapping, Sequence
from dataclasses import dataclass, field
from math import inf
from pathlib import Path
from typing import Protocol

from workbridge.protocol.claims import IsolationKey
from workbridge.worker.sandbox.inside.wire import ProcessSpec as ProcessSpec
from workbridge.worker.sandbox.settings import SandboxSettings
from workbridge.worker.workdir import Workdir
lazy from workbridge.worker.sandbox.guard.registry import GuardRegistry


class SandboxBusyError(Exception):
    """A transient failure to start a command: resource exhaustion, or a SIGKILL. Nothing ran."""


class SandboxBrokenError(Exception):
    """A permanent failure to start a command. The message gives the cause and the fix."""


@dataclass(frozen=True)
class ExitStatus:
    status: int
    """The shell's exit code, or the negated number of the signal that terminated it."""
    ended_background: bool = False
    """Whether other processes were still running when the shell exited, and were killed."""
    notes: Sequence[str] = ()
    """Lines for the command's stderr, such as a limit that it exceeded or a reverted change."""
    timed_out: bool = False
    """Whether the supervisor killed it at the executor's timeout."""


class Executor(Protocol):
    """Runs one command. It has no effect before `start`."""

    stdout: int
    stderr: int
    """The non-blocking read ends of the command's pipes. `close` closes them."""
    on_input: Callable[[int], None]
    """If the spec has a stdin or a terminal, `wait` passes its other end to this, which owns it."""
    supervisor_pid: int | None
    """The ancestor of all of the command's processes, in the worker's pid namespace, if known."""

    def start(self, timeout_seconds: float = inf) -> None:
        """Start the command. `SandboxBusyError` means that it certainly did not run.

        It is killed shortly after `timeout_seconds`, even if this process is suspended.
        """

    def set_timeout(self, timeout_seconds: float) -> None:
        """Replace the timeout of `start` by one that starts now."""

    async def wait(self) -> ExitStatus:
        """Return after the last process has exited, so that the pipes receive no more output."""

    def terminate(self) -> None:
        """Send SIGTERM to every process of the command."""

    def kill(self) -> None:
        """Send SIGKILL to every process of the command."""

    def close(self) -> None:
        """Kill any remaining process and release the executor. Required even without `start`."""


type ConnectionHandler = Callable[[socket.socket], Awaitable[None]]
type ListenerAddress = int | str | socket.socket


@dataclass(frozen=True)
class SandboxExtensionConfig:
    """What an extension adds to one sandbox. Its listeners are the only routes out of it."""

    listeners: Mapping[ListenerAddress, ConnectionHandler] = field(default_factory=dict)
    """Connection handlers, by port of the private loopback, by name of a Unix socket in the run
    directory, or by a listening socket, which the sandbox closes. A handler gets a non-blocking
    socket, and is cancelled when the sandbox stops.
    """
    files: Mapping[str, bytes] = field(default_factory=dict)
    """Read-only files for the run directory. Those under `bin/` are executable and on PATH."""
    environment: Mapping[str, str] = field(default_factory=dict)
    git_config: Sequence[tuple[str, str]] = ()
    read_only: Sequence[Path] = ()
    """Host paths to mount read-only, such as a CA bundle."""
    notes: Callable[[float], Sequence[str]] | None = None
    """Returns lines for a finished command's stderr, given its `time.monotonic()` start time."""
    on_refused_port: Callable[[int], None] | None = None
    """Called with a closed port of the private loopback, soon after a command connected to it."""
    is_outdated: Callable[[], bool] = lambda: False
    """Whether a reload has changed a setting that takes effect only in a new sandbox."""


type SandboxExtension = Callable[[Workdir, Path], SandboxExtensionConfig]
"""Called when a sandbox starts, with its workdir and its run directory's path inside it."""


class Ports(Protocol):
    """The TCP ports of a sandbox's private network, except the worker's own."""

    async def connect(self, port: int) -> socket.socket:
        """Return a non-blocking connection to `port`. Raises `OSError`."""

    async def list_ports(self) -> list[int]:
        """Return the TCP ports on which commands listen, in ascending order."""


class Sandboxes(Protocol):
    """All of a worker's sandboxes: one per isolation key, started on demand."""

    @property
    def guards(self) -> GuardRegistry:
        """Commands are guarded by their sandbox. Any other writer must use its checkout's guard."""

    def set_settings(
        self, settings: SandboxSettings, by_workspace: Mapping[str, SandboxSettings]
    ) -> None:
        """Apply `settings`, or its workspace id's entry of `by_workspace`, to each later command.

        Running commands are not affected. `sandbox` and `network` must not change.
        """

    async def probe(self) -> None:
        """Run a command in a temporary sandbox. Raises the errors that `acquire` does."""

    async def acquire(self, workdir: Workdir, build_spec: Callable[[], ProcessSpec]) -> Executor:
        """Prepare a command in `workdir`, without starting it.

        `build_spec` is called once the sandbox is running, so the command may name files in its
        run directory, whose path can change when the sandbox restarts.

        Raises `SandboxBusyError` or `SandboxBrokenError`, or `Failure` if `workdir.root` is gone.
        """

    def get_ports(self, key: IsolationKey) -> Ports | None:
        """Return None unless a command runs in a sandbox of `key` that has a private network."""

    async def discard(self, workdir: Workdir) -> None:
        """Stop the sandbox of a workdir that is being removed, and delete its private /tmp."""

    async def close(self) -> None:
        """Stop every sandbox, and return after all of their processes have exited."""
