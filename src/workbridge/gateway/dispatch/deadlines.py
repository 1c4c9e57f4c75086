"""When the gateway stops waiting for an operation, and the error that the operation then gets."""

import math
from typing import NamedTuple

import msgspec

from workbridge.gateway.store.operation_record import OperationRecord
from workbridge.protocol.errors import Failure, build_unknown_outcome_error

# A requeued operation may wait at least this long, even if its queue deadline has passed.
MIN_RETRY_SECONDS = 5.0
# Time for the worker to terminate a command that reached its timeout, and to report it.
REPORT_SECONDS = 5.0
# Time for a worker to reconnect once a gateway is available. Longer than the worker's back-off.
RECONNECT_SECONDS = 10.0
# An extensible queue wait ends no sooner than this after its checkout's first snapshot.
WAIT_AFTER_SNAPSHOT_SECONDS = 30.0


class WorkerState(msgspec.Struct, frozen=True):
    """The facts about a worker on which deadlines and transitions depend."""

    incarnation: str | None
    """Identifies its journal. Changes whenever the journal may have lost a write."""
    away_since: float | None
    """None while it is connected, and 0 if its key was revoked or replaced."""
    offline_at: float
    """When its queued operations fail, unless it reconnects."""
    grace_deadline: float = 0.0
    """Its absence fails no operation before this time, as no gateway may have been reachable."""
    handshaking: bool = False
    """It has a new link, and its `Hello` is not processed yet."""


class Deadline(NamedTuple):
    at: float
    failure: Failure


def build_worker_offline_error(worker_id: str) -> Failure:
    return Failure(
        "WORKER_OFFLINE",
        f"Worker {worker_id} is offline, so nothing ran. Start it with `workbridge run`, after "
        "pairing it if it is new or was revoked.",
    )


def build_setup_timeout_error(operation: OperationRecord) -> Failure:
    """Return the error of an `operation` whose queue wait expired before its checkout was ready."""
    if operation.snapshot_wait_end == math.inf:
        cause = (
            f"The queue wait expired while the worker was scanning {operation.workspace_id} for "
            "history's first snapshot, and the scan continues"
        )
    else:
        cause = (
            f"This conversation's worktree of {operation.workspace_id} was not ready within the "
            "queue wait, and its setup continues"
        )
    return Failure("WORKSPACE_QUEUE_TIMEOUT", f"{cause}. Nothing ran; try again.")


def get_queue_expiry(operation: OperationRecord, now: float) -> float:
    """Return when the queue wait of `operation` expires. During a snapshot, it moves with `now`."""
    if not operation.snapshot_wait_end or not operation.is_wait_extensible:
        return operation.queue_deadline
    extended_deadline = min(operation.snapshot_wait_end, now) + WAIT_AFTER_SNAPSHOT_SECONDS
    return max(operation.queue_deadline, extended_deadline)


def get_deadline(operation: OperationRecord, worker: WorkerState, now: float) -> Deadline | None:
    """Return when `operation` fails. None while a connected worker enforces its timeout."""
    if worker.handshaking or operation.ended:
        return None
    # A worker whose key was revoked cannot reconnect, so it gets no grace period.
    grace_deadline = worker.grace_deadline if worker.away_since else 0.0
    offline_at = max(worker.offline_at, grace_deadline)
    if operation.status == "queued":
        return _get_queue_deadline(operation, offline_at, now)
    if worker.away_since is None:
        return None
    lost_at = 0.0
    if worker.away_since:
        started_at = operation.started_at or operation.dispatched_at or operation.created_at
        report_deadline = started_at + operation.timeout_ms / 1000 + REPORT_SECONDS
        reconnect_deadline = min(worker.away_since + RECONNECT_SECONDS, offline_at)
        lost_at = max(report_deadline, reconnect_deadline, grace_deadline)
    cause = "The worker disconnected and did not reconnect in time"
    return Deadline(lost_at, build_unknown_outcome_error(cause))


def _get_queue_deadline(operation: OperationRecord, offline_at: float, now: float) -> Deadline:
    expires_at, decline = get_queue_expiry(operation, now), operation.decline
    if decline:
        retry_until = min(decline.first_at + MIN_RETRY_SECONDS, operation.retry_deadline)
        expires_at = max(expires_at, retry_until)
    if offline_at <= expires_at:
        return Deadline(offline_at, build_worker_offline_error(operation.worker_id))
    if operation.snapshot_wait_end == math.inf:
        return Deadline(expires_at, build_setup_timeout_error(operation))
    duration = f"{expires_at - operation.created_at:.1f} s"
    if decline:
        code = "WORKSPACE_EXECUTOR_BUSY"
        cause = f"The worker could not start it within {duration}: {decline.reason}"
    else:
        code = "WORKSPACE_QUEUE_TIMEOUT"
        cause = f"The queue wait for workspace {operation.workspace_id} expired after {duration}"
    return Deadline(expires_at, Failure(code, f"{cause}. Nothing ran; try again."))
