"""The resources that an operation holds while it runs: a lock on a checkout, and pool capacity."""

from enum import StrEnum

from msgspec import Struct

from workbridge.protocol.tools import Request


class IsolationKey(Struct, frozen=True, array_like=True):
    """Identifies the checkout that a lock covers, on one worker. An empty field is absent."""

    workspace: str
    instance: str = ""
    """The conversation worktree."""
    worktree: str = ""
    """The lane: a linked git worktree inside the workspace or the conversation worktree."""

    @classmethod
    def from_request(cls, request: Request) -> IsolationKey:
        return cls(
            request.workspace_id, request.workspace_instance_id or "", request.worktree or ""
        )

    def overlaps(self, other: IsolationKey) -> bool:
        """Whether one checkout contains the other. A lane overlaps its parent, not its siblings."""
        return (self.workspace, self.instance) == (other.workspace, other.instance) and (
            self.worktree == other.worktree or not self.worktree or not other.worktree
        )

    def __str__(self) -> str:
        instance = f"@{self.instance[:12]}" if self.instance else ""
        lane = f"/.worktrees/{self.worktree}" if self.worktree else ""
        return self.workspace + instance + lane


class Pool(StrEnum):
    """The kinds of capacity. A running operation occupies one slot of one pool."""

    READ = "read"
    WRITE = "write"
    COMMAND = "command"
    DETACHED = "detached"
    WATCH = "watch"
    """Commands that only read or cancel jobs, and so must never compete with them for a slot."""


_LOCKING_POOLS = (Pool.WRITE, Pool.COMMAND)


class Claim(Struct, frozen=True, array_like=True):
    key: IsolationKey
    pool: Pool

    @property
    def takes_lock(self) -> bool:
        return self.pool in _LOCKING_POOLS

    def conflicts_with(self, other: Claim) -> bool:
        """Whether the two operations must not run at the same time."""
        return self.takes_lock and other.takes_lock and self.key.overlaps(other.key)
