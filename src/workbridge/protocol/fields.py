"""Constrained field types and validators that several request bodies share."""

import re
from typing import Annotated

from msgspec import Meta

KIB = 1024
MIB = 1024 * KIB

OPERATION_ID = "op_[0-9a-f]{29}"


def _require_pattern(pattern: str) -> Meta:
    # Python's `$` also matches before a final newline; `\Z` is not JSON Schema.
    return Meta(pattern=rf"^{pattern}$(?!\n)")


WorkspaceId = Annotated[str, _require_pattern("[A-Za-z0-9][A-Za-z0-9._:-]{0,127}")]
WorkerId = Annotated[str, _require_pattern("[A-Za-z0-9][A-Za-z0-9._-]{0,127}")]
WorktreeName = Annotated[str, _require_pattern(r"[A-Za-z0-9][A-Za-z0-9._-]{0,127}(?<!\.lock)")]
ActionName = Annotated[str, _require_pattern("[A-Za-z0-9][A-Za-z0-9_-]{0,63}")]
RepositoryLabel = Annotated[str, _require_pattern("(?=.{1,256}$)[A-Za-z0-9_.-]+/[A-Za-z0-9_.-]+")]
RefLabel = Annotated[str, _require_pattern(r"(?=.*\S)[^\x00\r\n]{1,256}")]
Digest = Annotated[str, _require_pattern("[0-9a-f]{64}")]
UploadId = Annotated[str, _require_pattern("[A-Za-z0-9_-]{1,128}")]
OperationId = Annotated[str, _require_pattern(OPERATION_ID)]
AsciiToken = Annotated[str, _require_pattern("[!-~]{1,256}")]
RequestId = Annotated[str, _require_pattern("[A-Za-z0-9_-]{16,128}")]

MAX_PATH_UNITS = 4096
RelativePath = Annotated[str, Meta(min_length=1, max_length=MAX_PATH_UNITS)]

_UNREPRESENTABLE = re.compile(r"[\0\\\r\n]|^[A-Za-z]:|(?:^|/)\.{0,2}(?:/|\Z)")


def count_utf16_units(text: str) -> int:
    """Return the length of `text` as JavaScript, and therefore LibreChat, counts it."""
    return len(text.encode("utf-16-le")) // 2


def is_workspace_path(path: str) -> bool:
    """Whether requests and results may carry this path."""
    return not _UNREPRESENTABLE.search(path) and count_utf16_units(path) <= MAX_PATH_UNITS


def check_path(name: str, path: object) -> None:
    """Raise a `ValueError` that names the field `name` if `path` is an invalid string."""
    if isinstance(path, str) and not is_workspace_path(path):
        raise ValueError(
            f"`{name}` must be relative to the workspace and separated by `/`, with no empty, `.` "
            "or `..` segment, drive prefix, backslash, NUL or line break; omit it to mean the root"
        )


def check_size(name: str, text: str, limit: int) -> None:
    """Raise a `ValueError` that names the field `name` if `text` exceeds `limit` UTF-8 bytes."""
    if (size := len(text.encode())) > limit:
        raise ValueError(f"`{name}` is {size} bytes; the limit is {limit}")
