import pytest

from tests.worker.history.support import CREATE_REPOSITORY, get_reasons
from workbridge.worker.history.models import UndoConflictError

CREATE_WORK = f"""{CREATE_REPOSITORY}
    git checkout -qb topic; echo topic > topic.txt; git add -A; git commit -qm topic
    git tag -am tag v1; git checkout -q main; git gc -q; git commit -q --allow-empty -m second
    echo stashed >> b.txt; git stash -q
    echo staged >> b.txt; git add b.txt; echo unstaged >> src/a.txt; echo untracked > untracked
"""
PRUNE = "git reflog expire --expire=now --all; git gc -q --prune=now"


@pytest.mark.parametrize(
    "command",
    [
        "git reset -q --hard HEAD~; git clean -fdq",
        f"git branch -D topic; git tag -d v1; git stash clear; git reset -q --hard; {PRUNE}",
        "git stash -qu",
        "git commit -qa --amend -m rewritten; git remote add origin ../other",
        "rm -rf .git; git init -q",
        "chmod u+w .git/objects/pack/*; truncate -s 10 .git/objects/pack/*.pack .git/index",
    ],
)
def test_git_command_is_undone(create_checkout, command):
    checkout = create_checkout(CREATE_WORK)
    expected = checkout.read_git_state(), checkout.read_tree()
    checkout.run(command)
    assert checkout.summary.git_changed
    assert checkout.undo().not_restored == ()
    assert (checkout.read_git_state(), checkout.read_tree()) == expected


def test_deleted_project_is_restored_except_its_dependencies(create_checkout):
    checkout = create_checkout(
        f"""{CREATE_WORK}
        mkdir -p node_modules/left-pad; echo js > node_modules/left-pad/index.js
        echo dev.db >> .gitignore; echo rows > dev.db
        head -c 3000000 /dev/urandom > big; git add big; git commit -qm big big; git gc -q
        git rm -q big; git commit -qm small big
        """,
        max_file_bytes=100_000,
    )
    expected = checkout.read_git_state()
    checkout.run("rm -rf ./* .git")
    assert checkout.summary.warnings == (
        "not restorable (ignored directory deleted or replaced): 'node_modules'",
    )
    assert get_reasons(checkout.undo()) == {"node_modules": "ignored_directory"}
    assert checkout.read_git_state() == expected
    assert checkout.read_text("dev.db") == "rows\n"


@pytest.mark.parametrize(
    "setup",
    [
        CREATE_REPOSITORY,
        f"{CREATE_REPOSITORY} git update-index --index-version 4 --untracked-cache",
        f"{CREATE_REPOSITORY} echo > new; git add -N new",
        f"git init -q --object-format=sha256; {CREATE_REPOSITORY}",
    ],
)
def test_index_refresh_is_not_a_change_but_staging_is(create_checkout, setup):
    checkout = create_checkout(setup)
    index = (checkout.root / ".git/index").read_bytes()
    checkout.run("touch -d yesterday b.txt; git status")
    assert (checkout.root / ".git/index").read_bytes() != index
    assert not checkout.summary.has_changes
    checkout.run_external("echo 2 | tee -a b.txt src/a.txt")
    first = checkout.run("git add b.txt")
    checkout.run("git add src")
    assert checkout.undo(first).git_paths == (".git/index",)
    assert checkout.run_external("git fsck; git diff --cached --name-only").endswith("src/a.txt\n")
    assert " M b.txt" in checkout.run_external("git status --porcelain")


def test_restored_index_does_not_hide_a_racily_clean_change(create_checkout):
    checkout = create_checkout(
        """
        git init -q; git config core.trustCtime false
        echo 1 > a; touch -d @1700000000 a; git add a
        echo 2 > a; touch -d @1700000000 a .git/index
        """
    )
    checkout.run("rm .git/index")
    checkout.undo()
    assert checkout.run_external("git diff --name-only") == "a\n"


def test_part_of_a_deleted_repository_is_not_recreated(create_checkout):
    checkout = create_checkout(CREATE_REPOSITORY)
    operation_id = checkout.run(PRUNE)
    checkout.run("rm -rf .git")
    with pytest.raises(UndoConflictError):
        checkout.undo(operation_id)


def test_restored_branch_gets_the_objects_that_were_pruned_later(create_checkout):
    checkout = create_checkout(CREATE_WORK)
    operation_id = checkout.run("git branch -D topic; git tag -d v1")
    checkout.run(f"git branch later; {PRUNE}")
    checkout.undo(operation_id)
    assert checkout.run_external("git fsck --no-dangling; git show topic:topic.txt") == "topic\n"
    assert checkout.run_external("git branch --list later") == "  later\n"


@pytest.mark.parametrize("command", ["git commit -q --allow-empty -m third", "git branch new"])
@pytest.mark.parametrize("setup", ["", "git pack-refs --all"])
def test_ref_that_was_packed_later_is_reverted(create_checkout, setup, command):
    checkout = create_checkout(CREATE_WORK + setup)
    expected = checkout.read_git_state()
    operation_id = checkout.run(command)
    checkout.run_external("git pack-refs --all")
    checkout.undo(operation_id)
    assert checkout.read_git_state() == expected


@pytest.mark.parametrize("later_command", ["", "git pack-refs --all"])
def test_later_commit_is_a_conflict(create_checkout, later_command):
    checkout = create_checkout("echo 1 > a")
    operation_ids = [checkout.run("git init -q"), checkout.run("git add a; git commit -qm one")]
    checkout.run_external(f"git commit -q --allow-empty -m two; {later_command}")
    for operation_id in operation_ids:
        with pytest.raises(UndoConflictError):
            checkout.undo(operation_id)


def test_walking_back_removes_a_new_repository_completely(create_checkout):
    checkout = create_checkout("echo 1 > a")
    checkout.run("git init -q")
    checkout.run("git add a; git commit -qm one")
    checkout.undo()
    assert checkout.undo().not_restored == ()
    assert checkout.run_external("ls -A") == "a\n"


def test_nested_repositories(create_checkout):
    checkout = create_checkout(
        f"""{CREATE_REPOSITORY}
        echo src/ >> .gitignore; mkdir nested; cd nested; {CREATE_REPOSITORY}
        echo uncommitted >> src/a.txt; mkdir src/new; echo untracked > src/new/file
        """
    )
    expected = checkout.read_tree()
    checkout.run("git clone -q nested clone; rm -rf nested")
    checkout.undo()
    assert checkout.read_tree() == expected
    assert checkout.run_external("cd nested; git fsck; git log --format=%s") == "first\n"


def test_tracked_file_in_an_ignored_directory_is_recorded(create_checkout):
    checkout = create_checkout(
        f"""{CREATE_REPOSITORY}
        mkdir -p node_modules/patched node_modules/other
        echo 1 | tee node_modules/{{patched,other}}/a; git add -f node_modules/patched
        """
    )
    checkout.run("echo 2 | tee node_modules/*/a")
    assert checkout.summary.paths == ("node_modules/patched/a",)


def test_merge_does_not_use_the_repositorys_configuration(create_checkout, monkeypatch):
    checkout = create_checkout(CREATE_REPOSITORY)
    operation_id = checkout.run("sed -i 1d src/a.txt")
    checkout.run("echo more >> src/a.txt; echo '[invalid' >> .git/config")
    monkeypatch.chdir(checkout.root)
    monkeypatch.setenv("GIT_DIR", str(checkout.root / ".git"))
    # A state directory can be inside a repository, such as one for dotfiles.
    checkout.run_external("cp -r .git ../.git")
    assert checkout.undo(operation_id).merged == ("src/a.txt",)


def test_lane_restores_its_own_git_state(create_checkout):
    lane = create_checkout(CREATE_REPOSITORY).create_lane("one")
    lane.run_external("echo 2 > b.txt; git commit -qam lane; echo 3 > b.txt; git add b.txt")
    expected = lane.read_git_state()
    lane.run(f"git reset -q --hard HEAD~; {PRUNE}; rm .git")
    assert ".git/worktrees/one/index" in lane.undo().git_paths
    assert lane.read_git_state() == expected


@pytest.mark.parametrize("later_command", ["", "git pack-refs --all"])
@pytest.mark.parametrize("is_lane", [False, True])
def test_since_leaves_other_lanes_refs_alone(create_checkout, is_lane, later_command):
    main = create_checkout(CREATE_REPOSITORY + "echo .worktrees >> .gitignore; git commit -qam 2")
    checkout = main.create_lane("one") if is_lane else main
    checkout.run_external("git pack-refs --all")
    head = checkout.run_external("git rev-parse HEAD")
    operation_id = checkout.run("echo 2 > b.txt; git commit -qam mine; git branch mine")
    other = main.create_lane("two")
    other.run(f"echo 3 > b.txt; git commit -qam other; git branch side; {later_command}")
    other_state = "git fsck --no-dangling; git status -sb; git rev-parse two side"
    expected = other.run_external(other_state)
    checkout.undo(operation_id, since=True)
    assert checkout.run_external("git rev-parse HEAD; git status -s") == head
    assert other.run_external(other_state) == expected


def test_concurrent_lanes_do_not_own_each_others_commits(create_checkout):
    main = create_checkout(CREATE_REPOSITORY)
    one, two = main.create_lane("one"), main.create_lane("two")
    operation_id = one.begin()
    two.run("echo 2 > b.txt; git commit -qam two")
    assert not one.finish(operation_id).has_changes
    operation_id = one.begin()
    one.run_external("echo 1 > b.txt; git commit -qam one")
    two.run("echo 3 > b.txt; git commit -qam three")
    one.finish(operation_id)
    one.undo()
    assert main.run_external("git log --format=%s one; git log -1 --format=%s two") == (
        "first\nthree\n"
    )


def test_refs_that_another_lane_packed_concurrently_are_kept(create_checkout):
    main = create_checkout(CREATE_REPOSITORY)
    one, two = main.create_lane("one"), main.create_lane("two")
    operation_id = one.begin()
    one.run_external("echo 1 > b.txt")
    two.run("git commit -q --allow-empty -m two; git pack-refs --all")
    one.finish(operation_id)
    for since in (False, True):
        result = one.undo(operation_id, since=since)
        assert get_reasons(result)[".git/packed-refs"] == "other_worktree"
        assert main.run_external("git log -1 --format=%s two") == "two\n"
