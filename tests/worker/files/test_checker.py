"""The LibreChat checker accepts a valid response, and rejects it after any one corruption."""

import json

import pytest

from tests.harness import librechat_checker as checker

COMMON_FIELDS = {"protocolVersion": 1, "workspaceId": "w"}
MATCH = {"path": "a/b", "line": 1, "column": 1, "text": "q"}
# For each operation: a request, its valid result, and changes that each invalidate that result.
RESULTS = {
    "read_file": (
        {"path": "a", "maxLines": 2},
        {"path": "a", "content": "x\ny", "startLine": 1, "endLine": 2, "truncated": False},
        [
            *({"worktree": "t"}, {"workspaceId": "v"}, {"protocolVersion": True}, {"path": "b"}),
            *({"content": "x\ny\n"}, {"content": "x\n\ud800"}, {"content": "\n" + "\1" * 800_000}),
            *({"truncated": True}, {"nextStartLine": None}, {"content": "\n\n", "endLine": 3}),
        ],
    ),
    "search_text": (
        {"query": "q", "path": "a", "maxResults": 1},
        {"matches": [MATCH], "truncated": False},
        [
            {"matches": [MATCH, MATCH]},
            *(
                {"matches": [MATCH | invalid_fields]}
                for invalid_fields in ({"path": "ab"}, {"path": "a/../b"})
            ),
            *(
                {"matches": [MATCH | invalid_fields]}
                for invalid_fields in ({"column": 0}, {"text": "😀" * 1001})
            ),
        ],
    ),
    "list_files": (
        {"afterPath": "A"},
        {"paths": ["a.ts", "a/b.ts"], "truncated": False},
        [{"paths": ["a/b.ts", "a.ts"]}, {"paths": ["A"]}, {"paths": ["c:d"]}, {"truncated": True}],
    ),
    "write_file": (
        {"path": "a", "content": "é", "overwrite": False},
        {"path": "a", "created": True, "bytesWritten": 2},
        [{"bytesWritten": 1}, {"created": False}],
    ),
    "edit_file": (
        {"path": "a", "edits": [{}]},
        {"path": "a", "replacements": 1, "bytesWritten": 2},
        [{"replacements": 2}, {"matches": [{"strategy": "exact", "occurrences": 1}]}],
    ),
    "preview_edit": (
        {"path": "a", "edits": [{"replaceAll": False}]},
        {"path": "a", "replacements": 1, "bytesWritten": 4, "content": "x", "hasUtf8Bom": True}
        | {"baseSha256": "0" * 64, "matches": [{"strategy": "exact", "occurrences": 1}]},
        [
            {"hasUtf8Bom": False},
            {"matches": [{"strategy": "line-trimmed", "occurrences": 1}]},
            {"matches": [{"strategy": "exact", "occurrences": 2}]},
        ],
    ),
    "import_file": (
        {"path": "a", "bytes": 3, "sha256": "0" * 64},
        {"path": "a", "created": True, "bytesWritten": 3, "sha256": "0" * 64},
        [{"unchanged": True, "bytesWritten": 0}, {"sha256": "1" * 64}],
    ),
    "execute_command": (
        {"command": "true", "maxOutputBytes": 3},
        {"exitCode": 0, "stdout": "é", "stderr": "e", "truncated": False, "timedOut": False},
        [{"stderr": "ee"}, {"timedOut": True}, {"exitCode": None}, {"laneGit": None}],
    ),
}


def assert_only_the_original_passes(check, original, changes):
    check(json.dumps(original).encode())
    for change in changes:
        with pytest.raises(AssertionError, match="LibreChat would reject"):
            check(json.dumps(original | change).encode())


@pytest.mark.parametrize("operation", RESULTS)
def test_an_invalid_result_is_rejected(operation):
    request, result, changes = RESULTS[operation]
    common_fields = COMMON_FIELDS | {"operation": operation}
    assert_only_the_original_passes(
        lambda body: checker.check_result(common_fields | request, body),
        common_fields | result,
        changes,
    )


def test_a_conflict_outside_the_grammar_is_rejected():
    text = (
        "2 of 3 workspace edits did not apply, so nothing was written. Every other edit matched.\n"
        "Edit 2: old_text was not found; the current text at lines 4-5 "
        '(~ whitespace differs, ! text differs) is "4| a\\n5|!b".\n'
        "1 more failing edits not shown."
    )
    corruptions = [
        ("2 of", "3 of"),
        ("Edit 2", "Edit 4"),
        ("5|", "6|"),
        ("!b", "!\\r"),
        ("was n", ""),
    ]
    assert_only_the_original_passes(
        lambda body: checker.check_error(409, body),
        {"error": text, "code": "EDIT_CONFLICT"},
        [{"error": text.replace(*corruption)} for corruption in corruptions]
        + [{"more": "x" * 4096}, {"code": "NOT_FOUND"}, {"code": None}],
    )


def test_an_invalid_status_is_rejected():
    def build_capabilities(operation="read_file", **workspace):
        tools = {"protocolVersion": 1, "operations": [operation]}
        tools["workspaces"] = [{"id": "w", **workspace}]
        return {"capabilities": {"sandboxProfile": "p", "runtimes": [], "workspaceTools": tools}}

    status = {"protocolVersion": 1, "workerId": "m", "online": True, "ready": True}
    status["leaseExpiresInMs"] = 1
    late = build_capabilities("import_file", workspaceScopes=["git_linked_worktree"])
    checker.check_worker_status("m", json.dumps(status | late).encode(), late=True)
    assert_only_the_original_passes(
        lambda body: checker.check_worker_status("m", body, late=False),
        status | build_capabilities(),
        [
            *({"online": False, "ready": False}, {"maxCommandTimeoutMs": 300_001}),
            *(
                build_capabilities("import_file"),
                build_capabilities(workspaceScopes=["git_linked_worktree"]),
            ),
            *(
                build_capabilities(name=" "),
                build_capabilities(slots=1),
                build_capabilities(instructions=None),
            ),
        ],
    )


def test_an_invalid_durable_status_or_pairing_is_rejected():
    request = COMMON_FIELDS | {"operation": "list_files"}
    assert_only_the_original_passes(
        lambda body: checker.check_durable("r", request, body),
        {"requestId": "r", "state": "queued"},
        [{"state": "running"}, {"error": None}, {"state": "completed", "result": request}],
    )
    assert_only_the_original_passes(
        lambda body: checker.check_pairing("m", body),
        {"protocolVersion": 1, "workerId": "m", "code": "c" * 32, "expiresAt": "2999-01-01T00:00Z"},
        [{"code": "c" * 31}, {"expiresAt": "2001-01-01T00:00:00Z"}, {"workerId": "n"}],
    )
