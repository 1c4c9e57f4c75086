"""A bad request gets an error that names the cause, and has no side effects."""

import socket

import pytest

from tests.harness.api import EXECUTE, OPERATIONS, QUEUE_WAIT
from tests.harness.daemons import OWNER_TOKEN


@pytest.fixture(scope="module", autouse=True)
def concurrent_command(up):
    """Run a command during all tests, then assert that it and the workspace are unaffected."""
    operation_id = up.api.start("until [ -e end ]; do sleep 0.1; done; echo fine", detached=True)
    yield
    assert up.api.run_for_stdout("ls; touch end") == "README.md\n"
    assert up.api.wait_until_finished(operation_id)["result"]["stdout"] == "fine\n"


@pytest.mark.parametrize(
    ("fields", "cause"),
    [
        ({"command": " "}, "blank"),
        ({"command": "touch a\0"}, "NUL"),
        ({"command": "é" * 600_000}, "1048576"),
        ({"command": "touch \ud800"}, "surrogate"),
        ({"command": None}, "command"),
        ({"cwd": "../x"}, "cwd"),
        ({"cwd": None}, "cwd"),
        ({"timeoutMs": 0}, "timeoutMs"),
        ({"timeoutMs": "5"}, "timeoutMs"),
        ({"timeoutMs": 86_400_001}, "maxOperationTimeoutMs"),
        ({"maxOutputBytes": 2**21}, "maxOutputBytes"),
        ({"protocolVersion": 2}, "protocolVersion"),
        ({"operation": "format_disk"}, "operation"),
        ({"workspaceId": "repo\n"}, "workspaceId"),
        ({"surprise": 1}, "surprise"),
    ],
)
def test_a_malformed_body_is_400(up, fields, cause):
    response = up.api.post(
        EXECUTE, up.api.build_body("execute_command", command="touch ran") | fields
    )
    assert (response.status, response.json["outcome"]) == (400, "not_started")
    assert cause in response.json["error"]


@pytest.mark.parametrize(
    "body", [b"", b"{", b"[]", b"\xff\xfe", b'{"a":' + b"[" * 100_000], ids=range(5)
)
def test_a_body_that_is_not_a_json_object_is_400(up, body):
    assert up.api.post(EXECUTE, body).code == "BAD_REQUEST"


@pytest.mark.parametrize(
    ("headers", "status", "code"),
    [
        ({QUEUE_WAIT: "0"}, 400, "INVALID_WORKSPACE_QUEUE_WAIT"),
        ({QUEUE_WAIT: "9" * 5000}, 400, "INVALID_WORKSPACE_QUEUE_WAIT"),
        ({"Prefer": "respond-async, wait=soon"}, 400, "BAD_REQUEST"),
        ({"Idempotency-Key": "k" * 300}, 400, "BAD_REQUEST"),
        ({"X-LibreChat-Code-Worker-ID": "\xff"}, 400, "BAD_REQUEST"),
        ({"X-LibreChat-Code-Worker-ID": "another"}, 403, "WORKER_UNAUTHORIZED"),
        ({"Authorization": "Bearer wr\xf6ng"}, 401, "UNAUTHENTICATED"),
        ({"Authorization": f"Basic {OWNER_TOKEN}"}, 401, "UNAUTHENTICATED"),
    ],
    ids=range(8),
)
def test_a_bad_header_is_rejected(up, headers, status, code):
    response = up.api.call_command("touch ran", headers)
    assert (response.status, response.code) == (status, code)


@pytest.mark.parametrize(
    "path",
    [
        OPERATIONS,
        f"{OPERATIONS}/op_1",
        "/workspace-tools/workspaces",
        "/workspace-tools/capabilities",
    ],
)
def test_every_route_needs_a_credential_and_the_admin_token_is_not_one(up, path):
    assert up.api.with_changes(token=None).get(path).status == 401
    assert up.admin.get(path).status == 403


def test_an_unknown_workspace_is_rejected_with_a_list_of_valid_ids(up):
    response = up.api.call_command("true", workspaceId="elsewhere")
    assert (response.status, response.code) == (409, "WORKER_MISMATCH")
    assert "repo" in response.json["error"]


def send_raw_headers(up, headers):
    with socket.create_connection(("127.0.0.1", up.port)) as connection:
        connection.sendall(f"POST /v1{EXECUTE} HTTP/1.1\r\nHost: x\r\n{headers}\r\n\r\n".encode())
        return connection.recv(4096)


def test_an_oversized_body_is_rejected_before_it_is_sent(up):
    response = send_raw_headers(
        up, f"Authorization: Bearer {OWNER_TOKEN}\r\nContent-Length: {10**12}"
    )
    assert response.startswith(b"HTTP/1.1 413")
    assert b"--max-body-bytes" in response


def test_a_malformed_request_does_not_leak_its_token_to_the_log(up):
    assert b" 400 " in send_raw_headers(up, f"Authorization: Bearer {OWNER_TOKEN}\0")
    assert OWNER_TOKEN not in up.log
