"""A write that gets no thread is reported as `not_started`, and does not run later."""

import os
import resource
import subprocess

import psutil
import pytest

from tests.harness.api import QUEUE_WAIT
from tests.harness.waiting import wait_until

# RLIMIT_NPROC does not apply to root. The capability keeps this test's files and Python accessible.
UNPRIVILEGED_PREFIX = (
    [
        *("setpriv", "--reuid=65534", "--regid=65534", "--clear-groups"),
        *("--inh-caps=+dac_override", "--ambient-caps=+dac_override"),
    ]
    if os.geteuid() == 0
    else []
)


def set_process_limit(pid, soft_limit):
    limit_option = f"--nproc={'unlimited' if soft_limit < 0 else soft_limit}:"
    subprocess.run([*UNPRIVILEGED_PREFIX, "prlimit", f"--pid={pid}", limit_option], check=True)


def occupy_idle_threads(up):
    """Start incomplete uploads, until one of them needs a new thread. Return their requests."""
    process, requests = psutil.Process(up.pid), []
    initial_thread_ids = {thread.id for thread in process.threads()}
    while {thread.id for thread in process.threads()} <= initial_thread_ids:
        path = f"/workspace-tools/transfers/{len(requests):016}"
        requests.append(up.api.send("PUT", path, b"x", {"Content-Length": "2"}))
        wait_until(lambda: count_upload_files(up.pid) == len(requests))
    return requests


def count_upload_files(pid):
    return sum("/staging/" in os.path.realpath(entry) for entry in os.scandir(f"/proc/{pid}/fd"))


@pytest.mark.parametrize(
    ("operation", "fields"),
    [("edit_file", {"oldText": "old", "newText": "new"}), ("write_file", {"content": "new"})],
)
def test_a_write_at_the_process_limit_never_runs(harness, tmp_path, operation, fields):
    (root := tmp_path / "workspace").mkdir()
    (root / "f").write_text("old")
    if UNPRIVILEGED_PREFIX:
        os.chown(root / "f", 65534, 65534)  # the worker does not replace another user's file
    up = harness.start_up(
        "--no-allow-workspace-commands",
        roots=[root],
        prefix=UNPRIVILEGED_PREFIX,
        env={"HOME": harness.make_unique_path("home")},
    )
    upload_requests = occupy_idle_threads(up)

    set_process_limit(up.pid, 1)
    error = up.api.call_tool(operation, {QUEUE_WAIT: "500"}, path="f", **fields).json
    set_process_limit(up.pid, resource.getrlimit(resource.RLIMIT_NPROC)[0])
    assert error["outcome"] == "not_started", error

    up.api.call_tool("write_file", path="later", content="later").expect_json()
    assert (root / "f").read_text() == "old"
    up.api.call_tool(operation, path="f", **fields).expect_json()
    assert (root / "f").read_text() == "new"

    for request in upload_requests:
        request.drop()
    wait_until(lambda: not count_upload_files(up.pid), "the dropped uploads to end")
