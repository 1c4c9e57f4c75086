"""A full disk. The daemon's state directory is a 24 MiB tmpfs in a private mount namespace."""

from contextlib import suppress
from pathlib import Path

from tests.harness.cluster import build_gated_command
from tests.harness.tmpfs import Tmpfs
from tests.harness.waiting import wait_until

EXPECTED_OUTPUT = "before\nafter\n" + "".join(f"{number}\n" for number in range(1, 200_001))


def mount_tmpfs(harness, state):
    return harness.register_cleanup(Tmpfs(state, "size=24m"))


def fill_disk(daemon):
    """Fill the tmpfs of `daemon` and return the path of the file that fills it."""
    filler_path = Path(f"/proc/{daemon.pid}/root{daemon.state}/filler")
    with suppress(OSError), filler_path.open("wb", buffering=0) as file:
        for _ in range(24):
            file.write(bytes(2**20))
    return filler_path


def assert_store_unavailable(response):
    assert (response.code, response.json["outcome"]) == ("STORE_UNAVAILABLE", "not_started")


def test_a_gateway_with_a_full_disk_rejects_new_work_and_loses_none(harness):
    state = harness.make_unique_path("state")
    gateway = harness.start_gateway(state=state, prefix=mount_tmpfs(harness, state).prefix)
    api, root = gateway.api, harness.start_worker(harness.pair(gateway)).root
    running = api.start(f"{build_gated_command('running')}; seq 200000")
    queued = api.start("echo queued >> runs")
    api.wait_for_output(running, "before")
    filler_path = fill_disk(gateway)
    assert_store_unavailable(api.call_command("echo refused >> runs"))
    (root / "running.go").touch()
    gateway.wait_for_log("dispatcher_stopped")
    assert_store_unavailable(api.call_command("echo refused >> runs", {"Idempotency-Key": "k"}))
    assert api.get_operation(running)["state"] == "running"
    filler_path.unlink()
    assert api.wait_until_finished(running)["state"] == "completed"
    assert api.get_output(running).decode() == EXPECTED_OUTPUT
    assert api.wait_until_finished(queued)["state"] == "completed"
    api.run_for_stdout("echo again >> runs")
    assert (root / "runs").read_text().split() == ["running", "queued", "again"]


def test_a_worker_with_a_full_disk_runs_commands_and_loses_no_output(harness):
    gateway = harness.start_gateway()
    api, state = gateway.api, harness.pair(gateway)
    worker = harness.start_worker(state, prefix=mount_tmpfs(harness, state).prefix)
    running = api.start(f"{build_gated_command('running')}; seq 200000")
    api.wait_for_output(running, "before")
    filler_path = fill_disk(worker)
    (worker.root / "running.go").touch()
    assert api.wait_until_finished(running)["result"]["stdout"].endswith("\n200000\n")
    assert api.get_output(running).decode() == EXPECTED_OUTPUT
    api.run_for_stdout("echo full >> runs")
    api.call_tool("write_file", path="written", content="text").expect_json()
    api.call_tool("read_file", path="README.md").expect_json()
    filler_path.unlink()
    api.run_for_stdout("echo again >> runs")
    assert (worker.root / "runs").read_text().split() == ["running", "full", "again"]
    wait_until(lambda: not list(filler_path.parent.glob("workers/local/spool/*")), "an empty spool")
