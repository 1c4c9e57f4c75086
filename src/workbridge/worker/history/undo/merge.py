"""Three-way merges that take one operation's change out of a file that has changed since."""

import os
import subprocess
import tempfile
from pathlib import Path

from workbridge.worker.history.checkout.git_files import (
    format_index,
    format_packed_refs,
    parse_git_path,
    parse_index,
    parse_packed_refs,
)
from workbridge.worker.history.patch import is_binary

_MERGE_TIMEOUT_SECONDS = 60
_MERGEABLE_GIT_FILES = (b"config", b"config.worktree", b"info/exclude")


class MergeConflictError(Exception):
    pass


def merge_values[T](before: T, after: T, current: T) -> T:
    """Return `current` without the change from `before` to `after`."""
    if current == after:
        return before
    if before in (after, current):
        return current
    raise MergeConflictError


def merge_contents(
    path: bytes, before: bytes, after: bytes, current: bytes, temporary_directory: Path
) -> bytes:
    """Like `merge_values`, by line, index entry or ref, depending on `path`."""
    git_path = parse_git_path(path)
    if git_path is None or git_path.name in _MERGEABLE_GIT_FILES:
        return _merge_text(before, after, current, temporary_directory)
    if git_path.is_index:
        return _merge_index(before, after, current)
    if git_path.name == b"packed-refs":
        return format_packed_refs(_merge_maps(*map(parse_packed_refs, (before, after, current))))
    raise MergeConflictError


def _merge_maps[T](
    before: dict[bytes, T], after: dict[bytes, T], current: dict[bytes, T]
) -> dict[bytes, T]:
    return {
        key: value
        for key in before.keys() | current.keys()
        if (value := merge_values(before.get(key), after.get(key), current.get(key))) is not None
    }


def _merge_index(*versions: bytes) -> bytes:
    maps = []
    for data in versions:
        index = parse_index(data)
        # A split or sparse index does not list every path.
        if index is None or index.extensions.keys() - {b"REUC"}:
            raise MergeConflictError
        stages: dict[bytes, list[bytes]] = {}
        for path, value in index.iterate_entries():
            stages.setdefault(path, []).append(value)
        maps.append(stages)
        hash_bytes = index.hash_bytes
    merged = _merge_maps(*maps)
    for path in merged:
        while path := path.rpartition(b"/")[0]:
            if path in merged:  # Both a file and a directory.
                raise MergeConflictError
    entries = [(path, value) for path in sorted(merged) for value in merged[path]]
    return format_index(entries, hash_bytes)


def _merge_text(before: bytes, after: bytes, current: bytes, temporary_directory: Path) -> bytes:
    versions = {"current": current, "after": after, "before": before}
    if any(map(is_binary, versions.values())):
        raise MergeConflictError
    with tempfile.TemporaryDirectory(dir=temporary_directory) as directory:
        for name, data in versions.items():
            Path(directory, name).touch(0o600)
            Path(directory, name).write_bytes(data)
        # GIT_DIR prevents the discovery of a repository, so git reads no configuration at all.
        environment = {
            "PATH": os.environ.get("PATH", os.defpath),
            "GIT_DIR": os.devnull,
            "GIT_CONFIG_GLOBAL": os.devnull,
            "GIT_CONFIG_NOSYSTEM": "1",
        }
        try:
            result = subprocess.run(
                ["git", "merge-file", "--stdout", "--quiet", *versions],
                cwd=directory,
                env=environment,
                stdin=subprocess.DEVNULL,
                capture_output=True,
                timeout=_MERGE_TIMEOUT_SECONDS,
            )
        except subprocess.TimeoutExpired:
            raise MergeConflictError from None
    if result.returncode:
        raise MergeConflictError
    return result.stdout
