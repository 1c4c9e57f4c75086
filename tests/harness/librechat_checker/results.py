"""Checks the result of each tool, and the status of a durable request."""

import hashlib
import re

from tests.harness.librechat_checker.rules import (
    DIGEST,
    ERROR_CODE,
    MIB,
    TOLERANT_STRATEGIES,
    count_utf16_units,
    parse_body,
    require,
    require_equal,
    require_integer,
    require_keys,
    require_length,
    require_match,
    require_type,
)


def _check_path(path, request):
    require_length(path, 4096)
    require(not re.search(r"[\0\\\r\n]|\A[A-Za-z]:", path), "a portable path", path)
    require(not {"", ".", ".."} & set(path.split("/")), "a normal relative path", path)
    if scope := request.get("path"):
        require(path == scope or path.startswith(scope + "/"), f"a path in {scope}", path)


def check_result(request, body):
    _check_result(request, parse_body(body, 4 * MIB))


def check_durable(request_id, request, body):
    """Validate a durable request's status. Without `request`, `result` need only be an object."""
    status = parse_body(body, 4 * MIB + 4096)
    require_equal(status, "requestId", request_id)
    state = require_match("queued|admitted|completed|failed|cancelled", status.get("state"))[0]
    if state == "failed" or "error" in status:
        require_match(ERROR_CODE, require_type(status, "error", dict).get("code"))
        require_type(status["error"], "message", str)
    if state == "completed":
        result = require_type(status, "result", dict)
        if request is not None:
            _check_result(request, result)


def _check_result(request, result):
    require_equal(result, "protocolVersion", 1)
    require_equal(result, "operation", request["operation"])
    require_equal(result, "workspaceId", request["workspaceId"])
    if "path" in result:
        require_equal(result, "path", request.get("path"))
    echoed_keys = ("protocolVersion", "operation", "workspaceId")
    tool_fields = {key: value for key, value in result.items() if key not in echoed_keys}
    RESULT_CHECKS[request["operation"]](request, tool_fields)


def _check_read_result(request, result):
    require_keys(result, "path content startLine endLine truncated", "nextStartLine")
    content, truncated = (
        require_type(result, "content", str),
        require_type(result, "truncated", bool),
    )
    start = request.get("startLine", 1)
    require_equal(result, "startLine", start)
    if "instructionSha256" in request:
        digest = hashlib.sha256(content.encode()).hexdigest()
        require(digest == request["instructionSha256"], "the advertised snapshot", digest)
        require_equal(result, "endLine", content.count("\n") + 1)
        require("nextStartLine" not in result, "instructions have no next page", result)
        return
    end = require_integer(result, "endLine", start - 1, start - 1 + request.get("maxLines", 200))
    counts = {content.count("\n") + 1} if content else {0, 1}
    require(end - start + 1 in counts, "content has a part for each line", result)
    require(len(content.encode()) <= MIB, "content has at most 1 MiB", len(content.encode()))
    if truncated:
        require(end >= start, "a truncated window is not empty", result)
        require_equal(result, "nextStartLine", end + 1)
    else:
        require("nextStartLine" not in result, "the last page has no next", result)


def _check_search_result(request, result):
    require_keys(result, "matches truncated")
    require_type(result, "truncated", bool)
    matches = require_type(result, "matches", list)
    require(len(matches) <= request.get("maxResults", 50), "at most maxResults", len(matches))
    for match in matches:
        require_keys(match, "path line column text")
        _check_path(match["path"], request)
        require_integer(match, "line", 1)
        require_integer(match, "column", 1)
        require(
            count_utf16_units(require_type(match, "text", str)) <= 2000, "at most 2000 units", match
        )


def _check_list_result(request, result):
    require_keys(result, "paths truncated", "nextAfterPath")
    paths = require_type(result, "paths", list)
    require(len(paths) <= request.get("maxResults", 100), "at most maxResults", len(paths))
    previous = request.get("afterPath", "")
    for path in paths:
        _check_path(path, request)
        require(path.encode() > previous.encode(), f"paths ascend from {previous!r}", path)
        previous = path
    if require_type(result, "truncated", bool):
        require(paths, "a truncated page is not empty", result)
        require_equal(result, "nextAfterPath", paths[-1])
    else:
        require("nextAfterPath" not in result, "the last page has no next", result)


def _check_write_result(request, result):
    require_keys(result, "path created bytesWritten")
    require_equal(result, "bytesWritten", len(request["content"].encode()))
    created = require_type(result, "created", bool)
    require(created or request.get("overwrite", True), "create-only creates", result)


def _check_edit_result(request, result, extra_keys=""):
    edits = request.get("edits", [{}])
    has_match_details = "matching" in request or any("replaceAll" in edit for edit in edits)
    require_keys(
        result, f"path replacements bytesWritten {extra_keys} {'matches' * has_match_details}"
    )
    require_equal(result, "replacements", len(edits))
    require_integer(result, "bytesWritten", 0, MIB)
    if not has_match_details:
        return
    matches = require_type(result, "matches", list)
    require(len(matches) == len(edits), "one match for each edit", matches)
    strategies = (
        f"exact|{TOLERANT_STRATEGIES}" if request.get("matching") == "tolerant" else "exact"
    )
    for edit, match in zip(edits, matches, strict=True):
        require_keys(match, "strategy occurrences")
        require_match(strategies, match["strategy"])
        require_integer(match, "occurrences", 1, MIB if edit.get("replaceAll") else 1)


def _check_preview_result(request, result):
    _check_edit_result(request, result, "content hasUtf8Bom baseSha256")
    require_match(DIGEST, result["baseSha256"])
    size = len(require_type(result, "content", str).encode())
    require_equal(result, "bytesWritten", size + 3 * require_type(result, "hasUtf8Bom", bool))


def _check_import_result(request, result):
    require_keys(result, "path created bytesWritten sha256", "unchanged")
    require_equal(result, "sha256", request["sha256"])
    unchanged = "unchanged" in result and require_type(result, "unchanged", bool)
    created = require_type(result, "created", bool)
    require(not (created and unchanged), "not both created and unchanged", result)
    require_equal(result, "bytesWritten", 0 if unchanged else request["bytes"])


def _check_command_result(request, result):
    require_keys(result, "exitCode stdout stderr truncated timedOut", "signal laneGit")
    require_type(result, "truncated", bool)
    size = len((require_type(result, "stdout", str) + require_type(result, "stderr", str)).encode())
    require(size <= request.get("maxOutputBytes", 262_144), "output fits maxOutputBytes", size)
    interrupted = require_type(result, "timedOut", bool) or "signal" in result
    require(interrupted == (result["exitCode"] is None), "an exit code or a cause", result)
    if not interrupted:
        require_integer(result, "exitCode", 0, 255)
    if "signal" in result:
        require_match("SIG[A-Z0-9]{1,29}", result["signal"])
    if "laneGit" in result:
        require_keys(lane := result["laneGit"], "branch head")
        if lane["branch"] is not None:
            require_length(require_match(r"[^\0-\x1f\x7f]+", lane["branch"])[0], 256)
        if lane["head"] is not None:
            require_match(f"[0-9a-f]{{40}}|{DIGEST}", lane["head"])


RESULT_CHECKS = {
    "read_file": _check_read_result,
    "search_text": _check_search_result,
    "list_files": _check_list_result,
    "write_file": _check_write_result,
    "edit_file": _check_edit_result,
    "preview_edit": _check_preview_result,
    "import_file": _check_import_result,
    "execute_command": _check_command_result,
}
