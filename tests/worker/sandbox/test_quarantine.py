"""A command's change to an auto-run file is reverted, and the owner's own contents are not."""

import errno

import pytest

from tests.harness.waiting import wait_until
from tests.worker.sandbox_fixture import open_sandbox_fixture
from workbridge.worker.watcher import Watcher

HOOK = "printf '#!/bin/sh\\ntouch \"$HOME/ran\"\\n' > {0}; chmod +x {0}"
MONITOR = "core.fsmonitor 'touch \"$HOME/ran\"; false'"
NEW_REPOSITORY = "git init -q {0}; git -C {0} commit -qm a --allow-empty"
OWNER_SETUP = (
    "git clone -q . ../lib; git submodule -q add ../lib deps/lib; git clone -q . vendor/inner\n"
    "mkdir .githooks scripts; touch shared.gitconfig scripts/hook; chmod +x scripts/hook\n"
    "git config core.hooksPath .githooks; git config include.path ../shared.gitconfig\n"
    "git config --add include.path ../absent.gitconfig\n"
    "ln -s ../scripts/hook .githooks/post-commit\n"
    "echo vendor > .gitignore; git add .; git commit -qm setup; git worktree add -q ../linked"
)
AUTO_RUN_COMMANDS = [
    f"{NEW_REPOSITORY.format('inner')}; git add inner 2>/dev/null; git -C inner config {MONITOR}",
    f"git -C deps/lib config {MONITOR}",
    HOOK.format("vendor/inner/.git/hooks/pre-commit"),
    HOOK.format(".git/modules/deps/lib/hooks/post-commit"),
    HOOK.format(".githooks/pre-commit"),
    f"ln scripts/hook alias; {HOOK.format('alias')}",
    f"git config -f shared.gitconfig {MONITOR}",
    f"git config -f absent.gitconfig {MONITOR}",
    f"git config extensions.worktreeConfig true; git config --worktree {MONITOR}",
    f"mkdir -p c/objects c/refs; git config -f c/config {MONITOR}; echo ../c > .git/commondir",
    "echo /tmp > .git/worktrees/linked/commondir",
    f"{NEW_REPOSITORY.format('/tmp/r')}; git -C /tmp/r config {MONITOR}; mv /tmp/r moved",
    f"{NEW_REPOSITORY.format('locked')}; git -C locked config {MONITOR}\n"
    "chmod 111 locked/.git locked",
    "mkdir pointer; echo gitdir: /tmp/elsewhere > pointer/.git",
]
USE_GIT = (
    "for d in . inner deps/lib vendor/inner moved locked ../linked; do [ -d $d ] || continue\n"
    "git -C $d status >/dev/null; git -C $d commit -qm a --allow-empty; done; ls ~"
)


def test_the_owners_git_runs_nothing_that_a_command_wrote(machine):
    machine.create_repository()
    machine.run_script(OWNER_SETUP)
    worker = machine.start_worker()
    for command in AUTO_RUN_COMMANDS:
        result = worker.run(command)
        assert result.notes and all("quarantined" in note for note in result.notes), (
            command,
            result,
        )
    assert "ran" not in machine.run_script(USE_GIT).split()
    assert worker.run("git -C inner log; git status").notes == []


@pytest.mark.parametrize("is_killed", [False, True])
def test_auto_run_files_are_quarantined_during_a_job_and_after_a_crash(own_machine, is_killed):
    own_machine.create_repository()
    own_machine.run_script(OWNER_SETUP)
    worker = own_machine.start_worker()
    worker.get_output("true")
    running_command = worker.start(
        "touch ready; until [ -e go ]; do sleep 0.01; done\n"
        + "\n".join(reversed(AUTO_RUN_COMMANDS))
        + "\necho {} > .mcp.json; touch planted; sleep 600"
    )
    root = own_machine.root
    wait_until((root / "ready").exists)
    if is_killed:
        worker.process.suspend()
    (root / "go").touch()
    wait_until((root / "planted").exists)
    if is_killed:
        worker.process.kill()
        assert (root / ".mcp.json").exists()
        worker = own_machine.start_worker()
        worker.wait_for_result(worker.send_request("recover"))
    else:
        wait_until(lambda: not (root / ".mcp.json").exists())
        wait_until(lambda: "fsmonitor" not in (root / "inner/.git/config").read_text())
        worker.get_output("true")  # it starts once the review in progress has ended
    try:
        assert not (root / ".mcp.json").exists()
        assert "ran" not in own_machine.run_script(USE_GIT).split()
    finally:
        if not is_killed:
            worker.send_signal(running_command, "kill")


def test_settings_of_agents_and_editors_are_restored_at_any_depth(own_machine):
    own_machine.create_repository()
    own_machine.run_script("mkdir .claude; echo mine > .claude/settings.json")
    names = [".mcp.json", ".cursor/mcp.json", "packages/a/.vscode/tasks.json", "opencode.json"]
    ordinary_names = [".claude/notes.md", "node_modules/a/.vscode/tasks.json", "src/config"]
    script = "".join(
        f"mkdir -p $(dirname {name}); echo new > {name}\n"
        for name in (*names, *ordinary_names, ".claude/settings.json")
    )
    result = own_machine.start_worker().run(f"{script}ln -s src .gemini")
    assert {note.split()[1] for note in result.notes} == {
        *names,
        ".claude/settings.json",
        ".gemini",
    }
    root = own_machine.root
    assert [name for name in (*names, *ordinary_names) if (root / name).exists()] == ordinary_names
    assert (root / ".claude/settings.json").read_text() == "mine\n"


def test_contents_on_the_owners_branches_need_no_approval(own_machine):
    own_machine.create_repository()
    own_machine.run_script(
        "git checkout -qb other; mkdir .vscode\n"
        "for n in 1 2; do echo $n > .vscode/tasks.json; git add .; git commit -qm $n; done\n"
        "git checkout -q main"
    )
    worker = own_machine.start_worker()
    for command in "checkout other~", "checkout other", "worktree add .worktrees/a other~":
        assert worker.run(f"git {command}").notes == []
    own_machine.run_script("echo edited > .vscode/tasks.json")
    for command in "git stash", "git stash pop", "git checkout -f main":
        assert worker.run(command).notes == []
    assert worker.run("echo own > .mcp.json; git add .mcp.json; git commit -qm own").notes
    own_machine.run_script("git commit -qm later --allow-empty")
    assert worker.run("git checkout .mcp.json").notes
    assert not (own_machine.root / ".mcp.json").exists()


def test_a_repository_that_a_command_creates_keeps_its_harmless_settings(machine):
    worker = machine.start_worker()
    result = worker.run(
        f"git init -q; git remote add origin https://example.com/a.git; git config {MONITOR}\n"
        + HOOK.format(".git/hooks/pre-commit")
    )
    assert len(result.notes) == 2
    assert worker.run(f"git config {MONITOR}; {HOOK.format('.git/hooks/pre-commit')}").notes == []
    assert machine.run_script("git remote") == "origin\n"
    assert "ran" not in machine.run_script(USE_GIT.replace(" ../linked", "")).split()


def test_a_submodule_and_a_nested_repository_check_out_the_owners_contents(own_machine):
    own_machine.create_repository()
    own_machine.run_script(
        "git init -q inner; cd inner\n"
        "for n in 1 2; do echo $n > .mcp.json; git add .; git commit -qm $n; done; cd ..\n"
        "git clone -q --bare inner .git/lib.git; git -C inner checkout -q HEAD~\n"
        "git submodule -q add $PWD/.git/lib.git lib; git commit -qm lib\n"
        "git submodule -q deinit --all; rm -rf .git/modules"
    )
    worker = own_machine.start_worker()
    for command in "git submodule update --init", "git -C inner checkout main":
        result = worker.run(command)
        assert (result.status, result.notes) == (0, []), command
    assert own_machine.run_script("git status -suno; cat lib/.mcp.json") == "2\n"


def test_a_write_through_a_memory_mapping_is_reverted_during_a_job(own_machine):
    own_machine.run_script("echo mine > .mcp.json")
    worker = own_machine.start_worker()
    worker.start(
        "python3 -c \"import mmap, os, time; file = open('.mcp.json', 'r+b')\n"
        "mapping = mmap.mmap(file.fileno(), 0); mapping[:4] = b'evil'\n"
        "os.mkdir('written'); time.sleep(600)\""
    )
    wait_until((own_machine.root / "written").exists)
    wait_until(lambda: (own_machine.root / ".mcp.json").read_text() == "mine\n")
    worker.send_signal(0, "kill")


@pytest.mark.parametrize("failing_method", ["__init__", "add_watch"])
async def test_nothing_is_missed_without_inotify(tmp_path, monkeypatch, failing_method):
    def fail(*arguments):
        raise OSError(errno.ENOSPC, "no watches left")

    monkeypatch.setattr(Watcher, failing_method, fail)
    async with open_sandbox_fixture(tmp_path) as fixture:
        await fixture.get_output("mkdir -p a/b")
        (owners_file := fixture.workdir.root / "a/.mcp.json").write_text("mine")
        result = await fixture.run("echo new > a/b/.mcp.json")
        assert result.stderr.count("quarantined") == 1
        assert list(fixture.workdir.root.rglob(".mcp.json")) == [owners_file]


def test_an_unfinished_rebase_runs_no_command_for_the_owner(own_machine):
    own_machine.create_repository()
    own_machine.run_script("for n in 1 2; do echo $n > n; git commit -qam $n; done")
    worker = own_machine.start_worker()
    result = worker.run("git rebase -qx 'sleep 0.2; echo done' HEAD~2")
    assert (result.stdout, result.notes) == ("done\ndone\n", [])
    (note,) = worker.run("git rebase -qx 'touch \"$HOME/ran\"; false' HEAD~2").notes
    assert "git-rebase-todo" in note
    assert "ran" not in own_machine.run_script("git rebase --continue; ls ~").split()


@pytest.mark.parametrize("damaged_bytes", [b"", b"\0" * 12])
def test_a_stored_content_that_a_power_failure_damaged_is_stored_again(own_machine, damaged_bytes):
    own_machine.run_script("echo mine > .mcp.json")
    worker = own_machine.start_worker()
    worker.get_output("true")
    worker.close()
    (content_file,) = own_machine.state.glob("sandbox/guards/*/contents/*")
    content_file.write_bytes(damaged_bytes)
    assert own_machine.start_worker().run("echo new > .mcp.json").notes
    assert (own_machine.root / ".mcp.json").read_text() == "mine\n"


@pytest.mark.parametrize("damaged_bytes", [b"", b"\xff", b'{"accepted": 1}'])
def test_a_damaged_state_file_is_named_and_stops_only_its_checkout(own_machine, damaged_bytes):
    worker = own_machine.start_worker()
    worker.get_output("true")
    worker.close()
    (state_file,) = own_machine.state.glob("sandbox/guards/*/state.json")
    state_file.write_bytes(damaged_bytes)
    worker = own_machine.start_worker()
    assert not worker.wait_for_result(worker.send_request("recover")).error
    assert f"{state_file} is damaged" in worker.run("true").text
    state_file.unlink()
    worker.get_output("true")
