"""Opens outgoing connections for commands, directly or through the machine's upstream proxy.

A host name is resolved once, and the connection goes to an address that the policy accepted, which
prevents DNS rebinding. A name is resolved only if it is allowed, because a DNS query can leak data.
"""

import asyncio
import socket
import ssl
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager, suppress
from functools import cached_property, partial
from ipaddress import ip_address

import aiohappyeyeballs
import h11

from workbridge.threads import run_in_thread
from workbridge.upstream import UpstreamProxy, find_upstream_proxy
from workbridge.worker.network.destinations import Destination, IpAddress
from workbridge.worker.network.http_peer import CHUNK_BYTES, HttpPeer
from workbridge.worker.network.policy import NetworkPolicy
from workbridge.worker.network.rejections import RequestRejectedError

_CONNECT_TIMEOUT_S = 30
_MAX_CONCURRENT_LOOKUPS = 16


async def resolve_host(host: str) -> list[IpAddress]:
    with suppress(ValueError):
        return [ip_address(host)]
    get_entries = partial(socket.getaddrinfo, host, None, type=socket.SOCK_STREAM)
    entries = await run_in_thread(get_entries, abandon_on_cancel=True)
    return [ip_address(socket_address[0]) for *_, socket_address in entries]


async def open_connection(addresses: list[IpAddress], port: int) -> HttpPeer:
    """Connect to `port` at the first of `addresses` that accepts."""
    candidates: list[aiohappyeyeballs.AddrInfoType] = [
        (socket.AF_INET, socket.SOCK_STREAM, socket.IPPROTO_TCP, "", (str(address), port))
        if address.version == 4
        else (
            socket.AF_INET6,
            socket.SOCK_STREAM,
            socket.IPPROTO_TCP,
            "",
            (str(address), port, 0, 0),
        )
        for address in addresses
    ]
    connection = await aiohappyeyeballs.start_connection(candidates, happy_eyeballs_delay=0.25)
    # Without keepalive, a server that became unreachable would leak the descriptor.
    connection.setsockopt(socket.SOL_SOCKET, socket.SO_KEEPALIVE, 1)
    return HttpPeer(*await asyncio.open_connection(sock=connection, limit=CHUNK_BYTES), h11.CLIENT)


class Dialer:
    """Methods apply `policy`, unless it is None, and raise `RequestRejectedError` on failure."""

    def __init__(self) -> None:
        self._lookup_slots = asyncio.Semaphore(_MAX_CONCURRENT_LOOKUPS)  # Each uses a thread.

    @cached_property
    def _tls_context(self) -> ssl.SSLContext:
        return ssl.create_default_context()  # Reads SSL_CERT_FILE and SSL_CERT_DIR.

    async def open_http(
        self, destination: Destination, policy: NetworkPolicy | None
    ) -> tuple[HttpPeer, UpstreamProxy | None]:
        """Return a connection for one `http://` request, and the upstream proxy if it is used."""
        async with _guard_connect(destination):
            return await self._open_first_hop("http", destination, policy)

    async def open_tunnel(
        self, destination: Destination, policy: NetworkPolicy | None, *, tls: bool = False
    ) -> HttpPeer:
        """Return a byte stream to `destination`. With `tls`, the TLS handshake is done here."""
        async with _guard_connect(destination):
            server, proxy = await self._open_first_hop("https", destination, policy)
            try:
                if proxy:
                    await _request_tunnel(server, proxy, destination)
                if tls:
                    await server.writer.start_tls(
                        self._tls_context, server_hostname=destination.host
                    )
                    return HttpPeer(server.reader, server.writer, h11.CLIENT)
            except BaseException:
                server.writer.transport.abort()
                raise
            return server

    async def _open_first_hop(
        self, scheme: str, destination: Destination, policy: NetworkPolicy | None
    ) -> tuple[HttpPeer, UpstreamProxy | None]:
        if policy:
            policy.check_destination(destination)
        proxy = find_upstream_proxy(scheme, *destination)
        if proxy is None:
            addresses = await self._resolve_host(destination.host)
            if policy:
                addresses = policy.filter_addresses(destination, addresses)
            return await open_connection(addresses, destination.port), None
        if policy:
            # The upstream proxy selects the address, so all that resolve here must be allowed.
            # On many such networks, only the proxy can resolve public names.
            with suppress(socket.gaierror):
                for address in await self._resolve_host(destination.host):
                    policy.filter_addresses(destination, [address])
        server = await open_connection(await self._resolve_host(proxy.host), proxy.port)
        if proxy.tls:
            await server.writer.start_tls(self._tls_context, server_hostname=proxy.host)
        return server, proxy

    async def _resolve_host(self, host: str) -> list[IpAddress]:
        async with self._lookup_slots:
            return await resolve_host(host)


async def _request_tunnel(server: HttpPeer, proxy: UpstreamProxy, destination: Destination) -> None:
    target = str(destination)
    request = h11.Request(
        method="CONNECT", target=target, headers=[("Host", target), *proxy.headers.items()]
    )
    await server.send(request, h11.EndOfMessage())
    status = (await server.receive_response()).status_code
    if status // 100 != 2:
        raise ConnectionError(f"the machine's upstream proxy returned HTTP {status}")


@asynccontextmanager
async def _guard_connect(destination: Destination) -> AsyncIterator[None]:
    """Apply the connect timeout, and convert connection errors to `RequestRejectedError`."""
    try:
        async with asyncio.timeout(_CONNECT_TIMEOUT_S):
            yield
    except TimeoutError:
        raise RequestRejectedError(f"Connecting to {destination} timed out", 504) from None
    except (OSError, ValueError, h11.ProtocolError) as error:
        raise RequestRejectedError(f"Could not connect to {destination}: {error}", 502) from None
