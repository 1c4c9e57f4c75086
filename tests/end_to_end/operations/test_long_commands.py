"""A command outlives the request that started it."""

import http.client
import signal

import pytest

from tests.harness.api import OPERATIONS
from tests.harness.nginx import Nginx
from tests.harness.relay import Relay
from tests.harness.waiting import wait_until

# Prints numbers until the file `stop` exists.
COUNT_COMMAND = (
    "echo ran >> runs; i=0; until [ -e stop ]; do echo $((i += 1)); sleep 0.01; done; echo $i >&2"
)


def test_commands_far_longer_than_the_request_budget_and_the_proxy_timeout_complete(harness):
    up = harness.start_up(env={"JOB_TIMEOUT": "400"})
    proxied = up.api.with_changes(
        url=harness.register_cleanup(
            Nginx(harness.make_unique_path("nginx"), [up.port], read_timeout_seconds=3)
        ).url
    )
    long_command = {"command": "sleep 12; echo done", "detached": True}

    # Control case: the proxy times out if the gateway's request budget exceeds its read timeout.
    long_budget_gateway = harness.start_up(roots=[harness.create_repository("slow")])
    short_timeout_proxy = harness.register_cleanup(
        Nginx(harness.make_unique_path("nginx"), [long_budget_gateway.port], read_timeout_seconds=1)
    )
    timed_out_call = long_budget_gateway.api.with_changes(url=short_timeout_proxy.url).send_command(
        **long_command
    )

    synchronous_call = proxied.send_command(
        **long_command, headers={"X-LibreChat-Workspace-Queue-Wait-Ms": "30000"}
    )
    accepted = proxied.call_command(**long_command, timeoutMs=600_000)
    operation_id = accepted.expect_json(202)["operationId"]
    assert accepted.headers["Location"] == f"/v1{OPERATIONS}/{operation_id}"
    assert proxied.wait_until_finished(operation_id)["result"]["stdout"] == "done\n"

    response = synchronous_call.read_response()
    assert response.body.startswith(b"    ")
    assert response.expect_json()["stdout"] == "done\n"
    assert timed_out_call.read_response().status == 504


def test_output_survives_a_cut_link_and_a_killed_gateway_and_nothing_runs_again(harness):
    gateway = harness.start_gateway()
    relay = harness.register_cleanup(Relay(gateway.port))
    worker = harness.start_worker(harness.pair(gateway, url=relay.url))
    api = gateway.api
    counting, queued = api.start(COUNT_COMMAND), api.start("echo queued >> runs")
    cursor, chunks = "0", []

    def read_next_page():
        nonlocal cursor
        document = api.get_operation(counting, cursor=cursor, waitMs=5000)
        cursor = document["output"]["cursor"]
        chunks.append(document["output"]["stdout"])
        return document

    wait_until(lambda: read_next_page()["output"]["stdout"])
    relay.cut(refuse=True)
    wait_until(lambda: not api.list_workspaces()[0]["connected"])
    relay.restore()
    wait_until(lambda: api.list_workspaces()[0]["connected"])
    read_next_page()
    gateway.kill()
    gateway.start()
    (worker.root / "stop").touch()
    wait_until(
        lambda: (
            (document := read_next_page())["state"] == "completed"
            and not document["output"]["more"]
        )
    )

    last_number = int(api.wait_until_finished(counting)["result"]["stderr"])
    assert "".join(chunks) == "".join(f"{number}\n" for number in range(1, last_number + 1))
    assert api.get_output(counting).decode() == "".join(chunks)
    api.wait_until_finished(queued)
    assert (worker.root / "runs").read_text() == "ran\nqueued\n"


def test_a_kept_alive_call_is_aborted_when_no_result_can_follow(harness):
    gateway = harness.start_gateway(env={"JOB_TIMEOUT": "1000"})
    worker = harness.start_worker(harness.pair(gateway))
    gateway.api.wait_until_finished(gateway.api.start("true"))
    response = gateway.api.send_command("sleep 600").connection.getresponse()
    assert (response.status, response.headers["X-Accel-Buffering"]) == (200, "no")
    worker.signal(signal.SIGKILL)
    worker.wait()
    worker.start()
    with pytest.raises((http.client.IncompleteRead, ConnectionResetError)):
        response.read()
