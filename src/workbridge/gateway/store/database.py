"""The interface that hides the differences between SQLite and PostgreSQL from the queries."""

from collections.abc import Callable, Sequence
from typing import Any, ClassVar, Protocol

type Row = Sequence[Any]

DOWN = "The gateway's database is down"
DISK_FULL = "The disk of the gateway's database is full"
READ_ONLY = "The gateway's database is read-only"
CORRUPT = "The gateway's database is corrupt, and its operator must restore a backup"

# Values of `reserve_fraction`. The end of the reserve is only for rows that can be deleted early,
# so no number of calls can exclude the `rm` that frees the disk.
OUTPUT_RESERVE_FRACTION = 0.5
"""Output, large results and audit entries."""
RETAINED_RESERVE_FRACTION = 0.75
"""Operations that must be stored for the whole retention, such as those with a key."""
RECLAIM_RESERVE_FRACTION = 0.8
"""Above this, finished operations that are reclaimable are deleted."""
RECLAIMABLE_RESERVE_FRACTION = 0.9


class StoreError(Exception):
    """The database cannot run a statement. With `maybe_applied`, it may have committed.

    `cause` is for the log. `reason` is for callers, so it names no host, user or path.
    """

    created_count: ClassVar[int] = 0
    """How many this process has created, for `/metrics`."""

    def __init__(self, cause: object, maybe_applied: bool = False, reason: str = DOWN) -> None:
        super().__init__(str(cause) or type(cause).__name__)
        self.maybe_applied = maybe_applied
        self.reason = reason
        StoreError.created_count += 1


class Database(Protocol):
    is_shared: bool
    """Whether other gateways use it too. If not, no statement ever yields to another task."""

    async def fetch(self, sql: str, *arguments: object) -> Sequence[Row]:
        """Run one statement, with placeholders `$1`, `$2`…, as its own transaction."""

    async def execute(self, sql: str, *arguments: object) -> int:
        """As `fetch`, but return the number of changed rows."""

    def check_free_space(self, byte_count: int = 0, reserve_fraction: float = 0.0) -> None:
        """Raise `StoreError` if the database is known to be corrupt, or to lack `byte_count` bytes.

        `reserve_fraction` is how much of the space that is reserved for a full disk counts.
        """

    def is_disk_full(self, byte_count: int, reserve_fraction: float) -> bool:
        """Whether `check_free_space` would raise for lack of space."""

    def get_disk_bytes(self) -> int | None:
        """Return the size of the database's disk, or None if it is unknown."""

    def protect_secret(self, operation_id: str, work: bytes) -> bytes:
        """Return `work` as it must be stored, so that it can be erased when the operation ends."""

    async def run_maintenance(self) -> None:
        """Refill the reserve, return unused space and erase secrets. Call it every second."""

    def get_free_bytes(self) -> int | None:
        """Return the free space of the database's disk, or None if it is unknown."""

    async def sync(self) -> None:
        """Return once every commit so far would survive a power failure."""

    def publish_notice(self, notice: str, may_delay: bool) -> None:
        """Send `notice` to the other gateways in the background: if `may_delay`, in a batch."""

    def subscribe_to_notices(
        self, on_notice: Callable[[str], None], on_gap: Callable[[], None]
    ) -> None:
        """Call `on_notice` for other gateways' notices, and `on_gap` if some may have been lost."""

    async def close(self) -> None: ...
