"""The product's own data, or a command, fills a small tmpfs that holds the state directory."""

import itertools
import subprocess
from contextlib import suppress

import pytest

from tests.end_to_end.programs.program_client import post_files
from tests.harness.tmpfs import Tmpfs
from tests.harness.waiting import wait_until
from workbridge import Client, NotStarted

MIB = 2**20


def fill_disk(disk, inodes):
    """Take every free block of `disk` or, with `inodes`, every free inode."""
    with suppress(OSError):
        for index in itertools.count():
            (disk.path / f"filler-{index}").write_bytes(b"" if inodes else bytes(MIB))


def create_disk(harness, options):
    return harness.register_cleanup(Tmpfs(harness.make_unique_path("disk"), options))


def start_up_on(harness, disk):
    """Start `up` with its state and its workspace on `disk`."""
    root = disk.mount_point / "repo"
    subprocess.run([*disk.prefix, "git", "init", "-q", root], check=True)
    gateway = harness.start_up(roots=[root], state=disk.mount_point / "state", prefix=disk.prefix)
    wait_until((disk.path / "state/reserve/0").exists, "the reserve")
    return gateway


@pytest.mark.parametrize(
    ("directory", "fill_command"),
    [
        ("/tmp", "head -c 100M /dev/zero > big"),
        (".", "head -c 100M /dev/zero > big"),
        ("~", "mkdir big; i=0; while : > big/$((i++)); do :; done; false"),
    ],
    ids=["tmp", "workspace", "inodes in home"],
)
def test_a_command_fills_the_disk_and_rm_works_after_a_restart(harness, directory, fill_command):
    disk = create_disk(harness, "size=48m,nr_inodes=2000")
    gateway = start_up_on(harness, disk)
    api = gateway.api
    sleeper = api.start("echo ready; sleep 600", detached=True)
    api.wait_for_output(sleeper, "ready")
    result = api.run(f"mkdir .vscode; echo [] > .vscode/tasks.json; cd {directory}; {fill_command}")
    assert "its new content is quarantined" in result["stderr"]
    assert (result["exitCode"], "No space left" in result["stderr"]) == (1, True), result
    api.cancel(sleeper)
    api.wait_for_state(sleeper, "cancelled")
    assert len(api.list_operations()) == 2
    if directory == "/tmp":
        doctor = harness.create_daemon(
            type(gateway), ["doctor"], gateway.state, prefix=disk.prefix
        ).start(wait=False)
        assert doctor.wait() == 1
        assert f"The disk of {gateway.state} is full" in doctor.log
        assert "The disk of the gateway's database is full" in doctor.log
    if directory == ".":
        gateway.kill()
    else:  # A graceful stop deletes some files.
        gateway.stop()
        fill_disk(disk, inodes=directory == "~")
    gateway.start()
    api.run_for_stdout(f"rm -r {directory}/big")
    api.run_for_stdout("head -c 10M /dev/zero > /tmp/fits")


def test_a_command_that_keeps_the_disk_full_can_be_cancelled_and_output_is_counted(harness):
    disk = create_disk(harness, "size=48m")
    api = start_up_on(harness, disk).api
    loop = "cat /dev/zero > /tmp/big; while sleep 0.01; do cat /dev/zero >> /tmp/big 2>&-; done"
    filler = api.start(loop, detached=True)
    wait_until(lambda: not disk.free_bytes, "a full disk")
    flood = api.call_command("yes | head -c 8M", maxOutputBytes=MIB)
    assert len(flood.expect_json()["stdout"]) > MIB // 2
    assert api.get_operation(flood.id, cursor=4 * MIB)["output"]["omittedBytes"]
    for _ in range(60):  # More than the reserves hold, unless their space is reused.
        assert len(api.run_for_stdout("yes | head -c 30000")) == 30000
    api.cancel(filler)
    api.wait_for_state(filler, "cancelled")
    api.run_for_stdout("rm /tmp/big")


def test_no_number_of_calls_on_a_full_disk_excludes_rm(harness):
    disk = create_disk(harness, "size=16m")  # Each reserve has 1 MiB.
    api = start_up_on(harness, disk).api
    api.run("cat /dev/zero > /tmp/big")
    fill_disk(disk, inodes=False)
    command = ": " + "x" * 6000  # Its row takes about 10 KiB.

    def call_with_key(index):
        return api.call_command(command, {"Idempotency-Key": f"key-{index}"})

    first = wait_until(lambda: (response := call_with_key(0)).status == 200 and response, "a call")
    accepted_count = 1
    while (rejected := call_with_key(accepted_count)).status == 200:
        accepted_count += 1
        assert accepted_count < 300
    assert (rejected.code, rejected.json["outcome"]) == ("KEY_UNAVAILABLE", "not_started")
    with Client(api.url, api.token) as client:
        workspace = client.workspace()
        with pytest.raises(NotStarted, match="cannot store an idempotency key"):
            workspace.run(command, idempotency_key="chosen")
        for _ in range(30):  # Twice what the rest of the reserve holds.
            assert workspace.run(command).exit_code == 0
        for _ in range(100):  # Their audit entries would fill the reserve.
            api.call_tool("search_text", query="x" * 2000).expect_json()
        assert call_with_key(0).id == first.id
        assert workspace.run("rm /tmp/big").exit_code == 0
    wait_until(lambda: call_with_key("last").status == 200, "a call with a key")
    entries = api.get("/audit", limit=1000).expect_json()["entries"]
    names = [entry.get("operation") for entry in entries]
    assert names.count("search_text") == 100
    assert names.count("execute_command") == 1 + accepted_count + 30 + 2


def test_uploads_and_results_cannot_fill_the_disk_for_good(harness):
    disk = create_disk(harness, "size=48m")
    flags = "--upload-retention-ms=8000", "--retention-ms=2000"
    gateway = harness.start_gateway(*flags, state=disk.mount_point / "state", prefix=disk.prefix)
    harness.start_worker(harness.pair(gateway))
    api = gateway.api

    def upload_file(size):
        return post_files(api, {"file": bytes(size)}, kind="user", id="anything")

    upload_file(10 * MIB).expect_json()
    rejected = upload_file(36 * MIB)
    assert rejected.code == "STORE_UNAVAILABLE"
    assert "database is full" in rejected.json["error"]
    wait_until(lambda: disk.free_bytes > 32 * MIB, "the database to return its space")
    command = "printf %1000000s"
    for _ in range(20):
        wait_until(
            lambda: api.call_command(command, maxOutputBytes=MIB).status == 200,
            "a call to be accepted",
        )
