"""The results of the tools. LibreChat discards a result that has any other key."""

from datetime import datetime
from typing import Annotated, Literal

from msgspec import Meta, field

from workbridge.protocol.fields import RequestId
from workbridge.protocol.record import Record

# LibreChat's limit on a result as JSON, where a control character takes six bytes.
MAX_RESULT_BYTES = 4 * 1024 * 1024

Strategy = Literal["exact", "line-trimmed", "indentation-flexible", "whitespace-normalized"]


class Result(Record, tag_field="operation", rename="camel", kw_only=True, omit_defaults=True):
    # A factory, because `omit_defaults` would leave a plain default out.
    protocol_version: Literal[1] = field(default_factory=lambda: 1)
    workspace_id: str

    @property
    def operation(self) -> str:
        return str(self.__struct_config__.tag)


class ReadResult(Result, tag="read_file", kw_only=True):
    path: str
    content: str
    start_line: int
    end_line: int
    truncated: bool
    next_start_line: int | None = None


class SearchMatch(Record, omit_defaults=True):
    path: str
    line: int
    column: int
    text: str
    before: list[str] | None = None
    """With `contextLines`, the lines before this one; `after` has those after it."""
    after: list[str] | None = None


class SearchResult(Result, tag="search_text", kw_only=True):
    matches: list[SearchMatch]
    truncated: bool


class ListResult(Result, tag="list_files", kw_only=True):
    paths: list[str]
    truncated: bool
    next_after_path: str | None = None
    directories: list[str] | None = None
    """With `depth`, the directories at that depth that contain files. Each ends with a slash."""


class WriteResult(Result, tag="write_file", kw_only=True):
    path: str
    created: bool
    bytes_written: int


class EditMatch(Record):
    strategy: Strategy
    occurrences: int


class EditResult(Result, tag="edit_file", kw_only=True):
    path: str
    replacements: int
    bytes_written: int
    matches: list[EditMatch] | None = None


class PreviewResult(EditResult, tag="preview_edit", kw_only=True):
    content: str
    has_utf8_bom: bool
    base_sha256: str


class ImportResult(Result, tag="import_file", kw_only=True):
    path: str
    created: bool
    bytes_written: int
    sha256: str
    unchanged: bool = False


class ReadBytesResult(Result, tag="read_bytes", kw_only=True):
    path: str
    transfer_id: RequestId
    archive: bool
    """Whether `path` is a directory, whose content is a tar archive."""
    bytes: int | None = None
    """The size of a file."""
    mode: int


class WriteBytesResult(Result, tag="write_bytes", kw_only=True):
    path: str
    files: int
    bytes_written: int
    skipped: list[str]
    """The first 100 paths of an archive that are protected, and were not written."""


class LaneGit(Record):
    branch: str | None
    head: str | None


class CommandResult(Result, tag="execute_command", kw_only=True):
    exit_code: Annotated[int, Meta(ge=0, le=255)] | None
    signal: str | None = None
    stdout: str
    stderr: str
    truncated: bool
    timed_out: bool
    lane_git: LaneGit | None = None


Count = Annotated[int, Meta(ge=0, le=2**53 - 1)]

SkipReason = Literal[
    "ignored_directory",
    "too_large",
    "unreadable",
    "disk_full",
    "special_file",
    "protected",
    "other_worktree",
    "parent_not_restored",
    "directory_not_empty",
]


class ChangeCounts(Record):
    """The files that an operation changed, except git's own, and their added and removed lines."""

    files: Count
    added: Count
    removed: Count


class ChangeEntry(Record, rename="camel", kw_only=True):
    """An operation that changed something."""

    operation_id: str
    operation: str
    summary: str
    principal: str
    started_at: datetime
    status: Literal["running", "finished", "interrupted"]
    undone: bool
    overlapped: bool
    git_changed: bool
    files: int
    added: int
    removed: int
    paths: list[str]
    """The first 20 of the changed files."""
    warnings: list[str]


class ChangeListResult(Result, tag="list_changes", kw_only=True):
    entries: list[ChangeEntry]
    truncated: bool


class FileDiff(Record, kw_only=True):
    path: str
    status: Literal["added", "deleted", "modified"]
    added: int = 0
    removed: int = 0
    binary: bool = False
    omitted: SkipReason | Literal["withheld", "size_limit"] | None = None
    """Why the patch lacks this file. A withheld file has no line counts either."""


class DiffResult(Result, tag="diff", kw_only=True):
    operation_id: str
    patch: str
    files: list[FileDiff]
    git_paths: list[str]
    """The changed files of git's own state, except objects. They are never in `patch`."""
    overlapped: bool
    next_cursor: int | None = None
    """Pass it as `cursor`, with this `operationId`, to get the next files."""


class NotRestored(Record):
    path: str
    reason: SkipReason


class UndoResult(Result, tag="undo", kw_only=True):
    """A long list is truncated; its count is not."""

    operation_id: str
    """The operation that was reverted."""
    dry_run: bool
    restored: list[str]
    restored_count: int
    merged: list[str]
    merged_count: int
    not_restored: list[NotRestored]
    not_restored_count: int
    git_paths: list[str]
    overlapped: bool
    warnings: list[str]


ToolResult = (
    ReadResult
    | SearchResult
    | ListResult
    | WriteResult
    | EditResult
    | PreviewResult
    | ImportResult
    | ReadBytesResult
    | WriteBytesResult
    | CommandResult
    | ChangeListResult
    | DiffResult
    | UndoResult
)
