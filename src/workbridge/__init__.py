"""Workbridge lets AI agents read, edit and run sandboxed commands on your own machine.

The names here are the Python SDK. They are imported lazily, because the gateway and the worker are
in this package too and do not use them.
"""

lazy from workbridge.client.asynchronous import AsyncClient
lazy from workbridge.client.blocking import Client, Operation, Workspace
lazy from workbridge.client.error_codes import ErrorCode
lazy from workbridge.client.errors import (
    ArgumentError,
    NotStarted,
    OutcomeUnknown,
    StillRunning,
    WorkbridgeError,
)
lazy from workbridge.client.operation import AsyncOperation, Chunk, Output
lazy from workbridge.client.results import CommandFailed, RunResult
lazy from workbridge.client.streaming.forwarding import PortForward
lazy from workbridge.client.workspace import AsyncWorkspace
lazy from workbridge.protocol.api.documents import (
    Capabilities,
    OperationDocument,
    OutputPage,
    State,
    WorkspaceDocument,
)
lazy from workbridge.protocol.errors import ErrorBody
lazy from workbridge.protocol.results import (
    ChangeCounts,
    ChangeEntry,
    ChangeListResult,
    CommandResult,
    DiffResult,
    EditMatch,
    EditResult,
    FileDiff,
    ImportResult,
    LaneGit,
    ListResult,
    NotRestored,
    PreviewResult,
    ReadBytesResult,
    ReadResult,
    SearchMatch,
    SearchResult,
    UndoResult,
    WriteBytesResult,
    WriteResult,
)
lazy from workbridge.protocol.tools import Edit

__all__ = [
    "ArgumentError",
    "AsyncClient",
    "AsyncOperation",
    "AsyncWorkspace",
    "Capabilities",
    "ChangeCounts",
    "ChangeEntry",
    "ChangeListResult",
    "Chunk",
    "Client",
    "CommandFailed",
    "CommandResult",
    "DiffResult",
    "Edit",
    "EditMatch",
    "EditResult",
    "ErrorBody",
    "ErrorCode",
    "FileDiff",
    "ImportResult",
    "LaneGit",
    "ListResult",
    "NotRestored",
    "NotStarted",
    "Operation",
    "OperationDocument",
    "OutcomeUnknown",
    "Output",
    "OutputPage",
    "PortForward",
    "PreviewResult",
    "ReadBytesResult",
    "ReadResult",
    "RunResult",
    "SearchMatch",
    "SearchResult",
    "State",
    "StillRunning",
    "UndoResult",
    "WorkbridgeError",
    "Workspace",
    "WorkspaceDocument",
    "WriteBytesResult",
    "WriteResult",
]
