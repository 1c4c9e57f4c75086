"""The bodies of `POST /workspace-tools/execute`.

Optional keys are `UNSET` rather than `None`, because a JSON null is refused like any wrong type.
"""

from typing import Annotated, Literal

from msgspec import UNSET, Meta, Struct, UnsetType

from workbridge.protocol.fields import (
    KIB,
    MIB,
    ActionName,
    Digest,
    OperationId,
    RelativePath,
    RequestId,
    UploadId,
    WorkspaceId,
    WorktreeName,
    check_path,
    check_size,
)
from workbridge.protocol.link.command_io import MAX_INPUT_BYTES, TerminalSize, check_env

MAX_FILE_BYTES = MIB
MAX_COMMAND_BYTES = MIB
MAX_QUERY_BYTES = 2000
MAX_CONTEXT_LINES = 50
MAX_LISTED_PATHS = 5000
# The limit of a gateway or a worker without `SEARCH_OPTIONS_FEATURE`.
BASE_MAX_LISTED_PATHS = 500
MAX_DIFF_FILES = 10_000
DEFAULT_TIMEOUT_MS = 30_000


Glob = Annotated[str, Meta(min_length=1, max_length=1024)]


class Request(
    Struct,
    tag_field="operation",
    rename="camel",
    kw_only=True,
    omit_defaults=True,
    forbid_unknown_fields=True,
):
    protocol_version: Literal[1]
    workspace_id: WorkspaceId
    workspace_instance_id: Digest | UnsetType = UNSET
    worktree: WorktreeName | UnsetType = UNSET

    @property
    def operation(self) -> str:
        return str(self.__struct_config__.tag)


class ReadFile(Request, tag="read_file", kw_only=True):
    path: RelativePath
    start_line: Annotated[int, Meta(ge=1, le=2**53 - 1)] = 1
    max_lines: Annotated[int, Meta(ge=1, le=500)] = 200
    instruction_sha256: Digest | UnsetType = UNSET

    def __post_init__(self) -> None:
        check_path("path", self.path)


class SearchText(Request, tag="search_text", kw_only=True):
    query: Annotated[str, Meta(min_length=1)]
    path: RelativePath | UnsetType = UNSET
    max_results: Annotated[int, Meta(ge=1, le=200)] = 50
    regex: bool = False
    ignore_case: bool = False
    glob: Glob | UnsetType = UNSET
    context_lines: Annotated[int, Meta(ge=0, le=MAX_CONTEXT_LINES)] = 0
    hidden: bool = False
    binary: bool = False

    def __post_init__(self) -> None:
        check_path("path", self.path)
        check_size("query", self.query, MAX_QUERY_BYTES)
        if any(character in self.query for character in "\0\r\n"):
            raise ValueError("`query` must be one line, with no NUL")


class ListFiles(Request, tag="list_files", kw_only=True):
    path: RelativePath | UnsetType = UNSET
    max_results: Annotated[int, Meta(ge=1, le=MAX_LISTED_PATHS)] = 100
    after_path: RelativePath | UnsetType = UNSET
    glob: Glob | UnsetType = UNSET
    depth: Annotated[int, Meta(ge=1, le=4096)] | UnsetType = UNSET
    hidden: bool = False

    def __post_init__(self) -> None:
        check_path("path", self.path)
        if self.after_path:  # with `depth`, a page may end with a directory
            check_path("afterPath", self.after_path.removesuffix("/" if self.depth else ""))
        if self.path and self.after_path and not f"{self.after_path}/".startswith(f"{self.path}/"):
            raise ValueError("`afterPath` must lie inside `path`")

    @property
    def has_large_page(self) -> bool:
        return self.max_results > BASE_MAX_LISTED_PATHS


class WriteFile(Request, tag="write_file", kw_only=True):
    path: RelativePath
    content: str
    overwrite: bool = True

    def __post_init__(self) -> None:
        check_path("path", self.path)
        check_size("content", self.content, MAX_FILE_BYTES)


class Edit(Struct, rename="camel", forbid_unknown_fields=True):
    old_text: Annotated[str, Meta(min_length=1)]
    new_text: str
    replace_all: bool | UnsetType = UNSET


class EditRequest(Request, kw_only=True):
    """What an edit and its preview share."""

    path: RelativePath
    edits: Annotated[list[Edit], Meta(min_length=1, max_length=100)] | UnsetType = UNSET
    old_text: Annotated[str, Meta(min_length=1)] | UnsetType = UNSET
    new_text: str | UnsetType = UNSET
    matching: Literal["exact", "tolerant"] | UnsetType = UNSET

    def __post_init__(self) -> None:
        check_path("path", self.path)
        texts = "".join(edit.old_text + edit.new_text for edit in self.get_edits())
        check_size("edits", texts, MAX_FILE_BYTES)

    def get_edits(self) -> list[Edit]:
        match self.edits, self.old_text, self.new_text:
            case list(edits), UnsetType(), UnsetType():
                return edits
            case UnsetType(), str(old_text), str(new_text):
                return [Edit(old_text, new_text)]
        raise ValueError("give either `edits`, or both `oldText` and `newText`")


class PreviewEdit(EditRequest, tag="preview_edit", kw_only=True):
    pass


class EditFile(EditRequest, tag="edit_file", kw_only=True):
    expected_base_sha256: Digest | UnsetType = UNSET


class ImportSource(Struct, forbid_unknown_fields=True):
    storage_session_id: UploadId
    id: UploadId


class ImportFile(Request, tag="import_file", kw_only=True):
    path: RelativePath
    source: ImportSource
    bytes: Annotated[int, Meta(ge=0, le=2**53 - 1)]
    sha256: Digest
    overwrite: bool = False

    def __post_init__(self) -> None:
        check_path("path", self.path)
        if is_in_git_directory(self.path):
            raise ValueError("`path` must not lead into `.git`")


def is_in_git_directory(path: str) -> bool:
    # Other filesystems know `.git` by these spellings too.
    return any(part.lower().rstrip(". ") in (".git", "git~1") for part in path.split("/"))


class ReadBytes(Request, tag="read_bytes", kw_only=True):
    """Finds a content, which the result's `transferId` then downloads."""

    path: RelativePath | UnsetType = UNSET
    recursive: bool = False
    """Whether `path` may be a directory, whose content is a tar archive."""
    max_bytes: Annotated[int, Meta(ge=1, le=2**53 - 1)] | UnsetType = UNSET

    def __post_init__(self) -> None:
        check_path("path", self.path)


class WriteBytes(Request, tag="write_bytes", kw_only=True):
    """Installs the content that was uploaded as `transferId`."""

    path: RelativePath | UnsetType = UNSET
    transfer_id: RequestId
    name: RelativePath | UnsetType = UNSET
    """If `path` is a directory, the destination is this path inside it."""
    archive: bool = False
    """Whether the content is a tar archive of a directory."""
    mode: Annotated[int, Meta(ge=0, le=0o777)] = 0o666
    """The permissions of a new file, before the umask."""
    overwrite: bool = True

    def __post_init__(self) -> None:
        check_path("path", self.path)
        check_path("name", self.name)


class EnvironmentAction(Struct, forbid_unknown_fields=True):
    """Names a command that the worker's owner has stored in an environment file."""

    name: ActionName
    fingerprint: Digest


class ExecuteCommand(Request, tag="execute_command", kw_only=True):
    command: Annotated[str, Meta(min_length=1)]
    cwd: RelativePath | UnsetType = UNSET
    timeout_ms: Annotated[int, Meta(ge=1, le=2**53 - 1)] | UnsetType = UNSET
    max_output_bytes: Annotated[int, Meta(ge=1, le=MIB)] = 256 * KIB
    detached: bool | UnsetType = UNSET
    environment_action: EnvironmentAction | UnsetType = UNSET
    env: dict[str, str] | UnsetType = UNSET
    stdin: str | UnsetType = UNSET
    stdin_base64: Annotated[bytes, Meta(max_length=MAX_INPUT_BYTES)] | UnsetType = UNSET
    open_stdin: bool = False
    terminal: TerminalSize | UnsetType = UNSET
    await_reader: bool = False

    def __post_init__(self) -> None:
        if not self.terminal:
            self.detached = self.detached or UNSET  # `false` is encoded as the default is
        elif self.detached is UNSET:
            self.detached = True
        check_env(self.env or {})
        check_size("stdin", self.stdin or "", MAX_INPUT_BYTES)
        inputs = self.stdin, self.stdin_base64, self.open_stdin or self.terminal
        if sum(map(bool, inputs)) > 1:
            raise ValueError("`stdin` cannot go with `stdinBase64`, `openStdin` or `terminal`")
        if self.environment_action and (self.env or any(inputs)):
            raise ValueError("`environmentAction` cannot go with `env`, input or `terminal`")
        if self.environment_action:
            if self.detached:
                raise ValueError("`environmentAction` cannot go with `detached`")
            # `command` is never run, so it must not decide the summary or the pool either.
            self.command = self.environment_action.name
            self.cwd = UNSET if self.cwd == "." else self.cwd
        check_path("cwd", self.cwd)
        check_size("command", self.command, MAX_COMMAND_BYTES)
        if not self.command.strip() or "\0" in self.command:
            raise ValueError("`command` must not be blank or hold a NUL")


class ListChanges(Request, tag="list_changes", kw_only=True):
    max_results: Annotated[int, Meta(ge=1, le=500)] = 50


class ChangeSelection(Request, kw_only=True):
    """What `diff` and `undo` share. Without `operationId`, they select the latest operation."""

    operation_id: OperationId | UnsetType = UNSET
    since: bool = False
    paths: Annotated[list[RelativePath], Meta(min_length=1, max_length=1000)] | UnsetType = UNSET

    def __post_init__(self) -> None:
        for path in self.paths or ():
            check_path("paths", path)


class DiffChanges(ChangeSelection, tag="diff", kw_only=True):
    stat: bool = False
    cursor: Annotated[int, Meta(ge=0, le=2**53 - 1)] = 0
    max_files: Annotated[int, Meta(ge=1, le=MAX_DIFF_FILES)] = MAX_DIFF_FILES


class UndoChanges(ChangeSelection, tag="undo", kw_only=True):
    dry_run: bool = False


HistoryRequest = ListChanges | DiffChanges | UndoChanges
ReadRequest = ReadFile | SearchText | ListFiles | PreviewEdit
WriteRequest = WriteFile | EditFile | ImportFile
ToolRequest = ReadRequest | WriteRequest | ExecuteCommand | HistoryRequest | ReadBytes | WriteBytes
