"""What a command configures in git holds for later commands, and never runs for the owner."""

import json

import pytest

from tests.harness.waiting import wait_until

COMMIT = "echo $RANDOM$RANDOM > n; git add n; git commit -qm change"


def build_hook_script(path, marker="ran"):
    return f"printf '#!/bin/sh\\ntouch {marker}\\n' > {path}; chmod +x {path}"


def test_settings_hold_for_later_commands_and_only_harmless_ones_reach_the_owner(machine):
    machine.create_repository()
    machine.run_script("git clone -q --bare . .git/remote.git; echo '# mine' >> .git/config")
    worker = machine.start_worker()
    result = worker.run(
        "set -e; git remote add fork ./.git/remote.git; git checkout -qb topic\n"
        "git push -qu fork topic; git branch -m new; git config user.email bot@example.com\n"
        "git config core.fsmonitor 'touch ran; false'; git remote add evil 'ext::touch ran'\n"
        + build_hook_script(".git/hooks/pre-commit", "hooked")
    )
    assert (result.status, result.stderr, result.notes) == (0, "", [])
    query = "git rev-parse --abbrev-ref @{upstream}; git config user.email"
    assert machine.run_script(query) == "fork/topic\nowner@example.com\n"
    assert machine.run_script(f"{COMMIT}; git status -s; grep -c ext:: .git/config || :") == "0\n"
    assert "# mine" in (machine.root / ".git/config").read_text()
    worker.close()
    output = machine.start_worker().get_output(f"{query}; {COMMIT}; ls hooked")
    assert output == "fork/topic\nbot@example.com\nhooked\n"


def test_the_owners_changes_reach_commands_and_the_real_files_stay_covered(own_machine):
    own_machine.create_repository()
    worker = own_machine.start_worker()
    worker.get_output("git config private.key kept")
    for change in "git config a.b c", "rm -r .git/hooks", "mv .git old; cp -a old .git; rm -rf old":
        own_machine.run_script(change)
        moves = ["rm .git/config", "mv .git/hooks .git/h", "mv .git .git2"]
        assert worker.filter_successful(*moves) == [], change
        worker.get_output(
            f"git config core.pager evil; {build_hook_script('.git/hooks/post-commit')}"
        )
        assert own_machine.run_script(f"{COMMIT}; git status -s; git config core.pager || :") == ""
    own_machine.run_script(build_hook_script(".git/hooks/pre-commit", "owners"))
    output = worker.get_output(f"git config a.b; git config private.key; {COMMIT}; ls owners")
    assert output == "c\nkept\nowners\n"


def test_a_filter_that_the_owner_sets_during_a_command_stays(own_machine):
    own_machine.create_repository()
    worker = own_machine.start_worker()
    running_command = worker.start(
        "touch ready; until git config filter.crypt.clean; do sleep 0.01; done"
    )
    wait_until((own_machine.root / "ready").exists)
    own_machine.run_script(
        "git config filter.crypt.smudge cat; git config filter.crypt.clean 'tr a-z A-Z'\n"
        + build_hook_script(".git/hooks/post-commit")
    )
    assert worker.wait_for_result(running_command).notes == []
    staged = own_machine.run_script(
        "echo '*.key filter=crypt' > .gitattributes; echo plain > deploy.key; git add deploy.key\n"
        "git show :deploy.key; ls .git/hooks/post-commit"
    )
    assert staged == "PLAIN\n.git/hooks/post-commit\n"


def test_a_command_that_races_with_the_owners_write_adds_and_loses_nothing(own_machine):
    own_machine.create_repository()
    worker = own_machine.start_worker()
    running_command = worker.start(
        "until [ -e go ]; do git config core.fsmonitor 'touch ran' 2>/dev/null; touch ready; done"
    )
    wait_until((own_machine.root / "ready").exists)
    own_machine.run_script(
        "for n in 1 2 3 4 5; do until git config alias.a$n '!true'; do :; done; done; touch go"
    )
    notes = worker.wait_for_result(running_command).notes
    keys = own_machine.run_script("git config --local --name-only --list").split()
    assert "core.fsmonitor" not in keys
    # The command's git may copy an alias in that instant, which then looks like its own.
    (state_file,) = own_machine.state.glob("sandbox/guards/*/state.json")
    changes = json.loads(state_file.read_text())["quarantined"].values()
    quarantined_keys = [key for change in changes for key, _ in change["entries"]]
    assert bool(notes) == bool(quarantined_keys)
    assert {f"alias.a{n}" for n in range(1, 6)} <= {*keys, *quarantined_keys}


@pytest.mark.parametrize(
    "damage", ["echo '[' > .git/config", ": > .git/config", "rm /run/git/config"]
)
def test_a_damaged_private_config_leaves_the_owners_config_intact(own_machine, damage):
    own_machine.create_repository()
    own_machine.run_script("git remote add origin https://example.com/a.git")
    worker = own_machine.start_worker()
    worker.get_output(damage)
    worker.get_output("git status")
    assert own_machine.run_script("git remote") == "origin\n"


def test_sparse_checkout_and_submodules_leave_the_owners_status_clean(own_machine):
    own_machine.create_repository()
    own_machine.run_script(
        "git clone -q --bare . .git/lib.git; git submodule -q add $PWD/.git/lib.git deps/lib\n"
        "mkdir web api; touch web/a api/b; git add .; git commit -qm more\n"
        "git submodule -q deinit --all; rm -rf .git/modules"
    )
    result = own_machine.start_worker().run(
        "set -e; git submodule -q update --init; git sparse-checkout set web deps; ls . deps/lib"
    )
    assert (result.status, result.stderr, result.notes) == (0, "", [])
    assert result.stdout.split() == [".:", "deps", "n", "web", "deps/lib:", "n"]
    assert own_machine.run_script("git status -s; git sparse-checkout list") == "deps\nweb\n"
    assert own_machine.run_script("git submodule status").startswith(" ")


def test_global_hooks_signing_and_conditional_includes_apply_as_outside(own_machine):
    own_machine.create_repository()
    own_machine.run_script(
        f"mkdir ~/.githooks; {build_hook_script('~/.githooks/pre-commit')}\n"
        "git config --global core.hooksPath '~/.githooks'; git init -q job/inner\n"
        "git config --global 'includeIf.gitdir:~/project/job/.path' .gitconfig-job\n"
        "git config --global http.extraHeader secret; git config --global rerere.enabled true\n"
        "git config -f ~/.gitconfig-job user.email me@job.example\n"
        "git config -f ~/.gitconfig-job commit.gpgSign true"
    )
    worker = own_machine.start_worker()
    output = worker.get_output(
        f"{COMMIT}; ls ran; git config user.email; git -C job/inner config user.email\n"
        "git config rerere.enabled; git config http.extraHeader || :"
    )
    assert output.split() == ["ran", "owner@example.com", "me@job.example", "true"]
    result = worker.run("git -C job/inner commit -qm a --allow-empty")
    assert result.status != 0 and "requires signing" in result.stderr
    worker.get_output("git -C job/inner commit -qm a --allow-empty --no-gpg-sign")


def test_a_package_of_a_monorepo_has_status_and_log_without_its_siblings(machine):
    machine.run_script(
        "git init -q; mkdir -p services/api services/web; echo '*.log' > .gitignore\n"
        "touch services/api/a services/web/b; git add .; git commit -qm first"
    )
    worker = machine.start_worker()
    worker.workdir["root"] = machine.root / "services/api"
    output = worker.get_output("echo 1 > a; touch x.log; git status -s; git log --format=%s")
    assert output == " M a\nfirst\n"
    assert worker.filter_successful("cat ../web/b", "touch ../../.git/hooks/pre-commit") == []
    machine.run_script("touch services/web/c; git add .; git commit -qm second")
    assert worker.get_output("git status -s; git log -1 --format=%s") == "second\n"


def test_a_repository_that_tracks_nothing_in_the_workspace_stays_hidden(own_machine):
    own_machine.create_repository()
    own_machine.run_script("mkdir scratch")
    worker = own_machine.start_worker()
    assert worker.filter_successful("ls ../.git", root=own_machine.root / "scratch") == []


def test_the_config_is_read_only_if_its_private_copy_cannot_be_mounted(own_machine):
    own_machine.create_repository()
    worker = own_machine.start_worker()
    worker.get_output("git config a.b private")
    (link,) = own_machine.state.glob("sandbox/keys/*/run/.git-links/relative-config")
    link.unlink()
    own_machine.run_script("git config a.b real")
    assert worker.filter_successful("git config a.b new", "echo >> .git/config") == []
    assert worker.get_output("git config a.b") == "real\n"


@pytest.mark.parametrize("destination", ["/tmp/copy", "copy"])
def test_a_copy_of_the_repository_has_its_own_config(machine, destination):
    machine.create_repository()
    machine.run_script("git remote add origin https://example.com/a.git")
    worker = machine.start_worker()
    result = worker.run(
        f"set -e; cp -r . /tmp/draft; mv /tmp/draft {destination}; cd {destination}\n"
        "git remote rename origin fork; git remote; cd - >/dev/null; git remote"
    )
    assert (result.stdout, result.notes) == ("fork\norigin\n", [])
    if destination == "copy":
        (note,) = worker.run("git -C copy config core.fsmonitor 'touch ran'").notes
        assert "core.fsmonitor" in note
        assert machine.run_script("cd copy; git status -s; git remote; ls") == "fork\nn\n"


def test_the_owner_can_delete_empty_directories_in_the_git_directory(own_machine):
    own_machine.create_repository()
    worker = own_machine.start_worker()
    worker.get_output("git config user.name Bot")
    own_machine.run_script("rmdir .git/.workbridge")
    assert worker.get_output("git config user.name") == "Bot\n"


def test_no_mount_point_is_created_while_the_owner_deletes_the_git_directory(own_machine):
    own_machine.create_repository()
    worker = own_machine.start_worker()
    worker.get_output("git config user.name Bot")
    (state_file,) = own_machine.state.glob("sandbox/guards/*/state.json")
    # The first steps of a slow `rm -rf .git`, and a change that shows when they were reviewed.
    own_machine.run_script("rm -r .git/.workbridge .git/hooks; echo mine > .mcp.json")
    wait_until(lambda: ".mcp.json" in state_file.read_text())
    assert {".workbridge", "hooks"}.isdisjoint(own_machine.run_script("ls -A .git").split())
    result = worker.run("git config user.name; echo exit > .git/hooks/pre-commit")
    assert (result.stdout, result.status, result.notes) == ("Bot\n", 0, [])
    assert own_machine.run_script("ls .git/hooks") == ""
