"""The routes that start, continue and cancel a program (programmatic tool calling).

For most failing statuses LibreChat tells the model to try again, which would run the program a
second time. So once a program may have had effects, a failure is a 200 with status `error`.
"""

import asyncio
import re
from collections.abc import Awaitable, Callable
from contextlib import suppress

import msgspec
from aiohttp import web

from workbridge.gateway.auth.caller import Caller
from workbridge.gateway.dispatch.waiting import retry_store_call
from workbridge.gateway.http.requests import (
    BODY_IDLE_TIMEOUT_SECONDS,
    authenticate_caller,
    build_body_read_failure,
    convert_value,
    decode_body,
    parse_queue_wait,
    read_body,
)
from workbridge.gateway.http.responses import (
    MAX_FIRST_BYTE_SECONDS,
    build_error_response,
    build_json_response,
    stream_with_keep_alive,
)
from workbridge.gateway.http.routes.specs import (
    ADMISSION_ERRORS,
    QUEUE_WAIT_PARAMETER,
)
from workbridge.gateway.http.routing import ParameterSpec, Request, ResponseSpec, RouteTable
from workbridge.gateway.operations.admission import AdmissionRequest, build_store_failure
from workbridge.gateway.programs.artifacts import derive_session_id
from workbridge.gateway.programs.service import CANCELLED_ERROR, FAILED_ERROR, build_failed_response
from workbridge.gateway.store.database import StoreError
from workbridge.gateway.store.operation_record import OperationRecord
from workbridge.protocol.api.documents import OPERATION_ID_HEADER
from workbridge.protocol.api.programmatic import (
    REQUEST_ID_HEADER,
    WORKSPACE_HEADER,
    CancelAnswer,
    CancelRequest,
    Continuation,
    ProgramRequest,
    ProgramResponse,
)
from workbridge.protocol.errors import ErrorBody, Failure
from workbridge.protocol.fields import KIB, RequestId, WorkspaceId

routes = RouteTable("Programs")

PARTIAL_RUN_WARNING = "The program has run in part: check what it did before you run it again."
_PREFIX_BYTES = 128
_LEADING_TOKEN = re.compile(rb'\s*\{\s*"continuation_token"\s*:\s*"([\w.]+)"')
_LONE_SURROGATE_ESCAPE = re.compile(
    rb"\\u[dD](?:[89abAB]..(?!\\u[dD][c-fC-F])|(?<!\\u[dD][89abAB]..\\u[dD])[c-fC-F]..)"
)


class _ContinuationMarker(msgspec.Struct):
    """The field that distinguishes a `Continuation` from a `ProgramRequest`."""

    continuation_token: str | None = None


_marker_decoder = msgspec.json.Decoder(_ContinuationMarker)
_program_decoder = msgspec.json.Decoder(ProgramRequest)
_continuation_decoder = msgspec.json.Decoder(Continuation)
_cancel_decoder = msgspec.json.Decoder(CancelRequest)


@routes.add(
    "POST",
    "/v1/exec/programmatic",
    name="runProgram",
    summary="Start a bash program that calls the agent's tools, or continue it with their results",
    responses={200: ResponseSpec("It needs tool results, or has ended", ProgramResponse)},
    parameters=[
        ParameterSpec("header", WORKSPACE_HEADER, WorkspaceId, "Needed to start"),
        ParameterSpec("header", REQUEST_ID_HEADER, RequestId, "The id that cancels it"),
        QUEUE_WAIT_PARAMETER,
    ],
    body=(ProgramRequest, Continuation),
    errors=[*ADMISSION_ERRORS, "UNKNOWN_RESOURCE", "IMPORT_SOURCE_UNAUTHORIZED"],
)
async def run_program(request: Request) -> web.StreamResponse:
    # LibreChat sends the token first, so the prefix identifies even a continuation that is too
    # large to read.
    prefix = await _read_body_prefix(request)
    match = _LEADING_TOKEN.match(prefix)
    token = match[1].decode() if match else None
    try:
        if token:
            caller = await _wait_for_store(request, lambda: authenticate_caller(request))
        else:
            caller = await authenticate_caller(request)
        max_bytes = request.gateway.settings.programs.max_program_body_bytes
        body = _replace_lone_surrogates(
            prefix + await read_body(request, max_bytes, "--max-program-body-bytes")
        )
        if (token := decode_body(body, _marker_decoder).continuation_token) is not None:
            return await _continue_program(
                request, caller, decode_body(body, _continuation_decoder)
            )
        return await _start_program(request, caller, decode_body(body, _program_decoder))
    except asyncio.CancelledError, ConnectionError:
        if token:  # LibreChat's Stop button closes the connection.
            _cancel_program_soon(request, token)
        raise
    except StoreError as error:
        failure = build_store_failure(error, uncertain=bool(token) or error.maybe_applied)
    except Failure as error:
        failure = error
    if token and failure.code == "REQUEST_TOO_LARGE":
        explanation = f"Tool results refused. {failure.safe_message} {PARTIAL_RUN_WARNING}"
    elif failure.spec.outcome == "unknown":
        explanation = failure.safe_message
    else:
        return _build_rejection_response(failure.to_body())
    if token:  # Status `error` is final, so the program must not keep its lock.
        _cancel_program_soon(request, token)
    return build_json_response(build_failed_response(FAILED_ERROR, explanation))


async def _wait_for_store[T](request: Request, call: Callable[[], Awaitable[T]]) -> T:
    """Repeat the idempotent `call` during a store outage, until the response is due."""
    timeout = min(request.gateway.settings.request_budget_seconds, MAX_FIRST_BYTE_SECONDS)
    with suppress(TimeoutError):
        return await retry_store_call(call, timeout)
    return await call()  # It raises the `StoreError` that names the cause.


def _cancel_program_soon(request: Request, token: str) -> None:
    """Cancel the program of the continuation `token`, if it belongs to the caller."""
    gateway = request.gateway

    async def find_program() -> OperationRecord:
        program, _ = await gateway.programs.resolve_token(await authenticate_caller(request), token)
        return program

    # After `tool_wait_ms`, the program is abandoned anyway.
    timeout = gateway.settings.programs.tool_wait_ms / 1000
    gateway.operations.cancel_when_found(find_program, timeout)


async def _read_body_prefix(request: Request) -> bytes:
    try:
        async with asyncio.timeout(BODY_IDLE_TIMEOUT_SECONDS):
            return await request.content.readexactly(_PREFIX_BYTES)
    except asyncio.IncompleteReadError as error:
        return error.partial
    except (TimeoutError, web.RequestPayloadError) as error:
        raise build_body_read_failure(error) from None


def _replace_lone_surrogates(body: bytes) -> bytes:
    """Replace lone surrogate escapes with U+FFFD. JavaScript leaves them when it truncates text."""
    if b"\0" in body:  # it is not JSON
        return body
    masked_body = body.replace(b"\\\\", b"\0")  # now each backslash begins an escape
    return _LONE_SURROGATE_ESCAPE.sub(rb"\\ufffd", masked_body).replace(b"\0", b"\\\\")


def _build_rejection_response(error: ErrorBody) -> web.Response:
    if error.code == "WORKER_MISMATCH":
        # For this `error` value, LibreChat tells the model not to retry.
        error.error, error.message = "bridge_worker_mismatch", error.error
    return build_error_response(error)


def _parse_request_id(request: Request) -> str | None:
    header = request.headers.get(REQUEST_ID_HEADER)
    request_id: str | None = convert_value(header, RequestId | None, REQUEST_ID_HEADER)
    return request_id


async def _start_program(
    request: Request, caller: Caller, body: ProgramRequest
) -> web.StreamResponse:
    gateway, request_id = request.gateway, _parse_request_id(request)
    if (workspace_id := request.headers.get(WORKSPACE_HEADER)) is None:
        raise Failure("BAD_REQUEST", f"Name the workspace in {WORKSPACE_HEADER}.")
    convert_value(workspace_id, WorkspaceId, WORKSPACE_HEADER)
    work = await gateway.programs.build_work(caller, workspace_id, body)
    queue_wait = parse_queue_wait(request, gateway.settings.programs.program_queue_wait_ms)
    if request_id and not await gateway.programs.reserve_request_id(caller, request_id):
        return build_json_response(
            build_failed_response(CANCELLED_ERROR, "The program was cancelled before it started.")
        )
    program = await gateway.operations.submit(
        AdmissionRequest(caller, work, "programmatic", queue_wait, durable=True)
    )
    try:
        with gateway.operations.bind_to_request(program):
            if request_id:
                await gateway.programs.bind_request_id(program, request_id)
            return await _respond_with_round(request, program, 1)
    except StoreError as error:
        raise build_store_failure(error, uncertain=True) from None


async def _continue_program(
    request: Request, caller: Caller, body: Continuation
) -> web.StreamResponse:
    programs, request_id = request.gateway.programs, _parse_request_id(request)

    async def store_results() -> tuple[OperationRecord, int]:
        program, round_number = await programs.resolve_token(caller, body.continuation_token)
        if not request_id or await programs.bind_request_id(program, request_id):
            await programs.rounds.submit_results(program, round_number, body.tool_results)
        return program, round_number

    program, round_number = await _wait_for_store(request, store_results)
    return await _respond_with_round(request, program, round_number + 1)


async def _respond_with_round(
    request: Request, program: OperationRecord, round_number: int
) -> web.StreamResponse:
    """Respond with the tool calls of round `round_number`, or with the outcome of `program`."""
    gateway, headers = request.gateway, {OPERATION_ID_HEADER: program.id}

    def encode_response(response: ProgramResponse | ErrorBody) -> bytes:
        if isinstance(response, ErrorBody):
            error = CANCELLED_ERROR if response.code == "CANCELLED" else FAILED_ERROR
            response = build_failed_response(error, response.error, derive_session_id(program))
        return msgspec.json.encode(response)

    async def wait_for_body(timeout: float) -> bytes | None:
        response = await gateway.programs.wait_for_response(program, round_number, timeout)
        return encode_response(response) if response else None

    if body := await wait_for_body(
        min(gateway.settings.request_budget_seconds, MAX_FIRST_BYTE_SECONDS)
    ):
        return build_json_response(body, headers=headers)
    return await stream_with_keep_alive(request, headers, wait_for_body)


@routes.add(
    "POST",
    "/v1/exec/programmatic/cancel",
    name="cancelProgram",
    summary="Cancel the program that a request started or continued",
    responses={
        200: ResponseSpec("It had ended", CancelAnswer),
        202: ResponseSpec("It is being cancelled, or will be on arrival", CancelAnswer),
    },
    body=CancelRequest,
)
async def cancel_program(request: Request) -> web.Response:
    caller = await authenticate_caller(request)
    body = decode_body(await read_body(request, 16 * KIB), _cancel_decoder)
    response = await request.gateway.programs.cancel(caller, body.request_id)
    return build_json_response(
        response, 202 if response.status == "cancellation_requested" else 200
    )
