"""Checks a worker's status and a pairing code."""

from datetime import UTC, datetime

from tests.harness.librechat_checker.rules import (
    DIGEST,
    parse_body,
    require,
    require_equal,
    require_integer,
    require_keys,
    require_length,
    require_match,
    require_type,
    require_unique,
)

OPERATIONS = {
    *("read_file", "search_text", "list_files"),
    *("write_file", "preview_edit", "edit_file", "execute_command"),
}


def check_worker_status(worker_id, body, late):
    """`late` also allows the fields that only LibreChat builds newer than v0.8.8 accept."""
    status = parse_body(body, 256 * 1024)
    require_equal(status, "protocolVersion", 1)
    require_equal(status, "workerId", worker_id)
    if "maxCommandTimeoutMs" in status:
        require_integer(status, "maxCommandTimeoutMs", 1, 300_000)
    require_type(status, "ready", bool)
    if not require_type(status, "online", bool):
        require_equal(status, "ready", False)
        require(not {"leaseExpiresInMs", "capabilities"} & set(status), "bare offline", status)
        return
    require_integer(status, "leaseExpiresInMs", 1, 60_000)
    capabilities = require_type(status, "capabilities", dict)
    require_length(capabilities.get("sandboxProfile"), 128)
    require(len(require_type(capabilities, "runtimes", list)) <= 32, "0..32 runtimes", capabilities)
    for runtime in capabilities["runtimes"]:
        require_length(runtime, 128)
    if "statefulWorkspace" in capabilities:
        require_type(capabilities, "statefulWorkspace", bool)
    if "workspaceTools" not in capabilities:
        return
    tools = require_type(capabilities, "workspaceTools", dict)
    require_equal(tools, "protocolVersion", 1)
    _check_operation_names(tools, OPERATIONS | {"import_file"} if late else OPERATIONS)
    for workspace in require_type(tools, "workspaces", list):
        _check_workspace(workspace, set(tools["operations"]), late)
    require_unique([workspace["id"] for workspace in tools["workspaces"]], 1, 32)


def _check_operation_names(document, allowed):
    require_unique(names := document.get("operations"), 1, len(allowed))
    require(set(names) <= allowed, f"operations are among {sorted(allowed)}", names)


def _check_workspace(workspace, operations, late):
    optional = "name operations workspaceInstances instructions environment"
    require_keys(workspace, "id", optional + " workspaceScopes" * late)
    require_match("[A-Za-z0-9][A-Za-z0-9._:-]{0,127}", workspace["id"])
    if "name" in workspace:
        require_length(require_match(r"\s*\S.*", workspace["name"])[0], 128)
    if "operations" in workspace:
        _check_operation_names(workspace, operations)
    if "workspaceInstances" in workspace:
        require_equal(workspace, "workspaceInstances", ["git_worktree"])
    if "workspaceScopes" in workspace:
        require_equal(workspace, "workspaceScopes", ["git_linked_worktree"])
    if "instructions" in workspace:
        require(len(require_type(workspace, "instructions", list)) <= 1, "one snapshot", workspace)
        for snapshot in workspace["instructions"]:
            require_keys(snapshot, "path bytes sha256 truncated")
            require_match(r"(AGENTS|CLAUDE)\.md", snapshot["path"])
            require_match(DIGEST, snapshot["sha256"])
            require_integer(snapshot, "bytes", 0, 32_768)
            require_type(snapshot, "truncated", bool)
    if "environment" in workspace:
        require_keys(environment := workspace["environment"], "fingerprint actions", "repo ref")
        require_match(DIGEST, environment["fingerprint"])
        require_unique(environment["actions"], 0, 32)
        for action in environment["actions"]:
            require_match("[A-Za-z0-9][A-Za-z0-9_-]{0,63}", action)
        if "repo" in environment:
            require_length(require_match("[^/]+/[^/]+", environment["repo"])[0], 256)
        if "ref" in environment:
            require_length(environment["ref"], 256)


def check_pairing(worker_id, body):
    pairing = parse_body(body, 16 * 1024)
    require_equal(pairing, "protocolVersion", 1)
    require_equal(pairing, "workerId", worker_id)
    require_match("[A-Za-z0-9_-]{32}", pairing.get("code"))
    expires_at = require_match(
        r"\d{4}-\d\d-\d\dT[\d:.]+(Z|[+-]\d\d:\d\d)", pairing.get("expiresAt")
    )[0]
    require(
        datetime.fromisoformat(expires_at) > datetime.now(UTC),
        "the code has not expired",
        expires_at,
    )
