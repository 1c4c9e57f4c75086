"""The worker's end of a connection from `inside`. Everything that it receives is untrusted."""

import asyncio
import socket

from workbridge.protocol.errors import Failure
from workbridge.protocol.fields import KIB
from workbridge.worker.channel import inside


class ChannelPeer:
    """Exchanges the messages that `inside` defines with one client process."""

    def __init__(self, connection: socket.socket) -> None:
        self._connection = connection
        self._loop = asyncio.get_running_loop()

    async def receive_request(self) -> tuple[bytes, bytes]:
        """Return the secret and the verb."""
        secret, _, verb = (await self.receive(KIB))[1].partition(b"\0")
        return secret, verb

    async def send(self, message_type: int, payload: bytes = b"") -> None:
        await self._loop.sock_sendall(
            self._connection, inside.encode_message(message_type, payload)
        )

    async def receive(self, max_bytes: int) -> tuple[int, bytes]:
        """Return the next type and payload."""
        header = await self._read_exactly(inside.HEADER_BYTES)
        if (size := int.from_bytes(header[1:], "big")) > max_bytes:
            message = f"The message is {size} bytes; the limit is {max_bytes}."
            raise Failure("REQUEST_TOO_LARGE", message)
        return header[0], await self._read_exactly(size)

    async def print_stderr(self, line: str) -> None:
        await self.send(inside.STDERR, f"{line}\n".encode(errors="replace"))

    async def send_exit(self, status: int) -> None:
        await self.send(inside.EXIT, bytes([status]))

    async def _read_exactly(self, size: int) -> bytes:
        data = bytearray()
        while len(data) < size:
            chunk_size = min(size - len(data), inside.CHUNK_BYTES)
            if not (chunk := await self._loop.sock_recv(self._connection, chunk_size)):
                raise ConnectionError("the command closed the connection")
            data += chunk
        return bytes(data)
