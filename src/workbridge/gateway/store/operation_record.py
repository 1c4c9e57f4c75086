"""The gateway's record of one operation, and the typed updates that change it."""

import os
from functools import lru_cache
from typing import NamedTuple, Required, TypedDict

import msgspec

from workbridge.protocol.claims import Claim, IsolationKey, Pool
from workbridge.protocol.lifecycle import Status


def get_first_id_at(timestamp: float) -> str:
    """Return a string that sorts before the id of every operation created since `timestamp`."""
    return f"op_{max(0, int(timestamp * 1e6)):013x}"


def generate_operation_id(now: float) -> str:
    """Return a random id that sorts by its creation time, `now`."""
    return get_first_id_at(now) + os.urandom(8).hex()


@lru_cache(maxsize=1024)
def _build_claim(workspace: str, instance: str, worktree: str, pool: str) -> Claim:
    return Claim(IsolationKey(workspace, instance, worktree), Pool(pool))


class Decline(NamedTuple):
    """When a start of the operation first failed without effect, and the latest reason."""

    first_at: float
    reason: str


class OperationUpdate(TypedDict, total=False):
    """New values for some columns of an operation. `dispatch/transitions.py` builds every one."""

    status: Required[Status]
    queue_deadline: float
    attempt: int
    incarnation: str | None
    dispatched_at: float
    started_at: float | None
    finished_at: float
    ending: str
    output_end: int
    output_kept: int
    changes: bytes
    error: bytes | None
    result: bytes
    work: None


class OperationRecord(msgspec.Struct):
    """One operation. Times are those of `clock.get_time`.

    The fields up to `audit_details` are the columns of the `operations` table, in order. The later
    ones exist only in memory.
    """

    id: str
    worker_id: str
    principal: str
    idempotency_key: str | None
    fingerprint: str
    """A hash of the request, which identifies a repeated call."""
    via: str
    """The entry point that submitted it: `execute`, `durable`, `programmatic` or `job`."""
    name: str
    """The operation type, such as `read_file`."""
    summary: str
    workspace_id: str
    instance: str
    worktree: str
    pool: str
    timeout_ms: int
    durable: bool
    """The caller has or will receive its id or key, so the row must survive a power failure."""
    bound_gateway_id: str | None = msgspec.field(name="tether")
    """The gateway whose open HTTP request is the caller's only reference to the operation."""
    created_at: float
    queue_deadline: float
    retry_deadline: float
    """A declined start may extend `queue_deadline`, but not past this time."""
    status: Status = "queued"
    attempt: int = 0
    incarnation: str | None = None
    """Identifies the worker journal to which it was last dispatched."""
    dispatched_at: float | None = None
    started_at: float | None = None
    finished_at: float | None = None
    cancel_requested: bool = False
    ending: str | None = None
    """The outcome in brief: `ok`, `exit 1`, `timed out`, a signal name or an error code."""
    output_end: int = 0
    """How many bytes of output it has produced."""
    output_kept: int = 0
    """How many of those bytes are stored, plus the size of a large `result`."""
    by_owner: bool = False
    """Whether its caller is the worker's owner."""
    user_name: str = ""
    """The name of its caller's user, or else the label of its caller's token."""
    is_wait_extensible: bool = False
    """Its caller has no deadline, so it may wait for a first snapshot beyond `queue_deadline`."""
    changes: bytes | None = None
    """A `ChangeCounts`, as JSON."""
    error: bytes | None = None
    """An `ErrorBody`, as JSON."""
    result: bytes | None = None
    """A `ToolResult`, as JSON."""
    work: bytes | None = None
    """A `Work`, as JSON. Dropped from memory once stored, so queued writes stay on disk."""
    audit_details: bytes | None = None
    """An `AuditDetails`, as JSON. Like `work`, it is dropped from memory once stored."""
    recorded: bool = True
    """Whether it has a row. A synchronous read on the worker's owning gateway has none."""
    may_use_reserve: bool = False
    """Its worker is low on disk space, so it may be the command that frees the gateway's disk."""
    has_secret: bool = False
    """Its `work` has an `env`."""
    is_local: bool = False
    """Its dispatcher and the request that waits for it are on this gateway."""
    appended_bytes: int = 0
    """How many bytes of its output this gateway has stored."""
    suspended: bool = False
    """The current attempt waits on the worker until its checkout is set up."""
    snapshot_wait_end: float = 0.0
    """When it stopped waiting for its checkout's first snapshot: `inf` while it waits, else 0."""
    decline: Decline | None = None

    @property
    def claim(self) -> Claim:
        return _build_claim(self.workspace_id, self.instance, self.worktree, self.pool)

    @property
    def ended(self) -> bool:
        return self.finished_at is not None

    @property
    def is_reclaimable(self) -> bool:
        """Whether no call can join it, so that deleting its row early cannot make it run twice."""
        return self.idempotency_key is None and self.via == "execute"

    @property
    def queue_seconds(self) -> float:
        """How long an operation that has ended waited, until its start or else its end."""
        return max(0.0, (self.started_at or self.finished_at or self.created_at) - self.created_at)

    @property
    def run_seconds(self) -> float:
        """How long an operation that has ended ran. Replicas' clocks may differ slightly."""
        return max(0.0, (self.finished_at or 0) - self.started_at) if self.started_at else 0.0

    def apply_update(self, update: OperationUpdate) -> None:
        """Change this object only. `OperationStore.update` changes the row."""
        for field_name, value in update.items():
            setattr(self, field_name, value)
