"""The one error table. The API, the SDK's exceptions and the docs derive from it.

Errors are split by what the caller may do next. `not_started` promises that the call had no effect
and never will. Anything less certain is `unknown`.
"""

from typing import Literal, NamedTuple

import msgspec

Outcome = Literal["not_started", "unknown"]

# LibreChat loses the code of a longer error body.
MAX_ERROR_BODY_BYTES = 4096
RETRY_AFTER_SECONDS = 1


class ErrorSpec(NamedTuple):
    """The HTTP status of an error code, and what its caller may conclude."""

    status: int
    description: str
    retryable: bool = False
    outcome: Outcome = "not_started"


# No code has status 502 or 504: Cloudflare replaces the body of those with its own page.
ERRORS: dict[str, ErrorSpec] = {
    # Admission
    "WORKSPACE_QUEUE_TIMEOUT": ErrorSpec(503, "The queue wait expired", retryable=True),
    "WORKSPACE_EXECUTOR_BUSY": ErrorSpec(503, "The worker declined every attempt", retryable=True),
    "WORKER_QUEUE_FULL": ErrorSpec(429, "Too many operations are queued", retryable=True),
    "WORKER_OFFLINE": ErrorSpec(503, "The worker is not connected, or is revoked", retryable=True),
    "STORE_UNAVAILABLE": ErrorSpec(503, "The database is down or a disk is full", retryable=True),
    "KEY_UNAVAILABLE": ErrorSpec(503, "The disk is too full to store an idempotency key"),
    "CANCELLED": ErrorSpec(409, "Cancelled before it started"),
    "COMMAND_UNAVAILABLE": ErrorSpec(503, "The sandbox cannot work on that machine"),
    "OUTCOME_UNKNOWN": ErrorSpec(500, "It may have run, wholly or partly", outcome="unknown"),
    # The request
    "BAD_REQUEST": ErrorSpec(400, "The body, a header or a parameter is malformed"),
    "INVALID_WORKSPACE_QUEUE_WAIT": ErrorSpec(400, "The queue wait header is malformed"),
    "ASSIGNMENT_INVALID": ErrorSpec(400, "The durable request id is malformed"),
    "UNAUTHENTICATED": ErrorSpec(401, "The credential is missing, wrong, expired or revoked"),
    "FORBIDDEN": ErrorSpec(403, "The credential may not do this"),
    "WORKER_UNAUTHORIZED": ErrorSpec(403, "The credential may not use that worker"),
    "UNKNOWN_RESOURCE": ErrorSpec(404, "No such route, or no such operation or upload of yours"),
    "METHOD_NOT_ALLOWED": ErrorSpec(405, "The route does not take that method"),
    "REQUEST_CONFLICT": ErrorSpec(409, "The idempotency key or request id belongs to another call"),
    "WORKER_MISMATCH": ErrorSpec(
        409, "The worker does not offer that workspace, operation or feature"
    ),
    "PROFILE_MISMATCH": ErrorSpec(
        409, "The caller expects an execution profile other than `stateful`"
    ),
    "REQUEST_TOO_LARGE": ErrorSpec(413, "The request exceeds a size limit"),
    "NOT_CONFIGURED": ErrorSpec(503, "The gateway lacks a setting that this route needs"),
    # The workspace and its files
    "NOT_FOUND": ErrorSpec(422, "The path does not exist"),
    "INVALID_PATH": ErrorSpec(
        422, "The path leaves the workspace, is protected or is the wrong kind"
    ),
    "INVALID_REQUEST": ErrorSpec(422, "The file or worktree cannot be used that way"),
    "REGISTRATION_INVALID": ErrorSpec(422, "The workspace's directory is gone or was replaced"),
    "READ_LIMIT_EXCEEDED": ErrorSpec(
        422, "The line or file is too large to read, or took too long"
    ),
    "EDIT_CONFLICT": ErrorSpec(
        409, "The text did not match, the file changed or it already exists"
    ),
    "WRITE_LIMIT_EXCEEDED": ErrorSpec(413, "The file is too large to edit or import"),
    "WRITE_DISABLED": ErrorSpec(403, "The worker does not allow writes"),
    "COMMAND_DISABLED": ErrorSpec(403, "The worker does not allow commands"),
    "IMPORT_SOURCE_UNAUTHORIZED": ErrorSpec(403, "The upload is not the caller's, or has expired"),
    "WRITE_UNAVAILABLE": ErrorSpec(503, "The workspace's storage refused the write"),
    "SEARCH_UNAVAILABLE": ErrorSpec(503, "The search could not run"),
    "LIST_UNAVAILABLE": ErrorSpec(503, "The listing could not run"),
    "SEARCH_TIMEOUT": ErrorSpec(500, "The search took too long"),
    "LIST_TIMEOUT": ErrorSpec(500, "The listing took too long"),
    "UNDO_CONFLICT": ErrorSpec(409, "Later changes or running work prevent the undo"),
    "HISTORY_UNAVAILABLE": ErrorSpec(503, "The worker could not read or write its history"),
}


class ErrorBody(msgspec.Struct, omit_defaults=True):
    """The body of every error response, and the `error` of a failed operation."""

    error: str
    code: str
    outcome: Outcome
    retryable: bool
    message: str | None = None
    """The explanation, for codes where LibreChat requires `error` to be a fixed string."""
    retry_after_seconds: int | None = None


class Failure(Exception):
    """A failed call. `code` is a key of `ERRORS`; `message` names the cause and the remedy."""

    def __init__(self, code: str, message: str) -> None:
        super().__init__(code, message)
        self.spec = ERRORS[code]
        self.code = code
        self.message = message

    def __str__(self) -> str:
        return self.message

    @property
    def safe_message(self) -> str:
        """The message without lone surrogates, which paths and system errors can contain."""
        return self.message.encode(errors="replace").decode()

    def to_body(self) -> ErrorBody:
        text = self.safe_message
        body = ErrorBody(text, self.code, self.spec.outcome, self.spec.retryable)
        if self.code == "WORKER_QUEUE_FULL":
            # LibreChat retries a 429 only if it has this exact `error`.
            body.error, body.message = "rate_limited", text
            body.retry_after_seconds = RETRY_AFTER_SECONDS
        elif len(msgspec.json.encode(body)) > MAX_ERROR_BODY_BYTES:
            body.error = text[:600] + "…"  # Fits even if JSON escapes every character
        return body


def build_unknown_outcome_error(cause: str) -> Failure:
    """Return an OUTCOME_UNKNOWN failure. `cause` is a sentence without its final period."""
    return Failure(
        "OUTCOME_UNKNOWN",
        f"{cause}. The operation may have run, wholly or partly: check before you run it again.",
    )
