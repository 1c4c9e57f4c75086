"""The bodies of the routes for tokens, users and the audit log."""

from datetime import datetime
from typing import Annotated

from msgspec import Meta, Struct, field

from workbridge.protocol.api.documents import ApiDocument
from workbridge.protocol.fields import WorkerId
from workbridge.protocol.results import ChangeCounts

MAX_LIFETIME_SECONDS = 100 * 365 * 86400

# No colon, so that a user's principal never equals that of a LibreChat user.
UserName = Annotated[str, Meta(pattern=r"^[A-Za-z0-9][A-Za-z0-9._@+-]{0,63}$(?!\n)")]
Lifetime = Annotated[float, Meta(gt=0, le=MAX_LIFETIME_SECONDS)]


class TokenRequest(Struct, rename="camel", kw_only=True, forbid_unknown_fields=True):
    name: Annotated[str, Meta(max_length=64)] = ""
    """A label for listings."""
    user: UserName | None = None
    """Without a user, the token is a principal of its own."""
    worker_ids: Annotated[list[WorkerId], Meta(max_length=100)] = field(default_factory=list)
    """Empty means the default worker. A request that names no worker uses the first."""
    owner: bool = False
    read_only: bool = False
    expires_in_seconds: Lifetime | None = None

    def __post_init__(self) -> None:
        if not self.name.isprintable():
            raise ValueError("`name` must contain only printable characters")


class TokenSelection(Struct, rename="camel", forbid_unknown_fields=True):
    token: Annotated[str, Meta(pattern=r"^[!-~]{1,256}$(?!\n)")]
    """A token's id, or the token itself."""


class TokenRotation(TokenSelection):
    expires_in_seconds: Lifetime | None = None
    """Without it, the expiry time is unchanged."""


class TokenDocument(ApiDocument, kw_only=True):
    id: str
    name: str
    user: str | None = None
    worker_id: str
    """The worker of a request that names none."""
    worker_ids: list[str]
    owner: bool
    read_only: bool
    created_at: datetime
    expires_at: datetime | None = None
    last_used_at: datetime | None = None
    """Accurate to a minute."""
    token: str | None = None
    """The secret. Present only when it is created or rotated."""
    unpaired_worker_ids: list[str] = field(default_factory=list)
    """At creation, those of `workerIds` that are not paired."""


class TokenList(ApiDocument):
    tokens: list[TokenDocument]


class RevokedToken(ApiDocument):
    id: str
    revoked: bool


class UserDocument(ApiDocument, kw_only=True):
    name: str
    token_count: int
    worker_ids: list[str]
    last_used_at: datetime | None = None


class UserList(ApiDocument):
    users: list[UserDocument]


class RemovedUser(ApiDocument, kw_only=True):
    name: str
    revoked_token_count: int
    cancelled_operation_count: int


class AuditDetails(ApiDocument, kw_only=True):
    """The arguments of an operation that the audit log keeps."""

    command: str | None = None
    is_truncated: bool = False
    """Whether `command` may be incomplete."""
    cwd: str | None = None
    paths: list[str] = field(default_factory=list)
    query: str | None = None
    target_operation_id: str | None = None
    """The operation that a `diff` or an `undo` selects."""


class AuditEntry(ApiDocument, kw_only=True):
    time: datetime
    """For an operation, when it was submitted."""
    event: str
    """`operation`, or an administrative event such as `token_created`."""
    principal: str = ""
    user: str = ""
    worker_id: str = ""
    operation_id: str | None = None
    operation: str | None = None
    workspace_id: str | None = None
    workspace_instance_id: str | None = None
    worktree: str | None = None
    via: str | None = None
    started_at: datetime | None = None
    finished_at: datetime | None = None
    state: str | None = None
    ending: str | None = None
    changes: ChangeCounts | None = None
    details: AuditDetails | None = None
    """Omitted for the admin token, unless the gateway has `--audit-admin-details`."""
    token_id: str | None = None
    actor: str | None = None
    """What caused an administrative event: the `admin` token, or access to the `database`."""
    cause: str | None = None
    remote_address: str | None = None


class AuditPage(ApiDocument, kw_only=True):
    entries: list[AuditEntry]
    next_cursor: str | None = None
    """Pass it as `cursor` to get the next, newer page."""
