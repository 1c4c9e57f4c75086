"""The private loopback of an isolation key, with the worker's listeners on it.

A sandbox's mounts and variables are fixed when it starts. If settings change while a server runs in
it, later commands get a new sandbox, which joins the first one's network namespace so that they
still reach that server. It must also join the user namespace that owns it.
"""

import array
import asyncio
import fcntl
import os
import socket
import struct
from collections.abc import Callable, Collection, Iterator, Sequence
from contextlib import ExitStack, contextmanager, suppress
from functools import partial
from typing import NamedTuple

from workbridge.tasks import wait_readable
from workbridge.worker.sandbox.inside.wire import REFUSAL_MONITOR_PORT
from workbridge.worker.sandbox.interface import ConnectionHandler, SandboxExtensionConfig
from workbridge.worker.sandbox.sockets.listeners import SandboxListeners

# From <linux/sockios.h>, <linux/nsfs.h> and <asm-generic/socket.h>.
_SIOCGSKNS, _NS_GET_USERNS, _SO_ATTACH_FILTER = 0x894C, 0xB701, 26
_MAX_HEADER_BYTES = 80
# Classic BPF over an IPv4 packet. It accepts the kernel's response to a SYN for a closed port.
_REFUSAL_FILTER = (
    (0xB1, 0, 0, 0),  # X = the length of the IP header
    (0x50, 0, 0, 13),  # A = the TCP flags
    (0x15, 0, 3, 0x14),  # unless they are RST and ACK, drop
    (0x40, 0, 0, 4),  # A = the sequence number
    (0x15, 0, 1, 0),  # unless it is 0, drop
    (0x06, 0, 0, _MAX_HEADER_BYTES),
    (0x06, 0, 0, 0),
)
# These bound the worker's CPU time while a command scans ports.
_MAX_REFUSALS_PER_BATCH = 64
_BATCH_INTERVAL_SECONDS = 0.05


class Namespaces(NamedTuple):
    """Open descriptors."""

    user: int
    network: int


class Loopback:
    """Each sandbox that uses it calls `attach` once, and later `detach`."""

    def __init__(self) -> None:
        self._listeners = SandboxListeners()
        self._sockets: dict[int, socket.socket] = {}
        self._handlers: dict[int, ConnectionHandler] = {}
        self._refusal_callbacks: list[Callable[[int], None]] = []
        self._sandbox_count = self._command_count = 0
        self.forwarding_source_ports: set[int] = set()
        """The IPv4 source ports of the worker's own connections, whose refusal is not reported."""

    @property
    def is_exclusive(self) -> bool:
        """Whether only one sandbox uses it."""
        return self._sandbox_count == 1

    @property
    def own_ports(self) -> Collection[int]:
        """The ports on which the worker listens, which lead out of the sandbox."""
        return self._handlers.keys()

    def attach(self, extensions: Sequence[SandboxExtensionConfig]) -> None:
        """Serve every later connection with the handlers of `extensions`."""
        self._sandbox_count += 1
        for extension in extensions:
            listeners = extension.listeners.items()
            self._handlers |= {
                port: handler for port, handler in listeners if isinstance(port, int)
            }
        self._refusal_callbacks = [
            extension.on_refused_port for extension in extensions if extension.on_refused_port
        ]

    async def detach(self) -> None:
        self._sandbox_count -= 1
        if not self._sandbox_count:
            await self._listeners.close()

    def count_commands(self, change: int) -> None:
        """Add `change` to the number of running commands. At 0, their connections are closed."""
        self._command_count += change
        self._listeners.set_has_commands(self._command_count > 0)

    def list_missing_ports(self) -> list[int]:
        """Return the ports for which a zygote must open a socket, for `add_socket`."""
        monitor_ports = [REFUSAL_MONITOR_PORT] if self._refusal_callbacks else []
        return [port for port in (*self._handlers, *monitor_ports) if port not in self._sockets]

    def add_socket(self, port: int, owned_socket: socket.socket) -> None:
        self._sockets[port] = owned_socket
        if port == REFUSAL_MONITOR_PORT:
            self._listeners.spawn_with_socket(self._report_refusals(owned_socket), owned_socket)
        else:
            self._listeners.serve_socket(owned_socket, partial(self._serve_connection, port))

    @contextmanager
    def open_namespaces(self) -> Iterator[Namespaces | None]:
        """Yield the namespaces that a new sandbox must join, or None if it is the first."""
        if not self._sockets:
            yield None
            return
        with ExitStack() as stack:
            network = fcntl.ioctl(next(iter(self._sockets.values())), _SIOCGSKNS)
            stack.callback(os.close, network)
            user = fcntl.ioctl(network, _NS_GET_USERNS)
            stack.callback(os.close, user)
            yield Namespaces(user, network)

    async def _serve_connection(self, port: int, connection: socket.socket) -> None:
        await self._handlers[port](connection)

    async def _report_refusals(self, raw_socket: socket.socket) -> None:
        program = array.array("B", b"".join(struct.pack("HBBI", *row) for row in _REFUSAL_FILTER))
        filter_struct = struct.pack("HP", len(_REFUSAL_FILTER), program.buffer_info()[0])
        raw_socket.setsockopt(socket.SOL_SOCKET, _SO_ATTACH_FILTER, filter_struct)
        raw_socket.setblocking(False)
        while True:
            await wait_readable(raw_socket.fileno())
            ports = set()
            with suppress(BlockingIOError):
                for _ in range(_MAX_REFUSALS_PER_BATCH):
                    packet = raw_socket.recv(_MAX_HEADER_BYTES)
                    port, source_port = struct.unpack_from("!HH", packet, 4 * (packet[0] & 0xF))
                    if source_port in self.forwarding_source_ports:
                        self.forwarding_source_ports.remove(source_port)
                    else:
                        ports.add(port)
            for port in ports:
                for callback in self._refusal_callbacks:
                    callback(port)
            await asyncio.sleep(_BATCH_INTERVAL_SECONDS)
