"""The workers and operations that a viewer may see, for the dashboard and for `/metrics`."""

import hashlib
from collections import Counter
from dataclasses import dataclass
from datetime import UTC, datetime
from typing import Literal, Protocol

import msgspec

from workbridge.gateway.auth.caller import Caller
from workbridge.gateway.dispatch.dispatcher_registry import DispatcherRegistry
from workbridge.gateway.dispatch.live_operations import LiveOperations
from workbridge.gateway.operations import views
from workbridge.gateway.operations.admission import check_tenant
from workbridge.gateway.operations.queue_summary import QueueSummary, build_queue_summaries
from workbridge.gateway.settings import GatewaySettings
from workbridge.gateway.store import Store
from workbridge.protocol.api.documents import ApiDocument, OperationDocument, WorkspaceDocument
from workbridge.protocol.lifecycle import STATES

MAX_RECENT_OPERATIONS = 60
MAX_QUEUED_PER_WORKSPACE = 12
MAX_SUMMARY_LENGTH = 200

_ENDED_STATUSES = [status for status, state in STATES.items() if state not in ("queued", "running")]


class OverviewSource(Protocol):
    """The components of a gateway that this module reads."""

    settings: GatewaySettings
    store: Store
    dispatchers: DispatcherRegistry


@dataclass(frozen=True)
class Viewer:
    caller: Caller | None
    """None for the admin, who sees every worker and no operation."""

    @property
    def role(self) -> Literal["admin", "owner", "user"]:
        return "admin" if self.caller is None else "owner" if self.caller.owner else "user"


class WorkerDocument(ApiDocument, kw_only=True):
    id: str
    online: bool
    connected: bool
    away_since: datetime | None = None
    version: str | None = None
    hostname: str | None = None
    system: str | None = None
    sandbox: str | None = None
    workspaces: list[WorkspaceDocument]
    queues: list[QueueSummary] | None = None
    """Only for the admin and the worker's owner."""


class Overview(ApiDocument, kw_only=True):
    """The workers, and the viewer's operations with truncated summaries."""

    role: Literal["admin", "owner", "user"]
    workers: list[WorkerDocument]
    unfinished: list[OperationDocument]
    recent: list[OperationDocument]
    has_older: bool = False
    """Whether there are more finished operations than those in `recent`."""
    version: str = ""
    now: datetime | None = None


async def load_visible_queues(source: OverviewSource, viewer: Viewer) -> list[LiveOperations]:
    """Return the queue of every paired worker that `viewer` may see."""
    dispatchers, caller = source.dispatchers, viewer.caller
    if caller is None:
        workers = await source.store.workers.list_paired_workers()
        return [await dispatchers.load_live_operations(worker) for worker in workers]
    worker = await dispatchers.get_worker(caller.worker_id)
    if worker is None or worker.public_key is None:
        return []
    check_tenant(caller, worker, source.settings.default_worker_id)
    return [await dispatchers.load_live_operations(worker)]


def _build_unfinished_documents(
    caller: Caller, live_operations: LiveOperations, included_id: str
) -> list[OperationDocument]:
    """Return the running operations that `caller` may see, and the first queued ones.

    The operation `included_id` and its blocker are returned at any queue position.
    """
    included_ids = {included_id}
    if included_id in live_operations.by_id and (
        position := live_operations.scheduler.get_queue_position(included_id)
    ):
        included_ids.add(position.blocked_by or "")
    documents: list[OperationDocument] = []
    queued_counts: Counter[str] = Counter()
    for operation in filter(caller.has_access_to, views.list_unfinished(live_operations)):
        if operation.status == "queued":
            queued_counts[operation.workspace_id] += 1
            is_past_limit = queued_counts[operation.workspace_id] > MAX_QUEUED_PER_WORKSPACE
            if is_past_limit and operation.id not in included_ids:
                continue
        documents.append(views.build_operation_document(operation, caller, live_operations))
    return documents


async def build_overview(source: OverviewSource, viewer: Viewer, included_id: str = "") -> Overview:
    """Return what `viewer` sees. `version` is a hash of the content, equal on every replica."""
    result = Overview(role=viewer.role, workers=[], unfinished=[], recent=[])
    for live_operations in await load_visible_queues(source, viewer):
        worker = live_operations.worker
        result.workers.append(
            WorkerDocument(
                id=worker.id,
                online=source.dispatchers.is_online(worker),
                connected=worker.away_since is None,
                away_since=views.convert_timestamp(worker.away_since or None),
                workspaces=views.build_workspace_documents(source.dispatchers, live_operations),
                sandbox=worker.offer.sandbox if worker.offer else None,
                queues=None if viewer.role == "user" else build_queue_summaries(live_operations),
                **views.get_machine_fields(worker.offer),
            )
        )
        if viewer.caller:
            result.unfinished += _build_unfinished_documents(
                viewer.caller, live_operations, included_id
            )
    if caller := viewer.caller:
        column_values = {"worker_id": caller.worker_id, **views.get_caller_filter(caller)}
        rows = await source.store.operations.list_page(
            column_values, _ENDED_STATUSES, None, MAX_RECENT_OPERATIONS + 1
        )
        result.has_older = len(rows) > MAX_RECENT_OPERATIONS
        # An operation that ended between the two reads stays unfinished until the next overview.
        unfinished_ids = {document.operation_id for document in result.unfinished}
        result.recent = [
            views.build_operation_document(row, caller, None)
            for row in rows[:MAX_RECENT_OPERATIONS]
            if row.id not in unfinished_ids
        ]
    for document in (*result.unfinished, *result.recent):
        document.summary, document.error = document.summary[:MAX_SUMMARY_LENGTH], None
    result.version = hashlib.blake2b(msgspec.json.encode(result), digest_size=12).hexdigest()
    result.now = datetime.now(UTC)
    return result
