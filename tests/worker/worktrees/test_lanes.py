"""Lanes: validating a linked git worktree, and reading its HEAD without running git."""

import os
from contextlib import ExitStack

import pytest

from tests.worker.sandbox_fixture import create_repository, open_sandbox_fixture, run_git
from workbridge.protocol.claims import IsolationKey
from workbridge.protocol.errors import Failure
from workbridge.protocol.results import LaneGit
from workbridge.worker.workdir import Workdir
from workbridge.worker.worktrees import WorktreeResolver
from workbridge.worker.worktrees.metadata import read_head, verify_lane
from workbridge.worker.worktrees.settings import WorktreeSettings

LANE_KEY = IsolationKey("app", worktree="one")


@pytest.fixture
def source(tmp_path):
    source = create_repository(tmp_path / "app")
    run_git(source, "worktree", "add", "-q", "-b", "topic/one", ".worktrees/one")
    return source


def replace_with_symlink(path):
    path.symlink_to(path.rename(path.with_name("moved")))


@pytest.mark.parametrize(
    ("path", "corrupt"),
    [
        (".worktrees", replace_with_symlink),
        (".worktrees/one", replace_with_symlink),
        (".git/worktrees/one", replace_with_symlink),
        (".worktrees/one/.git", os.unlink),
        (".worktrees/one/.git", lambda path: (path.unlink(), os.mkfifo(path))),
        (".worktrees/one/.git", lambda path: path.write_text("gitdir: /elsewhere")),
        (".git/worktrees/one/gitdir", lambda path: path.write_text("/elsewhere/.git")),
        (".git/worktrees/one/commondir", lambda path: path.write_text("../../..")),
    ],
)
def test_only_a_valid_linked_worktree_is_a_lane(source, path, corrupt):
    verify_lane(source, "one")
    corrupt(source / path)
    with pytest.raises(Failure, match="not a linked worktree") as raised:
        verify_lane(source, "one")
    assert raised.value.code == "INVALID_REQUEST"


async def test_recreated_lane_gets_a_new_sandbox(tmp_path, source):
    async with open_sandbox_fixture(tmp_path) as fixture:
        resolver = WorktreeResolver(fixture.sandboxes)
        resolver.prepare_update(WorktreeSettings(linked_worktree_lanes=True), [], ExitStack())()
        for branch in ("two", "three"):
            async with resolver.use_workdir(fixture.workdir, LANE_KEY, "ada", pytest.fail) as lane:
                await fixture.get_output(
                    "mkdir /tmp/mark && git commit -qm Work --allow-empty", lane
                )
            run_git(source, "worktree", "remove", lane.root)
            run_git(source, "worktree", "add", "-q", "-b", branch, lane.root)
        assert run_git(source, "log", "-1", "--format=%s", "two") == "Work"


def test_read_head_agrees_with_git(source):
    lane = Workdir(LANE_KEY, source / ".worktrees/one", "app", parent_checkout=source)
    run_git(lane.root, "commit", "-qm", "Work", "--allow-empty")
    head = run_git(lane.root, "rev-parse", "HEAD")
    for command, expected in [
        ("status", LaneGit("topic/one", head)),
        ("pack-refs --all", LaneGit("topic/one", head)),
        ("checkout -q --detach", LaneGit(None, head)),
        ("checkout -q --orphan né", LaneGit("né", None)),
    ]:
        run_git(lane.root, *command.split())
        assert read_head(lane) == expected


def test_read_head_rejects_symlinks_and_path_traversal(source):
    workdir = Workdir(IsolationKey("app"), source, "app")
    assert read_head(workdir).branch == "main"
    replace_with_symlink(source / ".git/refs/heads/main")
    assert read_head(workdir) is None
    (source / ".git/HEAD").write_text("ref: refs/heads/../heads/moved\n")
    assert read_head(workdir) is None
