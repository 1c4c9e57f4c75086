"""The worker's end of a connection from `client.bash`. Everything that it receives is untrusted.

That client consists of builtins, because starting Python takes several times as long as a call.
Bash can connect only by TCP, and its strings end at a NUL byte, so a NUL ends every field. The
worker's messages are one field, whose first character is the type.
"""

import asyncio
import re
import socket
from pathlib import Path

from workbridge.protocol.errors import Failure
from workbridge.protocol.fields import KIB
from workbridge.protocol.output import STDERR, STDOUT
from workbridge.tasks import wait_readable

TOOL_MARKER_DESCRIPTOR = 173
"""Open in a process from before it sends a tool call, so that `idle_detection` can find it."""

# The types 1 and 2 are followed by text for the descriptor with that number.
_EXIT = 3  # followed by the status
_CONFIRM = 4  # The client responds with an empty field.
_SEND_CONTEXT = 5  # The client responds with its directory, its variables and an empty field.
_COPY = 6  # followed by a descriptor and a size. The client copies that many bytes, and confirms.
# Bash reads text with one system call per byte, and old versions alter \x01 and \x7f.
_INLINE_TEXT = re.compile(rb"[^\0\x01\x7f]{0,2048}")
_MAX_FIELD_BYTES = 256 * KIB
# Read once, so that an upgrade of the installation does not change a running worker's client.
_CLIENT_TEMPLATE = Path(__file__).with_name("client.bash").read_bytes()


def build_client_script(port: int) -> bytes:
    """Return `client.bash` for a worker that listens on `port` of the loopback interface."""
    script = _CLIENT_TEMPLATE.replace(b"@MARKER@", b"%d" % TOOL_MARKER_DESCRIPTOR)
    return script.replace(b"@PORT@", b"%d" % port)


class ShellPeer:
    def __init__(self, connection: socket.socket) -> None:
        self.pid = 0
        """The pid that the client claims, in its own pid namespace. Set by `receive_request`."""
        self._connection = connection
        self._buffer = bytearray()
        self._unread_argument_count = 0
        connection.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)

    async def receive_request(self) -> tuple[bytes, bytes]:
        """Return the secret and the verb. The handler of the verb receives its arguments."""
        secret, pid, field_count, verb = [await self._receive_until(b"\0", KIB) for _ in range(4)]
        if not (pid.isdigit() and field_count.isdigit()):
            raise Failure("BAD_REQUEST", "The request lacks a pid or an argument count.")
        self.pid, self._unread_argument_count = int(pid), int(field_count) - 1
        return secret, verb

    async def receive_argument(self, max_bytes: int = _MAX_FIELD_BYTES) -> bytes:
        self._unread_argument_count -= 1
        return await self._receive_until(b"\0", max_bytes, "An argument")

    async def receive_arguments(self) -> list[bytes]:
        """Return all of the remaining arguments."""
        arguments, remaining_bytes = [], _MAX_FIELD_BYTES
        try:
            while self._unread_argument_count > 0:
                arguments.append(await self.receive_argument(remaining_bytes))
                remaining_bytes -= len(arguments[-1]) + 1
        except Failure:  # Its message has `remaining_bytes` as the limit.
            message = f"The arguments exceed {_MAX_FIELD_BYTES} bytes in total."
            raise Failure("REQUEST_TOO_LARGE", message) from None
        return arguments

    async def request_context(self, max_bytes: int) -> bytes:
        """Return the client's working directory and each `NAME=value`, separated by NUL."""
        await self._send_message(_SEND_CONTEXT)
        context = await self._receive_until(b"\0\0", max_bytes, "The environment")
        directory, separator, variables = context.partition(b"\0")
        return directory.removesuffix(b"\n") + separator + variables

    async def write_output(self, stream: int, data: bytes) -> None:
        """Make the client write `data` to `stream`, which is `STDOUT` or `STDERR`."""
        if _INLINE_TEXT.fullmatch(data):
            await self._send_message(stream, data)
        else:
            await self._send_message(_COPY, b"%d%d\0%b" % (stream, len(data), data), end=b"")
            await self._receive_until(b"\0", 0)  # `head` might consume a message that followed.

    async def print_stdout(self, line: str) -> None:
        await self.write_output(STDOUT, f"{line}\n".encode())

    async def print_stderr(self, line: str) -> None:
        await self.write_output(STDERR, f"{line}\n".encode(errors="replace"))

    async def flush_output(self) -> None:
        """Wait until the client has written all the output that was sent to it."""
        await self._send_message(_CONFIRM)
        await self._receive_until(b"\0", 0)

    async def send_exit(self, status: int) -> None:
        await self._send_message(_EXIT, b"%d" % status)

    async def wait_for_disconnect(self) -> None:
        """The client sends nothing unless it is asked to, so any input counts as the end."""
        await wait_readable(self._connection.fileno())

    async def _send_message(self, message_type: int, body: bytes = b"", end: bytes = b"\0") -> None:
        message = b"%d%b%b" % (message_type, body, end)
        await asyncio.get_running_loop().sock_sendall(self._connection, message)

    async def _receive_until(
        self, terminator: bytes, max_bytes: int, description: str = "A field"
    ) -> bytes:
        """Return the bytes before `terminator`. `description` names them in a size error."""
        buffer, search_start, search_end = self._buffer, 0, max_bytes + len(terminator)
        while (index := buffer.find(terminator, search_start, max(0, search_end))) < 0:
            if len(buffer) >= search_end:
                message = f"{description} is too large; the limit is {max_bytes} bytes."
                raise Failure("REQUEST_TOO_LARGE", message)
            search_start = max(0, len(buffer) - len(terminator))
            buffer += await self._receive_chunk()
        field = bytes(buffer[:index])
        del buffer[: index + len(terminator)]
        return field

    async def _receive_chunk(self) -> bytes:
        while True:
            try:
                if chunk := self._connection.recv(_MAX_FIELD_BYTES // 4):
                    return chunk
                raise ConnectionError("the command closed the connection")
            except BlockingIOError:
                # Bash cannot disable Nagle's algorithm, so its next write may be waiting for this.
                if hasattr(socket, "TCP_QUICKACK"):
                    self._connection.setsockopt(socket.IPPROTO_TCP, socket.TCP_QUICKACK, 1)
                await wait_readable(self._connection.fileno())
