"""The SDK's exceptions, classified by what the caller may do next."""

from typing import cast

from workbridge.client.error_codes import ErrorCode
from workbridge.protocol.errors import ErrorBody

# The error codes that the SDK adds to those of the gateway.
GATEWAY_UNREACHABLE = "GATEWAY_UNREACHABLE"
BAD_ANSWER = "BAD_ANSWER"
WORKSPACE_REQUIRED = "WORKSPACE_REQUIRED"


class WorkbridgeError(Exception):
    """The base class of the SDK's exceptions."""

    def __init__(
        self,
        message: str,
        code: str = "",
        *,
        retryable: bool = False,
        operation_id: str | None = None,
    ) -> None:
        super().__init__(message)
        self.code = cast(ErrorCode, code)  # a newer gateway may send another
        self.retryable = retryable
        self.operation_id = operation_id


class NotStarted(WorkbridgeError):
    """The call had no effect and never will, so it is safe to retry."""


class OutcomeUnknown(WorkbridgeError):
    """The call may have run, wholly or partly, or may still be running."""

    idempotency_key: str | None = None
    """Set if no operation id was received. The same call with this key joins the first one."""


class StillRunning(WorkbridgeError, TimeoutError):
    """The `timeout` of `wait` or `join` expired. The operation continues."""


class ArgumentError(WorkbridgeError, ValueError):
    """An argument has an invalid value. This says nothing about an operation that exists."""


class NotStartedArgumentError(ArgumentError, NotStarted):
    """An argument has an invalid value, so the call did not create an operation."""


def build_error(body: ErrorBody, operation_id: str | None = None) -> NotStarted | OutcomeUnknown:
    """Convert the gateway's error `body` to the exception for its outcome."""
    error_type = NotStarted if body.outcome == "not_started" else OutcomeUnknown
    return error_type(
        body.message or body.error, body.code, retryable=body.retryable, operation_id=operation_id
    )
