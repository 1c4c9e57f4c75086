"""Lists and connects to the TCP ports on which commands listen in a sandbox's private network.

A socket belongs to the network namespace in which it was created. The zygote creates each one, so
a connection cannot reach the host.
"""

import asyncio
import errno
import socket
from contextlib import ExitStack, suppress
from functools import partial
from itertools import islice, takewhile
from typing import IO

from workbridge.tasks import wait_readable
from workbridge.threads import run_in_thread
from workbridge.worker.sandbox.inside.wire import LoopbackResource, receive_response
from workbridge.worker.sandbox.sockets.loopback import Loopback
from workbridge.worker.sandbox.zygote_link import ZygoteLink

_TIMEOUT_SECONDS = 10
_LISTEN_STATE = "0A"
# As /proc/net/tcp and tcp6 print them: 0.0.0.0, 127.0.0.1, :: and ::1.
_LOOPBACK_LISTEN_ADDRESSES = ("00000000", "0100007F", "0" * 32, "0" * 24 + "01000000")
_ADDRESSES = {LoopbackResource.IPV4_SOCKET: "127.0.0.1", LoopbackResource.IPV6_SOCKET: "::1"}


class SandboxPorts:
    def __init__(self, zygote: ZygoteLink, loopback: Loopback) -> None:
        self._zygote = zygote
        self._loopback = loopback

    async def connect(self, port: int) -> socket.socket:
        """Return a non-blocking connection to `port`, by IPv4 or else IPv6. Raises `OSError`."""
        async with asyncio.timeout(_TIMEOUT_SECONDS):
            for resource, address in _ADDRESSES.items():
                with suppress(OSError), ExitStack() as on_failure:
                    connection = socket.socket(fileno=await self._open_resource(resource))
                    on_failure.enter_context(connection).setblocking(False)
                    if port in self._loopback.own_ports:
                        break
                    await self._connect_socket(connection, address, port)
                    # A connection to an unused ephemeral port may be connected to itself.
                    if connection.getsockname() != connection.getpeername():
                        on_failure.pop_all()
                        return connection
        raise ConnectionRefusedError(errno.ECONNREFUSED, "no command listens on it")

    async def list_ports(self) -> list[int]:
        """Return the ports on which commands listen, in ascending order."""
        ports: set[int] = set()
        for resource in LoopbackResource.IPV4_TABLE, LoopbackResource.IPV6_TABLE:
            with suppress(OSError):  # The sandbox has stopped, or the kernel has no IPv6.
                async with asyncio.timeout(_TIMEOUT_SECONDS):
                    descriptor = await self._open_resource(resource)
                with open(descriptor, encoding="ascii") as table:
                    ports |= await run_in_thread(partial(read_listening_ports, table))
        return sorted(ports.difference(self._loopback.own_ports))

    async def _connect_socket(self, connection: socket.socket, address: str, port: int) -> None:
        # If the refusal monitor took this for a command's, it would request the host's `port`.
        connection.bind((address, 0))
        source_port = connection.getsockname()[1]
        if connection.family == socket.AF_INET:
            self._loopback.forwarding_source_ports.add(source_port)
        await asyncio.get_running_loop().sock_connect(connection, (address, port))
        self._loopback.forwarding_source_ports.discard(source_port)

    async def _open_resource(self, resource: int) -> int:
        # A socket for each response keeps concurrent and cancelled requests apart.
        worker_end, zygote_end = socket.socketpair()
        with worker_end:
            with zygote_end:
                self._zygote.request_loopback_resource(resource, zygote_end)
            await wait_readable(worker_end.fileno())
            with suppress(EOFError):
                if descriptors := receive_response(worker_end).descriptors:
                    return descriptors[0]
        raise OSError("the zygote sent no descriptor")


def read_listening_ports(table: IO[str]) -> set[int]:
    """Return the loopback's open ports in `/proc/net/tcp` or `tcp6`, which lists those first."""
    rows = takewhile(lambda row: row[3] == _LISTEN_STATE, map(str.split, islice(table, 1, None)))
    addresses = (row[1].split(":") for row in rows)
    return {int(port, 16) for host, port in addresses if host in _LOOPBACK_LISTEN_ADDRESSES}
