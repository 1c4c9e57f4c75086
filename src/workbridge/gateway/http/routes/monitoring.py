"""The routes that describe the gateway itself: health, metrics and the OpenAPI document."""

from contextlib import suppress
from typing import Literal

from aiohttp import web

from workbridge.gateway.dashboard.overview import load_visible_queues
from workbridge.gateway.http.requests import authenticate_viewer
from workbridge.gateway.http.responses import build_json_response
from workbridge.gateway.http.routing import RawBody, Request, ResponseSpec, RouteTable
from workbridge.gateway.store.database import StoreError
from workbridge.protocol.api.documents import ApiDocument
from workbridge.protocol.errors import Failure
lazy from workbridge.gateway.http.openapi import encode_document
lazy from workbridge.gateway.metrics import MetricsCollector

routes = RouteTable("Monitoring")


class Health(ApiDocument):
    ok: Literal[True]


@routes.add(
    "GET",
    "/healthz",
    name="getHealth",
    summary="Check that the gateway responds",
    responses={200: ResponseSpec("The gateway is running", Health)},
    credentials=[],
    allow_head=True,
)
async def get_health(request: Request) -> web.Response:
    return build_json_response(Health(ok=True))


@routes.add(
    "GET",
    "/readyz",
    name="getReadiness",
    summary="Check that the gateway can accept calls",
    responses={200: ResponseSpec("Its database responds and has free space", Health)},
    credentials=[],
    allow_head=True,
)
async def get_readiness(request: Request) -> web.Response:
    gateway = request.gateway
    gateway.store.database.check_free_space()
    if not await gateway.store_probe.is_reachable():
        raise Failure("STORE_UNAVAILABLE", "The gateway's database does not respond.")
    return build_json_response(Health(ok=True))


@routes.add(
    "GET",
    "/metrics",
    name="getMetrics",
    summary="Read the metrics of all workers as the admin, or of one as its owner",
    responses={
        200: ResponseSpec("For Prometheus", RawBody(["text/plain", "application/openmetrics-text"]))
    },
    credentials=["admin", "caller"],
)
async def get_metrics(request: Request) -> web.Response:
    gateway = request.gateway
    viewer = await authenticate_viewer(request)
    if viewer.role == "user":
        raise Failure("FORBIDDEN", "Metrics need the admin token, or that of a worker's owner.")
    worker_id = viewer.caller.worker_id if viewer.caller else None
    queues = None
    if await gateway.store_probe.is_reachable():
        with suppress(StoreError):  # Reported as `workbridge_store_up 0`.
            queues = await load_visible_queues(gateway, viewer)
    gateway.ended_operations.flush()
    scrape = MetricsCollector(
        gateway.metrics, gateway.dispatchers, gateway.store.database, queues, worker_id
    )
    body, content_type = scrape.render(request.headers.get("Accept", ""))
    return web.Response(body=body, headers={"Content-Type": content_type})


@routes.add(
    "GET",
    "/openapi.json",
    name="getOpenApi",
    summary="Read this document",
    responses={200: ResponseSpec("OpenAPI 3.1", dict)},
    credentials=[],
    allow_head=True,
)
async def get_openapi(request: Request) -> web.Response:
    return build_json_response(encode_document(request.context.routes))
