"""The messages of a worker's control socket: one request per connection, as a line of JSON.

The response is one line too, except that `Stop` is followed by a line for each change of its list.
"""

from datetime import datetime

from msgspec import Struct

SOCKET_NAME = "control.sock"
WORKSPACES_FILE_NAME = "workspaces.json"
"""Beside the socket. It holds a `ControlStatus`, for clients that must not wait for the worker."""


class _Request(Struct, kw_only=True, forbid_unknown_fields=True, tag=True):
    pass


class GetStatus(_Request):
    pass


class ListRequests(_Request):
    workspace: str | None = None
    is_watching: bool = False
    """Whether the client shows new requests to the owner, and polls again within a second."""


class Decide(_Request):
    target: str
    """A request's id, a host, `:PORT` or a path."""
    is_allowed: bool
    cwd: str = "/"
    """The directory against which a relative path is resolved."""
    workspace: str | None = None
    should_save: bool = True
    is_writable: bool = False


class AddWorkspace(_Request):
    argument: str
    """`DIR` or `ID=DIR`, with an absolute path."""
    should_save: bool = True


class RemoveWorkspace(_Request):
    workspace: str
    should_save: bool = True


class Reload(_Request):
    pass


class Stop(_Request):
    should_cancel_all: bool = False


class GetDashboardLink(_Request):
    pass


ControlRequest = (
    GetStatus
    | ListRequests
    | Decide
    | AddWorkspace
    | RemoveWorkspace
    | Reload
    | Stop
    | GetDashboardLink
)


class ControlResponse[T](Struct):
    result: T | None = None
    error: str | None = None


class ServedWorkspace(Struct, rename="camel"):
    id: str
    directory: str
    read_only: bool


class ControlStatus(Struct, rename="camel"):
    pid: int
    worker_id: str
    url: str
    is_ready: bool
    """Whether it has connected to its gateway since it started."""
    settings_file: str
    workspaces: list[ServedWorkspace]


class ApprovalRequestDocument(Struct, rename="camel", omit_defaults=True):
    """`target` and `diff` are an agent's text, and may contain control characters."""

    id: str
    kind: str
    workspace_id: str
    target: str
    count: int
    waiting: bool
    """Whether a connection is waiting for the decision."""
    last_requested_at: datetime
    diff: str | None = None


class ApprovalRequestList(Struct, rename="camel"):
    requests: list[ApprovalRequestDocument]
    evicted: int
    """The number of older requests that newer ones have displaced."""


class ChangeReport(Struct):
    messages: list[str]
    """What changed, as sentences for the owner."""


class RunningOperation(Struct, frozen=True):
    id: str
    workspace: str
    summary: str
    is_cancelled: bool
