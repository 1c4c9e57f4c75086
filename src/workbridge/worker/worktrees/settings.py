"""The settings of conversation worktrees and lanes."""

from typing import Annotated

from msgspec import Struct

from workbridge.settings import PositiveInt, define_setting


class WorktreeSettings(Struct, frozen=True, kw_only=True):
    conversation_worktree_root: Annotated[
        str | None,
        define_setting(
            "Give each conversation a clone of its workspace, in this directory",
            metavar="DIR",
        ),
    ] = None
    conversation_worktree_max: Annotated[
        PositiveInt, define_setting("The most conversation worktrees to keep")
    ] = 64
    conversation_worktree_idle_hours: Annotated[
        PositiveInt,
        define_setting(
            "Delete a conversation worktree unused for this long, unless it holds "
            "uncommitted or unpushed work",
            metavar="HOURS",
        ),
    ] = 168
    setup: Annotated[
        tuple[str, ...],
        define_setting(
            "Run a command, sandboxed, once in each new conversation worktree of a workspace",
            metavar="ID=COMMAND",
        ),
    ] = ()
    setup_timeout_s: Annotated[
        PositiveInt,
        define_setting(
            "How long cloning a conversation worktree, and then its setup, may take",
            metavar="SECONDS",
        ),
    ] = 900
    linked_worktree_lanes: Annotated[
        bool, define_setting("Give each `.worktrees/NAME` a lock and a sandbox of its own")
    ] = False

    def __post_init__(self) -> None:
        if self.conversation_worktree_root == "":
            raise ValueError("--conversation-worktree-root is empty")
        if self.setup and not self.conversation_worktree_root:
            raise ValueError("--setup needs --conversation-worktree-root")
        for entry in self.setup:
            workspace_id, _, command = entry.partition("=")
            if not command.strip() or len(workspace_id.split()) != 1:
                raise ValueError("--setup must be ID=COMMAND, such as 'api=npm ci'")

    def get_setup_commands(self, workspace_id: str) -> list[str]:
        """Return the `--setup` commands of `workspace_id`, in the order in which they run."""
        entries = (entry.partition("=") for entry in self.setup)
        return [command for entry_id, _, command in entries if entry_id == workspace_id]
