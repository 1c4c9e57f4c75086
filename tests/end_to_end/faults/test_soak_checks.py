"""Each check of the fault test fails when its promise is broken."""

import random
import subprocess
import sys
from contextlib import closing
from dataclasses import replace
from functools import partial
from types import SimpleNamespace

import psutil
import pytest

from tests.end_to_end.faults.callers import BACKGROUND_PROCESS_NAME, Call
from tests.end_to_end.faults.soak import streams
from tests.end_to_end.faults.soak.command_audit import CommandAudit, check_call
from tests.end_to_end.faults.soak.deployment import IGNORED_DIRECTORY, Deployment
from tests.end_to_end.faults.soak.faults import check_download
from tests.end_to_end.faults.soak.isolation import LogReader, PrivateDisk
from tests.end_to_end.faults.soak.resources import MIN_SAMPLE_COUNT, ResourceLevels
from tests.end_to_end.faults.soak.runner import check_no_background_process
from tests.end_to_end.faults.soak.undo import undo_command
from tests.harness.daemons import OWNER_TOKEN
from tests.harness.waiting import wait_until
from workbridge import AsyncClient, AsyncOperation, AsyncWorkspace, NotStarted
from workbridge.link.stream import Stream

CALL = replace(
    Call.create_random("call-1", ["repo"], random.Random(0), lifetime_seconds=1e9),
    id="op_1",
    reported_outcome="completed",
)
COMPLETED = {"operationId": "op_1", "state": "completed", "output": {"stdout": CALL.stdout}}
# It executes each line of its input.
LEAKING_PROGRAM = """
import os, subprocess, sys
leaked = []
for line in sys.stdin:
    leaked.append(eval(line))
    print(flush=True)
"""


def build_failed_document(outcome):
    return {"operationId": "op_1", "state": "failed", "error": {"outcome": outcome}}


@pytest.mark.parametrize(
    ("call", "run_count", "documents", "expected_message"),
    [
        (CALL, 2, [COMPLETED], "ran twice"),
        (replace(CALL, expires_at=0), 2, [], "ran twice"),
        (CALL, 1, [COMPLETED, COMPLETED], "accepted twice"),
        (CALL, 1, [], "missing from the store"),
        (CALL, 0, [COMPLETED], "did not run"),
        (CALL, 1, [COMPLETED | {"output": {"stdout": CALL.stdout[:-1]}}], "lacks output"),
        (replace(CALL, reported_outcome="not_started"), 1, [COMPLETED], "ran, and"),
        (CALL, 1, [build_failed_document("not_started")], "ran, and"),
        (replace(CALL, id=None, reported_outcome="lost"), 1, [], "ran, and"),
        (CALL, 1, [build_failed_document("unknown")], "ended unknown"),
    ],
)
def test_a_false_outcome_is_detected(call, run_count, documents, expected_message):
    assert check_call(CALL, 1, [COMPLETED], is_unknown_allowed=False) == "completed"
    with pytest.raises(AssertionError, match=expected_message):
        check_call(call, run_count, documents, is_unknown_allowed=False)


def test_a_command_that_runs_late_or_overlaps_another_is_detected(tmp_path):
    audit = CommandAudit([tmp_path])
    command = ["bash", "-c", replace(CALL, has_background_process=False).command]
    assert audit.check_effects([CALL]) == {}
    subprocess.run(command, cwd=tmp_path, capture_output=True)
    with pytest.raises(AssertionError, match="ran after"):
        audit.check_effects([])
    subprocess.run(["flock", "lock", *command], cwd=tmp_path, capture_output=True)
    with pytest.raises(AssertionError, match="overlapped"):
        audit.check_effects([])


@pytest.mark.parametrize(("data", "is_complete"), [(b"ab", True), (b"ax", False)])
def test_a_wrong_download_is_detected(data, is_complete):
    with pytest.raises(AssertionError, match="stalled download"):
        check_download(data, b"abc", is_complete)


@pytest.fixture
async def workspace(up):
    (up.root / IGNORED_DIRECTORY).mkdir(exist_ok=True)
    async with AsyncClient(up.url, OWNER_TOKEN) as client:
        yield client.workspace()


def flip_last_bit(data):
    return data and bytes([*data[:-1], data[-1] ^ 1])


@pytest.mark.parametrize(
    ("scenario", "owner", "method_name", "expected_message"),
    [
        (streams.pipe_stdin, AsyncOperation, "write", "stdin"),
        (streams.copy_file, Stream, "write", "an upload"),
        (streams.copy_file, Stream, "read", "a download"),
        (streams.forward_port, Stream, "read", "a forwarded connection"),
        (streams.attach_terminal, Stream, "write", "a terminal"),
    ],
)
async def test_one_wrong_bit_in_a_stream_is_detected(
    up, workspace, monkeypatch, scenario, owner, method_name, expected_message
):
    original = getattr(owner, method_name)

    async def corrupt_data(self, *data):
        result = await original(self, *map(flip_last_bit, data))
        return flip_last_bit(result)

    monkeypatch.setattr(owner, method_name, corrupt_data)
    monkeypatch.setattr(streams, "PAUSE_SECONDS", 0)
    with pytest.raises(AssertionError, match=f"{expected_message}.* wrong bytes"):
        await scenario(workspace, up.root, random.Random(1))


async def undo_one_path(undo, workspace, operation_id):
    return await undo(workspace, operation_id, paths=["README.md"])


async def undo_and_deny_it(undo, workspace, operation_id):
    await undo(workspace, operation_id)
    raise NotStarted("false", "STORE_UNAVAILABLE")


async def lose_the_history(undo, workspace, operation_id):
    return await undo(workspace, "op_" + "0" * 29)


@pytest.mark.parametrize(
    ("faulty_undo", "expected_message"),
    [
        (undo_one_path, "did not restore"),
        (undo_and_deny_it, "changed files"),
        (lose_the_history, "cannot be undone"),
    ],
)
async def test_a_wrong_undo_is_detected(up, workspace, faulty_undo, expected_message):
    workspace.undo = partial(faulty_undo, AsyncWorkspace.undo, workspace)
    disk = SimpleNamespace(transition_count=0)
    with pytest.raises(AssertionError, match=expected_message):
        await undo_command(workspace, up.root, random.Random(1), disk)


def test_a_deployment_that_has_stopped_serving_is_detected(up):
    deployment = object.__new__(Deployment)
    deployment.api, deployment.daemons = up.api, {"gateway": up}
    assert deployment.run_probe("echo served", "repo") == "served\n"
    with pytest.raises(AssertionError, match="not being served"):
        deployment.run_probe(workspace_id="absent", timeout=0)
    (process := subprocess.Popen(["true"])).wait()
    deployment.daemons = {"worker": SimpleNamespace(process=process, log="")}
    with pytest.raises(AssertionError, match="the worker exited"):
        deployment.run_probe(workspace_id="repo")


def test_a_leaked_background_process_is_detected():
    with (
        subprocess.Popen([BACKGROUND_PROCESS_NAME], executable="cat", stdin=subprocess.PIPE) as cat,
        pytest.raises(AssertionError, match="leaked"),
    ):
        check_no_background_process([psutil.Process(cat.pid)])


@pytest.fixture
def disk(tmp_path):
    with closing(PrivateDisk(tmp_path / "state")) as disk:
        yield disk


@pytest.mark.parametrize(
    ("expression", "expected_resource"),
    [
        ("None", None),
        ("b'x' * 5 * 2**20", "memory"),
        ("[os.dup(0) for _ in range(4)]", "descriptors"),
        ("[os.fork() or os._exit(0) for _ in range(2)]", "processes"),
        (
            "os.system('for n in $(seq 10); do mount -t tmpfs -o size=4k a /dev/shm; done')",
            "mounts",
        ),
        ("open(f'{sys.argv[1]}/{len(leaked)}', 'wb').write(bytes(3 * 2**20))", "state directory"),
        ("open(f'{sys.argv[1]}/a.db-wal', 'ab').write(bytes(6 * 2**20))", "write-ahead log"),
    ],
)
def test_a_leak_is_detected(disk, tmp_path, expression, expected_resource):
    levels = ResourceLevels()
    argv = [*disk.prefix, sys.executable, "-IS", "-c", LEAKING_PROGRAM, tmp_path / "state"]
    with subprocess.Popen(
        argv, bufsize=0, stdin=subprocess.PIPE, stdout=subprocess.PIPE
    ) as process:
        for _ in range(MIN_SAMPLE_COUNT):
            process.stdin.write(f"{expression}\n".encode())
            assert process.stdout.readline()
            levels.sample_daemon("daemon", SimpleNamespace(pid=process.pid, disk=disk))
    if expected_resource:
        with pytest.raises(AssertionError, match=f"daemon: {expected_resource}"):
            levels.check_level()
    else:
        levels.check_level()


def test_a_filled_disk_rejects_a_write_until_it_is_freed(disk):
    with disk.fill(), pytest.raises(OSError, match="No space left"):
        (disk.path / "file").write_bytes(b"x")
    (disk.path / "file").write_bytes(b"x")


def test_a_stalled_log_reader_blocks_its_writer_and_loses_nothing(tmp_path):
    script = "import os; os.set_blocking(1, False); os.write(1, b'line')"
    with closing(LogReader(tmp_path / "log")) as reader:
        argv = [
            *reader.prefix,
            sys.executable,
            "-IS",
            "-c",
            f"try:\n {script}\nexcept: os._exit(3)",
        ]
        with reader.stall():
            assert subprocess.run(argv).returncode == 3
        wait_until(lambda: subprocess.run(argv).returncode == 0)
    assert (tmp_path / "log").read_bytes() == b"line"
