"""The dashboard's routes for the approval requests of the worker that `workbridge up` embeds."""

import hmac
from typing import Literal

from aiohttp import web
from msgspec import Struct

from workbridge.gateway.dashboard.approvals import LocalApprovals
from workbridge.gateway.http.requests import authenticate_caller, parse_query
from workbridge.gateway.http.responses import build_json_response
from workbridge.gateway.http.routing import ParameterSpec, Request, ResponseSpec, RouteTable
from workbridge.protocol.control import ApprovalRequestList, ChangeReport
from workbridge.protocol.errors import Failure

SECRET_HEADER = "X-Workbridge-Approval-Secret"
_SECRET_PARAMETER = ParameterSpec(
    "header", SECRET_HEADER, str, "From the link that `workbridge dashboard` prints", required=True
)

routes = RouteTable("Dashboard")


class DecisionQuery(Struct):
    decision: Literal["allow", "deny"]
    once: bool = False


async def _authenticate_approver(request: Request) -> LocalApprovals:
    """A token is not sufficient, because local agents hold the owner's."""
    await authenticate_caller(request)
    approvals = request.gateway.local_approvals
    secret = request.headers.get(SECRET_HEADER, "")
    if not (approvals and secret.isascii() and hmac.compare_digest(secret, approvals.secret)):
        raise Failure(
            "FORBIDDEN", "Approvals need the current link from `workbridge dashboard`, under `up`."
        )
    return approvals


@routes.add(
    "GET",
    "/v1/dashboard/approvals",
    name="listApprovalRequests",
    summary="List the local worker's approval requests",
    responses={200: ResponseSpec("The pending requests", ApprovalRequestList)},
    parameters=[_SECRET_PARAMETER],
    errors=["FORBIDDEN"],
)
async def list_approval_requests(request: Request) -> web.Response:
    approvals = await _authenticate_approver(request)
    return build_json_response(approvals.list_requests(), headers={"Cache-Control": "no-store"})


@routes.add(
    "POST",
    "/v1/dashboard/approvals/{id}",
    name="decideApprovalRequest",
    summary="Allow or deny an approval request of the local worker",
    responses={200: ResponseSpec("What changed", ChangeReport)},
    parameters=[ParameterSpec("path", "id", str), _SECRET_PARAMETER],
    query=DecisionQuery,
    errors=["FORBIDDEN", "UNKNOWN_RESOURCE", "BAD_REQUEST"],
)
async def decide_approval_request(request: Request) -> web.Response:
    approvals = await _authenticate_approver(request)
    query = parse_query(request, DecisionQuery)
    report = await approvals.decide(
        request.match_info["id"], is_allowed=query.decision == "allow", should_save=not query.once
    )
    return build_json_response(report)
