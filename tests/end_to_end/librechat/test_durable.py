"""Durable requests, as LibreChat uses them."""

import select

import pytest

from tests.end_to_end.librechat.durable_client import REQUESTS, DurableRequest, build_wait_command
from tests.harness.jwts import SIGNER
from tests.harness.waiting import wait_until


def test_a_request_id_is_an_idempotency_key(gateway, alice):
    request = DurableRequest(alice, command="echo ran >> once; echo done")
    first = request.submit().wait_for_state("completed")
    assert request.post().expect_json(202) == request.get().expect_json() == first
    assert request.delete().expect_json()["result"] == first["result"]
    joined = alice.call_command(request.body["command"], {"Idempotency-Key": request.id})
    assert (joined.id, joined.expect_json()) == (first["operationId"], first["result"])
    assert (
        DurableRequest(alice, request_id=request.id, command="true").post().code
        == "REQUEST_CONFLICT"
    )
    assert (gateway.root / "once").read_text() == "ran\n"


def test_a_queued_request_shows_its_position_and_can_time_out_or_be_cancelled(gateway, alice):
    blocker = DurableRequest(alice, command=build_wait_command("free")).submit()
    blocker.wait_for_state("admitted")
    cancelled, expiring = (DurableRequest(alice, command="touch ran") for _ in range(2))
    status = cancelled.post().expect_json(202)
    assert (status["state"], status["queuePosition"]) == ("queued", 1)
    assert cancelled.delete().expect_json()["state"] == "cancelled"
    error = expiring.submit(queue_wait_ms=1).wait_for_state("failed")["error"]
    assert (error["code"], error["outcome"]) == ("WORKSPACE_QUEUE_TIMEOUT", "not_started")
    (gateway.root / "free").touch()
    blocker.wait_for_state("completed")
    assert alice.run_for_stdout("ls ran || true") == ""


def test_a_tool_failure_is_a_state_and_a_rejected_request_is_not_stored(alice):
    missing = DurableRequest(alice, "read_file", path="absent").submit()
    assert missing.wait_for_state("failed")["error"]["code"] == "NOT_FOUND"
    rejected = DurableRequest(alice, command="true", workspaceId="absent")
    assert (rejected.post().code, rejected.get().status) == ("WORKER_MISMATCH", 404)


@pytest.mark.parametrize("request_id", ["short", "x" * 129, "not.allowed.characters"])
def test_a_malformed_id_is_rejected(alice, request_id):
    request = DurableRequest(alice, request_id=request_id, command="true")
    assert request.post().code == request.get().code == "ASSIGNMENT_INVALID"
    assert alice.post(REQUESTS, request.body).code == "ASSIGNMENT_INVALID"


def test_a_poll_gets_no_http_error_while_the_store_or_the_worker_is_unavailable(postgres, harness):
    database_flags = ("--database-url", postgres.create_database())
    gateway = harness.start_gateway(*database_flags, env=SIGNER.env)
    short_budget_gateway = harness.start_gateway(
        *database_flags, "--request-budget-ms=1", env=SIGNER.env
    )
    worker = harness.start_worker(harness.pair(gateway))
    alice = SIGNER.create_user_api(gateway)
    running = DurableRequest(alice, command="sleep 600", timeoutMs=300_000).submit()
    running.wait_for_state("admitted")

    postgres.stop()
    queued = DurableRequest(alice, command="echo ran >> once")
    poll, post = running.send("GET"), queued.send_post()
    # This route fails immediately, so the two earlier requests have also hit the store error.
    assert alice.get("/workspace-tools/operations").status >= 500
    with pytest.raises(ConnectionError):  # after its request budget expires
        DurableRequest(SIGNER.create_user_api(short_budget_gateway), request_id=running.id).get()
    assert not select.select([poll.connection.sock, post.connection.sock], [], [], 0)[0]
    postgres.start()
    assert poll.read_response().expect_json()["state"] == "admitted"
    assert post.read_response().expect_json(202)["state"] == "queued"

    worker.kill()
    wait_until(lambda: not gateway.api.list_workspaces()[0]["connected"])
    assert running.get().expect_json()["state"] == "admitted"
    status = gateway.admin.get("/bridge/workers/local/status").expect_json()
    assert status["ready"]
    assert status["leaseExpiresInMs"] < 60_000
    worker.start()
    error = running.wait_for_state("failed")["error"]
    assert (error["code"], error["outcome"]) == ("ASSIGNMENT_EXPIRED", "unknown")
    queued.wait_for_state("completed")
    assert (worker.root / "once").read_text() == "ran\n"
