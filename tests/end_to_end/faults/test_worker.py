"""The worker is killed or stopped."""

import signal
from pathlib import Path

import psutil
import pytest

from tests.harness.cluster import Cluster, list_descendants, suspend_process, wait_until_exited
from tests.harness.waiting import wait_until


def test_a_killed_workers_output_and_results_survive_and_its_sandboxes_do_not(harness):
    cluster = Cluster(harness)
    finished = cluster.start_gated_command("finished", detached=True)
    running = cluster.api.start(
        "until [ -e finished.done ]; do sleep 0.05; done; echo unsent; sleep 600"
    )
    cluster.api.wait_for_state(running, "running")
    queued = cluster.api.start("echo queued >> runs")
    cluster.relay.cut(refuse=True)
    cluster.finish_without_gateway("finished")
    wait_until(
        lambda: (
            is_on_disk(cluster.worker, b"unsent") and is_on_disk(cluster.worker, b'"exitCode":0')
        )
    )
    sandbox_processes = list_descendants(cluster.worker)
    cluster.worker.kill()
    wait_until_exited(sandbox_processes)
    cluster.relay.restore()
    cluster.worker.start()
    cluster.assert_completed(finished)
    assert cluster.api.wait_until_finished(running)["error"]["code"] == "OUTCOME_UNKNOWN"
    assert cluster.api.get_output(running) == b"unsent\n"
    assert cluster.api.wait_until_finished(queued)["state"] == "completed"
    assert cluster.runs == ["finished", "queued"]


def test_a_short_commands_output_survives_killing_both_gateway_and_worker(harness):
    cluster = Cluster(harness)
    cluster.api.run("true")  # starts the sandbox in advance
    with suspend_process(cluster.worker):
        quick = cluster.api.start(r"echo quick >> runs; printf 'a\xffb'")
        wait_until(lambda: "queuePosition" not in cluster.api.get_operation(quick), "its dispatch")
        wait_until(lambda: has_unread_bytes(cluster.worker), "its start")
        cluster.gateway.signal(signal.SIGSTOP)
    wait_until(lambda: is_on_disk(cluster.worker, "a\ufffdb".encode()), "its result")
    for daemon in cluster.worker, cluster.gateway:
        daemon.kill()
    for daemon in cluster.gateway, cluster.worker:
        daemon.start()
    assert cluster.api.wait_until_finished(quick)["state"] == "completed"
    assert (cluster.api.get_output(quick), cluster.runs) == (b"a\xffb", ["quick"])


def has_unread_bytes(worker):
    """Return whether the link socket's receive queue is large enough to hold a Start frame."""
    (link,) = psutil.Process(worker.pid).net_connections("tcp4")
    address_columns = f":{link.laddr.port:04X} 0100007F:{link.raddr.port:04X} 01 "
    queues = Path("/proc/net/tcp").read_text().partition(address_columns)[2].split()[0]
    return int(queues.partition(":")[2], 16) > 200


def is_on_disk(worker, data):
    """Return whether the spool or the journal of `worker` contains `data`."""
    directory = worker.state / "workers/local"
    return any(
        data in path.read_bytes() for path in [*directory.glob("spool/*"), *directory.glob("j*")]
    )


def test_a_dispatched_operation_has_an_unknown_outcome_if_the_journal_is_lost(harness):
    cluster = Cluster(harness)
    cluster.relay.stall()
    dispatched = cluster.api.start("echo dispatched >> runs")
    wait_until(lambda: "queuePosition" not in cluster.api.get_operation(dispatched), "its dispatch")
    cluster.worker.kill()
    cluster.relay.cut()
    cluster.relay.restore()
    (cluster.worker.state / "workers/local/journal.jsonl").unlink()
    cluster.worker.start()
    assert cluster.api.wait_until_finished(dispatched)["error"]["code"] == "OUTCOME_UNKNOWN"
    assert cluster.runs == []


def test_a_draining_worker_finishes_running_commands_and_starts_no_queued_ones(harness):
    cluster = Cluster(harness)
    running = cluster.start_gated_command("running")
    cluster.worker.signal(signal.SIGTERM)
    cluster.worker.wait_for_log("worker_draining")
    queued = cluster.api.start("echo queued >> runs", detached=True)
    cluster.gateway.wait_for_log("the worker is shutting down")
    cluster.release("running")
    assert cluster.worker.wait() == 0
    cluster.assert_completed(running)
    assert cluster.runs == ["running"]
    cluster.worker.start()
    assert cluster.api.wait_until_finished(queued)["state"] == "completed"
    wait_until(
        lambda: not list(cluster.worker.state.glob("workers/local/spool/*")), "an empty spool"
    )


@pytest.mark.parametrize("limit", ["deadline", "second signal"])
def test_a_draining_worker_cancels_commands_at_the_timeout_or_a_second_signal(harness, limit):
    cluster = Cluster(
        harness, worker_flags=["--drain-timeout-ms", 100 if limit == "deadline" else 600_000]
    )
    running = cluster.start_gated_command("running")
    cluster.worker.signal(signal.SIGTERM)
    if limit == "second signal":
        cluster.worker.wait_for_log("worker_draining")
        cluster.worker.signal(signal.SIGTERM)
    assert cluster.worker.wait() == 0
    document = cluster.api.wait_until_finished(running)
    assert (document["state"], document["result"]["stdout"]) == ("cancelled", "before\n")
