"""Two gateways on one PostgreSQL database."""

import http.client
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from itertools import count

from tests.end_to_end.faults.callers import REQUEST_ID, REQUESTS
from tests.harness.api import OPERATIONS
from tests.harness.cluster import (
    SHORT_PING_INTERVAL,
    SHORT_REPLICA_TIMEOUT,
    Cluster,
    build_gated_command,
    suspend_process,
)
from tests.harness.daemons import OWNER_TOKEN
from tests.harness.deployed_nginx import DeployedNginx
from tests.harness.waiting import wait_until

# With these, a missed notification causes a hang instead of being masked by a timeout.
LONG_TIMEOUTS = ("--request-budget-ms", 600_000, "--replica-timeout-ms", 600_000)


def send_long_poll(api, operation_id):
    return api.send("GET", f"{OPERATIONS}/{operation_id}?waitMs=600000")


def test_a_replica_without_the_link_serves_every_kind_of_call(harness, postgres_url):
    cluster = Cluster(harness, *LONG_TIMEOUTS, database_url=postgres_url, replicas=2)
    link_owner, other = (gateway.api for gateway in cluster.gateways)
    other.call_tool("write_file", path="note", content="hello\n").expect_json()
    assert other.call_tool("read_file", path="note").expect_json()["content"].startswith("hello")
    running = cluster.start_gated_command("running", other)
    queued = link_owner.start("echo queued >> runs")
    assert other.get_operation(queued)["blockedBy"] == running
    poll = send_long_poll(link_owner, queued)
    other.cancel(queued)
    assert poll.read_response().expect_json()["state"] == "cancelled"
    poll = send_long_poll(other, running)
    other.cancel(running)
    assert poll.read_response().expect_json()["result"]["signal"] == "SIGTERM"
    assert cluster.runs == ["running"]
    wait_until(lambda: "read_file" not in [row["operation"] for row in other.list_operations()])


def test_killing_the_replica_that_holds_the_link_loses_nothing(harness, postgres_url):
    cluster = Cluster(harness, *SHORT_REPLICA_TIMEOUT, database_url=postgres_url, replicas=2)
    link_owner, other = cluster.gateways
    call = other.api.send_command(build_gated_command("call"))
    cluster.wait_until_run("call")
    running = cluster.start_gated_command("running", link_owner.api, detached=True)
    queued = link_owner.api.start("echo queued >> runs")
    orphan = link_owner.api.send_command(build_gated_command("orphan"), detached=True)
    cluster.wait_until_run("orphan")
    (orphan_id,) = (
        operation["operationId"]
        for operation in cluster.api.list_operations()
        if "orphan" in operation["summary"]
    )
    link_owner.kill()
    orphan.connection.close()
    cluster.release("call")
    cluster.release("running")
    assert call.read_response().expect_json()["stdout"] == "before\nafter\n"
    cluster.assert_completed(running)
    assert cluster.api.wait_until_finished(queued)["state"] == "completed"
    assert cluster.api.wait_until_finished(orphan_id)["state"] == "cancelled"
    assert cluster.runs == ["call", "running", "orphan", "queued"]


def test_a_resumed_replica_dispatches_nothing_stale(harness, postgres_url):
    """The worker stays connected to the suspended replica, so only the epoch prevents it."""
    cluster = Cluster(harness, *SHORT_REPLICA_TIMEOUT, database_url=postgres_url, replicas=2)
    link_owner, other = cluster.gateways
    running = cluster.start_gated_command("running")
    cancelled = cluster.api.start("echo cancelled >> runs")
    queued = cluster.api.start("echo queued >> runs")
    with suspend_process(link_owner):
        cluster.relay.is_refusing = True
        cluster.finish_without_gateway("running")
        cluster.wait_until_connected(False, other.api)
        assert other.api.cancel(cancelled)["state"] == "cancelled"
    cluster.worker.wait_for_log("another gateway took over")
    assert other.api.get_operation(queued)["queuePosition"] == 1
    assert cluster.runs == ["running"]
    cluster.relay.restore()
    cluster.assert_completed(running)
    assert cluster.api.wait_until_finished(queued)["state"] == "completed"
    assert cluster.runs == ["running", "queued"]


def test_work_continues_while_the_replica_that_owned_the_link_is_suspended(harness, postgres_url):
    cluster = Cluster(
        harness, *SHORT_PING_INTERVAL, *SHORT_REPLICA_TIMEOUT, database_url=postgres_url, replicas=2
    )
    link_owner, other = cluster.gateways
    cluster.relay.target_port = other.port
    running = cluster.start_gated_command("running")
    queued = cluster.api.start("echo queued >> runs")
    with suspend_process(link_owner):
        cluster.release("running")
        assert other.api.wait_until_finished(queued)["state"] == "completed"
    cluster.assert_completed(running, link_owner.api)
    link_owner.api.run_for_stdout("echo resumed >> runs")
    assert cluster.runs == ["running", "queued", "resumed"]


def test_a_restart_of_postgres_gives_typed_errors_and_misses_no_notification(harness, postgres):
    cluster = Cluster(harness, *LONG_TIMEOUTS, database_url=postgres.create_database(), replicas=2)
    other = cluster.gateways[1].api
    running = cluster.start_gated_command("running")
    calls = [gateway.api.send_command("echo open >> runs") for gateway in cluster.gateways]
    wait_until(lambda: len(other.list_operations(state="queued")) == 2)
    postgres.stop(crash=True)
    for gateway in cluster.gateways:
        wait_until(lambda api=gateway.api: api.get(OPERATIONS).code == "STORE_UNAVAILABLE")
    rejected = other.call_command("echo refused >> runs")
    assert (rejected.code, rejected.json["outcome"]) == ("STORE_UNAVAILABLE", "not_started")
    keyed = other.call_command("echo keyed >> runs", {"Idempotency-Key": "k"})
    assert keyed.code == "OUTCOME_UNKNOWN"  # the gateway cannot look up the idempotency key
    cluster.finish_without_gateway("running")
    postgres.start()
    assert [call.read_response().expect_json()["exitCode"] for call in calls] == [0, 0]
    cluster.assert_completed(running)
    other.call_command("echo keyed >> runs", {"Idempotency-Key": "k"}).expect_json()
    assert cluster.runs == ["running", "open", "open", "keyed"]


def call_synchronously(api, tag):
    """Call as LibreChat does, which retries only two error codes."""
    while (response := api.call_command(f"echo {tag} >> runs")).status != 200:
        assert response.code in ("WORKSPACE_QUEUE_TIMEOUT", "WORKER_QUEUE_FULL"), response


def call_durably(api, tag):
    """Call as LibreChat does, which retries connection errors but no HTTP error."""
    request_id, status = tag.ljust(16, "_"), None
    body = api.build_body("execute_command", command=f"sleep 0.1; echo {tag} >> runs")
    while not status or status["state"] in ("queued", "admitted"):
        try:
            if status:
                time.sleep(0.1)
                status = api.get(f"{REQUESTS}/{request_id}").expect_json()
            else:
                status = api.post(REQUESTS, body, {REQUEST_ID: request_id}).expect_json(202)
        except OSError, http.client.HTTPException:
            continue
    assert status["state"] == "completed", status


def test_a_rolling_restart_behind_nginx_fails_no_call(harness, postgres_url):
    cluster = Cluster(harness, database_url=postgres_url, replicas=2)
    stop_event, numbers, completed_tags = threading.Event(), count(), []

    def call_until_stopped(call):
        while not stop_event.is_set():
            call(cluster.api, tag := f"call-{next(numbers)}")
            completed_tags.append(tag)

    def wait_for_more_calls():
        expected_count = len(completed_tags) + 8
        wait_until(
            lambda: (
                len(completed_tags) >= expected_count or any(future.done() for future in futures)
            )
        )

    with ThreadPoolExecutor(6) as pool:
        futures = [
            pool.submit(call_until_stopped, call) for call in (call_synchronously, call_durably) * 3
        ]
        try:
            for gateway in cluster.gateways:
                wait_for_more_calls()
                assert gateway.stop() == 0
                gateway.start()
            wait_for_more_calls()
        finally:
            stop_event.set()
    for future in futures:
        future.result()
    assert sorted(cluster.runs) == sorted(completed_tags)


def test_a_worker_and_a_client_work_through_nginx_with_tls(harness):
    gateway = harness.start_gateway()
    proxy = harness.register_cleanup(
        DeployedNginx(harness.make_unique_path("nginx"), [gateway, gateway], tls=True)
    )
    tls_env, state = {"SSL_CERT_FILE": proxy.certificate}, harness.make_unique_path("state")
    code = gateway.admin.post("/bridge/pairings", {"workerId": "local"}).expect_json()["code"]
    pair_arguments = ("pair", proxy.url, code, "--worker-id", "local")
    assert "certificate" in harness.run_cli(*pair_arguments, state=state).stderr
    assert harness.run_cli(*pair_arguments, state=state, env=tls_env).returncode == 0
    harness.start_worker(state, env=tls_env)
    client_env = tls_env | {"WORKBRIDGE_URL": proxy.url, "WORKBRIDGE_TOKEN": OWNER_TOKEN}
    assert (
        harness.run_cli("exec", "-w", "repo", "--", "echo hello", env=client_env).stdout
        == "hello\n"
    )
