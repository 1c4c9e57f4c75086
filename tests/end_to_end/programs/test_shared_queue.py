"""Programs and commands share one queue, and a program always releases its lock eventually."""

import secrets

import pytest

from tests.end_to_end.programs.program_client import (
    PROGRAM_ROUTE,
    REQUEST_ID,
    build_tool_results,
    build_wait_command,
    get_stdout,
    resume_program,
    send_program,
    send_results,
    start_program,
    wait_until_listed,
)
from tests.harness.jwts import SIGNER
from tests.harness.waiting import wait_until

CANCELLED = "Programmatic execution request cancelled"


@pytest.fixture(scope="module")
def short_timeout_gateway(module_harness):
    """A gateway with short timeouts and a small body limit."""
    flags = "--request-budget-ms=300 --contended-tool-wait-ms=200 --max-program-body-bytes=100000"
    return module_harness.start_up(*flags.split())


def cancel_program(api, request_id):
    return api.post(f"{PROGRAM_ROUTE}/cancel", {"request_id": request_id})


def test_a_command_waits_for_a_program_and_neither_is_rejected(api, gateway):
    first = start_program(api, "echo program began >> log; ask; echo program ended >> log")
    command = api.send_command("echo command >> log; cat log")
    queued = wait_until_listed(api, "queued", "execute")
    assert queued["blockedBy"] == wait_until_listed(api, "running", "programmatic")["operationId"]
    assert get_stdout(resume_program(api, first)) == "{}"
    assert (
        command.read_response().expect_json()["stdout"] == "program began\nprogram ended\ncommand\n"
    )


def test_a_program_waits_for_a_command_and_neither_is_rejected(api, gateway):
    command = api.send_command(f"echo began >> log; {build_wait_command('go')}; echo ended >> log")
    running = wait_until_listed(api, "running", "execute")
    waiting = send_program(api, "echo program >> log; ask; cat log")
    assert wait_until_listed(api, "queued", "programmatic")["blockedBy"] == running["operationId"]
    (gateway.root / "go").touch()
    assert command.read_response().expect_json()["exitCode"] == 0
    assert (
        get_stdout(resume_program(api, waiting.read_response().expect_json()))
        == "{}began\nended\nprogram\n"
    )


def read_keepalive_spaces(pending, count):
    """Read `count` keep-alive spaces, one per request budget, and return the open response."""
    http_response = pending.connection.getresponse()
    assert (http_response.status, http_response.read(count)) == (200, b" " * count)
    return http_response


def test_a_program_waits_for_a_command_that_exceeds_the_request_budget(short_timeout_gateway):
    api = short_timeout_gateway.api
    command = api.start(f"{build_wait_command('open')}; echo command >> order")
    api.wait_for_state(command, "running")
    http_response = read_keepalive_spaces(send_program(api, "echo program >> order; cat order"), 3)
    (short_timeout_gateway.root / "open").touch()
    assert b'"stdout":"command\\nprogram\\n"' in http_response.read()
    assert api.wait_until_finished(command)["result"]["exitCode"] == 0


def test_a_command_waits_for_a_program_that_exceeds_the_request_budget(short_timeout_gateway):
    api = short_timeout_gateway.api
    pending = send_program(api, f"{build_wait_command('release')}; echo program >> turns")
    wait_until_listed(api, "running", "programmatic")
    command = api.start("echo command >> turns; cat turns")
    http_response = read_keepalive_spaces(pending, 3)
    (short_timeout_gateway.root / "release").touch()
    assert b'"status":"completed"' in http_response.read()
    assert api.wait_until_finished(command)["result"]["stdout"] == "program\ncommand\n"


def test_a_program_that_times_out_in_the_queue_reports_that_nothing_ran(short_timeout_gateway):
    api = short_timeout_gateway.api
    command = api.start("sleep 600")
    api.wait_for_state(command, "running")
    response = start_program(
        api, "touch ran", headers={"X-LibreChat-Workspace-Queue-Wait-Ms": "500"}
    )
    api.cancel(command)
    assert response["status"] == "error"
    assert "Nothing ran" in response["stderr"]
    api.wait_until_finished(command)
    assert not (short_timeout_gateway.root / "ran").exists()


def test_the_contended_tool_timeout_applies_only_while_other_work_is_queued(short_timeout_gateway):
    api = short_timeout_gateway.api
    first = start_program(api, "ask; ask; touch finished")
    # Let twice --contended-tool-wait-ms elapse with nothing queued.
    api.wait_until_finished(api.start("sleep 0.4", detached=True))
    second = resume_program(api, first)
    assert api.wait_until_finished(api.start("ls finished"))["result"]["exitCode"] == 2
    late_response = resume_program(api, second)
    assert late_response["status"] == "error"
    assert "unanswered for over 0.2 s while other work waited" in late_response["stderr"]


def test_an_abandoned_program_times_out_without_contention(harness):
    api = harness.start_up("--tool-wait-ms=500").api
    http_response = send_program(api, "ask").read_response()
    api.wait_until_finished(http_response.id)
    response = http_response.expect_json()
    if response["status"] == "tool_call_required":  # on a slow machine it has already timed out
        response = resume_program(api, response)
    assert "unanswered for 0.5 s (--tool-wait-ms)" in response["stderr"]


def test_oversized_results_return_a_program_error_and_end_the_program(short_timeout_gateway):
    api = short_timeout_gateway.api
    assert send_program(api, "#" * 100_000).read_response().status == 413
    first = start_program(api, "ask")
    rejected = resume_program(api, first, lambda call: "x" * 100_000)
    assert rejected["status"] == "error"
    assert "--max-program-body-bytes" in rejected["stderr"]
    program_id = first["continuation_token"].partition(".")[0]
    api.wait_for_state(program_id, "cancelled")


@pytest.mark.parametrize("stage", ["first call", "continuation"])
@pytest.mark.parametrize("cancel_method", ["cancel route", "disconnect"])
def test_stop_ends_a_running_program(api, gateway, stage, cancel_method):
    headers = {REQUEST_ID: secrets.token_hex(16)}
    if stage == "first call":
        pending = send_program(api, "touch began; sleep 600", headers=headers)
    else:
        first = start_program(api, "ask; touch began; sleep 600")
        pending = send_results(api, first, build_tool_results(first), headers)
    wait_until((gateway.root / "began").exists)
    operation_id = wait_until_listed(api, "running", "programmatic")["operationId"]
    if cancel_method == "disconnect":
        pending.drop()
    else:
        assert (
            cancel_program(SIGNER.create_user_api(gateway, "stranger"), headers[REQUEST_ID]).status
            == 403
        )
        assert cancel_program(api, headers[REQUEST_ID]).expect_json(202) == {
            "status": "cancellation_requested"
        }
        assert pending.read_response().expect_json()["error"] == CANCELLED
    assert api.wait_until_finished(operation_id)["state"] == "cancelled"
    assert cancel_program(api, headers[REQUEST_ID]).expect_json() == {"status": "already_completed"}


def test_a_cancel_that_comes_before_its_request_is_remembered(api):
    early, later = ({REQUEST_ID: secrets.token_hex(16)} for _ in range(2))
    for headers in early, later:
        cancel_program(api, headers[REQUEST_ID]).expect_json(202)
    assert start_program(api, "true", headers=early)["error"] == CANCELLED
    assert api.list_operations() == []
    first = start_program(api, "ask; echo went on")
    response = (
        send_results(api, first, build_tool_results(first), later).read_response().expect_json()
    )
    assert (response["error"], response["stdout"]) == (CANCELLED, "")


def test_a_request_id_starts_one_program_only(api):
    headers = {REQUEST_ID: secrets.token_hex(16)}
    assert get_stdout(start_program(api, "echo once", headers=headers)) == "once\n"
    assert (
        send_program(api, "echo once", headers=headers).read_response().code == "REQUEST_CONFLICT"
    )
    assert len(api.list_operations()) == 1
