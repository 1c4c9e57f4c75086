"""The routes that stream the contents of `read_bytes` and `write_bytes`. None is stored here."""

from collections.abc import Awaitable, Callable
from typing import Literal

from aiohttp import web

from workbridge.gateway.http.requests import (
    authenticate_caller,
    convert_value,
    parse_query,
    read_body_chunk,
)
from workbridge.gateway.http.routing import (
    ParameterSpec,
    RawBody,
    Request,
    ResponseSpec,
    RouteTable,
)
from workbridge.gateway.http.streams import StreamQuery, serve_websocket, serve_with_stream
from workbridge.link.stream import Stream
from workbridge.protocol.fields import RequestId
from workbridge.protocol.link.transfers import TransferAction, TransferTarget

routes = RouteTable("Transfers")

_PATH = "/v1/workspace-tools/transfers/{id}"
_PARAMETERS = [ParameterSpec("path", "id", RequestId, "The `transferId`")]
_CONTENT = RawBody(["application/octet-stream"])
_ERRORS = ("BAD_REQUEST", "WORKER_OFFLINE", "WORKER_MISMATCH", "WORKER_QUEUE_FULL")
_STREAM_ERRORS = (*_ERRORS, "WORKSPACE_EXECUTOR_BUSY", "OUTCOME_UNKNOWN", "INVALID_PATH")


class TransferStreamQuery(StreamQuery, kw_only=True):
    action: Literal["download", "upload"]


def _build_target(request: Request, action: TransferAction) -> TransferTarget:
    return TransferTarget(convert_value(request.match_info["id"], RequestId, "The id"), action)


async def _serve_transfer(
    request: Request,
    action: TransferAction,
    respond: Callable[[Stream], Awaitable[web.StreamResponse]],
) -> web.StreamResponse:
    caller = await authenticate_caller(request)
    target = _build_target(request, action)
    return await serve_with_stream(request, caller, caller.worker_id, target, respond)


async def _confirm_completion(stream: Stream) -> web.StreamResponse:
    stream.write_eof()
    await stream.read()
    return web.Response(status=204)


@routes.add(
    "GET",
    _PATH,
    name="downloadTransfer",
    summary="Download the content that `read_bytes` has found",
    responses={200: ResponseSpec("The content. A failure aborts the connection", _CONTENT)},
    parameters=_PARAMETERS,
    errors=(*_STREAM_ERRORS, "NOT_FOUND", "READ_LIMIT_EXCEEDED", "REGISTRATION_INVALID"),
)
async def download_transfer(request: Request) -> web.StreamResponse:
    async def respond(stream: Stream) -> web.StreamResponse:
        stream.write_eof()
        data = await stream.read()  # An error before the first byte gets its own status.
        response = web.StreamResponse(
            headers={
                "Content-Type": "application/octet-stream",
                "Content-Disposition": "attachment",
                "X-Content-Type-Options": "nosniff",
            }
        )
        await response.prepare(request)
        while data:
            await response.write(data)
            data = await stream.read()
        return response

    return await _serve_transfer(request, "download", respond)


@routes.add(
    "PUT",
    _PATH,
    name="uploadTransfer",
    summary="Upload a content for `write_bytes`, under a random id",
    responses={204: ResponseSpec("The worker has the content, and no workspace has changed")},
    parameters=_PARAMETERS,
    body=_CONTENT,
    errors=(*_STREAM_ERRORS, "WRITE_DISABLED", "WRITE_LIMIT_EXCEEDED", "WRITE_UNAVAILABLE"),
)
async def upload_transfer(request: Request) -> web.StreamResponse:
    async def respond(stream: Stream) -> web.StreamResponse:
        while data := await read_body_chunk(request):
            await stream.write(data)
        return await _confirm_completion(stream)

    return await _serve_transfer(request, "upload", respond)


@routes.add(
    "DELETE",
    _PATH,
    name="deleteTransfer",
    summary="Delete an upload that `write_bytes` has not used",
    responses={204: ResponseSpec("The worker has no such upload")},
    parameters=_PARAMETERS,
    errors=_STREAM_ERRORS,
)
async def delete_transfer(request: Request) -> web.StreamResponse:
    return await _serve_transfer(request, "delete", _confirm_completion)


@routes.add(
    "GET",
    f"{_PATH}/stream",
    name="streamTransfer",
    summary="Download or upload a content over a resumable stream",
    responses={101: ResponseSpec("The WebSocket of a stream")},
    parameters=_PARAMETERS,
    query=TransferStreamQuery,
    errors=(*_ERRORS, "OUTCOME_UNKNOWN"),
)
async def stream_transfer(request: Request) -> web.StreamResponse:
    caller = await authenticate_caller(request)
    target = _build_target(request, parse_query(request, TransferStreamQuery).action)
    return await serve_websocket(request, caller, caller.worker_id, target)
