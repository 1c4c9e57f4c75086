"""The routes of a running command's input, live output and terminal. Nothing here is stored."""

from typing import Annotated

import msgspec
from aiohttp import web
from msgspec import Meta, Struct

from workbridge.gateway.http.requests import decode_body, parse_query, read_body, read_body_chunk
from workbridge.gateway.http.responses import build_json_response
from workbridge.gateway.http.routes.operations import find_requested_operation
from workbridge.gateway.http.routes.specs import OPERATION_ID_PARAMETER
from workbridge.gateway.http.routing import RawBody, Request, ResponseSpec, RouteTable
from workbridge.gateway.http.streams import StreamQuery, serve_websocket, serve_with_stream
from workbridge.gateway.store.operation_record import OperationRecord
from workbridge.link.stream import Stream, build_stream_error
from workbridge.protocol.errors import Failure
from workbridge.protocol.link.command_io import (
    CLOSED_CODE,
    MAX_INPUT_BYTES,
    MAX_PAGE_BYTES,
    MAX_WAIT_SECONDS,
    ClientKey,
    InputOptions,
    InputRequest,
    InputStatus,
    InputTarget,
    OutputTarget,
    TerminalTarget,
)
from workbridge.protocol.output import Position
from workbridge.tasks import wait_for_first

BINARY_TYPE = "application/octet-stream"
STREAM_ERRORS = [
    CLOSED_CODE,
    "WORKER_MISMATCH",
    "WORKER_OFFLINE",
    "WORKER_QUEUE_FULL",
    "OUTCOME_UNKNOWN",
]

_input_decoder = msgspec.json.Decoder(InputRequest)

routes = RouteTable("Operations")


class LiveOutputQuery(Struct, rename="camel"):
    reader: Annotated[ClientKey, Meta(description="A random key of this reader")] = "default"
    cursor: Annotated[Position, Meta(description="The reader has everything before this")] = 0
    wait_ms: Annotated[int, Meta(ge=0, le=2**53, description="How long to wait for output")] = 0


class AttachQuery(StreamQuery):
    cursor: Annotated[
        Position | None, Meta(description="Where the output starts; by default, recent output")
    ] = None


def _check_not_ended(operation: OperationRecord) -> None:
    if operation.ended:
        raise Failure(CLOSED_CODE, f"Operation {operation.id} has ended.")


async def _wait_until_started(request: Request, operation: OperationRecord, timeout: float) -> bool:
    """Return whether `operation` runs within `timeout` seconds. Raises if it has ended."""
    gateway = request.gateway
    operation = await gateway.operations.wait(
        operation,
        min(timeout, gateway.settings.request_budget_seconds),
        until=lambda latest: latest.status == "running" or gateway.operations.draining,
    )
    _check_not_ended(operation)
    return operation.status == "running"


async def _read_response(stream: Stream) -> bytes:
    parts, size = [], 0
    while data := await stream.read():
        parts.append(data)
        if (size := size + len(data)) > 16 * MAX_PAGE_BYTES:
            raise build_stream_error("the worker's response is too large")
    return b"".join(parts)


@routes.add(
    "POST",
    "/v1/workspace-tools/operations/{id}/input",
    name="writeInput",
    summary="Write to a command's stdin or terminal, close its stdin, or resize its terminal",
    responses={200: ResponseSpec("How much the worker has accepted", InputStatus)},
    parameters=[OPERATION_ID_PARAMETER],
    body=InputRequest,
    errors=STREAM_ERRORS,
)
async def write_input(request: Request) -> web.StreamResponse:
    caller, operation = await find_requested_operation(request)
    if request.content_type == BINARY_TYPE:
        options = parse_query(request, InputOptions)
        data, body = b"", None
        if (request.content_length or 0) > MAX_INPUT_BYTES:
            raise Failure("REQUEST_TOO_LARGE", f"The body is over {MAX_INPUT_BYTES} bytes.")
        input_request = InputRequest(**msgspec.structs.asdict(options))
    else:
        body = await read_body(request, 2 * MAX_INPUT_BYTES)
        input_request = decode_body(body, _input_decoder)
        data, input_request.data = input_request.data, b""
    if not await _wait_until_started(request, operation, MAX_WAIT_SECONDS):
        return build_json_response(InputStatus(input_request.offset, complete=False))

    async def respond(stream: Stream) -> web.Response:
        await stream.write(data)
        while chunk := await read_body_chunk(request):  # A binary body, as it arrives.
            await stream.write(chunk)
        stream.write_eof()
        status = msgspec.json.decode(await _read_response(stream), type=InputStatus)
        return build_json_response(status)

    target = InputTarget(operation.id, input_request)
    return await serve_with_stream(request, caller, operation.worker_id, target, respond, body)


@routes.add(
    "GET",
    "/v1/workspace-tools/operations/{id}/live",
    name="readLiveOutput",
    summary="Read a running command's output from its worker, which then waits for this reader",
    responses={
        200: ResponseSpec(
            "Records: a position (8 bytes), 1 for stdout or 2 for stderr (1 byte), a length "
            "(4 bytes) and the data. Numbers are big-endian",
            RawBody([BINARY_TYPE]),
        )
    },
    parameters=[OPERATION_ID_PARAMETER],
    query=LiveOutputQuery,
    errors=STREAM_ERRORS,
)
async def read_live_output(request: Request) -> web.StreamResponse:
    gateway = request.gateway
    caller, operation = await find_requested_operation(request)
    query = parse_query(request, LiveOutputQuery)
    timeout = min(query.wait_ms / 1000, MAX_WAIT_SECONDS, gateway.settings.request_budget_seconds)

    def build_response(page: bytes) -> web.Response:
        return web.Response(
            body=page, content_type=BINARY_TYPE, headers={"X-Content-Type-Options": "nosniff"}
        )

    async def wait_for_drain() -> bytes:
        with gateway.notifier.watch_operation(operation.id) as watch:
            while not gateway.operations.draining:
                await watch.wait(MAX_WAIT_SECONDS)
        return b""

    async def respond(stream: Stream) -> web.Response:
        stream.write_eof()
        return build_response(await wait_for_first(_read_response(stream), wait_for_drain()))

    if not await _wait_until_started(request, operation, timeout):
        return build_response(b"")
    target = OutputTarget(operation.id, query.reader, query.cursor, timeout)
    return await serve_with_stream(request, caller, operation.worker_id, target, respond)


@routes.add(
    "GET",
    "/v1/workspace-tools/operations/{id}/attach",
    name="attachTerminal",
    summary="Open a WebSocket that carries a stream to a command's terminal",
    responses={101: ResponseSpec("The WebSocket is open")},
    parameters=[OPERATION_ID_PARAMETER],
    query=AttachQuery,
    errors=STREAM_ERRORS,
)
async def attach_terminal(request: Request) -> web.StreamResponse:
    caller, operation = await find_requested_operation(request)
    query = parse_query(request, AttachQuery)
    if not query.resume:
        _check_not_ended(operation)
    target = TerminalTarget(operation.id, query.cursor)
    return await serve_websocket(request, caller, operation.worker_id, target)
