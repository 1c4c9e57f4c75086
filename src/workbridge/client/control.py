"""The client of a local worker's control socket."""

import socket
from collections.abc import Generator
from contextlib import closing, suppress
from pathlib import Path
from typing import Any, NamedTuple

import msgspec

from workbridge.client.address import normalize_url
from workbridge.client.errors import WorkbridgeError
from workbridge.protocol import control
from workbridge.state import get_state_directory
from workbridge.unix_sockets import open_socket_address

RESPONSE_TIMEOUT_SECONDS = 60


class ControlClient:
    """Its methods raise `WorkbridgeError` if the worker refuses a request or does not respond."""

    def __init__(self, worker_directory: Path) -> None:
        self.worker_id = worker_directory.name
        self._socket_path = worker_directory / control.SOCKET_NAME

    @property
    def is_listening(self) -> bool:
        """False if the worker is not running. One that was killed leaves its socket file."""
        with suppress(FileNotFoundError, ConnectionRefusedError), self._connect():
            return True
        return False

    def send_request[T](self, request: control.ControlRequest, result_type: type[T]) -> T:
        with closing(self.stream_results(request, result_type, RESPONSE_TIMEOUT_SECONDS)) as stream:
            for result in stream:
                return result
        raise WorkbridgeError(f"Worker {self.worker_id} stopped before it responded")

    def stream_results[T](
        self, request: control.ControlRequest, result_type: type[T], timeout: float | None
    ) -> Generator[T]:
        """Yield each result until the worker closes the connection."""
        response_type: Any = control.ControlResponse[result_type]  # type: ignore[valid-type]
        try:
            with self._connect() as connection, connection.makefile("rb") as reader:
                connection.settimeout(timeout)
                connection.sendall(msgspec.json.encode(request) + b"\n")
                for line in reader:
                    response = msgspec.json.decode(line, type=response_type)
                    if response.error is not None:
                        raise WorkbridgeError(response.error)
                    yield response.result
        except UnicodeEncodeError:
            raise WorkbridgeError("An argument or the current directory is not UTF-8") from None
        except OSError as error:
            raise WorkbridgeError(f"No response from worker {self.worker_id}: {error}") from None

    def _connect(self) -> socket.socket:
        connection = socket.socket(socket.AF_UNIX)
        try:
            with open_socket_address(self._socket_path) as address:
                connection.connect(address)
        except OSError:
            connection.close()
            raise
        return connection


def list_running_workers(subdirectory: str = "*") -> list[ControlClient]:
    """Return the state directory's running workers. The `subdirectory` "up" selects `up`'s."""
    socket_paths = sorted(get_state_directory().glob(f"{subdirectory}/*/{control.SOCKET_NAME}"))
    clients = (ControlClient(path.parent) for path in socket_paths)
    return [client for client in clients if client.is_listening]


def find_running_worker(worker_id: str | None) -> ControlClient:
    """Return the running worker `worker_id` or, if that is None, the only running worker."""
    clients = [client for client in list_running_workers() if worker_id in (None, client.worker_id)]
    if len(clients) > 1:
        worker_ids = ", ".join(client.worker_id for client in clients)
        raise WorkbridgeError(f"Several workers are running; choose with --worker-id: {worker_ids}")
    if not clients:
        name = f"Worker {worker_id} is not" if worker_id else "No worker is"
        raise WorkbridgeError(
            f"{name} running with the state directory {get_state_directory()}. "
            "Start one with `workbridge up`"
        )
    return clients[0]


class WorkspaceLocation(NamedTuple):
    workspace_id: str
    relative_path: Path


def locate_directory(directory: Path, gateway_url: str) -> WorkspaceLocation | None:
    """Return the workspace that contains `directory`, of a local worker of `gateway_url`."""
    for path in get_state_directory().glob(f"*/*/{control.WORKSPACES_FILE_NAME}"):
        with suppress(FileNotFoundError):  # The worker has just stopped.
            status = msgspec.json.decode(path.read_bytes(), type=control.ControlStatus)
            if normalize_url(status.url) != gateway_url:
                continue
            for workspace in status.workspaces:
                if directory.is_relative_to(workspace.directory):
                    relative_path = directory.relative_to(workspace.directory)
                    return WorkspaceLocation(workspace.id, relative_path)
    return None
