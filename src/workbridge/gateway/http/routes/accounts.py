"""The routes that manage tokens and users, and that read the audit log."""

from datetime import datetime
from typing import Annotated

from aiohttp import web
from msgspec import Meta, Struct

from workbridge.gateway.auth.accounts import AccountService
from workbridge.gateway.http.requests import (
    authenticate_viewer,
    convert_value,
    parse_query,
    read_small_json,
)
from workbridge.gateway.http.responses import build_json_response
from workbridge.gateway.http.routes.operations import FilterText
from workbridge.gateway.http.routing import ParameterSpec, Request, ResponseSpec, RouteTable
from workbridge.gateway.store.audit import get_id_prefix
from workbridge.protocol.api import accounts
from workbridge.protocol.fields import WorkerId

routes = RouteTable("Users")

Timestamp = Annotated[datetime, Meta(tz=True)]


class AuditQuery(Struct, rename="camel", forbid_unknown_fields=True):
    since: Timestamp | None = None
    until: Timestamp | None = None
    user: Annotated[FilterText, Meta(description="A user's name, or a principal")] = ""
    worker_id: WorkerId | None = None
    limit: Annotated[int, Meta(ge=1, le=1000)] = 100
    cursor: Annotated[
        str, Meta(pattern=r"^[0-9a-f]{0,30}$(?!\n)", description="The last page's `nextCursor`")
    ] = ""


def _authenticate_admin(request: Request) -> AccountService:
    gateway = request.gateway
    gateway.auth.require_admin(request.headers.get("Authorization"))
    return gateway.accounts


def _build_secret_response(document: accounts.TokenDocument) -> web.Response:
    return build_json_response(document, headers={"Cache-Control": "no-store"})


@routes.add(
    "POST",
    "/v1/tokens",
    name="createToken",
    summary="Create an API token",
    responses={200: ResponseSpec("The token, with its secret", accounts.TokenDocument)},
    credentials=["admin"],
    body=accounts.TokenRequest,
)
async def create_token(request: Request) -> web.Response:
    service = _authenticate_admin(request)
    body = await read_small_json(request, accounts.TokenRequest)
    return _build_secret_response(await service.create_token(body))


@routes.add(
    "GET",
    "/v1/tokens",
    name="listTokens",
    summary="List the API tokens",
    responses={200: ResponseSpec("The tokens, without secrets", accounts.TokenList)},
    credentials=["admin"],
)
async def list_tokens(request: Request) -> web.Response:
    return build_json_response(await _authenticate_admin(request).list_tokens())


@routes.add(
    "POST",
    "/v1/tokens/rotate",
    name="rotateToken",
    summary="Replace a token's secret",
    responses={200: ResponseSpec("The token, with its new secret", accounts.TokenDocument)},
    credentials=["admin"],
    body=accounts.TokenRotation,
    errors=["UNKNOWN_RESOURCE"],
)
async def rotate_token(request: Request) -> web.Response:
    service = _authenticate_admin(request)
    body = await read_small_json(request, accounts.TokenRotation)
    return _build_secret_response(await service.rotate_token(body))


@routes.add(
    "POST",
    "/v1/tokens/revoke",
    name="revokeToken",
    summary="Revoke a token",
    responses={200: ResponseSpec("It is revoked", accounts.RevokedToken)},
    credentials=["admin"],
    body=accounts.TokenSelection,
    errors=["UNKNOWN_RESOURCE"],
)
async def revoke_token(request: Request) -> web.Response:
    service = _authenticate_admin(request)
    revoked = await service.revoke_token(await read_small_json(request, accounts.TokenSelection))
    await request.gateway.operations.enforce_revocations()
    return build_json_response(revoked)


@routes.add(
    "GET",
    "/v1/users",
    name="listUsers",
    summary="List the users that have a token",
    responses={200: ResponseSpec("The users", accounts.UserList)},
    credentials=["admin"],
)
async def list_users(request: Request) -> web.Response:
    return build_json_response(await _authenticate_admin(request).list_users())


@routes.add(
    "DELETE",
    "/v1/users/{name}",
    name="removeUser",
    summary="Revoke a user's tokens and cancel its operations",
    responses={200: ResponseSpec("It is removed", accounts.RemovedUser)},
    credentials=["admin"],
    parameters=[ParameterSpec("path", "name", accounts.UserName, required=True)],
    errors=["UNKNOWN_RESOURCE", "BAD_REQUEST"],
)
async def remove_user(request: Request) -> web.Response:
    service = _authenticate_admin(request)
    name = convert_value(request.match_info["name"], accounts.UserName, "The user's name")
    removed = await service.remove_user(name)
    await request.gateway.operations.enforce_revocations()
    return build_json_response(removed)


@routes.add(
    "GET",
    "/v1/audit",
    name="readAuditLog",
    summary="Read the audit log, oldest entry first",
    responses={200: ResponseSpec("A page of the entries that you may see", accounts.AuditPage)},
    credentials=["admin", "caller"],
    query=AuditQuery,
)
async def read_audit_log(request: Request) -> web.Response:
    gateway = request.gateway
    caller = (await authenticate_viewer(request)).caller
    query = parse_query(request, AuditQuery)
    since = query.since.timestamp() if query.since else 0.0
    filters = [
        ("principal" if ":" in query.user else "user_name", query.user),
        ("worker_id", query.worker_id),
    ]
    if caller and caller.owner:
        worker_id = caller.select_worker(query.worker_id).worker_id
        filters.append(("worker_id", worker_id))
        # Earlier entries are of another machine that had this worker id.
        since = max(since, await gateway.store.workers.get_owner_change_time(worker_id))
    elif caller:
        filters.append(("principal", caller.principal))
    if not query.cursor:
        await gateway.audit_log.try_flush()
    page = await gateway.store.audit.read_page(
        [(column, value) for column, value in filters if value],
        max(query.cursor, get_id_prefix(since)),
        query.until.timestamp() if query.until else None,
        query.limit,
        with_details=caller is not None or gateway.settings.audit.audit_admin_details,
    )
    return build_json_response(page)
