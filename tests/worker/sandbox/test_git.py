"""Git works in a checkout, a linked worktree, a submodule and a lane."""

COMMIT = "echo $RANDOM$RANDOM > n; git add n; git commit -qm change"
TAMPER_TEMPLATES = ["rm {0}/config", "mv {0}/hooks {0}/h", "mv {0} {0}2"]


def build_tamper_commands(git_directory):
    return [template.format(git_directory) for template in TAMPER_TEMPLATES]


def test_common_git_commands_work_with_the_owners_identity(machine):
    machine.create_repository()
    machine.run_script(
        "git clone -q --bare . remote.git; git remote add origin $PWD/remote.git; git fetch -q\n"
        "mkdir -p ~/.config/git; echo remote.git > ~/.config/git/ignore"
    )
    result = machine.start_worker().run(
        f"set -e; git checkout -qb f origin/main; {COMMIT}; git push -q; git status --short\n"
        "git worktree add -qb g .worktrees/g origin/main; git gc -q"
    )
    assert (result.status, result.stdout, result.stderr, result.notes) == (0, "", "", [])
    author = machine.run_script("git -C remote.git log -1 --format='%an <%ae>' f")
    assert author == "The Owner <owner@example.com>\n"


def test_a_linked_worktree_can_be_the_workspace(machine):
    machine.create_repository()
    machine.run_script("git worktree add -q ../linked")
    worker = machine.start_worker()
    worker.workdir["root"] = machine.home / "linked"
    worker.get_output(COMMIT)
    assert machine.run_script("git log -1 --format=%s linked") == "change\n"
    assert (
        worker.filter_successful(
            *build_tamper_commands("../project/.git"), "echo > .git", "cat ../project/n"
        )
        == []
    )


def test_a_forged_git_file_mounts_no_other_repository(own_machine):
    own_machine.run_script(
        "git init -q other; cd other; git commit -qm a --allow-empty; git worktree add -q ../w",
        own_machine.home,
    )
    worker, other_git_directory = own_machine.start_worker(), own_machine.home / "other/.git"
    for target in other_git_directory, other_git_directory / "worktrees/w":
        own_machine.run_script(f"echo gitdir: {target} > .git")
        worker.wait_for_result(worker.send_request("discard"))
        assert worker.filter_successful(f"ls {target}") == []


def test_submodules_work_and_are_guarded(machine):
    machine.create_repository()
    machine.run_script(
        "git clone -q . ../lib; git submodule -q add ../lib deps/lib; git commit -qm lib"
    )
    worker = machine.start_worker()
    result = worker.run(
        f"set -e; git submodule update; cd deps/lib; {COMMIT}; cd -; git commit -am b"
    )
    assert (result.status, result.notes) == (0, [])
    (note,) = worker.run("git -C deps/lib config core.fsmonitor 'touch ran'").notes
    assert "core.fsmonitor" in note and machine.run_script("git status -s") == ""
    worker.get_output(COMMIT, root=machine.root / "deps/lib")


def test_a_lane_commits_and_writes_nothing_else(machine):
    machine.create_repository()
    machine.run_script("git worktree add -q .worktrees/a; git worktree add -q .worktrees/b")
    machine.run_script("git config gc.auto 1")
    worker = machine.start_worker()
    worker.workdir |= {"root": machine.root / ".worktrees/a", "parent_checkout": machine.root}
    assert worker.get_output(f"{COMMIT}; git checkout -qb new; git config gc.auto") == "0\n"
    assert machine.run_script("git log -1 --format=%s new") == "change\n"
    git_directory = machine.root / ".git"
    write_commands = [
        f"touch {git_directory}/{name}" for name in ("HEAD", "index", "worktrees/b/HEAD")
    ]
    write_commands += [
        f"echo > {git_directory}/worktrees/a/commondir",
        "echo > .git",
        "cat ../b/n",
    ]
    assert worker.filter_successful(*write_commands, *build_tamper_commands(git_directory)) == []


def test_a_lane_rebases_cherry_picks_and_deletes_branches(own_machine):
    own_machine.create_repository()
    own_machine.run_script(
        "git worktree add -q .worktrees/a; git pack-refs --all; touch m; git add m\n"
        "git commit -qm other --author 'Other <other@example.com>'"
    )
    worker = own_machine.start_worker()
    worker.workdir |= {
        "root": own_machine.root / ".worktrees/a",
        "parent_checkout": own_machine.root,
    }
    result = worker.run(
        f"set -e; git branch old; git cherry-pick main >/dev/null; {COMMIT}\n"
        "git log -1 --format=%an; git rebase -q --onto main HEAD~; "
        "git branch -qD old; git status"
    )
    assert (result.status, result.stderr, result.notes) == (0, "", [])
    assert result.stdout == "The Owner\nOn branch a\nnothing to commit, working tree clean\n"
