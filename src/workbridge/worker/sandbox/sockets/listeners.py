"""Accepts the connections that a sandbox's commands make to the worker.

All listeners share a fraction of the process's descriptors. Connections beyond a listener's share
wait in its backlog, and it closes those of its own that wait in a `reclaimable_timeout`.
"""

import asyncio
import socket
import time
from collections.abc import AsyncIterator, Coroutine
from contextlib import asynccontextmanager, suppress
from contextvars import ContextVar
from pathlib import Path

from workbridge.limits.connections import SHARE_RATIO, get_descriptor_limit
from workbridge.limits.overloads import report_overload
from workbridge.tasks import BackgroundTasks, wait_readable
from workbridge.unix_sockets import open_socket_address
from workbridge.worker.sandbox.interface import ConnectionHandler

_MAX_CONNECTIONS = 512
# A listener may have this many whatever the others have.
_MIN_CONNECTIONS = 4
# A tunnel takes two descriptors, so the connections of all listeners take a quarter of them.
_DESCRIPTORS_PER_CONNECTION = 8
_ACCEPT_RETRY_SECONDS = 0.05
_RECLAIM_AFTER_SECONDS = 1.0
# Time to forward what a command sent just before it exited.
_LINGER_SECONDS = 2.0

_all_connections: set[asyncio.Task[None]] = set()
_reclaimable_waits: ContextVar[dict[asyncio.Timeout, float]] = ContextVar("reclaimable_waits")
"""The start time of each `reclaimable_timeout` of the current task's listener."""


@asynccontextmanager
async def reclaimable_timeout(seconds: float) -> AsyncIterator[None]:
    """As `asyncio.timeout`, but it expires early if the connection's listener is at its limit."""
    waits = _reclaimable_waits.get({})
    async with asyncio.timeout(seconds) as timeout:
        waits[timeout] = time.monotonic()
        try:
            yield
        finally:
            del waits[timeout]


class SandboxListeners:
    def __init__(self) -> None:
        self._tasks = BackgroundTasks()
        self._owned_connections: set[asyncio.Task[None]] = set()
        """The handlers of the connections whose command may still be running."""
        self._has_commands = True

    def serve_socket(self, listener: socket.socket, handler: ConnectionHandler) -> None:
        """Run `handler` for each connection to `listener`, which `close` closes."""
        listener.setblocking(False)
        self.spawn_with_socket(self._accept_forever(listener, handler), listener)

    def serve_path(self, path: Path, handler: ConnectionHandler) -> None:
        """Create a Unix socket at `path`, and run `handler` for each connection."""
        listener = socket.socket(socket.AF_UNIX)
        self.serve_socket(listener, handler)
        with open_socket_address(path) as address:
            listener.bind(address)
        path.chmod(0o666)  # commands may run as another user; a parent directory is private
        listener.listen(1024)

    def set_has_commands(self, has_commands: bool) -> None:
        """While it is False, every connection is closed after `_LINGER_SECONDS`."""
        self._has_commands = has_commands
        while self._owned_connections and not has_commands:
            task = self._owned_connections.pop()
            task.get_loop().call_later(_LINGER_SECONDS, task.cancel)

    async def close(self) -> None:
        """Cancel every handler and close every socket."""
        await self._tasks.close()

    def spawn_with_socket(
        self, coroutine: Coroutine[None, None, None], owned_socket: socket.socket
    ) -> asyncio.Task[None]:
        """`owned_socket` is closed when the task ends, even if it is cancelled before it starts."""
        task = self._tasks.spawn(coroutine)
        task.add_done_callback(lambda _: owned_socket.close())
        return task

    async def _accept_forever(self, listener: socket.socket, handler: ConnectionHandler) -> None:
        connections: set[asyncio.Task[None]] = set()
        _reclaimable_waits.set({})  # The handlers' tasks inherit it.
        while True:
            await wait_readable(listener.fileno())
            while not _has_share(len(connections)):
                _reclaim_connections(len(connections))
                await asyncio.wait(
                    connections, timeout=_ACCEPT_RETRY_SECONDS, return_when=asyncio.FIRST_COMPLETED
                )
            try:
                connection, _ = listener.accept()
            except OSError:  # usually, no descriptor is available
                await asyncio.sleep(_ACCEPT_RETRY_SECONDS)
                continue
            connection.setblocking(False)
            task = self.spawn_with_socket(_handle_connection(connection, handler), connection)
            for tasks in connections, self._owned_connections, _all_connections:
                tasks.add(task)
                task.add_done_callback(tasks.discard)
            self.set_has_commands(self._has_commands)


def _has_share(connection_count: int) -> bool:
    """Whether a listener that has `connection_count` connections may accept another."""
    if connection_count < _MIN_CONNECTIONS:
        return True
    free_count = get_descriptor_limit() // _DESCRIPTORS_PER_CONNECTION - len(_all_connections)
    return connection_count < min(_MAX_CONNECTIONS, SHARE_RATIO * free_count)


def _reclaim_connections(connection_count: int) -> None:
    report_overload(
        "sandbox-connections",
        f"The commands of one sandbox have {connection_count} connections open to the proxy or the "
        "worker, so further ones wait. Cancel those commands, or raise the worker's `ulimit -n`.",
    )
    cutoff = time.monotonic() - _RECLAIM_AFTER_SECONDS
    for timeout, started_at in _reclaimable_waits.get().items():
        if started_at > cutoff:
            break
        if not timeout.expired():
            timeout.reschedule(0)


async def _handle_connection(connection: socket.socket, handler: ConnectionHandler) -> None:
    with suppress(ConnectionError):
        await handler(connection)
