"""The control socket. Only the worker's own user can connect, and only from outside a sandbox."""

import asyncio
import os
import socket
import struct
import sys
from collections.abc import AsyncIterator, Callable
from contextlib import asynccontextmanager, suppress
from functools import partial
from pathlib import Path

import msgspec

from workbridge.limits.connections import ConnectionLimiter, LimitedConnection
from workbridge.protocol import control
from workbridge.protocol.errors import Failure
from workbridge.state import SetupError, write_private_file
from workbridge.tasks import BackgroundTasks
from workbridge.unix_sockets import open_socket_address
from workbridge.worker.control.controller import Controller, escape_surrogates

MAX_CONNECTIONS = 32
_STOP_POLL_SECONDS = 0.1
_UCRED = struct.Struct("iII")


class ControlServer:
    def __init__(
        self,
        controller: Controller,
        request_stop: Callable[[bool], None],
        dashboard_link: str | None,
    ) -> None:
        """`request_stop` takes `Stop.should_cancel_all`. Only `up` has a `dashboard_link`."""
        self._controller = controller
        self._request_stop = request_stop
        self._dashboard_link = dashboard_link
        self._handlers = BackgroundTasks()
        self._limiter = ConnectionLimiter("control-socket", MAX_CONNECTIONS)

    @asynccontextmanager
    async def listen(self, worker_directory: Path) -> AsyncIterator[None]:
        """Serve in `worker_directory`, whose lock the caller holds, inside the block."""
        socket_path = worker_directory / control.SOCKET_NAME
        status_path = worker_directory / control.WORKSPACES_FILE_NAME

        def write_status() -> None:
            with suppress(OSError):  # On a full disk, clients only lose their default workspace.
                status_json = msgspec.json.encode(self._controller.get_status())
                write_private_file(status_path, status_json.decode())

        socket_path.unlink(missing_ok=True)
        listener = socket.socket(socket.AF_UNIX)
        with open_socket_address(socket_path) as address:
            listener.bind(address)
        socket_path.chmod(0o600)
        # With `cleanup_socket`, the loop would look up `address`, whose descriptor is closed.
        server = await asyncio.get_running_loop().create_unix_server(
            self._create_protocol, sock=listener, cleanup_socket=False
        )
        write_status()
        self._controller.on_change.append(write_status)
        try:
            yield
        finally:
            server.close()
            socket_path.unlink(missing_ok=True)
            status_path.unlink(missing_ok=True)
            await self._handlers.close()

    def _create_protocol(self) -> LimitedConnection:
        connection = LimitedConnection(self._limiter)
        accept = partial(self._accept, connection)
        return connection.wrap(asyncio.StreamReaderProtocol(asyncio.StreamReader(), accept))

    def _accept(
        self,
        connection: LimitedConnection,
        reader: asyncio.StreamReader,
        writer: asyncio.StreamWriter,
    ) -> None:
        task = self._handlers.spawn(self._serve_connection(connection, reader, writer))
        task.add_done_callback(lambda _: writer.close())

    async def _serve_connection(
        self,
        connection: LimitedConnection,
        reader: asyncio.StreamReader,
        writer: asyncio.StreamWriter,
    ) -> None:
        def send_result(result: object = None, error: str | None = None) -> None:
            if not writer.is_closing():
                writer.write(msgspec.json.encode(control.ControlResponse(result, error)) + b"\n")

        try:
            is_owner = _is_owner(writer.get_extra_info("socket"))
            if not (line := await reader.readline()):
                return
            connection.record_request()
            connection.try_claim("owner")
            if not is_owner:
                raise SetupError("Only the worker's owner can use this, from outside any sandbox.")
            request = msgspec.json.decode(line, type=control.ControlRequest)
            if isinstance(request, control.Stop):
                # Never closed: the client sees the end of file once this process has exited.
                os.dup(writer.get_extra_info("socket").fileno())
                await self._report_stop(request, send_result)
            else:
                send_result(await self._handle_request(request))
        except (SetupError, Failure, OSError, ValueError, msgspec.DecodeError) as error:
            send_result(error=escape_surrogates(str(error)))

    async def _handle_request(self, request: control.ControlRequest) -> object:
        controller = self._controller
        match request:
            case control.GetStatus():
                return controller.get_status()
            case control.ListRequests():
                return controller.list_requests(request)
            case control.GetDashboardLink() if self._dashboard_link:
                return self._dashboard_link
            case control.Decide():
                report = await controller.decide(request)
            case control.AddWorkspace():
                report = controller.add_workspace(request)
            case control.RemoveWorkspace():
                report = controller.remove_workspace(request)
            case control.Reload():
                report = controller.reload()
            case _:
                raise SetupError(
                    "This worker has no gateway of its own. Open its gateway's dashboard at "
                    + controller.get_status().url.removesuffix("v1")
                )
        return control.ChangeReport(list(map(escape_surrogates, report.messages)))

    async def _report_stop(
        self, request: control.Stop, send_result: Callable[[object], None]
    ) -> None:
        """Stop the worker, and send its running operations whenever they change, until it ends."""
        self._request_stop(request.should_cancel_all)
        reported = None
        while True:
            if (running := self._controller.worker.operations.list_running()) != reported:
                send_result(reported := running)
            await asyncio.sleep(_STOP_POLL_SECONDS)


def _is_owner(connection: socket.socket) -> bool:
    """Whether the peer has this process's user id, and is not in a nested PID namespace.

    The state directory's mode and the sandbox's mounts already hide the socket. This check holds
    even if a setting mounts it: every command has a PID namespace of its own.
    """
    if sys.platform != "linux":
        return True
    credentials = connection.getsockopt(socket.SOL_SOCKET, socket.SO_PEERCRED, _UCRED.size)
    pid, user_id, _ = _UCRED.unpack(credentials)
    if user_id != os.geteuid():
        return False
    if pid == 0:  # The peer is outside the worker's own namespace, such as a container.
        return True
    try:
        status_lines = Path(f"/proc/{pid}/status").read_bytes().splitlines()
        own_lines = Path("/proc/self/status").read_bytes().splitlines()
    except OSError:
        return False
    return _get_namespace_depth(status_lines) == _get_namespace_depth(own_lines)


def _get_namespace_depth(status_lines: list[bytes]) -> int:
    return next(len(line.split()) for line in reversed(status_lines) if line.startswith(b"NSpid:"))
