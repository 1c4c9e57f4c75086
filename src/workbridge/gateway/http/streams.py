"""Connects a request to a stream on a worker. The route authorizes the caller first."""

import asyncio
import time
from collections.abc import AsyncIterator, Awaitable, Callable
from contextlib import asynccontextmanager, suppress
from typing import Annotated

import msgspec
from aiohttp import web

from workbridge.gateway.app import Gateway
from workbridge.gateway.auth.caller import Caller
from workbridge.gateway.dispatch.deadlines import build_worker_offline_error
from workbridge.gateway.dispatch.stream_router import StreamConnection, StreamRouter
from workbridge.gateway.http.replica_proxy import PROXIED_HEADER, proxy_request
from workbridge.gateway.http.requests import authenticate_caller, parse_query
from workbridge.gateway.http.routing import Request
from workbridge.gateway.http.websockets import accept_websocket, check_websocket_request
from workbridge.gateway.operations.admission import check_tenant
from workbridge.gateway.store.database import StoreError
from workbridge.link.stream import Stream, build_stream_error
from workbridge.link.stream_socket import MessageQueue, receive_messages
from workbridge.protocol.errors import Failure
from workbridge.protocol.link import frames
from workbridge.protocol.link.command_io import OutputTarget
from workbridge.protocol.link.ports import PortListTarget
from workbridge.protocol.link.streams import HEARTBEAT_SECONDS, OperationTarget, StreamTarget
from workbridge.protocol.link.transfers import TransferTarget
from workbridge.tasks import BackgroundTasks, wait_for_first

# How long a request waits for a disconnected worker before its client is told to retry.
LINK_WAIT_SECONDS = 10.0
OWNER_POLL_SECONDS = 0.5


class StreamQuery(msgspec.Struct):
    stream: Annotated[
        str,
        msgspec.Meta(
            pattern=r"^[0-9A-Za-z_-]{0,64}$",
            description="A random key with which to resume the stream. Without it, none can be",
        ),
    ] = ""
    resume: Annotated[
        bool, msgspec.Meta(description="The stream was open before, so it must not be created")
    ] = False


async def serve_websocket(
    request: Request, caller: Caller, worker_id: str, target: StreamTarget
) -> web.StreamResponse:
    """Join the WebSocket that `request` asks for to a stream, on whichever replica has the link."""
    check_websocket_request(request)
    query = parse_query(request, StreamQuery)
    route = await _find_route(request, caller, worker_id, target)
    if isinstance(route, str):
        return await proxy_request(request, route)
    open_frame = _build_open_frame(caller, worker_id, target, query)
    queue = MessageQueue()
    async with (
        _connect(request.gateway, route, open_frame, queue.put, queue.close) as connection,
        accept_websocket(request) as socket,
    ):

        async def forward_to_worker() -> None:
            async for message in receive_messages(socket):
                await connection.wait_until_sent()
                connection.send(message)

        await wait_for_first(
            forward_to_worker(), queue.send_to(socket), _wait_for_revocation(request)
        )
    return socket


async def serve_with_stream(
    request: Request,
    caller: Caller,
    worker_id: str,
    target: StreamTarget,
    respond: Callable[[Stream], Awaitable[web.StreamResponse]],
    body: bytes | None = None,
) -> web.StreamResponse:
    """Return `respond(stream)`, where this gateway is the endpoint of an open stream to `target`.

    The stream fails with the link. If another replica has the link, `request` is proxied to it
    instead, with `body` if the route has already read that.
    """
    route = await _find_route(request, caller, worker_id, target)
    if isinstance(route, str):
        return await proxy_request(request, route, body)
    stream = Stream()

    def fail_stream() -> None:
        stream.abort(build_stream_error("the worker's link closed"))

    open_frame = _build_open_frame(caller, worker_id, target, StreamQuery())
    async with _connect(
        request.gateway, route, open_frame, stream.handle_message, fail_stream
    ) as connection:
        stream.attach(connection.send)
        await stream.wait_until_open()
        return await respond(stream)


def _build_open_frame(
    caller: Caller, worker_id: str, target: StreamTarget, query: StreamQuery
) -> frames.StreamOpen:
    return frames.StreamOpen(
        "",
        key=query.stream,
        resume=query.resume,
        principal=caller.principal,
        owner=caller.owner and worker_id in (caller.worker_id, *caller.worker_ids),
        target_name=target.get_name(),
        target=msgspec.msgpack.encode(target),
        operation_id=target.operation_id if isinstance(target, OperationTarget) else "",
    )


def _is_read_target(target: StreamTarget) -> bool:
    if isinstance(target, TransferTarget):
        return target.action != "upload"
    return isinstance(target, OutputTarget | PortListTarget)


async def _find_route(
    request: Request, caller: Caller, worker_id: str, target: StreamTarget
) -> StreamRouter | str:
    """Return the router of the worker's link, or the URL of the replica that has the link."""
    gateway = request.gateway
    dispatchers = gateway.dispatchers
    if not _is_read_target(target):
        caller.require_write_access()
    deadline = time.monotonic() + min(LINK_WAIT_SECONDS, gateway.settings.request_budget_seconds)
    with gateway.notifier.watch_worker(worker_id) as watch:
        while True:
            worker = await dispatchers.get_worker(worker_id)
            if not worker or not worker.offer or not dispatchers.is_online(worker):
                raise build_worker_offline_error(worker_id)
            check_tenant(caller, worker, gateway.settings.default_worker_id)
            if target.feature not in worker.offer.features:
                raise Failure(
                    "WORKER_MISMATCH",
                    f"The worker lacks the feature `{target.feature}`; upgrade it or enable that.",
                )
            if dispatcher := dispatchers.get_dispatcher(worker_id):
                if dispatcher.streams.link:
                    return dispatcher.streams
            elif PROXIED_HEADER in request.headers:
                raise build_stream_error(
                    "the request reached a replica that lacks the worker's link; if this persists, "
                    "give each replica its own --advertise-url"
                )
            elif (
                worker.away_since is None
                and worker.owner_gateway_id != dispatchers.gateway_id
                and (url := await gateway.store.workers.get_gateway_url(worker.owner_gateway_id))
            ):
                return url
            if time.monotonic() >= deadline or gateway.operations.draining:
                raise build_stream_error(f"worker {worker_id} is reconnecting")
            await watch.wait(OWNER_POLL_SECONDS)


@asynccontextmanager
async def _connect(
    gateway: Gateway,
    router: StreamRouter,
    open_frame: frames.StreamOpen,
    on_message: Callable[[bytes], None],
    on_close: Callable[[], None],
) -> AsyncIterator[StreamConnection]:
    tasks = BackgroundTasks()
    with router.connect(open_frame, on_message, on_close) as connection:
        if open_frame.operation_id:
            tasks.spawn(_report_operation_end(gateway, connection))
        try:
            yield connection
        finally:
            tasks.cancel()


async def _report_operation_end(gateway: Gateway, connection: StreamConnection) -> None:
    try:
        operation = await gateway.store.operations.get(connection.open_frame.operation_id)
        while operation and not operation.ended:
            operation = await gateway.operations.wait(operation, HEARTBEAT_SECONDS)
    except StoreError:
        connection.on_close()
        return
    except Failure:  # It has expired.
        pass
    connection.report_operation_end()


async def _wait_for_revocation(request: Request) -> None:
    """Return once the credential of `request` is revoked or has expired."""
    with suppress(Failure):
        while True:
            await asyncio.sleep(HEARTBEAT_SECONDS)
            with suppress(StoreError):
                await authenticate_caller(request)
