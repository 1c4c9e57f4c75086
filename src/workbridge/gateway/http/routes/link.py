"""Accepts a worker's link: runs the handshake, then attaches the link to a dispatcher."""

import logging
import secrets
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager

from aiohttp import web
from cryptography.exceptions import InvalidSignature
from cryptography.hazmat.primitives.asymmetric.ed25519 import Ed25519PublicKey

from workbridge import logs
from workbridge.gateway.app import Gateway
from workbridge.gateway.dispatch.dispatcher import Dispatcher
from workbridge.gateway.dispatch.dispatcher_registry import REVOKED_REASON
from workbridge.gateway.http.connection_share import get_connection
from workbridge.gateway.http.routing import Request, ResponseSpec, RouteTable
from workbridge.gateway.store.database import StoreError
from workbridge.link.connection import MAX_MESSAGE_BYTES, Link, LinkClosedError, LinkSocket
from workbridge.link.memory_socket import MemorySocket
from workbridge.protocol.fields import MIB
from workbridge.protocol.link import frames
from workbridge.tasks import BackgroundTasks

LINK_ROUTE = "/v1" + frames.LINK_PATH
MAX_REASSEMBLY_BYTES = 256 * MIB
CLOSE_TIMEOUT_SECONDS = 0.5

routes = RouteTable("Workers")


@routes.add(
    "GET",
    LINK_ROUTE,
    name="openLink",
    summary="Open a worker's WebSocket, on which it authenticates with its key",
    responses={101: ResponseSpec("The link is open")},
    credentials=[],
    errors=["BAD_REQUEST"],
)
async def open_link(request: Request) -> web.StreamResponse:
    socket = web.WebSocketResponse(
        compress=False, max_msg_size=MAX_MESSAGE_BYTES, timeout=CLOSE_TIMEOUT_SECONDS
    )
    await socket.prepare(request)
    try:
        await _accept_link(request.gateway, socket, request)
    finally:
        if request.transport:
            # Unsent bytes mean that the peer has stopped reading; `close` would wait for it.
            is_stalled = request.transport.get_write_buffer_size()
            (request.transport.abort if is_stalled else request.transport.close)()
    return socket


@asynccontextmanager
async def connect_in_process(gateway: Gateway) -> AsyncIterator[MemorySocket]:
    """Yield a socket to `gateway` for a worker on its event loop, which authenticates as usual."""
    worker_socket, gateway_socket = MemorySocket.create_pair()
    tasks = BackgroundTasks()
    tasks.spawn(_accept_link(gateway, gateway_socket, None)).add_done_callback(
        lambda _: gateway_socket.close()
    )
    try:
        yield worker_socket
    finally:
        worker_socket.close()
        await tasks.wait(CLOSE_TIMEOUT_SECONDS)
        await tasks.close()


async def _accept_link(gateway: Gateway, socket: LinkSocket, request: Request | None) -> None:
    """Serve a link on `socket` until it closes. `request` is None for a worker in this process."""
    link: Link[frames.ToGateway] = Link(socket, frames.ToGateway, MAX_REASSEMBLY_BYTES)
    ping_interval, nonce = gateway.settings.ping_interval_ms / 1000, secrets.token_bytes(32)
    try:
        await link.send_handshake(frames.Challenge(frames.LINK_VERSION, nonce, ping_interval))
        hello: frames.Hello = await link.receive_handshake(frames.Hello)
        handshake_result = await _authenticate_worker(gateway, hello, nonce)
        if isinstance(handshake_result, frames.Disconnect):
            logs.log_event(
                "link_refused",
                logging.WARNING,
                worker=hello.worker_id,
                reason=handshake_result.reason,
            )
            if request is not None and handshake_result.reason == REVOKED_REASON:
                cause = f"The key of worker {hello.worker_id} is unknown or was revoked."
                request.context.link_rejection_log.log_rejection(cause, request.remote)
            await link.send_handshake(handshake_result)
        else:
            if request is not None and (connection := get_connection(request)):
                connection.claim(f"worker:{hello.worker_id}")
            await _serve_link(handshake_result, link, hello, ping_interval)
    except (LinkClosedError, StoreError) as error:
        logs.log_event("link_failed", logging.DEBUG, cause=error)


async def _authenticate_worker(
    gateway: Gateway, hello: frames.Hello, nonce: bytes
) -> Dispatcher | frames.Disconnect:
    """Verify that `hello` signs `nonce`, and make this gateway the worker's owner.

    Returns the worker's dispatcher, or the frame with which to reject the link.
    """
    if hello.version != frames.LINK_VERSION:
        return frames.Disconnect(
            "the gateway uses another link version; upgrade the older one", final=True
        )
    worker = await gateway.store.workers.get_worker(hello.worker_id)
    if worker is None or worker.public_key is None:
        return frames.Disconnect(REVOKED_REASON, final=True)
    try:
        signed_message = frames.build_challenge_message(worker.id, nonce)
        Ed25519PublicKey.from_public_bytes(worker.public_key).verify(
            hello.signature, signed_message
        )
    except InvalidSignature:
        return frames.Disconnect(REVOKED_REASON, final=True)
    if worker.away_since is None and worker.incarnation != hello.incarnation:
        # This may be the same machine after a power failure, so the rejection becomes final only
        # once the previous link would have timed out.
        settings = gateway.settings
        link_timeout_ms = (
            frames.MAX_MISSED_PINGS + 2
        ) * settings.ping_interval_ms + settings.replica_timeout_ms
        reason = f"another process is connected as worker {worker.id}"
        return frames.Disconnect(reason, final_after=link_timeout_ms / 1000)
    dispatcher = await gateway.dispatchers.take_over(worker.id, worker.epoch)
    return dispatcher or frames.Disconnect("this worker is being transferred between gateways")


async def _serve_link(
    dispatcher: Dispatcher, link: Link[frames.ToGateway], hello: frames.Hello, ping_interval: float
) -> None:
    """Pass the frames of `link` to `dispatcher` until the link closes."""
    # A delayed `hello` may omit operations that the worker has since started on a newer link.
    # Previous owners are fenced by now, so if this link passes the probe, `hello` is current.
    await link.probe()
    if dispatcher.retired:
        return
    reason = "the connection closed"
    dispatcher.attach(link, hello)
    logs.log_event("link_up", worker=hello.worker_id, epoch=dispatcher.worker.epoch)
    try:
        reason = await link.run(dispatcher.receive, ping_interval)
    finally:
        dispatcher.detach()
        logs.log_event("link_down", worker=hello.worker_id, reason=reason)
