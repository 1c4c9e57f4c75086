"""Decides whether a file's content is on one of the owner's branches.

Commands write the object store, so each object is verified against its id.
"""

import hashlib
import os
import subprocess
import threading
from collections import deque
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from workbridge.worker.sandbox.git import layout, scratch
from workbridge.worker.sandbox.guard.files import MAX_FILE_BYTES, FileContent
from workbridge.worker.sandbox.guard.store import GuardState

MAX_SEARCHED_COMMITS = 3000
_TIMEOUT_SECONDS = 5
_GITLINK = 0o160000
_LIST_REFS_ARGUMENTS = (
    "for-each-ref",
    "--format=%(refname) %(objectname)",
    "refs/heads",
    "refs/remotes",
    "refs/tags",
)


class OwnerBranches:
    """Tracks which commits the owner gave the refs of each repository in a checkout."""

    def __init__(self, state: GuardState) -> None:
        self._state = state
        self.enclosing_directory: Path | None = None
        """The common directory of the checkout's repository, or of the monorepo that holds it."""

    def update_refs(self, common_directory: Path, *, is_suspect: bool) -> None:
        """Read the refs. Unless `is_suspect`, the owner has moved those that differ."""
        with scratch.open_scratch_repository(common_directory) as environment:
            output = scratch.run_git(environment, *_LIST_REFS_ARGUMENTS)
        if output is None:
            return
        refs = dict(line.split(" ") for line in output.decode(errors="replace").split("\n")[:-1])
        key = str(common_directory)
        if not is_suspect:
            known_commits = set(self._state.refs.get(key, {}).values())
            self._state.owner_refs.setdefault(key, {}).update(
                (name, commit) for name, commit in refs.items() if commit not in known_commits
            )
        self._state.refs[key] = refs

    def has_content(self, path: Path, content: FileContent) -> bool:
        """Whether a recent commit of the owner's has `content` at `path` in its working tree."""
        if not (worktree := _find_worktree(path)):
            return False
        for directory, tips in self._list_sources(worktree):
            with suppress(OSError), _open_objects(directory, tips) as objects:
                blob_id = _hash_object(objects.algorithm, b"blob", content.data)
                entries = objects.iterate_entries(tips, path.relative_to(worktree), content.mode)
                if objects.read(blob_id) == content.data and blob_id in entries:
                    return True
        return False

    def _list_sources(self, worktree: Path) -> list[tuple[Path, list[str]]]:
        """Return the repositories from which `worktree` may be checked out, with their tips."""
        own_directory = _find_common_directory(worktree)
        tips = {
            directory: list(self._state.owner_refs.get(str(directory), {}).values())
            for directory in (own_directory, self.enclosing_directory or own_directory)
        }
        is_submodule = (
            "modules" in own_directory.parts and own_directory != self.enclosing_directory
        )
        if is_submodule and (superproject := _find_worktree(worktree)):
            for directory, parent_tips in self._list_sources(superproject)[:1]:
                with suppress(OSError), _open_objects(directory, parent_tips) as objects:
                    path = worktree.relative_to(superproject)
                    tips[own_directory] += objects.iterate_entries(parent_tips, path, _GITLINK)
        return [source for source in tips.items() if source[1]]


def _find_worktree(path: Path) -> Path | None:
    return next((parent for parent in path.parents if os.path.lexists(parent / ".git")), None)


def _find_common_directory(worktree: Path) -> Path:
    directory = layout.find_git_directory(worktree)
    return directory.parent.parent if layout.is_linked_git_directory(directory) else directory


class _ObjectReader:
    def __init__(self, process: subprocess.Popen[bytes], algorithm: str) -> None:
        assert process.stdin and process.stdout
        self._requests, self._responses = process.stdin, process.stdout
        self.algorithm = algorithm

    def read(self, object_id: str) -> bytes:
        """Return the object, or nothing if it is missing or forged. Raises `OSError`."""
        self._requests.write(object_id.encode() + b"\n")
        self._requests.flush()
        header = self._responses.readline().split()
        if len(header) != 3:
            return b""
        if (size := int(header[2])) > MAX_FILE_BYTES:
            raise OSError(f"object {object_id} exceeds {MAX_FILE_BYTES} bytes")
        data = self._responses.read(size + 1)[:-1]
        return data if _hash_object(self.algorithm, header[1], data) == object_id else b""

    def iterate_entries(self, tips: list[str], path: Path, mode: int) -> Iterator[str]:
        """Yield the object id at `path`, if it has `mode`, in `tips` and their recent ancestors."""
        *directory_names, name = map(os.fsencode, path.parts)
        entry_prefixes = [*(b"40000 " + part for part in directory_names), b"%o %b" % (mode, name)]
        pending = deque(dict.fromkeys(tips))
        seen_commits, seen_trees = set(pending), set[tuple[int, str]]()
        for _index in range(len(pending) + MAX_SEARCHED_COMMITS):
            if not pending:
                return
            object_id = None
            for line in self.read(pending.popleft()).partition(b"\n\n")[0].split(b"\n"):
                field, _, value = line.decode(errors="replace").partition(" ")
                if field == "tree":
                    object_id = value
                elif field in ("parent", "object") and value not in seen_commits:
                    seen_commits.add(value)
                    pending.append(value)
            for depth, prefix in enumerate(entry_prefixes):
                if not object_id or (depth, object_id) in seen_trees:
                    break
                seen_trees.add((depth, object_id))
                object_id = self._find_entry(object_id, prefix)
            else:
                if object_id:
                    yield object_id

    def _find_entry(self, tree_id: str, mode_and_name: bytes) -> str | None:
        tree, offset = self.read(tree_id), 0
        while (name_end := tree.find(b"\0", offset)) >= 0:
            entry_end = name_end + 1 + len(tree_id) // 2
            if tree[offset:name_end] == mode_and_name:
                return tree[name_end + 1 : entry_end].hex()
            offset = entry_end
        return None


@contextmanager
def _open_objects(common_directory: Path, tips: list[str]) -> Iterator[_ObjectReader]:
    algorithm = "sha1" if len(tips[0]) == 40 else "sha256"
    with (
        scratch.open_scratch_repository(common_directory) as environment,
        subprocess.Popen(
            ["git", "cat-file", "--batch"],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=subprocess.DEVNULL,
            env=environment,
            cwd="/",
        ) as process,
    ):
        timer = threading.Timer(_TIMEOUT_SECONDS, process.kill)  # an object may be a FIFO
        try:
            timer.start()
            yield _ObjectReader(process, algorithm)
        finally:
            timer.cancel()
            process.kill()


def _hash_object(algorithm: str, object_type: bytes, data: bytes) -> str:
    return hashlib.new(algorithm, b"%b %d\0%b" % (object_type, len(data), data)).hexdigest()
