"""Tells a checkout's own git state from that of the repository's other worktrees."""

import os
from collections.abc import Iterable
from contextlib import suppress
from pathlib import Path

from workbridge.worker.history.checkout.states import get_lane, is_within, join_path
from workbridge.worker.history.checkout.tree import Tree, get_git_directories
from workbridge.worker.history.models import Checkout


class OtherWorktrees:
    """The git state that belongs to other worktrees of a checkout's repository, read from disk."""

    def __init__(self, tree: Tree, checkout: Checkout, busy_roots: Iterable[Path] = ()) -> None:
        """A lane among `busy_roots` owns its files too, unless it has been deleted."""
        self._busy_lanes = {
            lane
            for root in set(busy_roots)  # A copy, because other checkouts' threads add to it.
            if (lane := get_lane(os.fsencode(os.path.relpath(root, checkout.root))))
            and tree.read_small_file(lane + b"/.git")
        }
        self._own_directory, self._common_directory = get_git_directories(checkout)
        self.parent_directory = self._common_directory + b"/worktrees"
        directories = {self._common_directory}
        with suppress(OSError):
            names = tree.list_directory(self.parent_directory)
            directories.update(join_path(self.parent_directory, name) for name in names)
        branches = {
            directory: head.removeprefix(b"ref: ").strip()
            for directory in directories
            if (head := tree.read_small_file(directory + b"/HEAD"))
        }
        self._own_branch = branches.pop(self._own_directory, None)
        self._branches = set(branches.values()) - {self._own_branch}
        self._directories = branches.keys() - {self._common_directory}
        self.count = len(branches)

    def has_repository(self, git_directory: bytes) -> bool:
        """Whether another worktree depends on `git_directory`."""
        return self.count > 0 and git_directory == self._common_directory

    def is_ref_table(self, path: bytes) -> bool:
        """Whether `path` is one file with the refs of this and another worktree."""
        name = path.removeprefix(self._common_directory + b"/")
        return self.count > 0 and name != path and name in (b"packed-refs", b"reftable/tables.list")

    def is_owner_of(self, path: bytes) -> bool:
        """Whether `path` is another worktree's git directory, checked-out branch or file."""
        if get_lane(path) in self._busy_lanes:
            return True
        return is_within(path, self._common_directory) and (
            self._get_name(path) in self._branches
            or any(is_within(path, directory) for directory in self._directories)
        )

    def is_writer_of(self, path: bytes) -> bool:
        """Whether git in another worktree can be what changed `path`."""
        name = self._get_name(path)
        if not is_within(path, self._common_directory) or name == self._own_branch:
            return False
        if self._own_directory != self._common_directory:
            return not is_within(path, self._own_directory)
        return name.startswith((b"refs/", b"packed-refs", b"reftable/", b"worktrees/"))

    def _get_name(self, path: bytes) -> bytes:
        """Return `path` relative to the common directory, or for a reflog, the name of its ref."""
        return path.removeprefix(self._common_directory + b"/").removeprefix(b"logs/")
