"""Parameters, response headers and error codes that the routes of several modules declare."""

from typing import Annotated

from msgspec import Meta

from workbridge.gateway.http.requests import MAX_QUEUE_WAIT_MS
from workbridge.gateway.http.routing import ParameterSpec
from workbridge.protocol.api.documents import OPERATION_ID_HEADER, QUEUE_WAIT_HEADER
from workbridge.protocol.fields import OperationId, WorkerId

OPERATION_ID_PARAMETER = ParameterSpec("path", "id", OperationId)
WORKER_ID_PARAMETER = ParameterSpec("path", "id", WorkerId)
QUEUE_WAIT_PARAMETER = ParameterSpec(
    "header",
    QUEUE_WAIT_HEADER,
    Annotated[int, Meta(ge=1, le=MAX_QUEUE_WAIT_MS)],
    "How long it may wait to start",
)
OPERATION_HEADERS = {OPERATION_ID_HEADER: "The operation's id"}
ADMISSION_ERRORS = (
    "WORKER_QUEUE_FULL",
    "WORKER_OFFLINE",
    "WORKER_MISMATCH",
    "REQUEST_CONFLICT",
    "INVALID_WORKSPACE_QUEUE_WAIT",
)
