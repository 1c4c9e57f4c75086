"""Builds the API's JSON documents for operations, output pages and workspaces."""

import base64
from collections import Counter
from collections.abc import Sequence
from datetime import datetime
from operator import attrgetter

import msgspec

from workbridge import clock
from workbridge.gateway.auth.caller import Caller
from workbridge.gateway.dispatch.dispatcher_registry import DispatcherRegistry
from workbridge.gateway.dispatch.live_operations import LiveOperations
from workbridge.gateway.store.operation_record import OperationRecord
from workbridge.gateway.store.workers import WorkerRecord
from workbridge.protocol.api.documents import OperationDocument, OutputPage, WorkspaceDocument
from workbridge.protocol.claims import Pool
from workbridge.protocol.errors import ErrorBody
from workbridge.protocol.lifecycle import STATES
from workbridge.protocol.link.offer import Offer
from workbridge.protocol.operation_types import list_offered_operations
from workbridge.protocol.output import STDERR, STDOUT, OutputChunk, Stream
from workbridge.protocol.results import ChangeCounts, ToolResult

_result_decoder = msgspec.json.Decoder(ToolResult)
_changes_decoder = msgspec.json.Decoder(ChangeCounts)
_error_decoder = msgspec.json.Decoder(ErrorBody)


def convert_timestamp(timestamp: float | None) -> datetime | None:
    return None if timestamp is None else clock.convert_to_datetime(timestamp)


def decode_changes(operation: OperationRecord) -> ChangeCounts | None:
    return _changes_decoder.decode(operation.changes) if operation.changes else None


def get_user_label(operation: OperationRecord) -> str:
    return operation.user_name or operation.principal


def build_operation_document(
    operation: OperationRecord, caller: Caller, live_operations: LiveOperations | None
) -> OperationDocument:
    """Describe `operation` to `caller`. Its worker's `live_operations` give the queue position."""
    document = OperationDocument(
        operation_id=operation.id,
        state=STATES[operation.status],
        operation=operation.name,
        worker_id=operation.worker_id,
        workspace_id=operation.workspace_id,
        workspace_instance_id=operation.instance or None,
        worktree=operation.worktree or None,
        summary=operation.summary,
        via=operation.via,
        principal=operation.principal,
        user=operation.user_name or None,
        detached=operation.pool == Pool.DETACHED,
        created_at=clock.convert_to_datetime(operation.created_at),
        started_at=convert_timestamp(operation.started_at),
        finished_at=convert_timestamp(operation.finished_at),
        cancel_requested=bool(operation.cancel_requested) and not operation.ended,
        ending=operation.ending,
        changes=decode_changes(operation),
        result=_result_decoder.decode(operation.result) if operation.result else None,
        error=_error_decoder.decode(operation.error) if operation.error else None,
    )
    if document.state != "queued" or live_operations is None:
        return document
    if queue_position := live_operations.scheduler.get_queue_position(operation.id):
        document.queue_position = queue_position.position
        blocker = live_operations.by_id.get(queue_position.blocked_by or "")
        if blocker and caller.has_access_to(blocker):
            document.blocked_by, document.blocked_by_user = blocker.id, get_user_label(blocker)
    return document


async def load_operation_documents(
    dispatchers: DispatcherRegistry, caller: Caller, operations: Sequence[OperationRecord]
) -> list[OperationDocument]:
    """Describe `operations` to `caller`, loading the queue of a worker at most once."""
    queued = (operation for operation in operations if STATES[operation.status] == "queued")
    queues: dict[str, LiveOperations] = {}
    for worker_id in {operation.worker_id for operation in queued}:
        if worker := await dispatchers.get_worker(worker_id):
            queues[worker_id] = await dispatchers.load_live_operations(worker)
    return [
        build_operation_document(operation, caller, queues.get(operation.worker_id))
        for operation in operations
    ]


def get_caller_filter(caller: Caller) -> dict[str, str]:
    """Return the column values that select the operations that `caller` may list."""
    column_values = {} if caller.owner else {"principal": caller.principal}
    if caller.owner or caller.worker_ids:
        column_values["worker_id"] = caller.worker_id
    return column_values


def list_unfinished(live_operations: LiveOperations) -> list[OperationRecord]:
    """Return the unfinished operations, oldest first.

    Reads that are not durable are omitted: they leave no record and publish no change.
    """
    operations = (
        operation
        for operation in live_operations.by_id.values()
        if not operation.ended and (operation.durable or operation.pool != Pool.READ)
    )
    return sorted(operations, key=attrgetter("id"))


def get_page_range(chunks: Sequence[OutputChunk], cursor: int, output_end: int) -> tuple[int, int]:
    """Return the start and end positions of `chunks`, a page that was read from `cursor`.

    An empty page is positioned at `output_end`, which skips output that was not retained.
    """
    return (chunks[0].position, chunks[-1].end) if chunks else (max(cursor, output_end),) * 2


def build_output_page(
    chunks: Sequence[OutputChunk], cursor: int, output_end: int, as_base64: bool
) -> OutputPage:
    """Build the page for `chunks`, read from `cursor` in an output of `output_end` bytes."""

    def format_stream(stream: Stream) -> str:
        data = b"".join(chunk.data for chunk in chunks if chunk.stream == stream)
        return base64.b64encode(data).decode() if as_base64 else data.decode(errors="replace")

    start, end = get_page_range(chunks, cursor, output_end)
    return OutputPage(
        stdout=format_stream(STDOUT),
        stderr=format_stream(STDERR),
        cursor=str(end),
        more=end < output_end,
        omitted_bytes=start - cursor,
    )


def get_machine_fields(offer: Offer | None) -> dict[str, str]:
    """Return `version`, `hostname` and `system`, or nothing if `offer` does not report them."""
    return msgspec.structs.asdict(offer.machine) if offer and offer.machine else {}


async def load_workspace_documents(
    dispatchers: DispatcherRegistry, worker: WorkerRecord
) -> list[WorkspaceDocument]:
    return build_workspace_documents(dispatchers, await dispatchers.load_live_operations(worker))


def build_workspace_documents(
    dispatchers: DispatcherRegistry, live_operations: LiveOperations
) -> list[WorkspaceDocument]:
    """Describe the workspaces of `live_operations.worker`. An unpaired worker has none."""
    worker, scheduler = live_operations.worker, live_operations.scheduler
    if (offer := worker.offer) is None or worker.public_key is None:
        return []
    counts = Counter(
        (operation.workspace_id, STATES[operation.status])
        for operation in list_unfinished(live_operations)
    )
    return [
        WorkspaceDocument(
            worker_id=worker.id,
            id=workspace.id,
            name=workspace.name,
            online=dispatchers.is_online(worker),
            connected=worker.away_since is None,
            sandbox=offer.sandbox,
            operations=list_offered_operations(offer),
            slots=offer.slots,
            slots_in_use=scheduler.count_used_slots(Pool.COMMAND),
            detached_slots=offer.detached_slots,
            detached_slots_in_use=scheduler.count_used_slots(Pool.DETACHED),
            running=counts[workspace.id, "running"],
            queued=counts[workspace.id, "queued"],
            root=workspace.root or None,
            ports=list(workspace.ports or ()) if worker.away_since is None else [],
            away_since=convert_timestamp(worker.away_since or None),
            **get_machine_fields(offer),
        )
        for workspace in offer.workspaces
    ]
