"""Messages between the worker and a zygote or a supervisor, over a Unix stream socket.

Requests go into the sandbox and are marshalled. A response is three integers, followed by an error
message if it is `FAILED`, so the worker never deserializes structured data from a sandbox.
"""

import marshal
import select
import socket
import struct
from array import array
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple, TypedDict

MAX_ERROR_BYTES = 1000

_REQUEST_HEADER = struct.Struct("I")
_RESPONSE = struct.Struct("iii")
_SEND_TIMEOUT_MS = 5000
_MAX_DESCRIPTORS = 4
_ANCILLARY_BYTES = socket.CMSG_SPACE(4 * _MAX_DESCRIPTORS)
_CLOSE_ON_EXEC = getattr(socket, "MSG_CMSG_CLOEXEC", 0)  # macOS has no such flag
_BLOCKING = int(socket.MSG_WAITALL | _CLOSE_ON_EXEC)
_NONBLOCKING = int(socket.MSG_DONTWAIT | _CLOSE_ON_EXEC)


REFUSAL_MONITOR_PORT = 0
"""In `SandboxSetup.ports`, it requests a raw socket that receives the loopback's TCP packets."""


class PrivateDirectorySetup(TypedDict):
    """How to mount the private HOME or /tmp at `path`, to which the listed paths are relative."""

    path: str
    source: str
    """Another path of the private directory, at which nothing covers its contents."""
    mounts: list[str]
    """The paths that keep what bubblewrap has mounted there."""
    fixed_directories: list[str]
    """The directories that commands cannot rename, with parents listed first."""
    merged_directories: list[str]
    """The directories whose entries are in `mounts`, and from which unused mount points go."""
    files: dict[str, bytes | None]
    """Copies of the owner's settings, or None for none. They replace nothing a command wrote."""


class SandboxSetup(TypedDict):
    """The first request to a zygote."""

    confined: bool
    """Whether the zygote runs in bubblewrap's namespaces."""
    root: str
    shell: str
    environment: dict[str, str]
    private_network: bool
    ports: list[int]
    """The ports of the private loopback on which the worker accepts connections."""
    user: tuple[int, int] | None
    """The user id and group id of commands, if they differ from the worker's."""
    identities: dict[str, tuple[int, int]]
    """The expected device and inode numbers of mounted directories, by path."""
    mount_identities: dict[str, tuple[int, int]]
    """Likewise for each mount point whose source a command could have replaced."""
    private_directories: list[PrivateDirectorySetup]
    """Those that contain mount points, with a nested one listed first."""
    socket_paths: list[str]
    """The paths at and beneath which commands may connect to any Unix socket."""
    max_memory: int
    max_processes: int
    descriptor_limit: int | None
    """The soft RLIMIT_NOFILE of commands, if it differs from the worker's."""


class ProcessSpec(NamedTuple):
    """A command to run with `bash -c`."""

    command: str
    env: Mapping[str, str] = frozendict()
    """Variables to add to the sandbox's environment."""
    cwd: str = ""
    """The working directory, absolute or relative to the workdir's root."""
    caller_env: Mapping[str, str] = frozendict()
    """Variables with arbitrary names, which bash must inherit. `env` takes precedence."""
    has_stdin: bool = False
    """Whether stdin is a pipe from the worker. Otherwise it is empty, or the terminal."""
    terminal: tuple[int, int] | None = None
    """The columns and rows of a terminal that replaces stdin, stdout and stderr."""
    omitted_env: Mapping[str, str] = frozendict()
    """Variables to remove from the sandbox's environment, if they have these values."""
    inherits_env: bool = True
    """If false, `caller_env` replaces the sandbox's environment, including `PWD`."""


class RequestType:
    """The first item of every request after the `SandboxSetup`."""

    FORK_SUPERVISOR = 1  # to a zygote, with the supervisor's socket and optionally `cgroup.procs`
    SET_MOUNTS = 2  # to a zygote, with a list of (path, ProtectiveMountType)
    RUN = 3  # to a supervisor, with a timeout and the fields of a ProcessSpec
    SIGNAL = 4  # to a supervisor, with the signal number
    SET_TIMEOUT = 5  # to a supervisor, with the seconds from now until it kills its command
    OPEN_LOOPBACK = 10  # to a zygote, with a LoopbackResource and a socket for the response
    COVER_DIRECTORY = 21  # to a zygote, with a path, the paths in it to keep, and a detached mount
    SET_MASKS = 20  # as SET_MOUNTS, for a separate list


class LoopbackResource:
    """A descriptor that belongs to the sandbox's network namespace."""

    IPV4_SOCKET = 1
    IPV6_SOCKET = 2
    IPV4_TABLE = 3  # /proc/net/tcp
    IPV6_TABLE = 4


class ProtectiveMountType:
    """The effect of a protective mount on the path that it covers."""

    FIXED = 1  # the path cannot be renamed or removed
    READ_ONLY = 2
    HIDDEN = 3
    MASKED = 4  # the file is replaced by the one at its path under `MASK_DIRECTORY`
    PINNED = 20  # as FIXED for a directory, but files can still be renamed into it and out of it
    SHADOWED = 21  # the path leads to its namesake in `SHADOW_DIRECTORY`


class ResponseType:
    DONE = 1  # from a zygote; for each of `ports`, with its listening socket
    FAILED = 2  # on a supervisor's socket, with the errno (or 0) and an error message
    READY = 3  # from a supervisor, with the next command's stdout and stderr
    EXITED = 4  # from a supervisor, with the exit status and the ExitReason
    INPUT = 5  # from a supervisor, with the other end of the running command's stdin or terminal


class ExitReason:
    NORMAL = 0
    BACKGROUND_KILLED = 1  # the shell exited, and its remaining processes were killed
    MEMORY_LIMIT = 2
    PROCESS_LIMIT = 3
    TIMEOUT = 4


class SandboxResponse(NamedTuple):
    """`ResponseType` gives the meaning of the other fields."""

    type: int
    value: int
    detail: int
    descriptors: list[int]
    error_message: str = ""


def send_request(channel: socket.socket, request: Any, descriptors: Sequence[int] = ()) -> None:
    body = marshal.dumps(request)
    _send_bytes(channel, _REQUEST_HEADER.pack(len(body)) + body, descriptors)


def receive_request(channel: socket.socket) -> tuple[Any, list[int]]:
    """Wait for a request and its descriptors. Raises `EOFError` if the worker has disconnected."""
    header, descriptors = _receive_bytes(channel, _REQUEST_HEADER.size, _BLOCKING)
    (length,) = _REQUEST_HEADER.unpack(header)
    return marshal.loads(channel.recv(length, _BLOCKING)), descriptors


def send_response(
    channel: socket.socket,
    response_type: int,
    value: int = 0,
    detail: int = 0,
    descriptors: Sequence[int] = (),
) -> None:
    _send_bytes(channel, _RESPONSE.pack(response_type, value, detail), descriptors)


def send_failure(channel: socket.socket, error_number: int, error_message: str) -> None:
    """Send `FAILED`. It is one write, so the worker receives it whole without blocking."""
    body = error_message.encode(errors="replace")[:MAX_ERROR_BYTES]
    channel.sendall(_RESPONSE.pack(ResponseType.FAILED, error_number, len(body)) + body)


def receive_response(channel: socket.socket) -> SandboxResponse:
    """Raises `BlockingIOError` if none has arrived, and `EOFError` if the peer has disconnected.

    The kernel drops descriptors that would exceed the receiver's RLIMIT_NOFILE.
    """
    data, descriptors = _receive_bytes(channel, _RESPONSE.size, _NONBLOCKING)
    response_type, value, detail = _RESPONSE.unpack(data)
    error_message = ""
    if response_type == ResponseType.FAILED and 0 < detail <= MAX_ERROR_BYTES:
        error_message = channel.recv(detail, _NONBLOCKING).decode(errors="replace")
    return SandboxResponse(response_type, value, detail, descriptors, error_message)


def _send_bytes(channel: socket.socket, data: bytes, descriptors: Sequence[int]) -> None:
    if descriptors:
        data = data[socket.send_fds(channel, [data], descriptors) :]
    while data:
        try:
            data = data[channel.send(data) :]
        except BlockingIOError:
            # The worker's event loop makes the socket non-blocking, and a long command exceeds its
            # buffer. The supervisor is already reading.
            poller = select.poll()
            poller.register(channel, select.POLLOUT)
            if not poller.poll(_SEND_TIMEOUT_MS):
                raise


def _receive_bytes(channel: socket.socket, size: int, flags: int) -> tuple[bytes, list[int]]:
    try:
        data, ancillary, _, _ = channel.recvmsg(size, _ANCILLARY_BYTES, flags)
    except ConnectionResetError:
        raise EOFError from None
    if len(data) < size:
        raise EOFError
    return data, list(array("i", ancillary[0][2])) if ancillary else []
