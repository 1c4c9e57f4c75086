"""The listening socket, and how to close it without failing a call.

Closing a listening socket resets the connections that the kernel has completed and the program has
not yet accepted. A proxy has sent its request on those, so it cannot try another replica and
returns 502. The socket therefore first drops new SYN packets, and closes once it has accepted its
backlog. A client whose SYN was dropped retransmits it a second later, is refused, and can safely
try another replica.

An accepted connection may not have delivered its request yet, so a drain also needs to know which
connections are new.
"""

import asyncio
import ctypes
import socket
import struct
import sys
from contextlib import suppress

from aiohttp import web

from workbridge.limits.connections import ConnectionLimiter, LimitedConnection, get_descriptor_limit
from workbridge.state import SetupError

ACCEPT_BACKLOG_SECONDS = 0.025

# Linux's values. A Python that was built with old headers has no `socket.TCP_USER_TIMEOUT`.
_TCP_USER_TIMEOUT = 18
_SO_ATTACH_FILTER = 26
# Classic BPF, run on each TCP header.
_DROP_SYN_FILTER = (
    (0x30, 0, 0, 13),  # load the flags
    (0x45, 0, 1, 0x02),  # if SYN is set,
    (0x06, 0, 0, 0),  # drop the packet;
    (0x06, 0, 0, 0xFFFFFFFF),  # else keep all of it
)


class Listener:
    address: tuple[str, int]
    """The bound host and port. Set by `open`."""

    def __init__(self) -> None:
        self._server: asyncio.Server | None = None
        # The other descriptors are for the store and, in `up`, the worker.
        self._limiter = ConnectionLimiter("gateway", get_descriptor_limit() // 2)

    async def open(
        self, http_server: web.Server, host: str, port: int, stall_timeout_ms: int
    ) -> None:
        """Accept connections for `http_server`. Raises `SetupError` if the address is unusable.

        On Linux, a connection is aborted if its peer accepts no pending data for
        `stall_timeout_ms`.
        """

        def create_protocol() -> LimitedConnection:
            return LimitedConnection(self._limiter).wrap(http_server())

        loop = asyncio.get_running_loop()
        try:
            self._server = await loop.create_server(create_protocol, host, port, backlog=4096)
        except OSError as error:
            raise SetupError(
                f"Cannot listen on {host}:{port}: {error.strerror}. See --port."
            ) from None
        self.address = self._server.sockets[0].getsockname()[:2]
        if sys.platform == "linux":
            timeout_ms = min(stall_timeout_ms, 2**31 - 1)
            self._set_socket_option(socket.IPPROTO_TCP, _TCP_USER_TIMEOUT, timeout_ms)

    def has_new_connection(self) -> bool:
        """Whether an open connection has not delivered its first request."""
        return bool(self._limiter.new_connections)

    async def close_gracefully(self) -> None:
        """Stop new handshakes, accept the backlog, and close the socket."""
        if sys.platform == "linux":
            code = b"".join(struct.pack("HBBI", *instruction) for instruction in _DROP_SYN_FILTER)
            buffer = ctypes.create_string_buffer(code)
            program = struct.pack("HP", len(_DROP_SYN_FILTER), ctypes.addressof(buffer))
            with suppress(OSError):  # a kernel without socket filters must still drain
                self._set_socket_option(socket.SOL_SOCKET, _SO_ATTACH_FILTER, program)
        for _ in range(2):  # a busy event loop may accept nothing during one sleep
            await asyncio.sleep(ACCEPT_BACKLOG_SECONDS)
        self.close()

    def close(self) -> None:
        if self._server:
            self._server.close()

    def _set_socket_option(self, level: int, option: int, value: int | bytes) -> None:
        assert self._server
        for listening_socket in self._server.sockets or ():
            listening_socket.setsockopt(level, option, value)
