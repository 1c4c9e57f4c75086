"""SIGKILL of a real worker, during a command and during an undo."""

import signal

import pytest

from tests.harness.cluster import list_descendants, wait_until_exited
from tests.worker.history.support import GIT_STATE, read_tree, run_shell
from workbridge import Client

FILE_COUNT = 100
# Loaded into the worker. While the trigger file exists, an undo dies half-way through its renames.
KILL_HOOK = """
import os, sys

def kill_before_rename(event, arguments):
    if event == "os.rename" and arguments[1] == b"50" and os.path.exists({trigger!r}):
        os.kill(os.getpid(), 9)

sys.addaudithook(kill_before_rename)
"""


@pytest.fixture(scope="module")
def gateway(module_harness):
    return module_harness.start_gateway()


@pytest.fixture(scope="module")
def worker(module_harness, gateway):
    data_directory = module_harness.create_repository() / "data"
    data_directory.mkdir()
    for index in range(FILE_COUNT):
        (data_directory / str(index)).write_text(f"{index}\n")
    directory = module_harness.directory / "hook"
    directory.mkdir()
    trigger = directory / "trigger"
    (directory / "sitecustomize.py").write_text(KILL_HOOK.format(trigger=str(trigger)))
    worker = module_harness.start_worker(
        module_harness.pair(gateway), env={"PYTHONPATH": directory}
    )
    worker.kill_trigger = trigger
    return worker


@pytest.fixture
def workspace(gateway):
    with Client(gateway.url, gateway.api.token) as client:
        yield client.workspace("repo")


def read_state(root):
    return read_tree(root), run_shell(root, GIT_STATE)


def test_a_command_that_was_killed_with_its_worker_can_be_undone(gateway, worker, workspace):
    expected_state = read_state(worker.root)
    operation = workspace.start("rm -rf ./* .git/{objects,refs}; echo deleted; sleep 100")
    gateway.api.wait_for_output(operation.id, "deleted")
    processes = list_descendants(worker)
    worker.kill()
    wait_until_exited(processes)
    worker.start()
    assert operation.join().error.code == "OUTCOME_UNKNOWN"
    [entry] = workspace.list_changes().entries
    assert (entry.operation_id, entry.status) == (operation.id, "interrupted")
    workspace.undo()
    assert read_state(worker.root) == expected_state


def test_an_interrupted_undo_is_completed_at_the_next_start(gateway, worker, workspace):
    expected_state = read_state(worker.root)
    workspace.run("rm -r data").check()
    worker.kill_trigger.touch()
    headers = {"Prefer": "respond-async, wait=0"}
    undo_id = gateway.api.call_tool("undo", headers).expect_json(202)["operationId"]
    assert worker.wait() == -signal.SIGKILL
    assert 0 < len(list(worker.root.glob("data/[0-9]*"))) < FILE_COUNT
    worker.kill_trigger.unlink()
    worker.start()
    assert gateway.api.wait_until_finished(undo_id)["error"]["code"] == "OUTCOME_UNKNOWN"
    assert workspace.list_changes().entries[0].status == "finished"
    assert read_state(worker.root) == expected_state
