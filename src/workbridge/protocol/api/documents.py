"""The response bodies and headers of the operation routes."""

from datetime import datetime
from typing import Literal

from msgspec import field

from workbridge.protocol.errors import ErrorBody
from workbridge.protocol.record import Record
from workbridge.protocol.results import ChangeCounts, ToolResult

OPERATION_ID_HEADER = "X-Workbridge-Operation-Id"
CHANGES_HEADER = "X-Workbridge-Changes"
OMITTED_BYTES_HEADER = "X-Workbridge-Omitted-Bytes"
QUEUE_WAIT_HEADER = "X-LibreChat-Workspace-Queue-Wait-Ms"
WORKER_HEADER = "X-LibreChat-Code-Worker-ID"
IDEMPOTENCY_HEADER = "Idempotency-Key"
DURABLE_ID_HEADER = "X-LibreChat-Workspace-Request-Id"

State = Literal["queued", "running", "completed", "failed", "cancelled"]


class ApiDocument(Record, rename="camel", kw_only=True, omit_defaults=True):
    pass


class OutputPage(ApiDocument, kw_only=True):
    """Output from a cursor on, as text or as base64."""

    stdout: str
    stderr: str
    cursor: str
    more: bool
    omitted_bytes: int = 0
    """How much was printed between the requested cursor and this page, and is not kept."""


class OperationDocument(ApiDocument, kw_only=True):
    operation_id: str
    state: State
    operation: str
    worker_id: str
    workspace_id: str
    workspace_instance_id: str | None = None
    worktree: str | None = None
    summary: str
    """The start of the command, or the path or query."""
    via: str
    """The admission path: `execute`, `durable`, `programmatic` or `job`."""
    principal: str
    user: str | None = None
    """The name of its caller's user, or else the label of its caller's token."""
    detached: bool = False
    created_at: datetime
    started_at: datetime | None = None
    finished_at: datetime | None = None
    queue_position: int | None = None
    blocked_by: str | None = None
    blocked_by_user: str | None = None
    """The `user` of the operation `blocked_by`, or else its `principal`."""
    cancel_requested: bool = False
    ending: str | None = None
    """A short exit reason: `ok`, `exit 3`, `SIGTERM`, `timed out` or an error code."""
    changes: ChangeCounts | None = None
    """Present if it changed its checkout, and the worker keeps a history."""
    result: ToolResult | None = None
    """Left out of listings."""
    error: ErrorBody | None = None
    output: OutputPage | None = None

    @property
    def ended(self) -> bool:
        return self.state not in ("queued", "running")


class OperationList(ApiDocument, kw_only=True):
    operations: list[OperationDocument]
    next_cursor: str | None = None
    """Pass it as `cursor` to get the next, older page."""


class WorkspaceDocument(ApiDocument, kw_only=True):
    worker_id: str
    id: str
    name: str
    online: bool
    """False once the worker has been disconnected for too long for calls to queue."""
    connected: bool
    sandbox: str
    operations: list[str]
    slots: int
    """The worker's, shared by its workspaces; so are the next three."""
    slots_in_use: int
    detached_slots: int
    detached_slots_in_use: int
    running: int
    queued: int
    root: str | None = None
    """Its absolute path on the worker's machine, as `pwd` prints it."""
    ports: list[int] = field(default_factory=list)
    """The TCP ports on which its commands listen, which `workbridge forward` can reach."""
    version: str | None = None
    """The worker's Workbridge version. Absent, like the next two, if it does not report it."""
    hostname: str | None = None
    system: str | None = None
    away_since: datetime | None = None
    """The worker's last contact: when its link closed. Absent while it is connected."""


class WorkspaceList(ApiDocument, kw_only=True):
    workspaces: list[WorkspaceDocument]


class Capabilities(ApiDocument, kw_only=True):
    durable_workspace_requests: Literal[1]
    request_budget_ms: int
    max_operation_timeout_ms: int
    max_command_timeout_ms: int
