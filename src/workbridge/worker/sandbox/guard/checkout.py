"""The blocking part of a checkout's guard: its reviews, its shadow and its quarantined changes."""

import difflib
import os
from collections.abc import Iterable
from functools import partial
from pathlib import Path
from typing import NamedTuple

from workbridge.worker.path_policy import GIT_CONFIG, GIT_HOOKS, GIT_WORKTREE_CONFIG
from workbridge.worker.sandbox.git import config as git_config
from workbridge.worker.sandbox.git import layout, monorepo
from workbridge.worker.sandbox.git.config import ConfigEntry
from workbridge.worker.sandbox.guard import files, rules
from workbridge.worker.sandbox.guard.branches import OwnerBranches
from workbridge.worker.sandbox.guard.files import FileContent
from workbridge.worker.sandbox.guard.judge import ContentJudge
from workbridge.worker.sandbox.guard.review import Review
from workbridge.worker.sandbox.guard.shadow import GitShadow
from workbridge.worker.sandbox.guard.store import GuardStore, QuarantinedChange, build_approval_key
from workbridge.worker.sandbox.guard.tree import TreeIndex
from workbridge.worker.sandbox.inside.protective_mounts import SHADOW_MOUNT_NAME
from workbridge.worker.sandbox.storage import GIT_SHADOW_NAME
from workbridge.worker.workdir import Workdir

_MAX_DIFF_BYTES = 65_536


class ChangeListing(NamedTuple):
    digest: str
    diff: str


class GuardedCheckout:
    """Guards `workdir`, which is not a lane, and its lanes. Calls must not overlap."""

    def __init__(self, workdir: Workdir, directory: Path) -> None:
        """`directory` holds the `GuardStore`."""
        self._workdir = workdir
        self.store = GuardStore(directory)
        self.store.delete_unused_contents()
        self._state = self.store.state
        self._state.key, self._state.root = workdir.key, str(workdir.root)
        self._state.hidden_paths = list(map(str, workdir.hidden))
        self._shadow_directory = directory / GIT_SHADOW_NAME
        self._shadow_directory.mkdir(exist_ok=True)
        if os.geteuid() == 0:
            root_status = workdir.root.stat()
            os.chown(self._shadow_directory, root_status.st_uid, root_status.st_gid)
        self._shadow = GitShadow(self._shadow_directory, self.store)
        self._branches = OwnerBranches(self._state)
        self._package = monorepo.find_package(workdir)
        self._common_directory: Path | None = None
        self._git_directory: Path | None = None
        self._shadow_identities: dict[Path, tuple[int, int]] = {}
        self._file_names: dict[tuple[str, ...], str] = {}
        """By `Path.parts`, whose prefixes every write looks up. `Path.parents` is much slower."""
        self.mounts: dict[Path, tuple[int, int]] = {}
        """The paths that sandboxes must cover with private copies, with inode and ctime."""
        self.borrowed_directories: frozenset[Path] = frozenset()
        self.listings: dict[Path, ChangeListing] = {}
        self.is_incomplete = False
        """Whether the last review left a change in place, which the next must judge."""
        self.needs_idle_review = False
        """Whether a review during an operation has left work for when none is running."""
        self.lacks_mount_point = False
        """Whether the last review has not created one, so that no operation may start yet."""
        self._may_create_mount_points = True
        self.undo_marks: set[object] = set()
        """One for each running undo, which may replace the config and so detach its mount."""
        self.tree = TreeIndex(workdir.hidden)

    def review(self, *, is_suspect: bool, is_idle: bool, may_defer: bool) -> list[tuple[Path, str]]:
        """Bring everything up to date, and return a message for each quarantined path.

        `is_suspect` is whether an operation may have run since the last review, and `is_idle`
        whether none is running now. `may_defer` is whether no operation waits for this review.
        """
        tree = self.tree
        is_suspect = (is_suspect or self.is_incomplete) and not self.store.is_new
        tree.has_changes |= self.is_incomplete or (is_idle and self.needs_idle_review)
        # Creating an entry in `.git` would make the owner's concurrent `rm -rf` fail.
        self._may_create_mount_points = not (is_idle and may_defer)
        tree.has_changes |= self.lacks_mount_point and self._may_create_mount_points
        self.is_incomplete = True  # in case of an exception
        tree.add_root(self._workdir.root)
        tree.read_events()
        tree.scan()
        messages: list[tuple[Path, str]] = []
        if tree.has_changes:
            self._locate_repository()
            tree.scan()
        self._update_refs(is_suspect=is_suspect)
        is_complete = True
        if tree.has_changes:
            tree.has_changes = self.lacks_mount_point = False
            self.needs_idle_review = not is_idle
            self._detect_exposed_config()
            self._select_shadowed_paths(may_add=False)
            judge = ContentJudge(
                tree,
                self.store,
                self._branches.has_content,
                self._is_raced_entry,
                is_suspect=is_suspect,
                is_idle=is_idle,
                may_defer=may_defer,
            )
            review = Review(tree, self._state, judge)
            review.run(self._common_directory)
            is_complete = not judge.is_incomplete
            if is_complete:
                tree.mark_reviewed()
            self._select_shadowed_paths(may_add=is_idle and is_complete)
            if is_idle and is_complete:
                self._state.is_config_exposed = False
            self._merge_shadow(judge, is_idle=is_idle)
            self._set_git_directories(review.git_directories)
            self._update_refs(is_suspect=is_suspect)
            self.borrowed_directories = frozenset(review.borrowed_directories)
            self._file_names = {path.parts: name for path, name in judge.file_names.items()}
            messages = judge.messages
        self.store.save()
        self._update_listings()
        self.is_incomplete = not is_complete
        return messages

    def quarantine_write(self, path: Path, content: FileContent) -> QuarantinedChange | None:
        """Record a file tool's write and return the change, unless the write may proceed."""
        name = self.find_auto_run_name(path)
        key = build_approval_key(name or "", content.digest)
        if not name or key in self._state.approved_keys:
            return None
        if key not in self._state.rejected_keys and self._branches.has_content(path, content):
            return None
        self.store.record_change(path, content, change := QuarantinedChange("", [key]))
        self._update_listings()
        return change

    def find_auto_run_name(self, path: Path) -> str | None:
        """Return the name under which `path` is approved, or None if it is no auto-run file."""
        absolute_parts = path.parts
        if name := self._file_names.get(absolute_parts):
            return name
        parts = path.relative_to(self._workdir.root).parts
        for index, part in enumerate(parts):
            if part in rules.DEPENDENCY_DIRECTORIES:
                break
            name = "/".join((part.casefold(), *parts[index + 1 :]))
            if part.casefold() in rules.AUTO_RUN_NAMES and not rules.is_inert_settings_file(name):
                return name
        for depth in range(len(absolute_parts) - 1, 0, -1):
            if (directory_name := self._file_names.get(absolute_parts[:depth])) is None:
                continue
            name = "/".join((directory_name, *absolute_parts[depth:]))
            if name.startswith(f"{GIT_HOOKS}/") and not rules.is_inert_hook_file(name):
                return name
        return None

    def resolve_change(self, path: Path, digest: str, *, is_allowed: bool) -> None:
        """Apply or discard the change of `path`. Raise `OSError` if its content is not `digest`."""
        change = self._state.quarantined.get(str(path))
        content = self.store.get_content(digest)
        if not change or change.digest != digest:
            raise OSError(f"{path} has a newer quarantined change; list the requests again")
        if is_allowed and content:
            if change.entries:
                current = files.read_file(path) or FileContent(files.REGULAR, b"")
                changes = git_config.group_entries(change.entries)
                content = current._replace(data=git_config.update_config(current.data, changes))
            if str(path) in self._state.shadowed_paths:
                files.overwrite_file(path, content.data)
            else:
                files.replace_file(path, content)
            self._state.approved_keys.update(change.approval_keys)
        del self._state.quarantined[str(path)]
        self.store.save()
        self._update_listings()

    def _locate_repository(self) -> None:
        root = self._workdir.root
        own_directory, shared_directory = layout.find_external_git_directories(self._workdir)
        common_directory = shared_directory or own_directory
        if common_directory:
            self.tree.add_root(common_directory)
        elif (root / ".git").is_dir() and not (root / ".git").is_symlink():
            common_directory = root / ".git"
        self._common_directory = common_directory
        self._git_directory = own_directory or common_directory
        self._branches.enclosing_directory = (
            self._package.common_directory if self._package else common_directory
        )
        self._set_git_directories(map(Path, self.tree.git_directories))

    def _set_git_directories(self, directories: Iterable[Path]) -> None:
        paths = {str(path) for path in (*directories, self._branches.enclosing_directory) if path}
        self.tree.changed_ref_directories |= paths - self.tree.git_directories
        self.tree.git_directories = paths

    def _update_refs(self, *, is_suspect: bool) -> None:
        for directory in map(Path, sorted(self.tree.changed_ref_directories)):
            if not layout.is_linked_git_directory(directory):
                self._branches.update_refs(directory, is_suspect=is_suspect)
        self.tree.changed_ref_directories.clear()

    def _detect_exposed_config(self) -> None:
        for path in map(Path, self._state.shadowed_paths):
            with files.ignore_absent_path():
                status = path.lstat()
                is_changed = self.mounts.get(path) != (status.st_ino, status.st_ctime_ns)
                has_hard_link = path.name != GIT_HOOKS and status.st_nlink > 1
                if has_hard_link or (is_changed and self.undo_marks):
                    self._state.is_config_exposed = True

    def _select_shadowed_paths(self, *, may_add: bool) -> None:
        """A path is shadowed only if it has been covered since before any running command."""
        candidates = []
        if self._common_directory and self._git_directory:
            candidates = [
                self._common_directory / GIT_CONFIG,
                self._common_directory / GIT_HOOKS,
                self._git_directory / GIT_WORKTREE_CONFIG,
            ]
            if may_add and candidates[0].is_file():
                self._create_mount_point(self._common_directory / GIT_HOOKS)
            self.tree.count_config_writes(candidates[0])
        mounts = {}
        for path in candidates:
            is_hooks = path.name == GIT_HOOKS
            if path.is_symlink() or not (path.is_dir() if is_hooks else path.is_file()):
                continue
            with files.ignore_absent_path():
                # The zygote covers a replaced file at once, but not a replaced directory.
                identity = path.parent.lstat().st_ino, path.lstat().st_ino if is_hooks else 0
                is_same = self._shadow_identities.get(path, identity) == identity
                if may_add or (is_same and str(path) in self._state.shadowed_paths):
                    self._shadow_identities[path] = identity
                    mounts[path] = path.lstat().st_ino, path.lstat().st_ctime_ns
        self._state.shadowed_paths = list(map(str, mounts))
        self.mounts = mounts

    def _merge_shadow(self, judge: ContentJudge, *, is_idle: bool) -> None:
        for path in self.mounts:
            if path.name == GIT_HOOKS:
                self._shadow.merge_hooks(path)
                continue
            is_harmless = partial(judge.is_harmless_entry, self._common_directory or path.parent)
            with files.ignore_absent_path():
                self.tree.has_changes |= not self._shadow.merge_config(
                    path, is_harmless, is_idle=is_idle, before_read=self.tree.watch_file
                )
        for path in [path for path in self.mounts if path.name != GIT_HOOKS]:
            self._create_mount_point(mount_point := path.with_name(SHADOW_MOUNT_NAME))
            self.tree.relevant_directories.add(str(mount_point))
            with files.ignore_absent_path():
                status = mount_point.lstat()
                self.mounts[mount_point] = status.st_ino, status.st_ctime_ns
        if self._package:
            self.mounts |= monorepo.write_private_index(
                self._package, self._shadow_directory, self.tree.watch_file
            )

    def _create_mount_point(self, directory: Path) -> None:
        if self._may_create_mount_points:
            layout.create_mount_point(directory)
        elif not os.path.lexists(directory):
            self.lacks_mount_point = True

    def _is_raced_entry(self, path: Path, entry: ConfigEntry) -> bool:
        key, value = entry
        is_private = value in self._shadow.read_private_values(path.name).get(key, ())
        return is_private and self.tree.is_config_contested()

    def _update_listings(self) -> None:
        listings = {}
        for name, change in self._state.quarantined.items():
            listing = self.listings.get(path := Path(name))
            if not listing or listing.digest != change.digest:
                listing = ChangeListing(change.digest, self._format_diff(name, change))
            listings[path] = listing
        self.listings = listings

    def _format_diff(self, path: str, change: QuarantinedChange) -> str:
        if change.entries:
            old_lines, new_lines = [], [f"{key} = {value!r}\n" for key, value in change.entries]
        else:
            old_lines = list(_split_lines(self.store.get_content(self._state.accepted.get(path))))
            new_lines = list(_split_lines(self.store.get_content(change.digest)))
        return "".join(difflib.unified_diff(old_lines, new_lines, path, path))


def _split_lines(content: FileContent | None) -> Iterable[str]:
    if content:
        if content.mode != files.REGULAR:
            yield "(symbolic link)\n" if content.mode == files.SYMLINK else "(executable)\n"
        text = content.data[:_MAX_DIFF_BYTES].decode(errors="backslashreplace")
        yield from (line + "\n" for line in text.removesuffix("\n").split("\n"))
        if len(content.data) > _MAX_DIFF_BYTES:
            yield f"(and {len(content.data) - _MAX_DIFF_BYTES} more bytes of {content.digest})\n"
