"""The dashboard's two long-poll routes: the overview, and the transcript of one operation."""

import asyncio
import time
from itertools import groupby
from operator import attrgetter
from typing import Annotated, Literal

from aiohttp import web
from msgspec import Meta, Struct

from workbridge.gateway.dashboard.overview import Overview, build_overview
from workbridge.gateway.dispatch.waiting import wait_until
from workbridge.gateway.http.requests import (
    authenticate_viewer,
    parse_query,
)
from workbridge.gateway.http.responses import build_json_response
from workbridge.gateway.http.routes.operations import WaitMs, find_requested_operation
from workbridge.gateway.http.routes.specs import (
    OPERATION_ID_PARAMETER,
)
from workbridge.gateway.http.routing import Request, ResponseSpec, RouteTable
from workbridge.gateway.operations import views
from workbridge.protocol.api.documents import ApiDocument, OperationDocument
from workbridge.protocol.fields import KIB
from workbridge.protocol.output import STDOUT, Position, trim_incomplete_prefix

# The minimum interval between two overviews or transcripts for one viewer, which bounds their cost.
COALESCE_SECONDS = 0.15
# The admin's overview covers every worker, so its interval grows with their number.
COALESCE_SECONDS_PER_WORKER = 0.002
# A viewer who is further behind a command's output than this skips ahead.
TAIL_BYTES = 256 * KIB

_NO_STORE_HEADERS = {"Cache-Control": "no-store"}

routes = RouteTable("Dashboard")


class OverviewQuery(Struct, rename="camel"):
    after: Annotated[str, Meta(description="Wait until `version` is no longer this")] = ""
    include: Annotated[
        str, Meta(description="An operation to list with its blocker, at any queue position")
    ] = ""
    wait_ms: WaitMs = 0


class TranscriptQuery(Struct, rename="camel"):
    cursor: Position = 0
    wait_ms: WaitMs = 0


class Passage(Struct):
    stream: Literal["stdout", "stderr"]
    text: str


class Transcript(ApiDocument, kw_only=True):
    """An operation, and its latest output with the two streams in the order printed."""

    operation: OperationDocument
    passages: list[Passage]
    skipped_bytes: int
    omitted_bytes: int
    """How many bytes of the whole output the gateway does not keep."""
    cursor: int
    more: bool


def _get_seconds_until_next_offline(snapshot: Overview, offline_after_ms: int) -> float:
    """A disconnected worker goes offline by timeout, the only change that has no notification."""
    offline_times = (
        worker.away_since.timestamp() + offline_after_ms / 1000
        for worker in snapshot.workers
        if worker.online and worker.away_since
    )
    return min(offline_times, default=float("inf")) - time.time()


@routes.add(
    "GET",
    "/v1/dashboard/overview",
    name="getOverview",
    summary="Wait for a change to the workers or the viewer's operations",
    responses={200: ResponseSpec("What the dashboard shows", Overview)},
    credentials=["admin", "caller"],
    query=OverviewQuery,
)
async def get_overview(request: Request) -> web.Response:
    gateway = request.gateway
    changes, settings = gateway.notifier, gateway.settings
    viewer = await authenticate_viewer(request)
    query = parse_query(request, OverviewQuery)
    deadline = time.monotonic() + min(query.wait_ms / 1000, settings.request_budget_seconds)
    caller, coalesce_seconds = viewer.caller, COALESCE_SECONDS
    if caller is None:
        coalesce_seconds += COALESCE_SECONDS_PER_WORKER * len(
            gateway.dispatchers.list_dispatchers()
        )
    watch = changes.watch_worker(caller.worker_id) if caller else changes.watch_all_workers()

    async def poll_overview() -> Overview | None:
        """Return the overview if the response is due, and else None."""
        if query.after:
            await asyncio.sleep(min(coalesce_seconds, max(0, deadline - time.monotonic())))
            await authenticate_viewer(request)  # the token may have been revoked meanwhile
        snapshot = await build_overview(gateway, viewer, query.include)
        remaining_seconds = deadline - time.monotonic()
        if snapshot.version != query.after or remaining_seconds <= 0 or gateway.operations.draining:
            return snapshot
        seconds_until_offline = _get_seconds_until_next_offline(snapshot, settings.offline_after_ms)
        watch.limit_next_wait(min(remaining_seconds, seconds_until_offline))
        return None

    return build_json_response(await wait_until(watch, poll_overview), headers=_NO_STORE_HEADERS)


@routes.add(
    "GET",
    "/v1/dashboard/transcripts/{id}",
    name="getTranscript",
    summary="Wait for an operation's latest output",
    responses={200: ResponseSpec("What the side panel shows", Transcript)},
    parameters=[OPERATION_ID_PARAMETER],
    query=TranscriptQuery,
)
async def get_transcript(request: Request) -> web.Response:
    gateway = request.gateway
    caller, operation = await find_requested_operation(request)
    query = parse_query(request, TranscriptQuery)
    timeout = min(query.wait_ms / 1000, gateway.settings.request_budget_seconds)
    if query.cursor and not operation.ended:
        await asyncio.sleep(delay := min(COALESCE_SECONDS, timeout))
        timeout -= delay
    operation = await gateway.operations.wait_for_output(operation, query.cursor, timeout)
    (document,) = await views.load_operation_documents(gateway.dispatchers, caller, [operation])
    output_end = await gateway.operations.get_output_end(operation)
    page_start = max(query.cursor, output_end - TAIL_BYTES)
    chunks = await gateway.store.output.read_page(operation.id, page_start, output_end)
    start, end = views.get_page_range(chunks, query.cursor, output_end)
    passages = []
    for stream, stream_chunks in groupby(chunks, attrgetter("stream")):
        data = b"".join(chunk.data for chunk in stream_chunks)
        text = trim_incomplete_prefix(data).decode(errors="replace")
        passages.append(Passage("stdout" if stream == STDOUT else "stderr", text))
    retention = gateway.store.output.retention
    retained_bytes = (
        await gateway.store.output.get_retained_size(operation.id, output_end)
        if operation.ended
        else min(output_end, retention.head + retention.tail)
    )
    transcript = Transcript(
        operation=document,
        passages=passages,
        skipped_bytes=start - query.cursor,
        omitted_bytes=output_end - retained_bytes,
        cursor=end,
        more=end < output_end,
    )
    return build_json_response(transcript, headers=_NO_STORE_HEADERS)
