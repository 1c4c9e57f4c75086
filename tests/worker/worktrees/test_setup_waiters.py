"""Operations that wait for a worktree's setup do not delay those of other workspaces."""

import pytest

from tests.harness.api import EXECUTE
from tests.harness.waiting import wait_until

# The setup of a new worktree blocks until the test creates `continue` in it.
BLOCKING_SETUP = "app=touch blocked; until [ -e continue ]; do sleep 0.05; done"
READ_POOL_SIZE = 16
SLOT_COUNT = 2


@pytest.fixture(scope="module")
def up(module_harness):
    worktree_root = module_harness.directory / "trees"
    up = module_harness.start_up(
        *("--conversation-worktree-root", worktree_root, "--setup", BLOCKING_SETUP),
        *("--slots", SLOT_COUNT),
        roots=[module_harness.create_repository(name) for name in ("app", "other")],
    )
    up.worktree_root = worktree_root
    return up


def wait_for_blocked_setups(up, count):
    def list_markers():
        markers = list(up.worktree_root.glob("*/checkout/blocked"))
        return len(markers) == count and markers

    return wait_until(list_markers, f"{count} setup commands to start")


def unblock_setups(markers):
    for marker in markers:
        marker.rename(marker.with_name("continue"))


def test_waiting_reads_do_not_occupy_the_read_pool(up):
    body = up.api.build_body("read_file", path="README.md", workspaceInstanceId="a" * 64)
    requests = [up.api.send("POST", EXECUTE, body) for _ in range(READ_POOL_SIZE + 4)]
    markers = wait_for_blocked_setups(up, 1)
    try:
        response = up.api.call_tool("read_file", path="README.md", workspaceId="other")
        assert response.expect_json()["content"] == "# other"
    finally:
        unblock_setups(markers)
    for request in requests:
        assert request.read_response().expect_json()["content"] == "# app"


def test_waiting_commands_do_not_occupy_slots_and_run_once_in_order(up):
    conversations = [{"workspaceInstanceId": str(index) * 64} for index in range(SLOT_COUNT)]
    operation_ids = [up.api.start("echo first >> runs", **fields) for fields in conversations]
    follower_id = up.api.start("echo second >> runs; cat runs", **conversations[0])
    markers = wait_for_blocked_setups(up, SLOT_COUNT)
    try:
        assert up.api.run_for_stdout("cat README.md", workspaceId="other") == "# other\n"
        up.api.cancel(operation_ids[1])
        assert up.api.wait_until_finished(operation_ids[1])["state"] == "cancelled"
    finally:
        unblock_setups(markers)
    assert up.api.wait_until_finished(follower_id)["result"]["stdout"] == "first\nsecond\n"
    up.api.run_for_stdout("test ! -e runs", **conversations[1])
