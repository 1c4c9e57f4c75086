"""`POST /v1/workspace-tools/execute`, which runs one tool call.

A synchronous call holds its request open until the operation ends, and is cancelled if the client
disconnects. An asynchronous call waits only for its window, and then returns 202 with the id.

The *window* is `wait=N` of the Prefer header. The *request budget* (`--request-budget-ms`) is the
longest wait before a response starts, and caps the window and a synchronous call's queue wait.
"""

import re
import time
from typing import Annotated

import msgspec
from aiohttp import web
from msgspec import Meta

from workbridge.gateway.auth.caller import Caller
from workbridge.gateway.http.requests import (
    authenticate_caller,
    parse_queue_wait,
    read_tool_request,
)
from workbridge.gateway.http.responses import (
    MAX_FIRST_BYTE_SECONDS,
    build_error_response,
    build_json_response,
    stream_with_keep_alive,
)
from workbridge.gateway.http.routes.specs import (
    OPERATION_HEADERS,
    QUEUE_WAIT_PARAMETER,
)
from workbridge.gateway.http.routing import ParameterSpec, Request, ResponseSpec, RouteTable
from workbridge.gateway.operations import views
from workbridge.gateway.operations.admission import AdmissionRequest
from workbridge.gateway.settings import HOUR_MS
from workbridge.gateway.store.database import StoreError
from workbridge.gateway.store.operation_record import OperationRecord
from workbridge.protocol.api.documents import (
    CHANGES_HEADER,
    IDEMPOTENCY_HEADER,
    OPERATION_ID_HEADER,
    QUEUE_WAIT_HEADER,
    OperationDocument,
)
from workbridge.protocol.errors import ERRORS, ErrorBody, Failure, build_unknown_outcome_error
from workbridge.protocol.results import CommandResult, ToolResult
from workbridge.protocol.tools import ExecuteCommand, ToolRequest

DEFAULT_WINDOW_SECONDS = 10
# A queue wait that is capped at the request budget expires together with that budget. This leaves
# time to report the expiry with an error status.
QUEUE_EXPIRY_GRACE_SECONDS = 0.25
# The same for an operation that may be suspended, where the worker must confirm the expiry.
SETUP_EXPIRY_GRACE_SECONDS = 3.0

_IDEMPOTENCY_KEY_PATTERN = "[ -~]{1,255}"
# A worker may fail an operation with any error code except these.
_OTHER_ROUTES_ERRORS = ("ASSIGNMENT_INVALID", "METHOD_NOT_ALLOWED", "NOT_CONFIGURED")

routes = RouteTable("Operations")


@routes.add(
    "POST",
    "/v1/workspace-tools/execute",
    name="execute",
    summary="Run a file tool or a command",
    responses={
        200: ResponseSpec(
            "It has ended. Spaces may precede the JSON", ToolResult, OPERATION_HEADERS
        ),
        202: ResponseSpec(
            "The call is asynchronous, and its window has closed",
            OperationDocument,
            {**OPERATION_HEADERS, "Location": "Where to follow it"},
        ),
    },
    parameters=[
        QUEUE_WAIT_PARAMETER,
        ParameterSpec(
            "header",
            IDEMPOTENCY_HEADER,
            Annotated[str, Meta(pattern=f"^{_IDEMPOTENCY_KEY_PATTERN}$")],
            "A call with the same key and body joins the same operation",
        ),
        ParameterSpec(
            "header",
            "Prefer",
            Annotated[str, Meta(examples=["respond-async, wait=0"])],
            "`respond-async` makes the call asynchronous; `wait=N` is its window in seconds",
        ),
    ],
    body=ToolRequest,
    errors=[code for code in ERRORS if code not in _OTHER_ROUTES_ERRORS],
)
async def execute_tool(request: Request) -> web.StreamResponse:
    gateway = request.gateway
    settings = gateway.settings
    caller = await authenticate_caller(request)
    work = await read_tool_request(request)
    key, preferences = _parse_idempotency_key(request), _parse_preferences(request)
    requested_timeout_ms = (work.timeout_ms or 0) if isinstance(work, ExecuteCommand) else 0
    # A timeout above the synchronous limit also makes the call asynchronous.
    if "respond-async" in preferences or requested_timeout_ms > settings.max_command_timeout_ms:
        window = min(_parse_window(preferences), settings.request_budget_seconds)
        admission = AdmissionRequest(
            caller,
            work,
            "execute",
            parse_queue_wait(request, HOUR_MS),
            key,
            durable=True,
            may_be_followed=not window,
        )
    else:
        window, queue_wait = None, min(parse_queue_wait(request), settings.request_budget_seconds)
        admission = AdmissionRequest(
            caller,
            work,
            "execute",
            queue_wait,
            key,
            response_timeout=settings.request_budget_seconds,
            # LibreChat aborts a request that outlasts its queue wait, but repeats a rejected one.
            is_wait_extensible=(
                QUEUE_WAIT_HEADER not in request.headers and not caller.is_librechat_user
            ),
        )
    operation = await gateway.operations.submit(admission)
    try:
        with gateway.operations.bind_to_request(operation):
            if window is None:
                return await _respond_when_finished(request, caller, work, operation)
            return await _respond_within_window(request, caller, operation, window)
    except StoreError:
        raise build_unknown_outcome_error(
            "The gateway's database failed after it had accepted the call"
        ) from None


def _parse_idempotency_key(request: Request) -> str | None:
    if (text := request.headers.get(IDEMPOTENCY_HEADER)) is None:
        return None
    key = text[1:-1] if len(text) > 1 and text[0] == text[-1] == '"' else text
    if not re.fullmatch(_IDEMPOTENCY_KEY_PATTERN, key):
        raise Failure("BAD_REQUEST", f"{IDEMPOTENCY_HEADER} must be 1 to 255 ASCII characters.")
    return key


def _parse_preferences(request: Request) -> dict[str, str]:
    """Parse the Prefer headers (RFC 7240). The first value of each preference applies."""
    preferences: dict[str, str] = {}
    for header in request.headers.getall("Prefer", ()):
        for preference in re.split("[,;]", header):
            name, _, value = preference.partition("=")
            preferences.setdefault(name.strip().lower(), value.strip(' "'))
    return preferences


def _parse_window(preferences: dict[str, str]) -> int:
    seconds = preferences.get("wait", str(DEFAULT_WINDOW_SECONDS))
    if not re.fullmatch("[0-9]{1,10}", seconds):
        raise Failure(
            "BAD_REQUEST", "`wait` in the Prefer header must be a whole number of seconds."
        )
    return int(seconds)


def _build_outcome_response(operation: OperationRecord) -> web.Response:
    """Return the result or the error of a finished `operation`."""
    headers = {OPERATION_ID_HEADER: operation.id}
    if operation.changes:  # The body is LibreChat's, and takes no other key.
        headers[CHANGES_HEADER] = operation.changes.decode()
    if operation.error:
        return build_error_response(msgspec.json.decode(operation.error, type=ErrorBody), headers)
    return build_json_response(operation.result, headers=headers)


def _convert_error_to_result(work: ExecuteCommand, error: ErrorBody) -> CommandResult:
    """Describe `error` as a killed command, for a response whose status 200 is already sent.

    LibreChat reports an incomplete body as an invalid request, which a model then repeats.
    `timed_out` stays false, because it would add advice to retry.
    """
    message = f"workbridge: {error.error}".encode()
    return CommandResult(
        workspace_id=work.workspace_id,
        exit_code=None,
        signal="SIGKILL",
        stdout="",
        stderr=message[: work.max_output_bytes].decode(errors="ignore"),
        truncated=len(message) > work.max_output_bytes,
        timed_out=False,
    )


async def _respond_within_window(
    request: Request, caller: Caller, operation: OperationRecord, window: float
) -> web.Response:
    """Respond with the outcome if `operation` ends within `window` seconds, and else with 202."""
    gateway = request.gateway
    operations = gateway.operations
    latest = await operations.wait(operation, window, until=lambda _: operations.draining)
    if latest.ended and window:
        return _build_outcome_response(latest)
    await operations.unbind_from_request(operation)
    (document,) = await views.load_operation_documents(
        gateway.dispatchers, caller, [await operations.refresh(latest)]
    )
    headers = {
        OPERATION_ID_HEADER: operation.id,
        "Location": f"/v1/workspace-tools/operations/{operation.id}",
        "Preference-Applied": "respond-async",
    }
    return build_json_response(document, 202, headers)


async def _respond_when_finished(
    request: Request, caller: Caller, work: ToolRequest, operation: OperationRecord
) -> web.StreamResponse:
    """Respond with the outcome, sending keep-alive bytes once the request budget has passed."""
    gateway = request.gateway
    wait, budget = gateway.operations.wait, gateway.settings.request_budget_seconds
    budget_deadline = time.monotonic() + budget
    operation = await wait(operation, min(budget, MAX_FIRST_BYTE_SECONDS))
    if not operation.ended:
        # Status 200 cannot be sent while the operation may still fail to start.
        is_in_setup = operation.instance or operation.suspended
        grace_seconds = SETUP_EXPIRY_GRACE_SECONDS if is_in_setup else QUEUE_EXPIRY_GRACE_SECONDS
        remaining_seconds = budget_deadline + grace_seconds - time.monotonic()
        operation = await wait(
            operation, remaining_seconds, until=lambda latest: latest.status == "running"
        )
    if operation.ended:
        return _build_outcome_response(operation)

    async def wait_for_result(timeout: float) -> bytes | None:
        nonlocal operation
        operation = await wait(operation, timeout)
        if not operation.error:
            return operation.result
        if caller.is_librechat_user and isinstance(work, ExecuteCommand):
            error = msgspec.json.decode(operation.error, type=ErrorBody)
            return msgspec.json.encode(_convert_error_to_result(work, error))
        raise ConnectionAbortedError("the operation failed after status 200 was sent")

    return await stream_with_keep_alive(
        request, {OPERATION_ID_HEADER: operation.id}, wait_for_result
    )
