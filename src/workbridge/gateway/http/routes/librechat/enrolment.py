"""The routes with which LibreChat enrols a machine that a user has approved in the browser.

LibreChat registers the approved public key, and then redeems the enrolment with the machine's
signature. It repeats any call whose response it lost, so each one is idempotent.
"""

import secrets
import time
from datetime import UTC, datetime, timedelta
from typing import Literal

from aiohttp import web
from cryptography.exceptions import InvalidSignature, UnsupportedAlgorithm
from cryptography.hazmat.primitives.asymmetric.ed25519 import Ed25519PublicKey
lazy from cryptography.hazmat.primitives.serialization import load_pem_public_key

from workbridge import logs
from workbridge.gateway.app import Gateway
from workbridge.gateway.http.requests import convert_value, read_small_json
from workbridge.gateway.http.responses import build_json_response
from workbridge.gateway.http.routes.pairing import Binding
from workbridge.gateway.http.routing import Request, ResponseSpec, RouteTable
from workbridge.gateway.store.enrolments import EnrolmentRecord
from workbridge.protocol.api.documents import ApiDocument
from workbridge.protocol.api.enrolment import EnrolmentContract, Signature, Url, decode_signature
from workbridge.protocol.errors import Failure

# LibreChat's 10 minutes, and as much again for a difference between the clocks.
MAX_LIFETIME_SECONDS = 1200
CREDENTIAL_LIFETIME = timedelta(hours=1)

type EnrolmentState = Literal["pending", "completed", "revoked"]

routes = RouteTable("Workers")


class EnrolmentQuery(EnrolmentContract, kw_only=True):
    protocol_version: Literal[1]


class EnrolmentApproval(EnrolmentQuery, kw_only=True):
    public_key: str
    """An Ed25519 key, as SPKI PEM."""
    binding: Binding


class EnrolmentRedemption(EnrolmentQuery, kw_only=True):
    signature: Signature


class EnrolmentCapabilities(ApiDocument):
    browser_enrollment_version: Literal[1]
    server_id: str


class EnrolmentStatus(ApiDocument):
    protocol_version: Literal[1]
    worker_id: str
    status: Literal["pending", "completed", "revoked"]


class EnrolmentCredential(ApiDocument):
    protocol_version: Literal[1]
    worker_id: str
    credential: str
    """LibreChat requires one. It grants nothing: a worker authenticates with its key."""
    expires_at: datetime


@routes.add(
    "GET",
    "/v1/bridge/enrollments/capabilities",
    name="getEnrolmentCapabilities",
    summary="Read the version of browser enrolment, and the gateway's origin",
    responses={200: ResponseSpec("The origin is from the Host header", EnrolmentCapabilities)},
    credentials=["admin"],
)
async def get_capabilities(request: Request) -> web.Response:
    request.gateway.auth.require_admin(request.headers.get("Authorization"))
    # LibreChat compares this with the origin of its `baseURL`, which must be HTTPS.
    host = request.headers.get("X-Forwarded-Host", request.host).partition(",")[0].strip()
    origin = convert_value(f"https://{host.lower().removesuffix(':443')}", Url, "The Host header")
    return build_json_response(EnrolmentCapabilities(1, origin))


@routes.add(
    "POST",
    "/v1/bridge/enrollments",
    name="createEnrolment",
    summary="Register the key of a machine that a user has approved",
    responses={200: ResponseSpec("The request, repeated", EnrolmentApproval)},
    credentials=["admin"],
    body=EnrolmentApproval,
    errors=["REQUEST_CONFLICT"],
)
async def create_enrolment(request: Request) -> web.Response:
    store = request.gateway.store
    approval = await _read_admin_request(request, EnrolmentApproval)
    enrolment = EnrolmentRecord(
        approval.worker_id,
        approval.build_signed_message(),
        _parse_public_key(approval.public_key),
        approval.binding.tenant_id,
        convert_value(approval.expires_at, datetime, "`expiresAt`").timestamp(),
    )
    if not 0 < enrolment.expires_at - time.time() <= MAX_LIFETIME_SECONDS:
        raise Failure(
            "BAD_REQUEST",
            f"`expiresAt` must be within the next {MAX_LIFETIME_SECONDS} s; compare the clocks.",
        )
    await store.enrolments.insert_enrolment(enrolment)
    if await store.enrolments.get_enrolment(approval.worker_id) != enrolment:
        raise Failure("REQUEST_CONFLICT", f"Worker id {approval.worker_id} is in use or revoked.")
    await store.database.sync()
    return build_json_response(approval)


@routes.add(
    "POST",
    "/v1/bridge/enrollments/status",
    name="getEnrolmentStatus",
    summary="Read an enrolment's status",
    responses={200: ResponseSpec("One that expired unredeemed is `revoked`", EnrolmentStatus)},
    credentials=["admin"],
    body=EnrolmentQuery,
    errors=["REQUEST_CONFLICT"],
)
async def get_enrolment_status(request: Request) -> web.Response:
    query = await _read_admin_request(request, EnrolmentQuery)
    _, state = await _load_enrolment(request.gateway, query)
    return build_json_response(EnrolmentStatus(1, query.worker_id, state))


@routes.add(
    "POST",
    "/v1/bridge/enrollments/redeem",
    name="redeemEnrolment",
    summary="Complete an enrolment with the machine's signature",
    responses={200: ResponseSpec("The worker's key is registered", EnrolmentCredential)},
    credentials=["admin"],
    body=EnrolmentRedemption,
    errors=["REQUEST_CONFLICT"],
)
async def redeem_enrolment(request: Request) -> web.Response:
    gateway = request.gateway
    redemption = await _read_admin_request(request, EnrolmentRedemption)
    enrolment, state = await _load_enrolment(gateway, redemption)
    worker_id = enrolment.worker_id
    try:
        Ed25519PublicKey.from_public_bytes(enrolment.public_key).verify(
            decode_signature(redemption.signature), enrolment.contract
        )
    except InvalidSignature:
        raise Failure("UNAUTHENTICATED", "`signature` is not by the approved key.") from None
    if state == "pending":
        await gateway.dispatchers.enrol_worker(worker_id, enrolment.public_key, enrolment.tenant)
        logs.log_event("worker_paired", worker=worker_id)
        await gateway.store.audit.append_event("worker_paired", worker_id=worker_id, actor="admin")
        enrolment, state = await _load_enrolment(gateway, redemption)
        if enrolment.revoked:  # A concurrent revocation may have preceded the worker's row.
            await gateway.dispatchers.revoke_worker(worker_id)
    if state != "completed":
        raise Failure("REQUEST_CONFLICT", "That enrolment has expired or was revoked.")
    expires_at = datetime.now(UTC).replace(microsecond=0) + CREDENTIAL_LIFETIME
    return build_json_response(EnrolmentCredential(1, worker_id, secrets.token_hex(16), expires_at))


async def _read_admin_request[T](request: Request, body_type: type[T]) -> T:
    request.gateway.auth.require_admin(request.headers.get("Authorization"))
    return await read_small_json(request, body_type)


def _parse_public_key(pem: str) -> bytes:
    try:
        key = load_pem_public_key(pem.encode())
    except ValueError, UnsupportedAlgorithm:
        key = None
    if not isinstance(key, Ed25519PublicKey):
        raise Failure("BAD_REQUEST", "`publicKey` must be an Ed25519 public key in PEM format.")
    return key.public_bytes_raw()


async def _load_enrolment(
    gateway: Gateway, contract: EnrolmentContract
) -> tuple[EnrolmentRecord, EnrolmentState]:
    """Return the enrolment with exactly `contract`, and its state. LibreChat reads 409 as none."""
    enrolment = await gateway.store.enrolments.get_enrolment(contract.worker_id)
    if enrolment is None or enrolment.contract != contract.build_signed_message():
        raise Failure("REQUEST_CONFLICT", "No enrolment has that contract.")
    if enrolment.revoked:
        return enrolment, "revoked"
    if worker := await gateway.store.workers.get_worker(enrolment.worker_id):
        return enrolment, "completed" if worker.public_key == enrolment.public_key else "revoked"
    return enrolment, "pending" if time.time() < enrolment.expires_at else "revoked"
