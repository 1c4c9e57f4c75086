"""What reaches the model on a conversation's first turn, and when a call fails."""

import json
import re

import pytest

from tests.end_to_end.librechat.durable_client import DurableRequest, build_wait_command
from tests.harness import librechat_checker
from tests.harness.api import QUEUE_WAIT
from tests.harness.jwts import SIGNER, Signer
from tests.harness.waiting import wait_until
from workbridge.protocol.errors import ERRORS

BLOCKING_SETUP = f"repo=echo setup >> runs; {build_wait_command('continue')}"


@pytest.fixture(scope="module")
def gateway(module_harness):
    """A gateway with a request budget of 0.5 s, and its separate `worker`."""
    gateway = module_harness.start_gateway(env=SIGNER.env | {"JOB_TIMEOUT": "500"})
    (module_harness.create_repository() / "AGENTS.md").write_text("Not committed.\n")
    gateway.worktree_root = module_harness.directory / "trees"
    gateway.worker = module_harness.start_worker(
        module_harness.pair(gateway),
        *("--conversation-worktree-root", gateway.worktree_root, "--setup", BLOCKING_SETUP),
    )
    return gateway


def test_instructions_come_from_the_source_without_waiting_for_a_worktree(gateway, alice):
    status = gateway.admin.get("/bridge/workers/local/status").expect_json()
    (workspace,) = status["capabilities"]["workspaceTools"]["workspaces"]
    (snapshot,) = workspace["instructions"]
    response = alice.call_tool(
        "read_file",
        path=snapshot["path"],
        instructionSha256=snapshot["sha256"],
        workspaceInstanceId="a" * 64,
    )
    assert response.expect_json()["content"] == "Not committed.\n"


def test_a_call_during_setup_gets_the_error_that_librechat_retries_and_runs_once(gateway, alice):
    conversation = {"workspaceInstanceId": "b" * 64}

    def call_command():
        return alice.call_command(
            "echo command >> runs; cat runs", {QUEUE_WAIT: "30000"}, **conversation
        )

    read_response = alice.call_tool("read_file", path="README.md", **conversation)
    for response in (read_response, call_command(), call_command()):
        assert (response.status, response.code) == (503, "WORKSPACE_QUEUE_TIMEOUT")
        assert response.json["outcome"] == "not_started"
        assert "setup continues" in response.json["error"]
    (runs_file,) = wait_until(lambda: list(gateway.worktree_root.glob("*/checkout/runs")))
    runs_file.with_name("continue").touch()
    result = wait_until(lambda: (response := call_command()).status != 503 and response)
    assert result.expect_json()["stdout"] == "setup\ncommand\n"
    assert "start_for_held_key" not in gateway.worker.log


def test_a_durable_edit_conflict_is_an_http_error_with_its_explanation(alice):
    edits = [{"oldText": "absent", "newText": "text"}]
    request = DurableRequest(alice, "edit_file", path="README.md", edits=edits)
    request.post()
    poll_response = wait_until(lambda: (response := request.get()).status != 200 and response)
    for response in (poll_response, request.post()):
        assert (response.status, response.code) == (409, "EDIT_CONFLICT")
        assert "old_text was not found" in response.json["error"]
    assert request.delete().expect_json()["state"] == "failed"
    other_failure = DurableRequest(alice, "read_file", path="absent").submit()
    assert other_failure.wait_for_state("failed")["error"]["code"] == "NOT_FOUND"


def test_a_worker_lost_after_status_200_gives_a_result_that_says_so(gateway, alice):
    calls = [
        alice.send_command("sleep 600", detached=True, maxOutputBytes=size) for size in (4096, 20)
    ]
    responses = [call.connection.getresponse() for call in calls]
    wait_until(lambda: len(alice.list_operations(state="running")) == len(calls))
    gateway.worker.kill()
    gateway.worker.start()
    results = []
    for call, response in zip(calls, responses, strict=True):
        librechat_checker.check_result(call.request_body, body := response.read())
        results.append(json.loads(body))
        operation = alice.get_operation(response.headers["X-Workbridge-Operation-Id"])
        assert operation["error"]["code"] == "OUTCOME_UNKNOWN"
        call.connection.close()
    assert "may have run" in results[0]["stderr"]
    assert [(result["timedOut"], result["truncated"]) for result in results] == [
        (False, False),
        (False, True),
    ]


def test_exec_returns_a_hint_that_librechat_shows_as_the_tools_error(alice):
    body = {"lang": "bash", "code": "cat 'README.md'"}
    result = alice.post("/exec", body).expect_json()
    assert result["stdout"] == ""
    assert "`workspace/`" in result["stderr"]
    missing_file_phrases = "no such file or directory|cannot access|cannot find the path|enoent"
    assert not re.search(missing_file_phrases, result["stderr"], re.IGNORECASE)
    assert alice.with_changes(token=None).post("/exec", body).status == 401


@pytest.mark.parametrize(
    ("token", "cause"),
    [
        (SIGNER.mint(iat=1000, nbf=1000, exp=1100), "has expired"),
        (SIGNER.mint(header={"kid": "other"}), "CODEAPI_JWT_KID"),
        (Signer().mint(), "is not signed by"),
        (SIGNER.mint(iss="other"), "CODEAPI_JWT_ISSUER"),
        (SIGNER.mint(aud="other"), "CODEAPI_JWT_AUDIENCE"),
    ],
    ids=["expired", "kid", "signature", "issuer", "audience"],
)
def test_the_cause_of_a_401_is_logged_once_and_without_the_token(gateway, token, cause):
    for _ in range(3):
        assert gateway.api.with_changes(token=token).call_command("true").status == 401
    assert gateway.log.count(cause) == 1
    assert not any(part in gateway.log for part in token.split("."))


def test_no_error_has_a_status_whose_body_cloudflare_replaces():
    assert {spec.status for spec in ERRORS.values()}.isdisjoint({502, 504})
