"""The state machine of an operation: pure functions from an event to an update and its effects.

Two guarantees depend on these rules: nothing runs twice, and a `not_started` error is true. They
can only be broken by a rare order of reports, cancellations, deadlines and reconnections. So this
module has no I/O and no clock, and a property test can generate those orders. The rules are:

1. An operation is stored as `dispatched` before its `Start` is sent, so a `queued` operation has
   not run. Only a `queued` operation gets a `not_started` error from the gateway.
2. An operation returns to `queued` only if repeating it is harmless: it is a read, the worker
   declined the attempt, or the journal that would have recorded it has no entry for it.
3. If the outcome cannot be determined, the operation is `lost`. A later report may replace that.

`LiveOperations.apply` stores the update and performs the scheduler's effects. `Dispatcher` then
sends the frames and sets the timers.
"""

from enum import Enum, auto
from typing import NamedTuple

import msgspec

from workbridge.gateway.dispatch.deadlines import (
    MIN_RETRY_SECONDS,
    WorkerState,
    build_setup_timeout_error,
    get_deadline,
    get_queue_expiry,
)
from workbridge.gateway.store.operation_record import Decline, OperationRecord, OperationUpdate
from workbridge.protocol.claims import Pool
from workbridge.protocol.errors import ERRORS, Failure, build_unknown_outcome_error
from workbridge.protocol.link.frames import Declined, Finished, Started, Suspended
from workbridge.protocol.results import CommandResult, ToolResult

# Admission itself takes time, which must not expire a short queue wait on an idle worker.
ADMISSION_SECONDS = 0.25
LINK_DROPPED_REASON = "its link dropped"


class GatewayEvent(Enum):
    SLOT_GRANTED = auto()
    """The scheduler gave the queued operation its lock and a slot."""
    REVIEW = auto()
    """`cancel_requested`, the worker's state or the time may have changed."""
    LINK_LOST = auto()
    """The link on which the operation may have been dispatched is closed."""


class NotRetained(NamedTuple):
    """The worker reconnected with the journal `incarnation`, and did not list the operation."""

    incarnation: str


type OperationEvent = GatewayEvent | NotRetained | Started | Suspended | Declined | Finished


class Effect(Enum):
    SEND_START = auto()
    SEND_CANCEL = auto()
    ACKNOWLEDGE = auto()
    """Tell the worker that it may discard the result, once the store is synced."""
    SUSPEND = auto()
    """Release the slot and keep the lock."""
    AWAIT_SNAPSHOT = auto()
    """With `SUSPEND`: the operations that need the lock wait for a first snapshot too."""
    REQUEUE = auto()
    """Release the slot and the lock, and return to the original queue position."""
    RELEASE = auto()
    """Release the slot and the lock, and stop tracking the operation."""


class Transition(msgspec.Struct, frozen=True):
    update: OperationUpdate | None = None
    effects: tuple[Effect, ...] = ()
    """Performed only after `update` is stored."""
    decline: Decline | None = None
    """With `REQUEUE`: why the start failed. If set, the next attempt waits for a back-off."""
    review_at: float | None = None
    """When the operation needs its next `REVIEW`."""


NO_TRANSITION = Transition()


def get_transition(
    operation: OperationRecord, event: OperationEvent, worker: WorkerState, now: float
) -> Transition:
    """Return what `event` does to `operation`. A stale or repeated event does nothing."""
    status = operation.status
    match event:
        case GatewayEvent.SLOT_GRANTED:
            return _dispatch_operation(operation, worker, now)
        case GatewayEvent.REVIEW:
            return _review_operation(operation, worker, now)
        case _ if status == "queued":
            return NO_TRANSITION  # The remaining events describe a dispatched attempt.
        case Finished():
            update = _build_report_update(operation, event, now)
            if event.changes:
                update["changes"] = msgspec.json.encode(event.changes)
            if operation.pool == Pool.READ:  # The worker does not retain a read's result.
                return Transition(update, (Effect.RELEASE,))
            return Transition(update, (Effect.RELEASE, Effect.ACKNOWLEDGE))
        case Started() if status == "dispatched" and operation.pool != Pool.READ:
            return Transition({"status": "running", "started_at": now})
        case Suspended() if status != "running" and event.attempt == operation.attempt:
            if operation.suspended:
                return NO_TRANSITION
            effects = (Effect.SUSPEND, *[Effect.AWAIT_SNAPSHOT] * event.for_snapshot)
            return Transition(None, effects, review_at=operation.queue_deadline)
        case Declined() if status == "lost":
            return Transition(None, (Effect.RELEASE,))
        case Declined() if status == "dispatched" and event.attempt == operation.attempt:
            return _requeue_operation(operation, event.reason, now)
        case GatewayEvent.LINK_LOST if status == "dispatched" and operation.pool == Pool.READ:
            return _requeue_operation(operation, LINK_DROPPED_REASON, now)
        case NotRetained() if status == "dispatched" and event.incarnation == operation.incarnation:
            return _requeue_operation(operation, LINK_DROPPED_REASON, now)
        case NotRetained():
            cause = "The worker reconnected with no record of the operation"
            return _mark_lost(build_unknown_outcome_error(cause), now)
    return NO_TRANSITION


def _dispatch_operation(operation: OperationRecord, worker: WorkerState, now: float) -> Transition:
    may_be_overdue = now >= max(operation.queue_deadline, operation.created_at + ADMISSION_SECONDS)
    if operation.cancel_requested or may_be_overdue:
        transition = _review_operation(operation, worker, now)
        if transition.update:
            return transition
    update = build_dispatch_update(operation, worker.incarnation, now)
    return Transition(update, (Effect.SEND_START,))


def _review_operation(operation: OperationRecord, worker: WorkerState, now: float) -> Transition:
    """Act on a cancellation or an expired deadline, or return the time of the next deadline."""
    is_queued = operation.status == "queued"
    if operation.cancel_requested and is_queued:
        return Transition(build_cancel_update(now), (Effect.RELEASE,))
    if operation.cancel_requested and worker.away_since is None:
        return Transition(None, (Effect.SEND_CANCEL,))
    if operation.suspended and worker.away_since is None:
        # Setup counts as queue wait. The worker's report of the cancellation ends the operation.
        if now < (expires_at := get_queue_expiry(operation, now)):
            return Transition(review_at=expires_at)
        return Transition(None, (Effect.SEND_CANCEL,))
    if (deadline := get_deadline(operation, worker, now)) is None:
        return NO_TRANSITION
    if now < deadline.at:
        return Transition(review_at=deadline.at)
    if is_queued:
        return Transition(build_failure_update(deadline.failure, now), (Effect.RELEASE,))
    return _mark_lost(deadline.failure, now)


def _requeue_operation(operation: OperationRecord, reason: str, now: float) -> Transition:
    update = build_requeue_update(operation, now)
    if operation.suspended:  # The end of a suspension is not a failed start.
        return Transition(update, (Effect.REQUEUE,))
    first_at = operation.decline.first_at if operation.decline else now
    return Transition(update, (Effect.REQUEUE,), Decline(first_at, reason))


def _mark_lost(failure: Failure, now: float) -> Transition:
    return Transition(build_failure_update(failure, now) | {"status": "lost"}, (Effect.RELEASE,))


def build_dispatch_update(
    operation: OperationRecord, incarnation: str | None, now: float
) -> OperationUpdate:
    """Return the update that begins the next attempt, on the worker journal `incarnation`."""
    return {
        "status": "dispatched",
        "attempt": operation.attempt + 1,
        "incarnation": incarnation,
        "dispatched_at": now,
    }


def build_requeue_update(operation: OperationRecord, now: float) -> OperationUpdate:
    """Return the update that queues `operation` again. A suspended one gets time to start."""
    if not operation.suspended:
        return {"status": "queued"}
    retry_until = min(now + MIN_RETRY_SECONDS, operation.retry_deadline)
    return {"status": "queued", "queue_deadline": max(operation.queue_deadline, retry_until)}


def build_cancel_update(now: float) -> OperationUpdate:
    """Return the update that cancels a queued operation."""
    failure = Failure("CANCELLED", "The operation was cancelled before it started.")
    return build_failure_update(failure, now)


def build_reboot_update(now: float) -> OperationUpdate:
    """Return the update that fails a queued operation whose dispatch a reboot may have erased."""
    cause = "The gateway's machine went down while the call was open"
    return build_failure_update(build_unknown_outcome_error(cause), now)


def build_failure_update(failure: Failure, now: float) -> OperationUpdate:
    return {
        "status": "cancelled" if failure.code == "CANCELLED" else "failed",
        "finished_at": now,
        "ending": failure.code,
        "error": msgspec.json.encode(failure.to_body()),
        "work": None,
    }


def _build_report_update(
    operation: OperationRecord, report: Finished, now: float
) -> OperationUpdate:
    """Return the final update for `report`, which is untrusted and must match `operation`."""
    result, error = report.result, report.error
    if error and error.code == "CANCELLED" and _has_setup_wait_expired(operation, now):
        return build_failure_update(build_setup_timeout_error(operation), now)
    if error and error.code in ERRORS:
        return build_failure_update(Failure(error.code, error.message), now)
    expected = (operation.name, operation.workspace_id)
    if not result or (result.operation, result.workspace_id) != expected:
        cause = (
            f"Invalid worker report: expected a {operation.name} result "
            f"for workspace {operation.workspace_id}"
        )
        return build_failure_update(build_unknown_outcome_error(cause), now)
    return {
        "status": "cancelled" if report.cancelled else "completed",
        "started_at": operation.started_at or operation.dispatched_at,
        "finished_at": now,
        "ending": _format_ending(result),
        "error": None,
        "result": msgspec.json.encode(result),
        "work": None,
    }


def _has_setup_wait_expired(operation: OperationRecord, now: float) -> bool:
    is_overdue = operation.suspended and now >= get_queue_expiry(operation, now)
    return is_overdue and not operation.cancel_requested


def _format_ending(result: ToolResult) -> str:
    if not isinstance(result, CommandResult) or result.exit_code == 0:
        return "ok"
    return "timed out" if result.timed_out else result.signal or f"exit {result.exit_code}"
