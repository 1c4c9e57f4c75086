"""Accepts or quarantines the content of each auto-run file that one review finds."""

import os
import time
from collections.abc import Callable
from functools import partial
from pathlib import Path

from workbridge.worker.path_policy import GIT_CONFIG
from workbridge.worker.sandbox.git import config as git_config
from workbridge.worker.sandbox.git.config import ConfigEntry
from workbridge.worker.sandbox.guard import files, rules
from workbridge.worker.sandbox.guard.files import OPAQUE, FileContent
from workbridge.worker.sandbox.guard.store import GuardStore, QuarantinedChange, build_approval_key
from workbridge.worker.sandbox.guard.tree import TreeIndex

FILE_MODES = (files.REGULAR, files.EXECUTABLE)
REMOTE_SUFFIXES = ("", ".git")  # git tries both for a local remote
_SETTLE_SECONDS = 0.05


class ContentJudge:
    """Its methods block. The directory of each `path` that they take must have no symlink."""

    def __init__(
        self,
        tree: TreeIndex,
        store: GuardStore,
        is_on_owner_branch: Callable[[Path, FileContent], bool],
        is_raced_entry: Callable[[Path, ConfigEntry], bool],
        *,
        is_suspect: bool,
        is_idle: bool,
        may_defer: bool,
    ) -> None:
        """`is_suspect` is whether an operation may have run since the last review.

        `is_idle` is whether none is running now.
        With `may_defer`, a file that is being written at this moment is left for the next review.
        `is_raced_entry` is whether a command wrote an entry to a config whose mount was detached.
        """
        self._tree, self._store, self._state = tree, store, store.state
        self._is_on_owner_branch, self._is_raced_entry = is_on_owner_branch, is_raced_entry
        self._is_suspect, self._is_idle, self._may_defer = is_suspect, is_idle, may_defer
        self.accepted_digests: dict[str, str] = {}
        """The next value of `GuardState.accepted`."""
        self.examined_paths: set[str] = set()
        """The paths that were read, with their ancestors."""
        self.file_names: dict[Path, str] = {}
        """The name under which each auto-run file or directory is approved, even if absent."""
        self.messages: list[tuple[Path, str]] = []
        self.is_incomplete = False
        """Whether a change was left in place, which the next review must judge."""

    def is_harmless_entry(self, git_directory: Path, key: str, value: str) -> bool:
        """Whether the owner's git may use this entry of a config in `git_directory`."""
        if key == "core.worktree":
            return self.is_plain_covered_path(git_directory / value)
        if (remote := rules.get_local_remote(key, value)) is not None:
            base = git_directory.parent if git_directory.name == ".git" else git_directory
            paths = (base / f"{remote}{suffix}" for suffix in REMOTE_SUFFIXES)
            if not all(map(self.is_plain_covered_path, paths)):
                return False
        return rules.is_harmless_entry(key, value)

    def is_plain_covered_path(self, path: Path) -> bool:
        """Whether `path` has no symlink and is in a directory whose files are reviewed."""
        if "\0" in str(path) or any(map(os.path.islink, (path, *path.parents))):
            return False
        return self._tree.is_covered(Path(os.path.normpath(path)))

    def read_file(self, path: Path, name: str) -> FileContent | None:
        """Read and watch the auto-run file `path`, which is approved under `name`."""
        self.examined_paths.update(map(str, (path, *path.parents)))
        self.file_names.setdefault(path, name)
        return files.read_file(path, self._tree.watch_file)

    def _is_exempt(self, path: Path) -> bool:
        """Whether no operation can have written `path` since the last review."""
        is_shadowed = any(map(path.is_relative_to, self._state.shadowed_paths))
        return not self._is_suspect or (is_shadowed and not self._state.is_config_exposed)

    def judge_file(
        self,
        path: Path,
        name: str,
        is_harmless: Callable[[FileContent], bool] = lambda content: False,
    ) -> FileContent | None:
        """Accept or quarantine the content of `path`, and return what it holds afterwards."""
        if not self._tree.is_covered(path):
            return files.read_file(path) if path.is_symlink() else None
        if not (content := self.read_file(path, name)):
            return None
        key = build_approval_key(name, content.digest)
        previous_digest = self._state.accepted.get(str(path))
        if previous_digest == content.digest or is_harmless(content):
            return self._accept_content(path, content, [] if self._is_suspect else [key])
        is_rejected = self._is_suspect and key in self._state.rejected_keys
        if key in self._state.approved_keys or (
            not is_rejected and (self._is_exempt(path) or self._is_on_owner_branch(path, content))
        ):
            return self._accept_content(path, content, [key])
        if not content.data and content.mode in FILE_MODES and name != str(path.parent):
            return self._keep_previous(path)  # an empty file runs nothing; its writer is not done
        return self._quarantine_content(path, content, QuarantinedChange("", [key]), None)

    def judge_config(
        self, path: Path, git_directory: Path, *, has_lock: bool = False
    ) -> FileContent | None:
        """As `judge_file`, but remove only the entries that are neither harmless nor approved."""
        content = self.read_file(path, GIT_CONFIG) if self._tree.is_covered(path) else None
        entries = (
            git_config.parse_config(content.data)
            if content and content.mode in FILE_MODES
            else None
        )
        if not content or entries is None:
            return self.judge_file(path, GIT_CONFIG)
        is_unchanged = self._state.accepted.get(str(path)) == content.digest
        is_harmless = partial(self.is_harmless_entry, git_directory)
        keys = {entry: build_approval_key(*entry) for entry in entries if not is_harmless(*entry)}
        rejected = {
            entry: key
            for entry, key in keys.items()
            if self._is_suspect
            and not is_unchanged
            and key not in self._state.approved_keys
            and (not self._is_exempt(path) or self._is_raced_entry(path, entry))
        }
        if not rejected:
            return self._accept_content(path, content, list(keys.values()))
        if str(path) in self._state.shadowed_paths and not has_lock:
            with files.wait_for_config_lock(path):  # the owner may be writing it too
                return self.judge_config(path, git_directory, has_lock=True)
        self._state.approved_keys.update(
            key for entry, key in keys.items() if entry not in rejected
        )
        previous = self._store.get_content(self._state.accepted.get(str(path)))
        previous_values = git_config.group_entries(
            git_config.parse_config(previous.data if previous else b"") or []
        )
        remaining_values = git_config.group_entries([e for e in entries if e not in rejected])
        changes = {
            key: remaining_values.get(key) or previous_values.get(key, []) for key, _ in rejected
        }
        replacement = FileContent(content.mode, git_config.update_config(content.data, changes))
        change = QuarantinedChange("", list(rejected.values()), list(rejected))
        return self._quarantine_content(path, content, change, replacement)

    def judge_rebase_todo(self, path: Path) -> None:
        """Remove unapproved `exec` lines, but only once no command can be running the rebase."""
        content = self.read_file(path, path.name) if self._tree.is_covered(path) else None
        if not content or content.mode not in FILE_MODES:
            self.judge_file(path, path.name)
        elif self._is_idle:
            keys = [
                build_approval_key(ascii(line)) for line in rules.EXEC_LINE.findall(content.data)
            ]
            if not self._is_suspect or self._state.approved_keys.issuperset(keys):
                self._accept_content(path, content, keys)
            else:
                replacement = content._replace(data=rules.EXEC_LINE.sub(b"", content.data))
                self._quarantine_content(path, content, QuarantinedChange("", keys), replacement)

    def _accept_content(self, path: Path, content: FileContent, keys: list[str]) -> FileContent:
        self.accepted_digests[str(path)] = self._store.put_content(content)
        self._state.approved_keys.update(keys)
        return content

    def _keep_previous(self, path: Path) -> FileContent | None:
        if digest := self._state.accepted.get(str(path)):
            self.accepted_digests[str(path)] = digest
        return self._store.get_content(digest)

    def _quarantine_content(
        self,
        path: Path,
        content: FileContent,
        change: QuarantinedChange,
        replacement: FileContent | None,
    ) -> FileContent | None:
        """Record `change`, and give `path` the content `replacement`, or else its previous one."""
        previous = self._keep_previous(path)
        try:
            if self._may_defer and time.time() - path.lstat().st_ctime < _SETTLE_SECONDS:
                self.is_incomplete = True
                return previous
            replacement = replacement or (
                previous if previous and previous.mode != OPAQUE else None
            )
            if content.mode == OPAQUE:
                message = f"is too large or no regular file; it is now {files.rename_aside(path)}"
            else:
                message = change.describe()
                self._store.record_change(path, content, change)
            if str(path) in self._state.shadowed_paths and replacement:
                files.overwrite_file(path, replacement.data)
            else:
                files.replace_file(path, replacement)
            if replacement:
                self.accepted_digests[str(path)] = self._store.put_content(replacement)
        except FileNotFoundError:
            self.is_incomplete = True
            return previous
        except OSError as error:
            self.is_incomplete = True
            message = f"could not be quarantined ({error.strerror}); the owner must inspect it"
        self.messages.append((path, message))
        return replacement
