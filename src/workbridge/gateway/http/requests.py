"""Parses and validates the parts of a request. Invalid input raises a `Failure` with the cause."""

import asyncio
import re
from typing import Any

import msgspec
from aiohttp import web

from workbridge.gateway.auth.caller import Caller
from workbridge.gateway.dashboard.overview import Viewer
from workbridge.gateway.http.connection_share import claim_connection, get_connection
from workbridge.gateway.http.routing import Request
from workbridge.gateway.settings import HOUR_MS
from workbridge.limits.byte_budget import get_body_timeout
from workbridge.protocol.api.documents import QUEUE_WAIT_HEADER, WORKER_HEADER
from workbridge.protocol.errors import Failure
from workbridge.protocol.fields import KIB, WorkerId
from workbridge.protocol.tools import ToolRequest

EXECUTION_PROFILE = "stateful"
DEFAULT_QUEUE_WAIT_MS = 30_000
MAX_QUEUE_WAIT_MS = 24 * HOUR_MS
BODY_IDLE_TIMEOUT_SECONDS = 30.0
MAX_SMALL_BODY_BYTES = 16 * KIB
# A larger body needs a reservation from `ServerContext.body_budget`.
MAX_UNRESERVED_BODY_BYTES = 256 * KIB
# Routes on which admission, or the stream's target, decides what a read-only token may do.
_TOOL_CALL_PATH = re.compile(r"/v1/workspace-tools/(execute|requests|transfers/.*)")

_tool_request_decoder = msgspec.json.Decoder(ToolRequest)


def convert_value(value: object, annotation: Any, label: str, code: str = "BAD_REQUEST") -> Any:
    """Convert a header, path segment or query to the type `annotation`.

    If `value` is invalid, the `Failure` has the error `code` and a message starting with `label`.
    """
    try:
        return msgspec.convert(value, annotation, strict=False)
    except (msgspec.ValidationError, UnicodeError) as error:
        raise Failure(code, f"{label} is malformed: {error}") from None


def parse_query[T](request: Request, query_type: type[T]) -> T:
    """Return the query as a `query_type`. A parameter with an empty value counts as absent."""
    parameters = {name: value for name, value in request.query.items() if value}
    query: T = convert_value(parameters, query_type, "The query")
    return query


async def authenticate_caller(request: Request) -> Caller:
    """Check the credential, worker and profile headers. The admin token is rejected."""
    headers = request.headers
    if (worker_id := headers.get(WORKER_HEADER)) is not None:
        convert_value(worker_id, WorkerId, WORKER_HEADER)
    caller = await request.gateway.auth.identify_caller(headers.get("Authorization"), worker_id)
    if headers.get("X-CodeAPI-Expected-Profile", EXECUTION_PROFILE) != EXECUTION_PROFILE:
        raise Failure("PROFILE_MISMATCH", "execution_profile_mismatch")
    if caller.read_only and request.method != "GET" and not _TOOL_CALL_PATH.fullmatch(request.path):
        caller.require_write_access()
    if headers.get("Content-Encoding", "identity") != "identity":
        raise Failure("BAD_REQUEST", "Content-Encoding is not supported: send the body as it is.")
    claim_connection(request, caller.principal)
    return caller


async def authenticate_viewer(request: Request) -> Viewer:
    """As `authenticate_caller`, but the admin token is accepted, as a viewer without a caller."""
    is_admin = request.gateway.auth.is_admin(request.headers.get("Authorization"))
    return Viewer(None if is_admin else await authenticate_caller(request))


def build_body_read_failure(error: TimeoutError | web.RequestPayloadError) -> Failure:
    if isinstance(error, TimeoutError):
        return Failure("BAD_REQUEST", f"No body data arrived for {BODY_IDLE_TIMEOUT_SECONDS:g} s.")
    return Failure("BAD_REQUEST", "The body's framing or encoding is invalid.")


async def read_body_chunk(request: Request) -> bytes:
    """Return the next bytes of the body, or none at its end."""
    try:
        if chunk := request.content.read_nowait():
            return chunk
        async with asyncio.timeout(BODY_IDLE_TIMEOUT_SECONDS):
            return await request.content.readany()
    except (TimeoutError, web.RequestPayloadError) as error:
        raise build_body_read_failure(error) from None


async def read_body(request: Request, max_bytes: int, limit_flag: str = "") -> bytes:
    """Read the rest of the body. `limit_flag` names the flag that sets `max_bytes`, if any."""
    chunks: list[bytes] = []
    length = request.content_length or 0
    if length <= max_bytes:
        unreserved_bytes = min(max_bytes, MAX_UNRESERVED_BODY_BYTES)
        is_large = length > unreserved_bytes
        size = 0 if is_large else await _read_chunks(request, chunks, unreserved_bytes)
        if is_large or unreserved_bytes < size <= max_bytes:
            size += await _read_large_body(request, chunks, (length or max_bytes) - size)
        if size <= max_bytes:
            return b"".join(chunks)
    flag_hint = f" ({limit_flag})" if limit_flag else ""
    raise Failure("REQUEST_TOO_LARGE", f"The body is over {max_bytes} bytes{flag_hint}.")


async def _read_large_body(request: Request, chunks: list[bytes], max_bytes: int) -> int:
    """Call `_read_chunks` with a reservation of `max_bytes`."""
    connection = get_connection(request)
    timeout = get_body_timeout(max_bytes)
    budget, principal = request.context.body_budget, connection.principal if connection else ""
    try:
        async with budget.reserve(principal, max_bytes), asyncio.timeout(timeout):
            return await _read_chunks(request, chunks, max_bytes)
    except TimeoutError:
        raise Failure("BAD_REQUEST", f"The body did not arrive within {timeout:.0f} s.") from None


async def _read_chunks(request: Request, chunks: list[bytes], max_bytes: int) -> int:
    """Append to `chunks` until the body ends or exceeds `max_bytes`, and return the byte count."""
    size, content = 0, request.content
    while size <= max_bytes and not content.at_eof():
        chunks.append(chunk := await read_body_chunk(request))
        size += len(chunk)
    return size


def decode_body[T](body: bytes, decoder: msgspec.json.Decoder[T]) -> T:
    try:
        return decoder.decode(body)
    except msgspec.ValidationError as error:
        raise Failure("BAD_REQUEST", f"The body is not valid: {error}") from None
    except (msgspec.DecodeError, UnicodeError, RecursionError) as error:
        expected = "JSON in UTF-8, with no lone surrogate"
        raise Failure("BAD_REQUEST", f"The body must be {expected}: {error}") from None


async def read_small_json[T](request: Request, body_type: type[T]) -> T:
    """Decode a body of at most `MAX_SMALL_BODY_BYTES` as `body_type`."""
    body = await read_body(request, MAX_SMALL_BODY_BYTES)
    return decode_body(body, msgspec.json.Decoder(body_type))


async def read_tool_request(request: Request) -> ToolRequest:
    max_bytes = request.gateway.settings.limits.max_body_bytes
    body = await read_body(request, max_bytes, "--max-body-bytes")
    tool_request: ToolRequest = decode_body(body, _tool_request_decoder)
    return tool_request


def parse_queue_wait(request: Request, default_ms: int = DEFAULT_QUEUE_WAIT_MS) -> float:
    """Return the queue wait header's value, or else `default_ms`, in seconds."""
    if (text := request.headers.get(QUEUE_WAIT_HEADER)) is None:
        return default_ms / 1000
    if not re.fullmatch("[1-9][0-9]{0,9}", text) or int(text) > MAX_QUEUE_WAIT_MS:
        raise Failure(
            "INVALID_WORKSPACE_QUEUE_WAIT",
            f"{QUEUE_WAIT_HEADER} must be a whole number from 1 to {MAX_QUEUE_WAIT_MS}.",
        )
    return int(text) / 1000
