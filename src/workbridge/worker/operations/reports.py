"""Builds the report of an operation that ended with an exception.

A report must say truthfully whether anything ran, so it depends on the operation's phase as well
as on the exception. `Declined` lets the gateway start the operation again.
"""

import errno
from asyncio import CancelledError

from workbridge import logs
from workbridge.protocol.errors import Failure, build_unknown_outcome_error
from workbridge.protocol.link import frames
from workbridge.state import is_state_directory_lost
from workbridge.worker.operations.operation import OperationPhase, Report, WorkerOperation
from workbridge.worker.sandbox.interface import SandboxBrokenError, SandboxBusyError

SHUTTING_DOWN = "the worker is shutting down"
STATE_LOST = "the worker's state directory was deleted, so the worker is restarting"

# `ThreadUnavailableError` has EAGAIN.
_TRANSIENT_ERRNOS = (errno.EMFILE, errno.ENFILE, errno.ENOMEM, errno.EAGAIN)
_MAX_REASON_LENGTH = 1000


class RescheduleError(Exception):
    """A suspended operation's checkout is ready, but the operation has no slot to run in."""


def build_error_report(operation: WorkerOperation, error: BaseException) -> Report:
    if not isinstance(error, CancelledError) and is_state_directory_lost():
        is_not_started = isinstance(error, Failure) and error.spec.outcome == "not_started"
        if operation.phase is OperationPhase.SHELL_STARTED or (
            operation.is_journalled and not is_not_started
        ):
            return build_unknown_outcome_report(operation.id, f"It failed: {STATE_LOST}")
        error = Failure("STORE_UNAVAILABLE", f"Nothing ran: {STATE_LOST}. Try again soon.")
    match operation.phase, error:
        case OperationPhase.SHELL_STARTED, Failure() as failure if (
            failure.spec.outcome != "unknown"
        ):
            cause = failure.safe_message.removesuffix(".")
            return build_unknown_outcome_report(operation.id, cause)
        case _, Failure() as failure:
            return _build_failure_report(operation.id, failure)
        case OperationPhase.SUSPENDED, RescheduleError():
            return _build_decline(operation, "its checkout was being prepared")
        case OperationPhase.SUSPENDED, CancelledError() if not operation.cancel_requested:
            return _build_decline(operation, SHUTTING_DOWN)
        case OperationPhase.PREPARING | OperationPhase.SUSPENDED, CancelledError():
            message = "The operation was cancelled before it had an effect."
            return frames.Finished(operation.id, error=frames.ErrorInfo("CANCELLED", message))
        case _, CancelledError():
            return build_unknown_outcome_report(operation.id, "The worker was stopped while it ran")
        case OperationPhase.PREPARING | OperationPhase.SUSPENDED, SandboxBrokenError():
            return _build_failure_report(operation.id, Failure("COMMAND_UNAVAILABLE", str(error)))
        case OperationPhase.PREPARING | OperationPhase.SUSPENDED, _ if _is_transient(error):
            return _build_decline(operation, str(error))
    logs.logger.error("operation %s failed", operation.id, exc_info=error)
    cause = f"The worker hit an unexpected error ({type(error).__name__})"
    return build_unknown_outcome_report(operation.id, cause)


def build_unknown_outcome_report(operation_id: str, cause: str) -> frames.Finished:
    return _build_failure_report(operation_id, build_unknown_outcome_error(cause))


def _build_failure_report(operation_id: str, failure: Failure) -> frames.Finished:
    return frames.Finished(operation_id, error=frames.ErrorInfo.from_failure(failure))


def _build_decline(operation: WorkerOperation, reason: str) -> frames.Declined:
    # `reason` may quote a path that is not valid Unicode, which a frame cannot carry.
    escaped_reason = ascii(reason)[1:-1][:_MAX_REASON_LENGTH]
    return frames.Declined(operation.id, operation.attempt, escaped_reason)


def _is_transient(error: BaseException) -> bool:
    return isinstance(error, SandboxBusyError) or getattr(error, "errno", 0) in _TRANSIENT_ERRNOS
