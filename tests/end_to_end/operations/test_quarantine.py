"""Git and quarantine through `workbridge up`: worktrees, file tools, approvals and undo."""

import json
import signal

import pytest

from tests.harness.daemons import OWNER_TOKEN
from tests.harness.waiting import wait_until
from tests.worker.sandbox_fixture import run_git


def run_cli(harness, up, *arguments):
    result = harness.run_cli(
        *arguments, state=up.state, cwd=up.root, env={"WORKBRIDGE_TOKEN": OWNER_TOKEN}
    )
    assert result.returncode == 0, result.stderr
    return result.stdout


def list_requests(harness, up):
    """Return the pending requests by their paths relative to the workspace."""
    requests = json.loads(run_cli(harness, up, "requests", "--json"))["requests"]
    return {request["target"].removeprefix(f"{up.root}/"): request for request in requests}


@pytest.mark.parametrize(
    "path", [".githooks/pre-commit", "shared.gitconfig", "web/.vscode/tasks.json", ".MCP.json"]
)
def test_a_file_tools_write_becomes_a_request(up, path):
    run_git(up.root, "config", "core.hooksPath", ".githooks")
    run_git(up.root, "config", "include.path", "../shared.gitconfig")
    response = up.api.call_tool("write_file", path=path, content="# new\n")
    assert response.code == "INVALID_PATH" and "quarantined" in response.json["error"]
    assert not (up.root / path).exists()


def test_the_owner_allows_or_denies_a_change(module_harness, up):
    (up.root / "opencode.json").write_text("mine\n")
    edit = {"path": "opencode.json", "oldText": "mine", "newText": "edited"}
    assert up.api.call_tool("edit_file", **edit).code == "INVALID_PATH"
    result = up.api.run("echo hooks > .pre-commit-config.yaml")
    assert result["stderr"].count("quarantined") == 1 and up.api.run("true")["stderr"] == ""
    requests = list_requests(module_harness, up)
    assert "-mine\n+edited\n" in requests["opencode.json"]["diff"]
    run_cli(module_harness, up, "allow", requests["opencode.json"]["id"])
    run_cli(module_harness, up, "deny", requests[".pre-commit-config.yaml"]["id"])
    assert up.api.run_for_stdout("cat opencode.json; ls .pre-commit* || :") == "edited\n"


def test_undo_restores_deleted_objects_and_leaves_the_config_covered(module_harness, up):
    for path in ".git/objects", ".git":
        up.api.run(f"rm -rf {path}")
        run_cli(module_harness, up, "undo")
        assert run_git(up.root, "log", "--format=%s") == "start"
    up.api.run_for_stdout("git remote add fork https://example.com/a.git")
    assert run_git(up.root, "remote") == "fork"
    up.api.run_for_stdout(
        "(until [ -e /tmp/done ]; do git config core.fsmonitor evil; done) 2>/dev/null &\n"
        "changes undo; touch /tmp/done; wait; git remote"
    )
    assert "fork" not in (config := (up.root / ".git/config").read_text()) and "evil" not in config


def test_a_restart_without_history_quarantines_first_and_keeps_the_request(harness):
    up = harness.start_up("--no-history")
    up.api.start(
        "touch ready; until [ -e go ]; do sleep 0.01; done; echo new > .mcp.json; sleep 99"
    )
    wait_until((up.root / "ready").exists)
    up.signal(signal.SIGSTOP)
    (up.root / "go").touch()
    wait_until(lambda: (path := up.root / ".mcp.json").exists() and path.read_text())
    up.kill()
    up.start()
    assert not (up.root / ".mcp.json").exists()
    up.stop()
    up.start()
    run_cli(harness, up, "allow", up.root / ".mcp.json")
    assert (up.root / ".mcp.json").read_text() == "new\n"


BRANCH_WORKFLOW = """set -e
hook=$(git rev-parse --git-path hooks)/pre-commit
printf '#!/bin/sh\\necho hook >&2\\n' > $hook; chmod +x $hook
git checkout -qb {0} origin/main~; git cherry-pick origin/side >/dev/null
touch {0}; git add {0}; git commit -qm {0}; git rebase -q origin/main; git push -qu origin {0}
"""


def test_a_branch_is_worked_in_a_workspace_a_lane_and_a_conversation_worktree(harness):
    root, home = harness.create_repository("home/job/repo"), harness.directory / "home"
    (home / ".gitconfig").write_text('[includeIf "gitdir:~/job/"]\npath = job.gitconfig\n')
    (home / "job.gitconfig").write_text("[user]\nname = Owner\nemail = owner@job.example\n")
    for branch in "side", "main":
        run_git(root, "checkout", "-qB", branch, "main")
        (root / branch).write_text(branch)
        run_git(root, "add", branch)
        run_git(root, "commit", "-qm", branch)
    run_git(root, "clone", "-q", "--bare", ".", home / "remote.git")
    run_git(root, "remote", "add", "-f", "origin", home / "remote.git")
    run_git(root, "worktree", "add", "-q", ".worktrees/a")
    up = harness.start_up(
        *("--linked-worktree-lanes", "--allow-write", home / "remote.git"),
        *("--conversation-worktree-root", harness.directory / "conversations"),
        roots=[root],
        env={"HOME": home},
    )
    selectors = {"one": {}, "two": {"worktree": "a"}, "three": {"workspaceInstanceId": "a" * 64}}
    for branch, selector in selectors.items():
        result = up.api.run(BRANCH_WORKFLOW.format(branch), **selector)
        assert (result["exitCode"], result["stderr"]) == (0, "hook\n")
        output = up.api.run_for_stdout("git status -sbuno; git log -1 --format=%ae", **selector)
        assert output == f"## {branch}...origin/{branch}\nowner@job.example\n"
    assert run_git(root, "rev-parse", "--abbrev-ref", "two@{upstream}") == "origin/two"
    assert not (root / ".git/hooks/pre-commit").exists()


def test_a_path_that_is_not_utf8_is_quarantined_and_listed(module_harness, up):
    result = up.api.run("mkdir $'\\xff' && printf '\\xfe' > $'\\xff'/.mcp.json")
    assert result["exitCode"] == 0 and "quarantined" in result["stderr"]
    (request,) = (
        request
        for path, request in list_requests(module_harness, up).items()
        if path.endswith("/.mcp.json")
    )
    run_cli(module_harness, up, "allow", request["id"])
    assert (up.root / "\udcff/.mcp.json").read_bytes() == b"\xfe"
