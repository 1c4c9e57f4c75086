"""The routes that create a pairing code, enrol a worker with one, and revoke a worker."""

from datetime import UTC, datetime
from typing import Literal

import msgspec
from aiohttp import web

from workbridge import logs
from workbridge.gateway.http.requests import (
    convert_value,
    read_small_json,
)
from workbridge.gateway.http.responses import build_json_response
from workbridge.gateway.http.routes.specs import (
    WORKER_ID_PARAMETER,
)
from workbridge.gateway.http.routing import Request, ResponseSpec, RouteTable
from workbridge.protocol.api.documents import ApiDocument
from workbridge.protocol.errors import Failure
from workbridge.protocol.fields import WorkerId, WorkspaceId
from workbridge.protocol.link import frames

routes = RouteTable("Workers")


class BoundPrincipal(msgspec.Struct):
    type: Literal["deployment", "tenant", "user", "role", "group"]
    id: WorkspaceId


class Binding(msgspec.Struct, rename="camel"):
    tenant_id: WorkspaceId
    principal: BoundPrincipal


class PairingRequest(msgspec.Struct, rename="camel"):
    worker_id: WorkerId
    binding: Binding | None = None


class PairingCode(msgspec.Struct, rename="camel"):
    protocol_version: Literal[1]
    worker_id: str
    code: str
    expires_at: datetime


class Enrolled(ApiDocument):
    protocol_version: Literal[1]
    worker_id: str


class Revoked(ApiDocument):
    protocol_version: Literal[1]
    revoked: Literal[True]


@routes.add(
    "POST",
    "/v1/bridge/pairings",
    name="createPairing",
    summary="Create a pairing code",
    responses={200: ResponseSpec("A code that works once", PairingCode)},
    credentials=["admin"],
    body=PairingRequest,
)
async def create_pairing(request: Request) -> web.Response:
    gateway = request.gateway
    gateway.auth.require_admin(request.headers.get("Authorization"))
    body = await read_small_json(request, PairingRequest)
    tenant = body.binding.tenant_id if body.binding else None
    code, expires_at = await gateway.store.credentials.create_pairing(body.worker_id, tenant)
    await gateway.store.audit.append_event(
        "pairing_created", worker_id=body.worker_id, actor="admin"
    )
    expiry = datetime.fromtimestamp(int(expires_at), UTC)
    return build_json_response(PairingCode(1, body.worker_id, code, expiry))


@routes.add(
    "POST",
    f"/v1{frames.ENROL_PATH}",
    name="enrolWorker",
    summary="Redeem a pairing code and register a worker's public key",
    responses={200: ResponseSpec("The worker's key is registered", Enrolled)},
    credentials=[],
    body=frames.Enrolment,
    errors=["UNAUTHENTICATED", "STORE_UNAVAILABLE", "OUTCOME_UNKNOWN"],
)
async def enrol_worker(request: Request) -> web.Response:
    gateway = request.gateway
    body = await read_small_json(request, frames.Enrolment)
    pairing = await gateway.store.credentials.redeem_pairing(body.worker_id, body.code)
    if pairing is None:
        raise Failure(
            "UNAUTHENTICATED", "That pairing code is wrong, used, expired or for another worker id."
        )
    previous = await gateway.store.workers.get_worker(body.worker_id)
    if previous and previous.public_key not in (None, body.public_key):
        await gateway.accounts.revoke_worker_access(body.worker_id, owners_only=True)
    await gateway.dispatchers.enrol_worker(body.worker_id, body.public_key, pairing.tenant)
    logs.log_event("worker_paired", worker=body.worker_id)
    await gateway.store.audit.append_event(
        "worker_paired", worker_id=body.worker_id, remote_address=request.remote
    )
    return build_json_response(Enrolled(protocol_version=1, worker_id=body.worker_id))


@routes.add(
    "POST",
    "/v1/bridge/workers/{id}/revoke",
    name="revokeWorker",
    summary="Revoke a worker",
    responses={200: ResponseSpec("It is offline until it is paired again", Revoked)},
    credentials=["admin"],
    parameters=[WORKER_ID_PARAMETER],
)
async def revoke_worker(request: Request) -> web.Response:
    gateway = request.gateway
    gateway.auth.require_admin(request.headers.get("Authorization"))
    worker_id = convert_value(request.match_info["id"], WorkerId, "The worker id")
    # LibreChat also revokes ids that were never paired, and requires success for them.
    await gateway.store.audit.append_event("worker_revoked", worker_id=worker_id, actor="admin")
    await gateway.dispatchers.revoke_worker(worker_id)
    await gateway.accounts.revoke_worker_access(worker_id)
    logs.log_event("worker_revoked", worker=worker_id)
    return build_json_response(Revoked(protocol_version=1, revoked=True))
