"""The settings, results and errors of the public API.

Paths in results are relative to the checkout's root and safe to encode as JSON: a byte that is
not UTF-8 appears as `\\xNN`. Git's own state appears under `.git/`, also in a linked worktree.
"""

from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Literal, Protocol

from workbridge.protocol.results import FileDiff, NotRestored

type ReadPredicate = Callable[[str], bool]
"""Takes a path relative to the root. Returns whether the caller may read it."""


class UndoPolicy(Protocol):
    """Limits what an undo writes. Each `path` is relative to the root."""

    def can_write(self, path: str) -> bool: ...

    def is_control(self, path: str) -> bool:
        """Whether the owner's programs run what `path` holds or names."""

    def is_harmless(self, path: str, read_content: Callable[[], bytes]) -> bool:
        """Whether the control file `path` may have this content, whoever wrote it."""


@dataclass(frozen=True, slots=True, kw_only=True)
class EngineSettings:
    max_age_seconds: float = 7 * 86400
    max_total_bytes: int = 2048 * 2**20
    """The limit on stored bytes beyond the present state of all checkouts."""
    max_file_bytes: int = 100 * 2**20
    max_git_object_bytes: int = 16 * 2**30
    """Replaces `max_file_bytes` for git's object and pack files."""
    min_free_bytes: int = 64 * 2**20
    """No content is stored if that would leave less free space in the state directory."""
    max_watches: int | None = None
    """The inotify watches of all checkouts together. None is two thirds of the user's limit."""
    max_unwatched_lane_paths: int = 20_000
    """A checkout that needs full scans leaves out `.worktrees` if that has more paths than this."""
    idle_seconds: float = 3600
    """`run_maintenance` releases the watches of a checkout that was unused for this long."""
    global_ignore_rules: bytes = b""
    """The content of the owner's `core.excludesFile`."""


@dataclass(frozen=True, slots=True)
class Checkout:
    """A directory to record. Its paths must be absolute and contain no symlink.

    For a root whose `.git` is a file, pass the validated `git_directory`, and for a linked
    worktree also `common_directory`. History never follows that file by itself.
    """

    key: str
    root: Path
    git_directory: Path | None = None
    common_directory: Path | None = None
    excluded_directories: tuple[str, ...] = ()
    """Relative paths that are treated as ignored directories."""


@dataclass(frozen=True, slots=True)
class Requester:
    principal: str
    is_owner: bool = False


@dataclass(frozen=True, slots=True, kw_only=True)
class ChangeSummary:
    """What one operation changed. Directories and git's own files are not counted."""

    files: int = 0
    added: int = 0
    removed: int = 0
    paths: tuple[str, ...] = ()
    """The first 200 of the changed files, sorted."""
    has_changes: bool = False
    """Also true if only directories or git's own state changed."""
    git_changed: bool = False
    overlapped: bool = False
    """Some changes may be the work of another operation or of the owner."""
    warnings: tuple[str, ...] = ()
    """Lines for the operation's stderr, without a prefix or a newline."""


@dataclass(frozen=True, slots=True, kw_only=True)
class HistoryEntry:
    operation_id: str
    principal: str
    kind: str
    summary: str
    started_at: float
    finished_at: float | None
    status: Literal["running", "finished", "interrupted"]
    undone: bool
    changes: ChangeSummary


@dataclass(frozen=True, slots=True, kw_only=True)
class Diff:
    operation_id: str
    patch: str
    files: tuple[FileDiff, ...]
    git_paths: tuple[str, ...]
    """The changed files of git's own state, except objects. They are never in `patch`."""
    next_cursor: int | None
    """Where the next page starts, if there is one."""
    overlapped: bool


@dataclass(frozen=True, slots=True, kw_only=True)
class UndoOutcome:
    operation_id: str
    """The operation that was reverted."""
    restored: tuple[str, ...]
    """The files that were rewritten, recreated or deleted, except git's own."""
    merged: tuple[str, ...]
    """The files that were merged with later changes. They are not in `restored`."""
    git_paths: tuple[str, ...]
    """The restored or merged files of git's own state, except objects."""
    not_restored: tuple[NotRestored, ...]
    overlapped: bool
    changes: ChangeSummary
    """What the undo itself changed. Empty for a dry run."""


@dataclass(frozen=True, slots=True)
class CheckoutStatus:
    has_snapshot: bool
    full_scan_reason: str | None
    """Why every operation scans the whole checkout, or None if inotify narrows the scan."""


class HistoryError(Exception):
    """The base class. The checkout is unchanged unless this is an `UndoIncompleteError`."""


class EntryNotFoundError(HistoryError):
    """The operation is unknown, changed nothing, or belongs to another principal."""


class EntryExpiredError(HistoryError):
    """Retention has deleted the operation's changes."""


class ForbiddenError(HistoryError):
    """`since` covers another principal's work, and the caller is not the owner."""


class CheckoutBusyError(HistoryError):
    """The operation to undo is still running, or `since` was used while another one runs."""


class StorageError(HistoryError):
    """The store or the checkout could not be read or written."""


class UndoIncompleteError(StorageError):
    """An undo failed, and so did its rollback. History completes it when it next can."""


class UndoConflictError(HistoryError):
    """Later changes to `paths` cannot be kept."""

    def __init__(self, paths: tuple[str, ...]) -> None:
        self.paths = paths
        remainder = f" and {len(paths) - 20} more" if len(paths) > 20 else ""
        super().__init__(
            f"Undo conflicts with later changes to {', '.join(paths[:20])}{remainder}. "
            "Nothing was changed."
        )
