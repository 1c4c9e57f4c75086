"""What a workspace's history records under `.worktrees`."""

import pytest

from tests.worker.history.support import CREATE_REPOSITORY, get_reasons

IGNORE_LANES = "echo .worktrees/ >> .gitignore; git commit -qam 2"


@pytest.fixture
def main(create_checkout):
    return create_checkout(CREATE_REPOSITORY + IGNORE_LANES)


@pytest.mark.parametrize(
    "command",
    [
        "rm -rf .worktrees",
        "git clean -qxdff",
        "git worktree remove --force .worktrees/one",
        "cd .worktrees/one; git reset -q --hard; git clean -qfd",
    ],
)
def test_undo_restores_the_uncommitted_work_of_a_lane(main, command):
    lane = main.create_lane("one")
    lane.run("echo staged >> b.txt; git add b.txt; echo draft > draft.txt")
    expected = main.read_tree(), lane.read_git_state()
    main.run(command)
    assert main.undo().not_restored == ()
    assert (main.read_tree(), lane.read_git_state()) == expected


def test_a_lane_has_the_ignore_rules_of_its_own_checkout(main):
    lane = main.create_lane("one")
    main.run_external("mkdir -p .git/info; printf 'cache/\nvendor/\n' > .git/info/exclude")
    lane.run("for d in node_modules cache vendor; do mkdir $d; echo 1 > $d/f; done")
    lane.run("git add -f vendor")
    main.run("rm -rf .worktrees")
    assert get_reasons(main.undo()) == {
        ".worktrees/one/node_modules": "ignored_directory",
        ".worktrees/one/cache": "ignored_directory",
    }
    assert lane.read_text("vendor/f") == "1\n"


def test_since_keeps_the_work_of_lanes(main):
    old_lane = main.create_lane("old")
    first = main.run("echo main > b.txt; rm .worktrees/old/src/a.txt")
    new_lane = main.create_lane("new")
    main.run("git worktree add -q -b added .worktrees/added")
    for lane in old_lane, new_lane:
        lane.run("echo lane > b.txt; echo draft > draft.txt")
    expected = new_lane.read_tree()
    main.undo(first, since=True)
    assert main.read_text("b.txt") == "b\n"
    assert old_lane.read_git_state().endswith(" M b.txt\n?? draft.txt\n")
    assert old_lane.read_text("src/a.txt").startswith("1\n")
    assert new_lane.read_tree() == expected
    assert main.run_external("git -C .worktrees/added status --porcelain") == ""


def test_a_job_is_not_credited_with_a_concurrent_operation_in_a_lane(main):
    busy_lane, _ = main.create_lane("busy"), main.create_lane("idle")
    job = main.begin("job")
    busy_lane.run("echo lane > b.txt")
    main.run_external("echo job > .worktrees/idle/b.txt")
    assert main.finish(job).paths == (".worktrees/idle/b.txt",)


def test_deleting_a_lane_with_a_running_job_can_be_undone(main):
    lane = main.create_lane("one")
    lane.run("echo draft > draft.txt")
    lane.begin("job")
    main.run("rm -rf .worktrees")
    main.undo()
    assert lane.read_text("draft.txt") == "draft\n"


def test_lanes_that_would_need_large_full_scans_are_left_out(create_checkout):
    main = create_checkout(
        "mkdir -p .worktrees/one; cd .worktrees/one; touch $(seq 50)",
        max_watches=20,
        max_unwatched_lane_paths=20,
    )
    main.run("true")
    assert main.history.get_status(main.key).full_scan_reason is None
    main.run("rm -rf .worktrees")
    assert get_reasons(main.undo()) == {".worktrees": "ignored_directory"}
