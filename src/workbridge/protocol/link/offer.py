"""A worker's offer: its workspaces, capacity and permissions. Sent in `Hello` and on a change."""

from typing import Annotated, Literal

from msgspec import UNSET, Meta, Struct, UnsetType

from workbridge.protocol.fields import ActionName, Digest, RefLabel, RepositoryLabel, WorkspaceId

MAX_WORKSPACES = 32
MAX_INSTRUCTION_BYTES = 32_768
MAX_ACTIONS = 32
MAX_LISTED_PORTS = 64
MAX_LABEL_LENGTH = 255
# The entry of `Offer.features` that a command with `environmentAction` requires.
ENVIRONMENT_ACTIONS_FEATURE = "environment_actions"

type Permission = Literal["writes", "commands"]
type MachineLabel = Annotated[str, Meta(max_length=MAX_LABEL_LENGTH)]


class Instructions(Struct, frozen=True):
    """The snapshot of a workspace's AGENTS.md or CLAUDE.md."""

    path: Literal["AGENTS.md", "CLAUDE.md"]
    bytes: Annotated[int, Meta(ge=0, le=MAX_INSTRUCTION_BYTES)]
    sha256: Digest
    truncated: bool


class EnvironmentOffer(Struct, frozen=True):
    """A workspace's labels and named actions. `fingerprint` changes with their definition."""

    fingerprint: Digest
    actions: Annotated[tuple[ActionName, ...], Meta(max_length=MAX_ACTIONS)]
    repo: RepositoryLabel | UnsetType = UNSET
    ref: RefLabel | UnsetType = UNSET


class WorkspaceOffer(Struct, frozen=True):
    id: WorkspaceId
    name: Annotated[str, Meta(pattern=r"\S", max_length=64)]
    instructions: Instructions | None = None
    conversation_worktrees: bool = False
    lanes: bool = False
    environment: EnvironmentOffer | UnsetType = UNSET
    root: Annotated[str, Meta(max_length=4096)] | UnsetType = UNSET
    """The absolute path, with which clients convert absolute paths to relative ones."""
    ports: Annotated[tuple[int, ...], Meta(max_length=MAX_LISTED_PORTS)] | UnsetType = UNSET
    """The TCP ports on which commands listen in its sandbox. Its worktrees have their own."""


class MachineInfo(Struct, frozen=True):
    """What a worker reports about itself. It is only displayed, and decides nothing."""

    version: MachineLabel
    hostname: MachineLabel
    system: MachineLabel
    """The kernel's name and release, and the architecture."""


class Offer(Struct, frozen=True, omit_defaults=True):
    workspaces: Annotated[tuple[WorkspaceOffer, ...], Meta(min_length=1, max_length=MAX_WORKSPACES)]
    slots: Annotated[int, Meta(ge=1, le=1024)]
    detached_slots: Annotated[int, Meta(ge=0, le=1024)]
    writes: bool
    commands: bool
    sandbox: Literal["bubblewrap", "none"]
    features: tuple[str, ...] = ()
    """The optional features that this worker implements. A call that needs another is refused."""
    machine: MachineInfo | None = None
    low_disk_space: bool = False
    """The disk of its state directory is nearly full."""

    def is_permitted(self, permission: Permission) -> bool:
        return self.writes if permission == "writes" else self.commands

    def find_workspace(self, workspace_id: str) -> WorkspaceOffer | None:
        for offer in self.workspaces:
            if offer.id == workspace_id:
                return offer
        return None
