"""History through a real gateway, worker and sandbox: the SDK, the CLI and `changes`."""

import json
import subprocess

import pytest

from tests.client.support import Deployment
from tests.harness.api import EXECUTE
from tests.harness.daemons import GIT_IDENTITY
from tests.worker.history.support import GIT_STATE, read_tree, run_shell
from workbridge import Client, NotStarted

GIT = f"git {' '.join(GIT_IDENTITY)}"
LINES = "".join(f"{number}\n" for number in range(1, 21))


@pytest.fixture(scope="module")
def deployment(module_harness):
    roots = [module_harness.create_repository(name) for name in ("repo", "project")]
    worktree_root = module_harness.directory / "conversations"
    flags = ["--linked-worktree-lanes", "--conversation-worktree-root", worktree_root]
    gateway = module_harness.start_up(*flags, "--history-max-file-mb", 1, roots=roots)
    return Deployment(module_harness, gateway, roots[0])


@pytest.fixture(scope="module")
def client(deployment):
    with deployment.create_client() as client:
        yield client


@pytest.fixture(scope="module")
def user(deployment):
    """A client whose token is not the owner's."""
    with Client(deployment.url, deployment.create_token("user")) as client:
        yield client


@pytest.fixture
def workspace(client):
    return client.workspace("repo")


@pytest.fixture
def path(deployment, request):
    """A file with 20 lines, which only this test uses."""
    path = deployment.directory / request.node.originalname
    path.write_text(LINES)
    return path


def get_error_code(function, *arguments, **options):
    with pytest.raises(NotStarted) as raised:
        function(*arguments, **options)
    return raised.value.code


def test_undo_merges_later_work_and_can_be_undone(client, workspace, path):
    result = workspace.run(f"sed -i 's/^2$/two/' {path.name}")
    assert result.changes.to_dict() == {"files": 1, "added": 1, "removed": 1}
    assert client.operation(result.operation_id).wait().changes == result.changes
    assert workspace.run("git status").changes is None
    path.write_text(path.read_text() + "by the owner\n")

    assert "-2\n+two\n" in workspace.diff().patch
    assert workspace.undo(dry_run=True).merged == [path.name]
    assert "two" in path.read_text()
    assert workspace.undo().merged == [path.name]
    assert path.read_text() == LINES + "by the owner\n"
    undo, command = workspace.list_changes(max_results=2).entries
    assert (undo.operation, command.undone, command.paths) == ("undo", True, [path.name])
    workspace.undo(undo.operation_id)
    assert path.read_text() == LINES.replace("\n2\n", "\ntwo\n") + "by the owner\n"


def test_a_conflict_names_its_files_and_changes_nothing(deployment, workspace, path):
    workspace.edit_file(path.name, [("20", "twenty")])
    path.write_text(path.read_text().replace("twenty", "XX"))
    response = deployment.gateway.api.call_tool("undo")
    assert (response.status, response.code) == (409, "UNDO_CONFLICT")
    assert response.json["outcome"] == "not_started"
    assert path.name in response.json["error"]
    assert path.read_text().endswith("19\nXX\n")


def test_writes_imports_and_jobs_are_recorded(deployment, workspace, path):
    workspace.write_file(path.name, "written\n")
    workspace.import_file(path.name, b"imported\n", overwrite=True)
    job_id = workspace.run(f"job start 'sleep 0.3; echo job > {path.name}'").stdout.strip()
    assert workspace.run(f"job wait {job_id}").changes is None
    assert workspace.diff().operation_id == job_id
    for expected_text in ("imported\n", "written\n", LINES):
        workspace.undo()
        assert path.read_text() == expected_text


def test_librechat_gets_no_new_key_or_operation_name(deployment, path):
    gateway = deployment.gateway
    response = gateway.api.call_command(f"rm {path.name}")  # The harness checks the result's keys.
    expected_changes = {"files": 1, "added": 0, "removed": 20}
    assert json.loads(response.headers["X-Workbridge-Changes"]) == expected_changes
    assert gateway.api.list_operations()[0]["changes"] == expected_changes
    assert b"undo" not in gateway.admin.get("/bridge/workers/local/status").body


@pytest.mark.parametrize(
    "fields", [{"operationId": "x"}, {"paths": ["../a"]}, {"paths": "a"}, {"isOwner": True}]
)
def test_an_invalid_selection_is_rejected(deployment, fields):
    api = deployment.gateway.api
    assert api.post(EXECUTE, api.build_body("undo", **fields)).code == "BAD_REQUEST"


def test_only_the_owner_reaches_the_work_of_others(workspace, user, path):
    user_workspace = user.workspace("repo")
    user_id = user_workspace.run(f"echo user >> {path.name}").operation_id
    owner_id = workspace.run(f"echo owner > {path.name}.2").operation_id
    assert [entry.operation_id for entry in user_workspace.list_changes().entries] == [user_id]
    assert get_error_code(user_workspace.diff, owner_id) == "UNKNOWN_RESOURCE"
    assert get_error_code(user_workspace.undo, owner_id) == "UNKNOWN_RESOURCE"
    assert get_error_code(user_workspace.undo, user_id, since=True) == "FORBIDDEN"
    assert workspace.undo(user_id, since=True).restored_count == 2
    assert path.read_text() == LINES


def test_an_id_selects_its_lane_or_conversation_worktree(deployment, client, user, workspace):
    run_shell(deployment.directory, "git worktree add -q -b topic .worktrees/topic")
    command = f"echo lost > README.md; {GIT} commit -qam lost"
    for checkout in (
        client.workspace("repo", worktree="topic"),
        user.workspace("repo", conversation="one"),
    ):
        operation_id = checkout.run(command).check().operation_id
        assert "+lost" in workspace.diff(operation_id).patch
        assert workspace.undo(operation_id).not_restored == []
        state = checkout.run("cat README.md; git log --format=%s; git status --short").check()
        assert state.stdout == "# repo\nstart\n"


def test_undo_restores_a_lane_that_a_workspace_command_deleted(deployment, client, workspace):
    run_shell(deployment.directory, "git worktree add -q -b deleted .worktrees/deleted")
    lane = client.workspace("repo", worktree="deleted")
    lane.run("echo draft > draft.txt").check()
    workspace.run("git worktree remove --force .worktrees/deleted").check()
    assert workspace.undo().not_restored == []
    assert lane.run("git status --short; cat draft.txt").check().stdout == "?? draft.txt\ndraft\n"


def test_a_file_without_a_copy_is_reported_and_kept(deployment, workspace, path):
    result = workspace.run(f"head -c 2M /dev/zero > {path.name}")
    assert "workbridge: history: not restorable (over the size limit" in result.stderr
    assert [item.reason for item in workspace.undo().not_restored] == ["too_large"]
    assert path.stat().st_size == 2 * 2**20
    workspace.import_file(path.name, bytes(3 * 2**20), overwrite=True)
    api = deployment.gateway.api
    assert b"not restorable" in api.get_output(api.list_operations()[0]["operationId"], "stderr")


def test_changes_in_the_sandbox(workspace, user, path):
    operation_id = workspace.run(f"sed -i 1d {path.name}").operation_id
    assert operation_id not in user.workspace("repo").run("changes").check().stdout
    assert workspace.run("changes").stdout.startswith(f"{operation_id}  1 file +0 -1  sed -i")
    assert workspace.run("changes diff").stdout == workspace.diff().patch
    assert workspace.run("changes diff --stat -- .").stdout == f"M {path.name} +0 -1\n"
    for arguments in ("undo --stat", "undo README.md", "diff -- ../a", "revert"):
        result = workspace.run(f"changes {arguments}")
        assert (result.exit_code, "usage: changes" in result.stderr) == (2, True)
    assert "does not hold the lock" in workspace.run("changes undo", detached=True).stderr
    assert workspace.run(f"changes undo >/dev/null; cat {path.name}").stdout == LINES


def test_undo_does_not_restore_a_config_that_the_git_guard_reverted(deployment, workspace, path):
    workspace.run(f"echo >> {path.name}")
    control = deployment.directory / ".git/modules/library/config"
    workspace.run(
        f"mkdir -p {control.parent}/{{objects,refs}}; cp .git/HEAD {control.parent};"
        f"printf '[core]\\nfsmonitor = ./program\\n' > {control}; changes undo"
    ).check()
    undo_id = next(
        e for e in workspace.list_changes().entries if e.operation == "undo"
    ).operation_id
    workspace.undo(undo_id, since=True)
    assert "fsmonitor" not in control.read_text()


def test_the_command_line_prints_a_patch_that_git_applies(deployment, workspace, path):
    operation_id = workspace.run(f"printf '\\033[2Jnew\\n' >> {path.name}").operation_id
    listing = json.loads(deployment.run_cli("changes", "-w", "repo").stdout)
    assert listing["entries"][0]["operationId"] == operation_id
    with deployment.spawn_in_terminal("diff", operation_id, "--", path.name) as terminal:
        assert "\033[32m+\\x1b[2Jnew" in terminal.read_to_end()
    assert b"paths go after `--`" in deployment.run_cli("diff", path.name).stderr
    patch = deployment.run_cli("diff", operation_id).stdout
    subprocess.run(["git", "apply", "-R"], input=patch, cwd=deployment.directory, check=True)
    assert path.read_text() == LINES


def test_the_current_directory_selects_the_workspace_and_the_paths(deployment, workspace):
    workspace.run("mkdir nested; touch nested/a nested/b")
    directory = deployment.directory / "nested"
    assert deployment.run_cli("undo", "--", "a", cwd=directory).returncode == 0
    assert [path.name for path in directory.iterdir()] == ["b"]


def test_an_empty_path_filter_is_rejected_and_the_root_selects_everything(deployment, workspace):
    operation_id = workspace.run("touch filtered").operation_id
    for arguments in "", "''":
        assert "paths" in workspace.run(f"changes undo {operation_id} -- {arguments}").stderr
    assert (deployment.directory / "filtered").exists()
    workspace.run(f"changes undo {operation_id} -- .").check()
    assert not (deployment.directory / "filtered").exists()


@pytest.mark.parametrize("has_owner_deleted_git", [False, True])
def test_a_deleted_project_is_restored(deployment, client, has_owner_deleted_git):
    root, workspace = deployment.directory.with_name("project"), client.workspace("project")
    run_shell(
        root,
        """
        mkdir -p node_modules/library; touch node_modules/library/index.js
        printf 'node_modules/\\ndev.db\\n' > .gitignore; echo data > dev.db; git add -A
        echo stashed >> README.md; git stash -q; git checkout -q -B feature
        printf 'node_modules/\\ndev.db\\n' > .gitignore; git add -A; echo unsaved >> README.md
        git config alias.hello '!echo hello'; echo 'exit 0' > .git/hooks/pre-commit
        """,
    )
    describe_git = GIT_STATE + "git status --short --branch; git hello"
    expected_git, expected_tree = run_shell(root, describe_git), read_tree(root)
    operation_id = workspace.run("rm -rf ./* .git").operation_id
    if has_owner_deleted_git:  # In the sandbox, mounts keep the config and the hooks.
        run_shell(root, "rm -rf .git")

    output = deployment.run_cli("undo", operation_id, *["--since"] * has_owner_deleted_git).stdout
    assert [line for line in output.decode().splitlines() if line.startswith("Not restored")] == [
        "Not restored: node_modules (an ignored directory, which history does not record)"
    ]
    assert read_tree(root) == {k: v for k, v in expected_tree.items() if "node_modules" not in k}
    assert run_shell(root, describe_git) == expected_git
    result = workspace.run("git stash list; echo 'exit 1' > .git/hooks/pre-commit")
    assert "stash@{0}" in result.stdout
    assert (root / ".git/hooks/pre-commit").read_text() == "exit 0\n"


def test_without_history_nothing_is_recorded_and_calls_are_refused_by_name(harness):
    gateway = harness.start_up("--no-history")
    with Client(gateway.url, gateway.api.token) as client:
        result = client.workspace().run("touch new; changes")
        assert (result.changes, "--no-history" in result.stderr) == (None, True)
        with pytest.raises(NotStarted, match="lacks the feature `history`"):
            client.workspace().undo()
    assert not list(gateway.state.rglob("history.db"))
