"""LibreChat's durable requests: a view of operations, with the request id as idempotency key.

LibreChat abandons and cancels a call at the first HTTP error, but retries after a timeout or a
closed connection. So these routes retry while the store is down, and abort the connection instead
of returning an error whose outcome is unknown.
"""

from collections.abc import Awaitable, Callable
from typing import Literal

from aiohttp import web

from workbridge import clock
from workbridge.gateway.app import Gateway
from workbridge.gateway.auth.caller import Caller
from workbridge.gateway.dispatch.waiting import retry_store_call
from workbridge.gateway.http.requests import (
    authenticate_caller,
    convert_value,
    parse_queue_wait,
    read_tool_request,
)
from workbridge.gateway.http.responses import (
    abort_connection,
    build_error_response,
    build_json_response,
)
from workbridge.gateway.http.routes.specs import (
    ADMISSION_ERRORS,
    OPERATION_HEADERS,
    QUEUE_WAIT_PARAMETER,
)
from workbridge.gateway.http.routing import ParameterSpec, Request, ResponseSpec, RouteTable
from workbridge.gateway.operations import views
from workbridge.gateway.operations.admission import AdmissionRequest
from workbridge.gateway.operations.service import build_unknown_operation_error
from workbridge.gateway.store.operation_record import OperationRecord
from workbridge.protocol.api.documents import (
    DURABLE_ID_HEADER,
    OPERATION_ID_HEADER,
    QUEUE_WAIT_HEADER,
    ApiDocument,
)
from workbridge.protocol.errors import ErrorBody, Outcome
from workbridge.protocol.fields import RequestId
from workbridge.protocol.results import ToolResult
from workbridge.protocol.tools import ToolRequest

# A short call finishes within its POST, which avoids LibreChat's delay before the first poll.
# This is half of the shortest transport timeout that LibreChat can be given.
SUBMIT_WAIT_SECONDS = 0.5

# LibreChat reports an unknown code as a permanent rejection in which nothing ran, so these codes
# are mapped to ones that it knows.
LIBRECHAT_CODES = {
    "OUTCOME_UNKNOWN": "ASSIGNMENT_EXPIRED",
    "WORKSPACE_EXECUTOR_BUSY": "WORKER_BUSY",
    "STORE_UNAVAILABLE": "WORKER_BUSY",
}

routes = RouteTable("Durable requests")


class DurableError(ApiDocument, kw_only=True):
    code: str
    message: str
    outcome: Outcome
    retryable: bool


class DurableStatus(ApiDocument, kw_only=True):
    request_id: str
    operation_id: str
    state: Literal["queued", "admitted", "completed", "failed", "cancelled"]
    worker_id: str
    workspace_id: str
    queue_position: int | None = None
    queue_wait_ms: int
    """How long it has waited to start."""
    cancel_requested: bool
    result: ToolResult | None = None
    error: DurableError | None = None


_STATUS_RESPONSE = ResponseSpec("The request's status", DurableStatus, OPERATION_HEADERS)
_REQUEST_ID_PARAMETER = ParameterSpec("path", "requestId", RequestId)


@routes.add(
    "POST",
    "/v1/workspace-tools/requests",
    name="submitRequest",
    summary="Submit a tool call under an id that the caller chooses",
    responses={202: _STATUS_RESPONSE},
    parameters=[
        ParameterSpec("header", DURABLE_ID_HEADER, RequestId, required=True),
        QUEUE_WAIT_PARAMETER,
    ],
    body=ToolRequest,
    errors=[*ADMISSION_ERRORS, "ASSIGNMENT_INVALID", "EDIT_CONFLICT"],
)
async def submit_request(request: Request) -> web.Response:
    gateway = request.gateway
    caller, request_id = await _authenticate_request(
        request, request.headers.get(DURABLE_ID_HEADER, "")
    )
    work, queue_wait = await read_tool_request(request), parse_queue_wait(request)

    async def submit_once() -> web.Response:
        admission = AdmissionRequest(caller, work, "durable", queue_wait, request_id)
        admission.is_wait_extensible = QUEUE_WAIT_HEADER not in request.headers
        operation = await gateway.operations.submit(admission)
        timeout = min(SUBMIT_WAIT_SECONDS, gateway.settings.request_budget_seconds)
        operation = await gateway.operations.wait(operation, timeout)
        return await _build_status_response(gateway, caller, request_id, operation, 202)

    return await _retry_or_abort(request, submit_once)


@routes.add(
    "GET",
    "/v1/workspace-tools/requests/{requestId}",
    name="getRequest",
    summary="Read a request's status",
    responses={200: _STATUS_RESPONSE},
    parameters=[_REQUEST_ID_PARAMETER],
    errors=["ASSIGNMENT_INVALID", "EDIT_CONFLICT"],
)
async def get_request(request: Request) -> web.Response:
    gateway = request.gateway
    caller, request_id = await _authenticate_request(request, request.match_info["requestId"])

    async def get_once() -> web.Response:
        operation = await _find_operation(gateway, caller, request_id)
        if operation.status == "queued":
            # The POST may have failed before it notified the worker's dispatcher.
            gateway.dispatchers.notify_dispatcher(operation)
        return await _build_status_response(gateway, caller, request_id, operation, 200)

    return await _retry_or_abort(request, get_once)


@routes.add(
    "DELETE",
    "/v1/workspace-tools/requests/{requestId}",
    name="cancelRequest",
    summary="Cancel a request",
    responses={200: _STATUS_RESPONSE},
    parameters=[_REQUEST_ID_PARAMETER],
    errors=["ASSIGNMENT_INVALID"],
)
async def cancel_request(request: Request) -> web.Response:
    gateway = request.gateway
    caller, request_id = await _authenticate_request(request, request.match_info["requestId"])

    async def cancel_once() -> web.Response:
        await gateway.operations.cancel((await _find_operation(gateway, caller, request_id)).id)
        operation = await _find_operation(gateway, caller, request_id)
        return await _build_status_response(
            gateway, caller, request_id, operation, 200, is_conflict_an_error=False
        )

    return await _retry_or_abort(request, cancel_once)


async def _authenticate_request(request: Request, raw_request_id: str) -> tuple[Caller, str]:
    """Return the caller and the validated `raw_request_id`.

    A handler calls this outside its own retries, so a token may expire during a store outage.
    """
    caller = await _retry_or_abort(request, lambda: authenticate_caller(request))
    label = f"The request id ({DURABLE_ID_HEADER})"
    return caller, convert_value(raw_request_id, RequestId, label, "ASSIGNMENT_INVALID")


async def _find_operation(gateway: Gateway, caller: Caller, request_id: str) -> OperationRecord:
    if operation := await gateway.store.operations.get_by_key(caller.principal, request_id):
        return operation
    raise build_unknown_operation_error()


async def _retry_or_abort[T](request: Request, attempt: Callable[[], Awaitable[T]]) -> T:
    """Call `attempt` until the store responds. After the request budget, abort the connection.

    With default settings, LibreChat has disconnected and retried long before that.
    """
    timeout = request.gateway.settings.request_budget_seconds
    try:
        return await retry_store_call(attempt, timeout, retry_unknown_outcome=True)
    except TimeoutError as error:
        abort_connection(request)
        raise ConnectionAbortedError(str(error)) from None


async def _build_status_response(
    gateway: Gateway,
    caller: Caller,
    request_id: str,
    operation: OperationRecord,
    http_status: int,
    is_conflict_an_error: bool = True,
) -> web.Response:
    (document,) = await views.load_operation_documents(gateway.dispatchers, caller, [operation])
    queue_exit_time = operation.started_at or operation.finished_at or clock.get_time()
    status = DurableStatus(
        request_id=request_id,
        operation_id=operation.id,
        state="admitted" if document.state == "running" else document.state,
        worker_id=operation.worker_id,
        workspace_id=operation.workspace_id,
        queue_position=document.queue_position,
        queue_wait_ms=max(0, round((queue_exit_time - operation.created_at) * 1000)),
        cancel_requested=bool(operation.cancel_requested),
        result=document.result if document.state == "completed" else None,
        error=_convert_error(document.error)
        if document.error and document.state == "failed"
        else None,
    )
    # After any status response, LibreChat treats the request as accepted and never resends it.
    await gateway.store.database.sync()
    headers, error = {OPERATION_ID_HEADER: operation.id}, document.error
    if error and error.code == "EDIT_CONFLICT" and is_conflict_an_error:
        # LibreChat shows the model a conflict's explanation only if it is in an HTTP error.
        return build_error_response(error, headers)
    return build_json_response(status, http_status, headers)


def _convert_error(error: ErrorBody) -> DurableError:
    return DurableError(
        code=LIBRECHAT_CODES.get(error.code, error.code),
        message=error.message or error.error,
        outcome=error.outcome,
        retryable=error.retryable,
    )
