"""Applies a workdir's `PathPolicy` to what history shows and restores."""

import os
from collections.abc import Callable
from functools import cached_property

from workbridge.worker.path_policy import (
    GIT_CONFIG,
    GIT_HOOKS,
    GIT_WORKTREE_CONFIG,
    LANE_WRITABLE_GIT_PATHS,
    get_path_policy,
    is_git_control_path,
)
from workbridge.worker.sandbox.git import config as git_config
from workbridge.worker.sandbox.git.layout import find_git_directory
from workbridge.worker.sandbox.guard.rules import is_harmless_entry
from workbridge.worker.workdir import Workdir


class WorkdirAccess:
    """Implements `UndoPolicy` for one call. Paths are as `models` describes them."""

    def __init__(self, workdir: Workdir) -> None:
        self._workdir = workdir
        self._policy = get_path_policy(workdir)

    def can_read(self, path: str) -> bool:
        return self._policy.is_readable(path) and not self._policy.was_masked(path)

    def can_write(self, path: str) -> bool:
        if self._workdir.parent_checkout and path.startswith(".git/"):
            # Of the shared git directory, a lane restores only what its commits need.
            own_directory = f"worktrees/{self._workdir.key.worktree}"
            names = (*LANE_WRITABLE_GIT_PATHS, own_directory, "packed-refs")
            return f"{path}/".startswith(tuple(f".git/{name}/" for name in names))
        return self.can_read(path) and not self._policy.is_read_only(path)

    def is_control(self, path: str) -> bool:
        prefix = self._git_directory_prefix
        if prefix and path.startswith(prefix):
            path = ".git/" + path.removeprefix(prefix)
        return is_git_control_path(path)

    def is_harmless(self, path: str, read_content: Callable[[], bytes]) -> bool:
        *directories, name = path.split("/")
        if GIT_HOOKS in directories:
            return name.endswith(".sample")
        if name not in (GIT_CONFIG, GIT_WORKTREE_CONFIG):
            return False
        entries = git_config.parse_config(read_content())
        return entries is not None and all(is_harmless_entry(*entry) for entry in entries)

    @cached_property
    def _git_directory_prefix(self) -> str | None:
        """A `.git` file or symlink can name a directory inside the root."""
        root = self._workdir.root
        directory = find_git_directory(root)
        return os.path.relpath(directory, root) + "/" if root in directory.parents else None
