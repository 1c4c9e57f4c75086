"""The bodies of `POST /exec/programmatic` and of the file routes, as LibreChat knows them.

Tool arguments and results are `Raw`: they pass through without being parsed into values, so no
number is rounded and no key is reordered.
"""

import re
from collections.abc import Iterable
from datetime import datetime
from typing import Annotated, Literal

from msgspec import UNSET, Meta, Raw, Struct, UnsetType, field

from workbridge.protocol.errors import Failure
from workbridge.protocol.fields import (
    Digest,
    RelativePath,
    RequestId,
    UploadId,
    WorktreeName,
    check_path,
    check_size,
)

WORKSPACE_HEADER = "X-LibreChat-Code-Workspace-ID"
REQUEST_ID_HEADER = "X-LibreChat-Code-Request-ID"
MAX_CODE_BYTES = 10_000_000
MAX_TOOLS = 1000
MAX_FILES = 1000

_RESERVED = re.compile(
    "if|then|else|elif|fi|case|esac|for|while|until|do|done|in|function|select|time|coproc"
    "|declare|typeset|local|readonly|export|unset|return|exit|break|continue|shift|alias|unalias"
    "|source|echo|printf|read|cd|pwd|kill|trap|wait|eval|exec|jobs|bg|fg|set|let|test|true|false"
    "|(?i:_ptc_.*)"
)


class Tool(Struct):
    name: Annotated[str, Meta(max_length=1000)]


class FileReference(Struct):
    id: UploadId
    storage_session_id: UploadId
    name: RelativePath

    def __post_init__(self) -> None:
        check_path("name", self.name)


class ProgramRequest(Struct):
    code: Annotated[str, Meta(min_length=1)]
    lang: str | None = None
    language: str | None = None
    """Takes precedence over `lang`."""
    tools: Annotated[list[Tool], Meta(max_length=MAX_TOOLS)] = []
    timeout: Annotated[int, Meta(ge=1, le=2**53 - 1)] | UnsetType = UNSET
    """The limit on run time in each round, in milliseconds."""
    workspace_instance_id: Digest | UnsetType = UNSET
    workspace_worktree: WorktreeName | UnsetType = UNSET
    files: Annotated[list[FileReference], Meta(max_length=MAX_FILES)] = []

    def __post_init__(self) -> None:
        if (self.language or self.lang) != "bash":
            raise ValueError('`lang` must be "bash"')
        check_size("code", self.code, MAX_CODE_BYTES)
        if "\0" in self.code:
            raise ValueError("`code` must not hold a NUL")


class CallResult(Struct):
    call_id: str
    result: Raw = field(default_factory=lambda: Raw(b"null"))
    is_error: bool = False
    error_message: str | None = None


class Continuation(Struct):
    continuation_token: str
    tool_results: list[CallResult]


class PendingCall(Struct):
    id: str
    name: str
    input: Raw


class ToolCallRequired(Struct, tag_field="status", tag="tool_call_required"):
    session_id: str
    continuation_token: str
    tool_calls: list[PendingCall]


class DeliveryFailure(Struct):
    code: Literal["artifact_delivery_failed"]
    status: Literal["partial", "failed"]
    attempted: int
    delivered: int
    failed: int


class ProgramCompleted(Struct, tag_field="status", tag="completed", omit_defaults=True):
    session_id: str
    stdout: str
    stderr: str
    files: list[FileReference]
    deleted_files: list[str] = []
    artifact_delivery: DeliveryFailure | None = None


class ProgramFailed(Struct, tag_field="status", tag="error"):
    """LibreChat shows the model `stderr`, and `error` only if it is a text that it knows."""

    session_id: str
    error: str
    stdout: str
    stderr: str


ProgramResponse = ToolCallRequired | ProgramCompleted | ProgramFailed


class CancelRequest(Struct):
    request_id: RequestId


class CancelAnswer(Struct):
    status: Literal["cancellation_requested", "already_completed"]


class UploadedFile(Struct, rename="camel"):
    file_id: str
    filename: str
    status: Literal["success"] = "success"


class UploadAnswer(Struct):
    storage_session_id: str
    files: list[UploadedFile]
    succeeded: int
    failed: int = 0
    message: Literal["success"] = "success"


class StoredFile(Struct, rename="camel"):
    file_id: str
    original_filename: str
    size: int
    last_modified: datetime


def _build_function_name(tool: str) -> str:
    name = re.sub(r"[^A-Za-z0-9_]", "", re.sub(r"[-.\s\ufeff]", "_", tool)) or "tool"
    if name[0].isdigit():
        name = f"_{name}"
    return f"{name}_tool" if _RESERVED.fullmatch(name) else name


def build_shell_functions(tools: Iterable[Tool]) -> dict[str, str]:
    """Return a map from shell function name to tool name. Refuse two tools with one function."""
    functions: dict[str, str] = {}
    for tool in tools:
        function = _build_function_name(tool.name)
        if (other_tool := functions.setdefault(function, tool.name)) != tool.name:
            raise Failure(
                "BAD_REQUEST",
                f"Tools {other_tool!r} and {tool.name!r} would both be the function {function}.",
            )
    return functions
