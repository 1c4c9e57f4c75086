"""Resolves an operation's isolation key to a workspace, a conversation worktree or a lane.

A conversation worktree is a clone that the worker creates on first use. A lane is a linked git
worktree at `.worktrees/NAME` in a workspace, which an agent or the owner has created.
"""

import asyncio
import logging
from collections.abc import AsyncIterator, Callable, Iterable, Mapping
from contextlib import (
    AbstractAsyncContextManager,
    ExitStack,
    asynccontextmanager,
    nullcontext,
    suppress,
)
from dataclasses import replace
from pathlib import Path
from typing import NamedTuple

from workbridge import logs
from workbridge.protocol.claims import IsolationKey
from workbridge.protocol.errors import Failure
from workbridge.worker.sandbox.file_view import SYSTEM_DIRECTORIES
from workbridge.worker.sandbox.interface import Sandboxes
from workbridge.worker.workdir import Workdir
from workbridge.worker.worktrees.conversations import ConversationWorktrees, SetupCommand
from workbridge.worker.worktrees.metadata import verify_lane
from workbridge.worker.worktrees.settings import WorktreeSettings

PRUNE_INTERVAL_SECONDS = 3600


class WorktreeSupport(NamedTuple):
    """The kinds of worktree that a workspace offers."""

    conversation_worktrees: bool
    lanes: bool


def detect_worktree_support(settings: WorktreeSettings, workspace: Workdir) -> WorktreeSupport:
    git_path = workspace.root / ".git"
    return WorktreeSupport(
        bool(settings.conversation_worktree_root) and git_path.exists(),
        settings.linked_worktree_lanes and git_path.is_dir() and not git_path.is_symlink(),
    )


class WorktreeResolver:
    """Resolves only workspaces until an update enables worktrees."""

    def __init__(self, sandboxes: Sandboxes) -> None:
        self._sandboxes = sandboxes
        self._settings = WorktreeSettings()
        self._lane_inodes: dict[Workdir, tuple[int, int]] = {}
        self._environment_setups: Mapping[str, SetupCommand] = {}
        self._lane_lock = asyncio.Lock()
        # It outlasts a reload that disables it: its worktrees may be in use, and must stay hidden.
        self._conversations: ConversationWorktrees | None = None

    def prepare_update(
        self, settings: WorktreeSettings, workspaces: Iterable[Workdir], rollback: ExitStack
    ) -> Callable[[], None]:
        """Validate `settings`, and return a function that applies them and cannot fail.

        `workspaces` are all the workspaces to be served. The only effect is to create the
        conversation worktree root, which `rollback` undoes. Raises ValueError.
        """
        conversations = self._conversations
        if settings.conversation_worktree_root:
            root = _resolve_root(settings.conversation_worktree_root, workspaces)
            if not conversations or not conversations.is_root_locked:
                conversations = ConversationWorktrees(
                    root, settings, self._sandboxes, self._get_environment_setup
                )
            elif conversations.root != root:
                raise ValueError("Changing --conversation-worktree-root needs a restart")
            # A sandbox can hide only a directory that exists when the sandbox starts.
            _create_root(root, rollback)

        def commit() -> None:
            self._settings, self._conversations = settings, conversations
            if conversations and settings.conversation_worktree_root:
                conversations.settings = settings

        return commit

    def set_environment_setups(self, setups: Mapping[str, SetupCommand]) -> None:
        """Run these, by workspace id, in new conversation worktrees, before any `--setup`."""
        self._environment_setups = setups

    def use_workdir(
        self, workspace: Workdir, key: IsolationKey, principal: str, on_wait: Callable[[], None]
    ) -> AbstractAsyncContextManager[Workdir]:
        """Return a context manager that yields the workdir of `key` in `workspace`.

        `principal` selects a conversation worktree's HOME. `on_wait` is called if that worktree
        is not ready. Raises `Failure`.
        """
        if key.instance and key.worktree:
            raise Failure("INVALID_REQUEST", "`worktree` cannot go with `workspaceInstanceId`")
        if self._conversations:
            # Even if --allow-read covers the root, a command sees no worktree but its own.
            workspace = replace(workspace, hidden=(*workspace.hidden, self._conversations.root))
        if key.worktree:
            return self._use_lane(workspace, key)
        if not key.instance:
            return nullcontext(workspace)
        if not (conversations := self._get_conversations_if_enabled()):
            raise Failure("WORKER_MISMATCH", "The worker has no --conversation-worktree-root")
        return conversations.use_worktree(workspace, key, principal, on_wait)

    async def prune_periodically(self) -> None:
        """Prune until cancelled. Cancelling also stops the creation of any worktree."""
        try:
            while True:
                try:
                    await self.prune()
                except (OSError, Failure) as error:
                    logs.log_event("prune_failed", logging.WARNING, cause=error)
                await asyncio.sleep(PRUNE_INTERVAL_SECONDS)
        finally:
            await self.close()

    async def prune(self) -> None:
        """Discard the sandboxes of deleted lanes, and prune the conversation worktrees."""
        for lane in list(self._lane_inodes):
            async with self._lane_lock:
                if not lane.root.exists():
                    self._lane_inodes.pop(lane, None)
                    await self._sandboxes.discard(lane)
        if conversations := self._get_conversations_if_enabled():
            await conversations.prune()

    async def close(self) -> None:
        if self._conversations:
            await self._conversations.close()

    def _get_environment_setup(self, workspace_id: str) -> SetupCommand | None:
        return self._environment_setups.get(workspace_id)

    def _get_conversations_if_enabled(self) -> ConversationWorktrees | None:
        return self._conversations if self._settings.conversation_worktree_root else None

    @asynccontextmanager
    async def _use_lane(self, workspace: Workdir, key: IsolationKey) -> AsyncIterator[Workdir]:
        if not self._settings.linked_worktree_lanes:
            raise Failure("WORKER_MISMATCH", "The worker runs without --linked-worktree-lanes")
        root = workspace.root / ".worktrees" / key.worktree
        lane = replace(workspace, key=key, root=root, parent_checkout=workspace.root)
        inodes = verify_lane(workspace.root, key.worktree)
        if self._lane_inodes.setdefault(lane, inodes) != inodes:
            # The lane was removed and added again, and its sandbox mounts the old directories.
            async with self._lane_lock:
                if self._lane_inodes.get(lane) != inodes:
                    await self._sandboxes.discard(lane)
                    self._lane_inodes[lane] = inodes
        yield lane


def _resolve_root(configured_root: str, workspaces: Iterable[Workdir]) -> Path:
    """Resolve `configured_root`. Raises ValueError if it overlaps a mounted or hidden path."""
    try:
        root = Path(configured_root).expanduser().resolve()
    except RuntimeError as error:  # `~user` names no user.
        raise ValueError(f"Cannot resolve --conversation-worktree-root: {error}") from None
    for workspace in workspaces:
        for path in (workspace.root, *workspace.hidden, *map(Path, SYSTEM_DIRECTORIES)):
            if root.is_relative_to(path) or path.is_relative_to(root):
                raise ValueError(
                    f"--conversation-worktree-root must be neither inside nor around {path}"
                )
    return root


def _create_root(root: Path, rollback: ExitStack) -> None:
    """Create `root` and its missing parents, and register their removal with `rollback`."""
    for directory in (*reversed(root.parents), root):
        if not directory.exists():
            rollback.callback(_remove_empty_directory, directory)
    try:
        root.mkdir(mode=0o700, parents=True, exist_ok=True)
    except OSError as error:
        raise ValueError(f"Cannot create --conversation-worktree-root: {error}") from None


def _remove_empty_directory(directory: Path) -> None:
    with suppress(OSError):
        directory.rmdir()
