"""Serves one sandbox's loopback listeners: the HTTP proxy and the forwarded host ports."""

import re
import socket
from collections.abc import Awaitable, Callable
from contextlib import suppress
from functools import partial
from ipaddress import ip_address

import h11

from workbridge.worker.approvals import ApprovalKind, PendingRequest
from workbridge.worker.network.destinations import Destination
from workbridge.worker.network.dialer import Dialer, open_connection
from workbridge.worker.network.http_peer import (
    HttpPeer,
    forward_request,
    get_end_to_end_headers,
    serve_request,
    splice_connections,
)
from workbridge.worker.network.policy import NetworkPolicy
from workbridge.worker.network.rejections import (
    ApprovalRequiredError,
    RejectionLog,
    RequestRejectedError,
)

_ABSOLUTE_URL = re.compile(r"(?P<scheme>https?)://(?P<authority>[^/?#]*)(?P<path>[^#]*)", re.I)
_LOOPBACK_ADDRESSES = [ip_address("127.0.0.1"), ip_address("::1")]


def parse_proxy_target(target: str) -> tuple[str, Destination, str]:
    """Return the scheme, destination and path of the absolute URL `target`. Raises ValueError."""
    if not (match := _ABSOLUTE_URL.fullmatch(target)):
        raise ValueError(f"{target!r} is not an absolute URL")
    scheme = match["scheme"].lower()
    destination = Destination.parse(match["authority"], 443 if scheme == "https" else 80)
    return scheme, destination, "/" + match["path"].removeprefix("/")


class SandboxProxy:
    """Calls `get_policy` for each connection, so a reload applies to running commands."""

    def __init__(
        self,
        get_policy: Callable[[], NetworkPolicy],
        dialer: Dialer,
        rejections: RejectionLog,
        request_approval: Callable[[ApprovalKind, str], Awaitable[PendingRequest]],
    ) -> None:
        self._get_policy = get_policy
        self._dialer = dialer
        self._rejections = rejections
        self._request_approval = request_approval

    async def serve_http(self, connection: socket.socket) -> None:
        await serve_request(connection, self._handle_request)

    async def serve_host_port(self, port: int, connection: socket.socket) -> None:
        """Connect `connection` to `port` of the machine's loopback interface."""
        with suppress(OSError), await HttpPeer.from_accepted_socket(connection) as client:
            try:
                with await self._open_host_port(port) as server:
                    await splice_connections(client, server)
            except RequestRejectedError as error:
                self._rejections.record(error)

    async def _open_host_port(self, port: int) -> HttpPeer:
        if port not in self._get_policy().host_ports:
            raise RequestRejectedError(f"--allow-host-port {port} was removed by a reload")
        try:
            return await open_connection(_LOOPBACK_ADDRESSES, port)
        except OSError:
            raise RequestRejectedError(f"Nothing listens on port {port} of the machine") from None

    async def _handle_request(self, client: HttpPeer, request: h11.Request) -> None:
        try:
            if request.method == b"CONNECT":
                await self._handle_connect(client, request)
            else:
                await self._handle_absolute_url(client, request)
        except RequestRejectedError as error:
            self._rejections.record(error)
            await client.send_error(error)

    async def _dial[T](self, connect: Callable[[NetworkPolicy], Awaitable[T]]) -> T:
        """Call `connect` with the policy, and again whenever the owner lifts its rejection."""
        while True:
            try:
                return await connect(self._get_policy())
            except ApprovalRequiredError as error:
                pending = await self._request_approval(error.kind, error.target)
                if not pending.is_allowed:
                    hint = "; `workbridge requests` lists it for approval without a restart"
                    is_pending = not pending.closed.is_set()
                    raise RequestRejectedError(error.message + hint * is_pending) from None

    async def _handle_connect(self, client: HttpPeer, request: h11.Request) -> None:
        try:
            destination = Destination.parse(request.target.decode(), 443)
        except ValueError:
            raise RequestRejectedError("CONNECT needs a valid host and port", 400) from None
        with await self._dial(partial(self._dialer.open_tunnel, destination)) as server:
            await client.read_body(max_bytes=0)
            await client.send(h11.Response(status_code=200, reason="Connected", headers=[]))
            await splice_connections(client, server)

    async def _handle_absolute_url(self, client: HttpPeer, request: h11.Request) -> None:
        try:
            scheme, destination, target = parse_proxy_target(request.target.decode())
        except ValueError:
            message = "The proxy needs an absolute URL with a valid host"
            raise RequestRejectedError(message, 400) from None
        host = destination.format_authority(443 if scheme == "https" else 80)
        headers = [(b"Host", host.encode()), *get_end_to_end_headers(request)]
        if scheme == "https":  # axios and busybox expect the proxy to do the TLS handshake.
            server = await self._dial(partial(self._dialer.open_tunnel, destination, tls=True))
        else:
            server, upstream = await self._dial(partial(self._dialer.open_http, destination))
            if upstream:
                if request.method == b"TRACE":
                    server.writer.close()
                    raise RequestRejectedError(
                        "TRACE could echo the upstream proxy's password", 405
                    )
                target = f"http://{host}{target}"
                headers += [
                    (name.encode(), value.encode()) for name, value in upstream.headers.items()
                ]
        with server:
            outgoing_request = h11.Request(method=request.method, target=target, headers=headers)
            await forward_request(client, server, outgoing_request)
