"""The frames that a gateway and a worker exchange over their link, encoded as MessagePack.

The handshake is `Challenge` from the gateway, `Hello` from the worker, then `HelloAck` or
`Disconnect`. Afterwards, the frames of one operation arrive in the order in which they were sent.

A `tag=` or `name=` gives the wire name where it differs from the Python name. A receiver ignores
unknown fields but closes the link on an unknown tag, so a new frame type needs a feature name.
"""

from enum import StrEnum
from typing import Annotated

from msgspec import Meta, Struct, field

from workbridge.protocol.claims import Claim
from workbridge.protocol.errors import Failure
from workbridge.protocol.fields import AsciiToken, OperationId, WorkerId
from workbridge.protocol.link.offer import Offer
from workbridge.protocol.output import OutputChunk, OutputRetention, Position
from workbridge.protocol.results import ChangeCounts, ToolResult

LINK_VERSION = 1
LINK_PATH = "/bridge/link"
ENROL_PATH = "/bridge/enrol"
# A link is closed after this many ping intervals without a frame from the peer.
MAX_MISSED_PINGS = 3


class GatewayFeature(StrEnum):
    """Optional gateway behaviour, listed in `HelloAck.features`."""

    SUSPENSION = "suspension"
    """The gateway accepts `Suspended`."""
    SNAPSHOT_SUSPENSION = "snapshot_suspension"
    """The gateway understands `Suspended.for_snapshot`."""


def build_challenge_message(worker_id: str, nonce: bytes) -> bytes:
    """Return the bytes that a worker signs to prove that it holds its private key."""
    return b"workbridge-link\0" + worker_id.encode() + b"\0" + nonce


class Enrolment(Struct, rename="camel"):
    """The JSON body with which a worker redeems a pairing code and registers its public key."""

    worker_id: WorkerId
    code: AsciiToken
    public_key: Annotated[bytes, Meta(min_length=32, max_length=32)]


class Frame(Struct, tag=True, omit_defaults=True):
    pass


class Challenge(Frame):
    version: int
    nonce: bytes
    ping_interval: float


class RetainedOperation(Struct):
    """An operation that is active on the worker, or finished without a `ResultsAck` so far."""

    id: OperationId
    claim: Claim
    started: bool


class Hello(Frame):
    version: int
    worker_id: WorkerId
    signature: bytes
    incarnation: AsciiToken
    """Changes whenever the journal may have lost a write."""
    clock: float
    offer: Offer
    """Includes the worker's `features`."""
    retained: Annotated[list[RetainedOperation], Meta(max_length=10_000)] = field(name="held")


class HelloAck(Frame, tag="Welcome"):
    epoch: int
    resume: dict[str, int]
    """For each retained operation, the position at which the gateway's copy of its output ends."""
    retention: OutputRetention = field(name="keep")
    lane_git: bool
    features: tuple[str, ...] = ()
    """`GatewayFeature` values. Strings, because a newer gateway may list unknown ones."""


class Disconnect(Frame, tag="Goodbye"):
    reason: str
    final: bool = False
    """The worker must stop its commands and exit."""
    final_after: float | None = None
    """Becomes final once every connection attempt has received it for this many seconds."""


class Ping(Frame):
    clock: float


class OfferChanged(Frame):
    offer: Offer


class ResultsAck(Frame, tag="Forget"):
    """The results of the operations in `ids` are stored, so the worker may discard them."""

    ids: list[str]


class OperationFrame(Frame):
    id: OperationId


class Start(OperationFrame):
    attempt: int
    epoch: int
    clock: float
    """The last worker clock value that the gateway received, which bounds this frame's age."""
    claim: Claim
    via: str
    principal: str
    timeout_ms: int
    work: bytes
    """A `Work` value, encoded as JSON."""
    is_owner: bool = False
    """Whether `principal` may see and undo every principal's operations on this worker."""


class Cancel(OperationFrame):
    pass


class Started(OperationFrame):
    pass


class Suspended(OperationFrame):
    """The operation waits for its checkout to be prepared, and needs no pool capacity meanwhile.

    It keeps its lock and has had no effect. This attempt ends without running: with `Declined`
    once the checkout is ready, so that it is scheduled again, or with a failed `Finished`.
    """

    attempt: int
    for_snapshot: bool = False
    """It waits for history's first snapshot, and not for a conversation worktree's setup."""


class Declined(OperationFrame):
    """Nothing ran, for a transient reason. The gateway may start the operation again."""

    attempt: int
    reason: Annotated[str, Meta(max_length=1000)]


class OutputFrame(OperationFrame, tag="Output"):
    chunks: Annotated[list[OutputChunk], Meta(min_length=1)]


class ErrorInfo(Struct):
    code: str
    message: str

    @classmethod
    def from_failure(cls, failure: Failure) -> ErrorInfo:
        return cls(failure.code, failure.safe_message)


class Finished(OperationFrame):
    """The operation's last process has exited, and its output was sent or is in `chunks`."""

    result: ToolResult | None = None
    error: ErrorInfo | None = field(default=None, name="problem")
    cancelled: bool = False
    output_end: Position = 0
    chunks: list[OutputChunk] = []
    """The whole output of a short operation that printed little."""
    changes: ChangeCounts | None = None


class RpcRequest(OperationFrame, tag="Ask"):
    """An `RpcCall` on behalf of a running operation. It is sent again after a reconnection."""

    number: int
    payload: bytes = field(name="question")


class RpcCancel(OperationFrame, tag="Withdraw"):
    number: int


class RpcResponse(OperationFrame, tag="Answer"):
    number: int
    payload: bytes = field(default=b"", name="reply")
    error: ErrorInfo | None = field(default=None, name="problem")


class StreamFrame(Frame):
    """A frame of one connection of a stream. Sent only to or by a worker that offers `streams`."""

    id: Annotated[str, Meta(max_length=32)]


class StreamOpen(StreamFrame):
    key: str
    """Identifies the stream among those of `principal`. Empty if it cannot be resumed."""
    resume: bool
    """The stream must exist already."""
    principal: str
    owner: bool
    target_name: str
    target: bytes
    """A `StreamTarget`, encoded as MessagePack."""
    operation_id: str = ""
    operation_ended: bool = False
    """Set in a repetition of this frame: the stream must stop waiting for its operation."""


class StreamMessage(StreamFrame):
    message: bytes


class StreamClose(StreamFrame):
    """The connection has closed. The stream may be resumed on another."""


ToWorker = (
    StreamOpen
    | StreamMessage
    | StreamClose
    | Disconnect
    | ResultsAck
    | Start
    | Cancel
    | RpcResponse
)
ToDispatcher = (
    OfferChanged | Started | Suspended | Declined | OutputFrame | Finished | RpcRequest | RpcCancel
)
ToGateway = ToDispatcher | StreamMessage | StreamClose
