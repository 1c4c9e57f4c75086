"""The recorded state of one path, and operations on internal paths.

An internal path is bytes relative to the checkout's root, which is b"". A git directory outside
the root appears as `EXTERNAL_GIT`, a name that no real file can have.
"""

import enum
from collections.abc import Iterable, Iterator
from typing import NamedTuple

from workbridge.protocol.results import SkipReason

EXTERNAL_GIT = b"\0"
ROOT_PARENT = b"/"
LANES_DIRECTORY = b".worktrees"


class Kind(enum.IntEnum):
    """These numbers are stored in the database."""

    ABSENT = 0
    FILE = 1
    SYMLINK = 2
    DIRECTORY = 3
    FIFO = 4
    IGNORED_DIRECTORY = 5
    UNREADABLE_DIRECTORY = 6
    TOO_LARGE_FILE = 7
    UNREADABLE_FILE = 8
    UNSTORED_FILE = 9
    SPECIAL_FILE = 10


NO_COPY_REASONS: dict[int, SkipReason] = {
    Kind.IGNORED_DIRECTORY: "ignored_directory",
    Kind.UNREADABLE_DIRECTORY: "unreadable",
    Kind.TOO_LARGE_FILE: "too_large",
    Kind.UNREADABLE_FILE: "unreadable",
    Kind.UNSTORED_FILE: "disk_full",
    Kind.SPECIAL_FILE: "special_file",
}
DIRECTORY_KINDS = frozenset({Kind.DIRECTORY, Kind.IGNORED_DIRECTORY, Kind.UNREADABLE_DIRECTORY})
CONTENT_KINDS = frozenset({Kind.FILE, Kind.SYMLINK})


class State(NamedTuple):
    kind: int
    mode: int = 0
    size: int = 0
    digest: bytes = b""
    """The key in the content store. Without a copy, a value derived from `stat` instead."""

    @property
    def is_directory(self) -> bool:
        return self.kind in DIRECTORY_KINDS

    @property
    def is_file(self) -> bool:
        """Whether something other than a directory exists."""
        return self.kind != Kind.ABSENT and self.kind not in DIRECTORY_KINDS


ABSENT = State(Kind.ABSENT)


class Change(NamedTuple):
    path: bytes
    before: State
    after: State


def combine_changes(changes: Iterable[Change]) -> list[Change]:
    """Return the net effect of `changes`, which are in chronological order, sorted by path."""
    combined: dict[bytes, Change] = {}
    for change in changes:
        first = combined.get(change.path)
        combined[change.path] = change._replace(before=first.before) if first else change
    return sorted(change for change in combined.values() if change.before != change.after)


def join_path(directory: bytes, name: bytes) -> bytes:
    return directory + b"/" + name if directory else name


def split_path(path: bytes) -> tuple[bytes, bytes]:
    if path in (b"", EXTERNAL_GIT):
        return ROOT_PARENT, path
    directory, _, name = path.rpartition(b"/")
    return directory, name


def iterate_ancestors(path: bytes) -> Iterator[bytes]:
    """Yield the directories that contain `path`, innermost first, including its root."""
    while (path := split_path(path)[0]) != ROOT_PARENT:
        yield path


def is_within(path: bytes, directory: bytes) -> bool:
    return not directory or path == directory or path.startswith(directory + b"/")


def get_lane(path: bytes) -> bytes | None:
    """Return the `.worktrees/NAME` that is or contains `path`, if any."""
    return b"/".join(path.split(b"/", 2)[:2]) if path.startswith(LANES_DIRECTORY + b"/") else None


def to_public_path(path: bytes) -> bytes:
    return path.replace(EXTERNAL_GIT, b".git") or b"."


def format_path(path: bytes) -> str:
    return to_public_path(path).decode(errors="backslashreplace")
