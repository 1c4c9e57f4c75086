"""Merges the commands' private git config and hooks with the owner's real ones.

Each merge is three-way. The owner's changes always reach the private copy and win a conflict. Of
the commands' changes, only shared settings reach the real file.
"""

import os
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path

from workbridge.worker.sandbox.git import config as git_config
from workbridge.worker.sandbox.git.config import ConfigValues
from workbridge.worker.sandbox.guard import files, rules
from workbridge.worker.sandbox.guard.files import REGULAR, FileContent
from workbridge.worker.sandbox.guard.store import GuardStore
from workbridge.worker.sandbox.storage import remove_tree

_MAX_HOOK_DEPTH = 4


def read_values(content: FileContent | None) -> ConfigValues | None:
    """Return the values of each key, or None unless `content` is a valid config file."""
    is_file = content is not None and content.mode in (REGULAR, files.EXECUTABLE)
    entries = git_config.parse_config(content.data) if content and is_file else None
    return None if entries is None else git_config.group_entries(entries)


class GitShadow:
    def __init__(self, directory: Path, store: GuardStore) -> None:
        self._directory = directory
        self._store = store
        self._bases = store.state.shadow_bases

    def merge_config(
        self,
        real_path: Path,
        is_harmless: Callable[[str, str], bool],
        *,
        is_idle: bool,
        before_read: Callable[[int, str], None],
    ) -> bool:
        """Merge `real_path` with its private copy. Return False if this must be retried.

        `is_idle` is whether no command is running, so that none can be writing the copy.
        `before_read` is passed to `read_file` for the copy, to watch it.
        """
        name = real_path.name
        private_path = self._directory / name
        real, private = files.read_file(real_path), files.read_file(private_path, before_read)
        if is_idle:  # a killed command may have left git's lock
            self._remove_entry(self._directory / f"{name}.lock")
        if not real or (private and self._bases.get(name) == (real.digest, private.digest)):
            return True
        if self._store.state.accepted.get(str(real_path)) != real.digest:
            return False  # it has changed since the review, which must judge it first
        real_base, private_base = map(self._store.get_content, self._bases.get(name, ("", "")))
        real_values, private_values = read_values(real), read_values(private)
        try:
            if not private or private_values is None or not real_base:
                if private and real_base and not is_idle:
                    return False
                self._remove_entry(private_path)
                files.replace_file(private_path, private := FileContent(REGULAR, real.data))
                files.read_file(private_path, before_read)
            elif real_values is None:
                return True  # the owner is editing it
            else:
                owner_changes = _diff_values(read_values(real_base) or {}, real_values)
                command_changes = _diff_values(read_values(private_base) or {}, private_values)
                # A file that was overwritten as a whole must not delete the owner's remotes.
                is_overwritten = command_changes.get("core.repositoryformatversion") == []
                shared_changes = {
                    key: values
                    for key, values in command_changes.items()
                    if key not in owner_changes
                    and rules.is_shared_key(key)
                    and values != real_values.get(key, [])
                    and (values or not is_overwritten)
                    and all(is_harmless(key, value) for value in values)
                }
                private = _update_file(private_path, private, owner_changes, in_place=False)
                real = _update_file(real_path, real, shared_changes, in_place=True)
        except FileExistsError:
            return False
        self._bases[name] = self._store.put_content(real), self._store.put_content(private)
        return True

    def merge_hooks(self, real_directory: Path, name: str = "hooks", depth: int = 0) -> None:
        """Copy each hook that the owner has changed, or that is missing, to the private copy."""
        private_directory = self._directory / name
        if private_directory.is_symlink() or not private_directory.is_dir():
            self._remove_entry(private_directory)
            with files.open_directory(private_directory, create=True):
                pass
        known_names = {
            key.removeprefix(f"{name}/") for key in self._bases if key.startswith(f"{name}/")
        }
        names = {*files.list_names(real_directory), *(key.split("/")[0] for key in known_names)}
        for entry_name in names:
            key, real_path = f"{name}/{entry_name}", real_directory / entry_name
            private_path = private_directory / entry_name
            if entry_name.endswith(".sample"):
                continue
            real = files.read_file(real_path)
            if real and real.mode != files.OPAQUE:
                if self._bases.get(key, ("",))[0] != real.digest or not os.path.lexists(
                    private_path
                ):
                    self._remove_entry(private_path)
                    files.replace_file(private_path, real)
                    self._bases[key] = real.digest, ""
            elif self._bases.pop(key, None):
                self._remove_entry(private_path)
            elif not real and depth < _MAX_HOOK_DEPTH:
                self.merge_hooks(real_path, key, depth + 1)

    def read_private_values(self, name: str) -> ConfigValues:
        return read_values(files.read_file(self._directory / name)) or {}

    def _remove_entry(self, path: Path) -> None:
        with suppress(FileNotFoundError):
            try:
                if os.path.lexists(path):
                    files.replace_file(path, None)
            except IsADirectoryError:
                remove_tree(self._directory.parent / "trash")
                with files.open_directory(path.parent) as parent:
                    os.rename(path.name, self._directory.parent / "trash", src_dir_fd=parent)


def _diff_values(old: ConfigValues, new: ConfigValues) -> ConfigValues:
    return {key: new.get(key, []) for key in (*new, *old) if old.get(key) != new.get(key)}


def _update_file(
    path: Path, content: FileContent, changes: ConfigValues, *, in_place: bool
) -> FileContent:
    """Apply `changes` under git's lock. Raise `FileExistsError` if another writer intervenes."""
    if not changes:
        return content
    updated = FileContent(content.mode, git_config.update_config(content.data, changes))
    with files.lock_config(path):
        if files.read_file(path) != content:
            raise FileExistsError
        if in_place:
            files.overwrite_file(path, updated.data)
        else:
            files.replace_file(path, updated)
    return updated
