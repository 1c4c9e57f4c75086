"""The routes that read, list and cancel operations, and that list workspaces and limits."""

from typing import Annotated, Literal, get_args

from aiohttp import web
from msgspec import Meta, Struct

from workbridge.gateway.auth.caller import Caller
from workbridge.gateway.http.requests import (
    authenticate_caller,
    convert_value,
    parse_query,
)
from workbridge.gateway.http.responses import build_json_response
from workbridge.gateway.http.routes.specs import (
    OPERATION_ID_PARAMETER,
)
from workbridge.gateway.http.routing import RawBody, Request, ResponseSpec, RouteTable
from workbridge.gateway.operations import views
from workbridge.gateway.operations.admission import check_tenant
from workbridge.gateway.operations.service import build_unknown_operation_error
from workbridge.gateway.store.operation_record import OperationRecord
from workbridge.protocol.api.documents import (
    OMITTED_BYTES_HEADER,
    Capabilities,
    OperationDocument,
    OperationList,
    State,
    WorkspaceList,
)
from workbridge.protocol.errors import Failure
from workbridge.protocol.fields import AsciiToken, OperationId, WorkerId, WorkspaceId
from workbridge.protocol.lifecycle import STATES
from workbridge.protocol.output import STDERR, STDOUT, Position

routes = RouteTable("Operations")


_GAP_MARKER = "\n[workbridge: {} bytes of stdout and stderr are not kept here]\n"
_STATE_PATTERN = f"({'|'.join(get_args(State))})"

WaitMs = Annotated[
    int,
    Meta(ge=0, le=2**53, description="How long to wait for a change; capped at the request budget"),
]


class PollQuery(Struct, rename="camel"):
    wait_ms: WaitMs = 0
    cursor: Annotated[Position | None, Meta(description="Add the output from here on")] = None
    encoding: Literal["utf8", "base64"] = "utf8"


class OutputQuery(Struct, rename="camel"):
    stream: Literal["stdout", "stderr"] = "stdout"
    mark_gaps: Annotated[bool, Meta(description="Insert a line where output is not kept")] = False


FilterText = Annotated[str, Meta(max_length=520, pattern=r"^[^\x00\ud800-\udfff]*$")]


class ListQuery(Struct, rename="camel", forbid_unknown_fields=True):
    state: Annotated[
        str,
        Meta(
            description="One state, or several separated by commas",
            extra_json_schema={"pattern": f"^({_STATE_PATTERN}(,{_STATE_PATTERN})*)?$"},
        ),
    ] = ""
    workspace_id: WorkspaceId | None = None
    worker_id: WorkerId | None = None
    operation: AsciiToken | None = None
    principal: FilterText = ""
    user: FilterText = ""
    search: Annotated[
        str,
        Meta(
            max_length=200,
            pattern=r"^[^\x00\ud800-\udfff]*$",
            description="Text that `summary` must contain",
        ),
    ] = ""
    unsuccessful: Annotated[
        bool, Meta(description="Only those that failed, timed out, crashed or exited non-zero")
    ] = False
    changed: Annotated[bool, Meta(description="Only those that changed their checkout")] = False
    limit: Annotated[int, Meta(ge=1, le=500)] = 50
    cursor: Annotated[OperationId | None, Meta(description="The last page's `nextCursor`")] = None


async def find_requested_operation(request: Request) -> tuple[Caller, OperationRecord]:
    """Return the caller, and the operation that the path names if the caller has access to it."""
    caller = await authenticate_caller(request)
    try:
        operation_id = convert_value(request.match_info["id"], OperationId, "The id")
    except Failure:
        raise build_unknown_operation_error() from None
    return caller, await request.gateway.operations.get_for_caller(caller, operation_id)


@routes.add(
    "GET",
    "/v1/workspace-tools/operations/{id}",
    name="getOperation",
    summary="Read an operation, or wait for its end or its output",
    responses={200: ResponseSpec("The operation", OperationDocument)},
    parameters=[OPERATION_ID_PARAMETER],
    query=PollQuery,
)
async def get_operation(request: Request) -> web.Response:
    gateway = request.gateway
    operations = gateway.operations
    caller, operation = await find_requested_operation(request)
    query = parse_query(request, PollQuery)
    timeout = min(query.wait_ms / 1000, gateway.settings.request_budget_seconds)
    if query.cursor is None:
        operation = await operations.wait(operation, timeout, until=lambda _: operations.draining)
    else:
        operation = await operations.wait_for_output(operation, query.cursor, timeout)
    # The state is read before the output, so a final state implies that the output is complete.
    (document,) = await views.load_operation_documents(gateway.dispatchers, caller, [operation])
    if query.cursor is not None:
        output_end = await operations.get_output_end(operation)
        chunks = await gateway.store.output.read_page(operation.id, query.cursor, output_end)
        document.output = views.build_output_page(
            chunks, query.cursor, output_end, query.encoding == "base64"
        )
        if output_end and document.state == "queued":  # output was stored before the status change
            document.state = "running"
    return build_json_response(document)


@routes.add(
    "GET",
    "/v1/workspace-tools/operations/{id}/output",
    name="getOutput",
    summary="Download the retained output of one stream",
    responses={
        200: ResponseSpec(
            "The bytes, as printed",
            RawBody(["application/octet-stream"]),
            {OMITTED_BYTES_HEADER: "How many bytes of both streams are not kept"},
        )
    },
    parameters=[OPERATION_ID_PARAMETER],
    query=OutputQuery,
)
async def get_output(request: Request) -> web.StreamResponse:
    gateway = request.gateway
    _, operation = await find_requested_operation(request)
    query = parse_query(request, OutputQuery)
    stream = STDOUT if query.stream == "stdout" else STDERR
    output, output_end = gateway.store.output, await gateway.operations.get_output_end(operation)
    response = web.StreamResponse(
        headers={
            "Content-Type": "application/octet-stream",
            "X-Content-Type-Options": "nosniff",
            OMITTED_BYTES_HEADER: str(
                output_end - await output.get_retained_size(operation.id, output_end)
            ),
        }
    )
    await response.prepare(request)
    cursor = 0
    while cursor < output_end:
        chunks = await output.read_page(operation.id, cursor, output_end)
        start, end = views.get_page_range(chunks, cursor, output_end)
        if query.mark_gaps and start > cursor:
            await response.write(_GAP_MARKER.format(start - cursor).encode())
        await response.write(b"".join(chunk.data for chunk in chunks if chunk.stream == stream))
        cursor = end
    return response


@routes.add(
    "POST",
    "/v1/workspace-tools/operations/{id}/cancel",
    name="cancelOperation",
    summary="Cancel an operation",
    responses={200: ResponseSpec("The operation, which may not have ended yet", OperationDocument)},
    parameters=[OPERATION_ID_PARAMETER],
)
async def cancel_operation(request: Request) -> web.Response:
    gateway = request.gateway
    caller, operation = await find_requested_operation(request)
    await gateway.operations.cancel(operation.id)
    operation = await gateway.operations.get_for_caller(caller, operation.id)
    (document,) = await views.load_operation_documents(gateway.dispatchers, caller, [operation])
    return build_json_response(document)


@routes.add(
    "GET",
    "/v1/workspace-tools/operations",
    name="listOperations",
    summary="List operations, newest first",
    responses={200: ResponseSpec("A page, without results", OperationList)},
    query=ListQuery,
)
async def list_operations(request: Request) -> web.Response:
    gateway = request.gateway
    caller = await authenticate_caller(request)
    query = parse_query(request, ListQuery)
    states = convert_value(query.state.split(","), list[State], "`state`") if query.state else []
    if query.worker_id in caller.worker_ids:
        caller = caller.select_worker(query.worker_id)
    filters = {
        "worker_id": query.worker_id,
        "workspace_id": query.workspace_id,
        "name": query.operation,
        "principal": query.principal,
        "user_name": query.user,
    }
    caller_filter = views.get_caller_filter(caller)
    if any(filters[column] not in (None, "", value) for column, value in caller_filter.items()):
        return build_json_response(OperationList(operations=[]))
    filters |= caller_filter
    rows = await gateway.store.operations.list_page(
        {column: value for column, value in filters.items() if value},
        [status for status, state in STATES.items() if state in states],
        query.cursor,
        query.limit + 1,
        query.search,
        unsuccessful=query.unsuccessful,
        changed=query.changed,
    )
    page = rows[: query.limit]
    return build_json_response(
        OperationList(
            operations=await views.load_operation_documents(gateway.dispatchers, caller, page),
            next_cursor=page[-1].id if len(rows) > len(page) else None,
        )
    )


@routes.add(
    "GET",
    "/v1/workspace-tools/workspaces",
    name="listWorkspaces",
    summary="List the workspaces that the caller may use",
    responses={200: ResponseSpec("The workspaces, with slots and queue lengths", WorkspaceList)},
)
async def list_workspaces(request: Request) -> web.Response:
    gateway = request.gateway
    caller = await authenticate_caller(request)
    if (worker := await gateway.dispatchers.get_worker(caller.worker_id)) is None:
        return build_json_response(WorkspaceList(workspaces=[]))
    check_tenant(caller, worker, gateway.settings.default_worker_id)
    return build_json_response(
        WorkspaceList(workspaces=await views.load_workspace_documents(gateway.dispatchers, worker))
    )


@routes.add(
    "GET",
    "/v1/workspace-tools/capabilities",
    name="getCapabilities",
    summary="Read the gateway's time limits",
    responses={200: ResponseSpec("The limits", Capabilities)},
)
async def get_capabilities(request: Request) -> web.Response:
    await authenticate_caller(request)
    settings = request.gateway.settings
    capabilities = Capabilities(
        durable_workspace_requests=1,
        request_budget_ms=settings.request_budget_ms,
        max_operation_timeout_ms=settings.max_operation_timeout_ms,
        max_command_timeout_ms=settings.sync_timeout_ms,
    )
    return build_json_response(capabilities)
