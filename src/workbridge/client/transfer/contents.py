"""`read_bytes` and `write_bytes`: an operation, and the transfer of its content."""

from collections.abc import Awaitable, Callable
from contextlib import suppress

from workbridge.client.errors import NotStarted, WorkbridgeError
from workbridge.client.request_sender import RequestSender, omit_root
from workbridge.client.session import GatewayCall
from workbridge.client.transfer import (
    TRANSFER_WAIT_SECONDS,
    build_transfer_route,
    generate_transfer_id,
)
from workbridge.protocol.results import ReadBytesResult, WriteBytesResult
from workbridge.protocol.tools import ReadBytes, WriteBytes


async def find_content(sender: RequestSender, path: object, **fields: object) -> ReadBytesResult:
    """Run `read_bytes`, whose result names the transfer to download."""
    request = sender.build_request(ReadBytes, path=omit_root(path), **fields)
    return await sender.send_read(request, ReadBytesResult)


async def write_content(
    sender: RequestSender,
    path: object,
    send_content: Callable[[str], Awaitable[object]],
    queue_timeout: float | None = None,
    **fields: object,
) -> WriteBytesResult:
    """Call `send_content` with the route of a new transfer, and then run `write_bytes`."""
    transfer_id = generate_transfer_id()
    request = sender.build_request(
        WriteBytes, path=omit_root(path), transfer_id=transfer_id, **fields
    )
    await sender.resolve_id()
    route = build_transfer_route(transfer_id)
    await send_content(route)
    try:
        return await sender.send_write(request, WriteBytesResult, None, queue_timeout)
    except NotStarted:  # After any other failure the operation may still need the upload.
        with suppress(WorkbridgeError):
            await sender.session.send(GatewayCall(method="DELETE", route=route))
        raise


async def read_bytes(sender: RequestSender, path: object, max_bytes: int | None) -> bytes:
    source = await find_content(sender, path, max_bytes=max_bytes)
    route = build_transfer_route(source.transfer_id)
    call = GatewayCall(route=route, server_wait=TRANSFER_WAIT_SECONDS)
    return (await sender.session.send(call)).body


async def write_bytes(
    sender: RequestSender,
    path: object,
    data: bytes,
    overwrite: bool,
    queue_timeout: float | None,
) -> WriteBytesResult:
    async def send_data(route: str) -> None:
        headers = {"Content-Type": "application/octet-stream"}
        call = GatewayCall(
            method="PUT", route=route, headers=headers, body=data, server_wait=TRANSFER_WAIT_SECONDS
        )
        await sender.session.send(call)

    return await write_content(sender, path, send_data, queue_timeout, overwrite=overwrite)
