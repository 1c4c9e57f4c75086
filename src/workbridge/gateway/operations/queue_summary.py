"""Summarizes who waits behind whom on a worker, without any command, path or operation id."""

from datetime import datetime

from workbridge import clock
from workbridge.gateway.dispatch.live_operations import LiveOperations
from workbridge.gateway.operations.views import get_user_label, list_unfinished
from workbridge.protocol.api.documents import ApiDocument


class QueueSummary(ApiDocument, kw_only=True):
    """The queued operations of one principal in one workspace."""

    workspace_id: str
    principal: str
    user: str
    """The user's name, or else the principal."""
    queued: int
    oldest_created_at: datetime
    blocked_by_principal: str | None = None
    blocked_by_user: str | None = None
    """Whose operation the oldest one waits for. Absent if it waits only for the worker."""


def build_queue_summaries(live_operations: LiveOperations) -> list[QueueSummary]:
    """Return a summary for each workspace and principal, the longest wait first."""
    summaries: dict[tuple[str, str], QueueSummary] = {}
    for operation in list_unfinished(live_operations):
        if not (position := live_operations.scheduler.get_queue_position(operation.id)):
            continue
        key = (operation.workspace_id, operation.principal)
        if key not in summaries:
            blocker = live_operations.by_id.get(position.blocked_by or "")
            summaries[key] = QueueSummary(
                workspace_id=operation.workspace_id,
                principal=operation.principal,
                user=get_user_label(operation),
                queued=0,
                oldest_created_at=clock.convert_to_datetime(operation.created_at),
                blocked_by_principal=blocker.principal if blocker else None,
                blocked_by_user=get_user_label(blocker) if blocker else None,
            )
        summaries[key].queued += 1
    return list(summaries.values())
