"""Contending calls are queued, and a failure reports whether anything ran."""

import random
import re
import resource
import shutil
from concurrent.futures import ThreadPoolExecutor
from itertools import accumulate

import psutil
import pytest

from tests.harness.api import QUEUE_WAIT
from tests.harness.waiting import is_alive, wait_until

WAIT_FOR_RELEASE = "until [ -e release ]; do sleep 0.02; done"


def test_seven_agents_share_four_slots_and_six_repositories_without_a_failure(harness):
    roots = [harness.create_repository(f"repo{number}") for number in range(6)]
    api = harness.start_up("--slots", "4", roots=roots).api
    timestamped_command = "echo $EPOCHREALTIME; git status --short; sleep 0.03; echo $EPOCHREALTIME"

    def run_agent(number):
        choose = random.Random(number).choice
        for _ in range(number, 680, 7):
            workspace = choose(roots).name
            start_time, end_time = map(
                float, api.run_for_stdout(timestamped_command, workspaceId=workspace).split()
            )
            yield workspace, start_time, end_time

    with ThreadPoolExecutor(7) as pool:
        runs = [run for runs in pool.map(lambda n: list(run_agent(n)), range(7)) for run in runs]

    def get_max_concurrency(runs):
        events = sorted([(run[1], 1) for run in runs] + [(run[2], -1) for run in runs])
        return max(accumulate(delta for _, delta in events))

    assert len(runs) == 680
    assert get_max_concurrency(runs) == 4
    for root in roots:
        assert get_max_concurrency([run for run in runs if run[0] == root.name]) == 1


def exhaust_file_descriptors(worker):
    """Prevent `worker` from opening file descriptors. Return a function that undoes this."""
    limits = resource.prlimit(worker.pid, resource.RLIMIT_NOFILE)
    resource.prlimit(worker.pid, resource.RLIMIT_NOFILE, (3, limits[1]))
    return lambda: resource.prlimit(worker.pid, resource.RLIMIT_NOFILE, limits)


def test_a_call_waits_while_no_executor_can_start_and_fails_after_its_queue_timeout(harness):
    gateway = harness.start_gateway(env={"JOB_TIMEOUT": "1500"})
    worker = harness.start_worker(
        harness.pair(gateway),
        roots=[harness.create_repository(), harness.create_repository("other")],
    )
    restore_limit = exhaust_file_descriptors(worker)
    queued = gateway.api.start("echo queued >> runs", workspaceId="other")

    rejected = gateway.api.call_command("echo refused >> runs", {QUEUE_WAIT: "300"})
    assert (rejected.status, rejected.code) == (503, "WORKSPACE_EXECUTOR_BUSY")
    assert (rejected.json["outcome"], rejected.json["retryable"]) == ("not_started", True)
    assert rejected.headers["Retry-After"] == "1"
    assert gateway.api.get_operation(queued)["state"] == "queued"

    restore_limit()
    assert gateway.api.wait_until_finished(queued)["result"]["exitCode"] == 0
    assert (harness.directory / "other/runs").read_text() == "queued\n"
    assert (
        gateway.api.wait_until_finished(gateway.api.start("ls"))["result"]["stdout"]
        == "README.md\n"
    )


def test_a_call_whose_queue_wait_ends_never_runs_and_keeps_its_position_if_repeated(harness):
    up = harness.start_up()
    api = up.api
    blocker = api.start(WAIT_FOR_RELEASE)
    rejected = api.call_command("echo first >> runs", {QUEUE_WAIT: "100"})
    assert (rejected.status, rejected.code) == (503, "WORKSPACE_QUEUE_TIMEOUT")
    assert (rejected.json["outcome"], rejected.headers["Retry-After"]) == ("not_started", "1")
    assert (
        api.call_command("echo never >> runs", {QUEUE_WAIT: "1"}).code == "WORKSPACE_QUEUE_TIMEOUT"
    )

    later = api.start("echo later >> runs")
    repeated = api.send_command("echo first >> runs")
    wait_until(lambda: api.get_operation(later)["queuePosition"] == 2, "the repeat to go first")
    assert api.get_operation(later)["blockedBy"] == blocker
    (up.root / "release").touch()
    assert repeated.read_response().expect_json()["exitCode"] == 0
    assert api.run_for_stdout("cat runs") == "first\nlater\n"

    line = re.search(f"event=waiting id={later} .*", up.log)[0]
    assert "key=local/repo via=execute" in line
    assert f"behind_id={blocker} behind_key=local/repo behind_via=execute" in line


@pytest.mark.parametrize("script", [None, "#!/bin/sh\necho 'bwrap: no permission' >&2; exit 1\n"])
def test_a_missing_or_broken_bubblewrap_is_command_unavailable_until_repaired(harness, script):
    bin_directory = harness.directory / "bin"
    bin_directory.mkdir()
    for name in ("bash", "git", "python3"):
        (bin_directory / name).symlink_to(shutil.which(name, path="/usr/bin:/bin"))
    if script:
        (bin_directory / "bwrap").write_text(script)
        (bin_directory / "bwrap").chmod(0o755)
    up = harness.start_up(env={"PATH": bin_directory})

    rejected = up.api.call_command("echo > ran")
    assert (rejected.status, rejected.code) == (503, "COMMAND_UNAVAILABLE")
    assert (rejected.json["outcome"], rejected.json["retryable"]) == ("not_started", False)
    assert "bubblewrap" in rejected.json["error"].lower()
    assert "Retry-After" not in rejected.headers

    (bin_directory / "bwrap").unlink(missing_ok=True)
    (bin_directory / "bwrap").symlink_to(shutil.which("bwrap"))
    assert up.api.run_for_stdout("echo *") == "README.md\n"


def test_a_worker_killed_in_mid_command_is_outcome_unknown_and_serves_again(harness):
    gateway = harness.start_gateway()
    worker = harness.start_worker(harness.pair(gateway))
    waiting = gateway.api.send_command(
        "echo ran >> runs; echo before; sleep 600", timeoutMs=120_000
    )
    (document,) = wait_until(lambda: gateway.api.list_operations(state="running"))
    gateway.api.wait_for_output(document["operationId"], "before")
    sandbox_processes = psutil.Process(worker.pid).children(recursive=True)

    worker.kill()
    wait_until(
        lambda: not any(is_alive(process) for process in sandbox_processes), "its sandbox to exit"
    )
    worker.start()
    response = waiting.read_response()
    assert (response.status, response.code) == (500, "OUTCOME_UNKNOWN")
    assert (response.json["outcome"], response.json["retryable"]) == ("unknown", False)
    assert gateway.api.get_output(response.id) == b"before\n"
    assert gateway.api.run_for_stdout("cat runs") == "ran\n"


def test_a_full_queue_is_rejected_with_the_error_that_librechat_retries(harness):
    api = harness.start_up("--max-queued-per-principal", "2").api
    api.wait_for_state(api.start(WAIT_FOR_RELEASE), "running")
    keyed = {"Idempotency-Key": "kept"}
    queued = [api.start("true", keyed), api.start("true")]

    rejected = api.call_command("true")
    assert (rejected.status, rejected.code, rejected.json["error"]) == (
        429,
        "WORKER_QUEUE_FULL",
        "rate_limited",
    )
    assert "--max-queued-per-principal" in rejected.json["message"]
    assert api.start("true", keyed) == queued[0]
    assert api.call_tool("read_file", path="README.md").expect_json()["content"] == "# repo"


def test_a_detached_command_takes_neither_the_lock_nor_a_slot(harness):
    api = harness.start_up("--slots", "1").api
    detached = api.start(WAIT_FOR_RELEASE, detached=True)
    api.wait_for_state(detached, "running")
    (workspace,) = api.list_workspaces()
    assert (workspace["slotsInUse"], workspace["detachedSlotsInUse"]) == (0, 1)
    api.run_for_stdout("touch release")
    assert api.wait_until_finished(detached)["result"]["exitCode"] == 0
