"""The calls that a worker makes to the gateway for a running operation, encoded as MessagePack.

A call is sent again after a reconnection, so every call is idempotent. None names a principal or a
workspace: the gateway takes those from the calling operation.
"""

from typing import Annotated

from msgspec import Meta, Struct

from workbridge.protocol.fields import MIB, AsciiToken, Digest, OperationId
from workbridge.protocol.output import OutputChunk, Position
from workbridge.protocol.tools import ImportSource

FILE_CHUNK_BYTES = MIB
MAX_ARTIFACTS = 100
MAX_TOOL_CALLS = 1000

ArtifactIndex = Annotated[int, Meta(ge=0, lt=MAX_ARTIFACTS)]


class RpcCall(Struct, tag=True):
    pass


class ToolCall(Struct):
    id: str
    name: str
    input: bytes
    """A JSON object."""


class CallTools(RpcCall):
    """Returns a `ToolCallResult` for each of `calls`, or `Abandoned`."""

    round: Annotated[int, Meta(ge=1, le=MAX_TOOL_CALLS)]
    calls: list[ToolCall]
    run_ms: Position
    """How long the program may run after it receives the results."""


class ToolCallResult(Struct):
    result: bytes
    """Compact JSON."""
    error: str | None = None


class Abandoned(Struct):
    reason: str


class ReadUpload(RpcCall):
    """Returns up to `FILE_CHUNK_BYTES` of the upload, starting at `position`."""

    source: ImportSource
    position: Position


class WriteArtifact(RpcCall):
    number: ArtifactIndex
    position: Position
    data: Annotated[bytes, Meta(max_length=FILE_CHUNK_BYTES)]


class Artifact(Struct):
    number: ArtifactIndex
    name: str
    size: Position
    sha256: Digest


class PublishArtifacts(RpcCall, tag="Deliver"):
    """Publishes `artifacts`. Sent after the last `WriteArtifact` call."""

    artifacts: list[Artifact]
    deleted_inputs: list[str]
    failed: int


class StartJob(RpcCall):
    """Returns the job's operation id."""

    launch: AsciiToken
    command: str
    timeout_ms: Annotated[int, Meta(ge=1)] | None


class ReadJob(RpcCall):
    """Returns a `JobPage`."""

    job: OperationId
    cursor: Position | None
    """None means where the last `job wait` stopped."""
    block: bool = False
    """Wait until there is output or the job has ended."""


class MarkRead(RpcCall):
    """Stores `cursor` as the position from which the next `job wait` continues."""

    job: OperationId
    cursor: Position


class CancelJob(RpcCall):
    """Returns a `JobInfo` once the job has ended."""

    job: OperationId


class ListJobs(RpcCall):
    """Returns a list of `JobInfo`, newest first."""


class AwaitContention(RpcCall):
    """Returns once another operation waits for the calling operation's lock or slot."""


class JobInfo(Struct):
    id: str
    state: str
    command: str
    seconds: float
    """How long it has run."""
    ending: str | None
    error: str | None


class JobPage(Struct):
    job: JobInfo
    chunks: list[OutputChunk]
    omitted_bytes: int
    cursor: int
    total: int


AnyRpcCall = (
    CallTools
    | ReadUpload
    | WriteArtifact
    | PublishArtifacts
    | StartJob
    | ReadJob
    | MarkRead
    | CancelJob
    | ListJobs
    | AwaitContention
)
