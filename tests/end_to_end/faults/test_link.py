"""Link and gateway failures while the worker keeps running."""

import shutil
import signal
import socket

import pytest

from tests.harness.api import OPERATIONS, QUEUE_WAIT
from tests.harness.cluster import SHORT_PING_INTERVAL, Cluster, build_gated_command
from tests.harness.waiting import wait_until


def test_both_peers_detect_a_half_open_link_and_a_lost_start_frame_runs_once(harness):
    cluster = Cluster(harness, *SHORT_PING_INTERVAL)
    running = cluster.start_gated_command("running")
    cluster.relay.stall()
    lost = cluster.api.start("echo lost >> runs", detached=True)
    cluster.finish_without_gateway("running")
    cluster.gateway.wait_for_log("no frame received from the peer")
    cluster.worker.wait_for_log("no frame received from the peer")
    cluster.relay.restore()
    cluster.assert_completed(running)
    assert cluster.api.wait_until_finished(lost)["state"] == "completed"
    assert cluster.runs == ["running", "lost"]


def test_a_cancel_waits_for_the_worker_even_through_a_restart_of_the_gateway(harness):
    cluster = Cluster(harness)
    running = cluster.start_gated_command("running")
    cluster.relay.cut(refuse=True)
    cluster.wait_until_connected(False)
    document = cluster.api.cancel(running)
    assert (document["state"], document["cancelRequested"]) == ("running", True)
    cluster.gateway.kill()
    cluster.gateway.start()
    cluster.relay.restore()
    document = cluster.api.wait_until_finished(running)
    assert (document["state"], document["result"]["signal"]) == ("cancelled", "SIGTERM")


def test_a_killed_gateway_keeps_its_queue_and_cancels_calls_bound_to_a_request(harness):
    cluster = Cluster(harness)
    running = cluster.api.send_command(build_gated_command("running"))
    cluster.wait_until_run("running")
    waiting = cluster.api.send_command("echo waiting >> runs")
    asynchronous = cluster.api.start("echo kept >> runs")
    wait_until(lambda: len(cluster.api.list_operations(state="queued")) == 2)
    cluster.gateway.kill()
    for pending in (running, waiting):
        with pytest.raises(ConnectionError):
            pending.read_response()
    cluster.gateway.start()
    assert cluster.api.wait_until_finished(asynchronous)["state"] == "completed"
    states = sorted(operation["state"] for operation in cluster.api.list_operations())
    assert states == ["cancelled", "cancelled", "completed"]
    assert cluster.runs == ["running", "kept"]


def test_a_draining_gateway_ends_polls_immediately_and_finishes_synchronous_calls(harness):
    cluster = Cluster(harness, "--request-budget-ms", 600_000)
    detached = cluster.start_gated_command("outliving", detached=True)
    poll = cluster.api.send("GET", f"{OPERATIONS}/{detached}?waitMs=600000")
    call = cluster.api.send_command(build_gated_command("call"), {QUEUE_WAIT: "60000"})
    cluster.wait_until_run("call")
    cluster.gateway.signal(signal.SIGTERM)
    assert poll.read_response().expect_json()["state"] == "running"
    cluster.gateway.wait_for_log("gateway_draining")
    with pytest.raises(ConnectionRefusedError):
        cluster.api.list_workspaces()
    cluster.release("call")
    assert call.read_response().expect_json()["stdout"] == "before\nafter\n"
    assert cluster.gateway.wait() == 0
    cluster.finish_without_gateway("outliving")
    cluster.gateway.start()
    cluster.assert_completed(detached)


def test_a_draining_gateway_serves_a_connection_whose_request_comes_late(harness):
    gateway = harness.start_gateway()
    with socket.create_connection(("127.0.0.1", gateway.port)) as connection:
        gateway.signal(signal.SIGTERM)
        gateway.wait_for_log("gateway_draining")
        connection.sendall(b"GET /healthz HTTP/1.1\r\nHost: localhost\r\n\r\n")
        assert connection.recv(1000).startswith(b"HTTP/1.1 200")
    assert gateway.wait() == 0


def test_a_call_that_exceeds_the_drain_timeout_is_disconnected_and_cancelled(harness):
    cluster = Cluster(harness, "--drain-timeout-ms", 200)
    call = cluster.api.send_command(build_gated_command("call"))
    cluster.wait_until_run("call")
    assert cluster.gateway.stop() == 0
    with pytest.raises(ConnectionError):
        call.read_response()
    cluster.gateway.start()
    (operation,) = cluster.api.list_operations()
    assert cluster.api.wait_until_finished(operation["operationId"])["state"] == "cancelled"


def test_a_second_process_with_the_same_worker_id_is_rejected_without_side_effects(harness):
    cluster = Cluster(harness, *SHORT_PING_INTERVAL, "--replica-timeout-ms", 100)
    running = cluster.start_gated_command("running")
    duplicate = harness.run_cli("run", "--default-workspace", state=cluster.worker.state)
    assert duplicate.returncode != 0
    assert "already running" in duplicate.stderr
    state_copy = harness.make_unique_path("state")
    shutil.copytree(
        cluster.worker.state, state_copy, ignore=shutil.ignore_patterns("sandboxes", "*.sock")
    )
    duplicate = harness.start_worker(
        state_copy, roots=[harness.create_repository("elsewhere")], wait=False
    )
    assert duplicate.wait() != 0
    assert "another process is connected as worker local" in duplicate.log
    cluster.release("running")
    cluster.assert_completed(running)
