"""Cancel, idempotency keys, long-polls and listings."""

import secrets

import psutil

from tests.harness.api import OPERATIONS
from tests.harness.waiting import wait_until


def list_sleep_processes(up):
    return [
        process
        for process in psutil.Process(up.pid).children(recursive=True)
        if get_process_name(process) == "sleep"
    ]


def get_process_name(process):
    try:
        return process.name()
    except psutil.NoSuchProcess:
        return None


def test_a_synchronous_caller_gets_the_bare_result(up):
    response = up.api.call_command("echo out; echo err >&2; exit 3")
    assert response.expect_json() == {
        "protocolVersion": 1,
        "operation": "execute_command",
        "workspaceId": "repo",
        "exitCode": 3,
        "stdout": "out\n",
        "stderr": "err\n",
        "truncated": False,
        "timedOut": False,
    }
    document = up.api.get_operation(response.id)
    assert (document["state"], document["result"]) == ("completed", response.json)


def test_an_asynchronous_call_that_ends_in_time_gets_the_bare_result_too(up):
    assert (
        up.api.call_command("echo hi", {"Prefer": "respond-async, wait=40"}).expect_json()["stdout"]
        == "hi\n"
    )


def test_dropping_a_long_poll_does_not_cancel_but_a_cancel_does_and_leaves_no_process(up):
    api = up.api
    first = api.start("setsid sleep 600 & (trap '' TERM; echo up; sleep 600) & wait")
    second = api.start("echo next")
    api.wait_for_output(first, "up")
    wait_until(lambda: len(list_sleep_processes(up)) == 2)
    api.send("GET", f"{OPERATIONS}/{first}?waitMs=30000").drop()

    queued = api.get_operation(second, waitMs=200)
    assert (queued["state"], queued["queuePosition"], queued["blockedBy"]) == ("queued", 1, first)
    assert "cancelRequested" not in api.get_operation(first)
    assert len(list_sleep_processes(up)) == 2

    api.cancel(first)
    cancelled = api.wait_until_finished(first)
    assert list_sleep_processes(up) == []
    assert (cancelled["state"], cancelled["result"]["signal"]) == ("cancelled", "SIGTERM")
    assert api.cancel(first) == cancelled
    assert api.wait_until_finished(second)["result"]["stdout"] == "next\n"


def test_a_command_that_ignores_sigterm_is_killed(up):
    ignores_sigterm = up.api.start("trap '' TERM; echo up; sleep 600")
    up.api.wait_for_output(ignores_sigterm, "up")
    assert up.api.cancel(ignores_sigterm)["cancelRequested"]
    assert up.api.wait_until_finished(ignores_sigterm)["result"]["signal"] == "SIGKILL"


def test_a_disconnect_cancels_a_call_whose_operation_id_was_never_returned(up):
    api = up.api
    running = api.send_command("sleep 600")
    (first,) = wait_until(lambda: api.list_operations(state="running"))
    waiting = api.send_command("touch never", {"Prefer": "respond-async, wait=40"})
    (second,) = wait_until(lambda: api.list_operations(state="queued"))
    waiting.drop()
    assert api.wait_until_finished(second["operationId"])["error"]["code"] == "CANCELLED"
    running.drop()
    assert api.wait_until_finished(first["operationId"])["state"] == "cancelled"
    assert api.run("test -e never")["exitCode"] == 1


def test_a_synchronous_caller_gets_an_error_when_its_queued_call_is_cancelled(up):
    api = up.api
    blocker = api.start("sleep 600")
    api.wait_for_state(blocker, "running")
    waiting = api.send_command("true")
    (queued,) = wait_until(lambda: api.list_operations(state="queued"))
    assert api.cancel(queued["operationId"])["state"] == "cancelled"
    response = waiting.read_response()
    assert (response.status, response.code, response.json["outcome"]) == (
        409,
        "CANCELLED",
        "not_started",
    )
    api.cancel(blocker)
    api.wait_until_finished(blocker)


def test_a_dropped_call_sent_again_with_its_key_runs_once(up):
    api, key = up.api, secrets.token_hex(8)
    command = "echo x >> runs; until [ -e go ]; do sleep 0.02; done; echo end"
    dropped = api.send_command(command, {"Idempotency-Key": key})
    wait_until((up.root / "runs").exists)
    dropped.drop()
    retry = api.send_command(command, {"Idempotency-Key": f'"{key}"'})
    assert api.call_command("true", {"Idempotency-Key": key}).code == "REQUEST_CONFLICT"
    (up.root / "go").touch()
    joined, late_retry = retry.read_response(), api.call_command(command, {"Idempotency-Key": key})
    assert joined.expect_json()["stdout"] == "end\n"
    assert (late_retry.id, late_retry.body) == (joined.id, joined.body)
    assert (up.root / "runs").read_text() == "x\n"


def test_the_listing_is_newest_first_and_its_pages_have_no_gaps_or_duplicates(up):
    created_ids = [up.api.call_command(f"echo {number}").id for number in range(5)]
    listed_ids, query = [], {}
    while True:
        page = up.api.get(
            OPERATIONS, limit=2, workspaceId="repo", state="completed", **query
        ).expect_json()
        listed_ids += [document["operationId"] for document in page["operations"]]
        if "nextCursor" not in page:
            break
        query = {"cursor": page["nextCursor"]}
    assert listed_ids[:5] == created_ids[::-1]
    assert len(set(listed_ids)) == len(listed_ids)
    assert up.api.list_operations(workspaceId="another") == []
    assert up.api.list_operations(state="", workspaceId="") == up.api.list_operations()


def test_capabilities_advertise_the_three_limits(up):
    assert up.api.get("/workspace-tools/capabilities").expect_json() == {
        "durableWorkspaceRequests": 1,
        "requestBudgetMs": 45_000,
        "maxOperationTimeoutMs": 86_400_000,
        "maxCommandTimeoutMs": 300_000,
    }
