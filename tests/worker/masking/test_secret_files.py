"""The owner's secret files, through a gateway and a worker with default settings."""

import os
import subprocess

import pytest

from workbridge.protocol.claims import IsolationKey
from workbridge.worker.approvals import ApprovalRegistry
from workbridge.worker.masking.rules import build_mask, has_secret_name
from workbridge.worker.masking.service import MAX_WATCHED_CONVERSATIONS, MaskingService
from workbridge.worker.path_policy import get_path_policy
from workbridge.worker.workdir import MaskedFiles, MaskRules, Workdir

SECRET = "hunter2"
SETUP_SCRIPT = f"""
printf '%s\\n' .env '*.pem' '*.key' node_modules > .gitignore
mkdir -p config/tls node_modules/package private
echo TOKEN={SECRET} | tee .env config/tls/server.key private/notes
ln config/tls/server.key key-link.txt
echo public | tee .env.example fixture.pem node_modules/package/ca.pem config/tls/readme allowed.key
git add -f .gitignore .env.example fixture.pem config/tls/readme
git -c user.name=Owner -c user.email=owner@example.com commit -qm files
"""
SECRET_PATHS = [".env", "config/tls/server.key", "key-link.txt", "private/notes"]


def create_workspace(harness, name):
    root = harness.create_repository(name)
    subprocess.run(["bash", "-ec", SETUP_SCRIPT], cwd=root, check=True, capture_output=True)
    return root


@pytest.fixture(scope="module")
def root(module_harness):
    return create_workspace(module_harness, "repo")


@pytest.fixture(scope="module")
def api(module_harness, root):
    flags = ["--deny-read=private", f"--allow-read={root}/allowed.key"]
    return module_harness.start_up(*flags, roots=[root]).api


def save_file(path, text):
    """Replace `path` as an editor does."""
    path.with_name("draft").write_text(text)
    path.with_name("draft").replace(path)


def assert_masked(api, path):
    assert SECRET not in str(api.run(f"cat {path}"))
    response = api.call_tool("read_file", path=path)
    assert response.code == "INVALID_PATH" and "workbridge allow /" in response.json["error"]


@pytest.mark.parametrize("path", SECRET_PATHS)
def test_no_tool_reads_or_replaces_a_secret(api, root, path):
    assert_masked(api, path)
    edits = [{"oldText": "TOKEN", "newText": "NAME"}]
    for operation, fields in (
        ("preview_edit", {"edits": edits}),
        ("edit_file", {"edits": edits}),
        ("write_file", {"content": ""}),
        ("search_text", {"query": "TOKEN"}),
    ):
        assert "workbridge allow" in api.call_tool(operation, path=path, **fields).json["error"]
    assert api.call_tool("search_text", query=SECRET, hidden=True).expect_json()["matches"] == []
    for command in f"rm -f {path}", f": > {path}", f"mv {path} moved", f"ln {path} linked":
        assert api.run(command)["exitCode"] != 0
    assert SECRET in (root / path).read_text()


def test_a_command_reads_a_mask_and_other_files_as_they_are(api, root):
    mask = api.run_for_stdout("cp -r . /tmp/copy 2>/dev/null; cat /tmp/copy/.env")
    assert f"workbridge allow {root}/.env\n" in mask and "#   TOKEN\n" in mask
    paths = ".env.example fixture.pem node_modules/package/ca.pem allowed.key"
    assert api.run_for_stdout(f"cat {paths}") == "public\n" * 4
    assert api.run("mv config/tls node_modules")["exitCode"] != 0
    assert api.run("mv config other")["exitCode"] != 0
    api.run_for_stdout("git mv config/tls/readme . && git mv readme config/tls")
    assert SECRET not in api.run_for_stdout("grep -rs TOKEN= . /run/home /run/workbridge; true")


def test_an_operations_file_is_readable_until_the_owner_edits_it(api, root):
    api.run_for_stdout("mkdir app; cp .env.example app/.env")
    api.call_tool("write_file", path="app/test.key", content="public\n").expect_json()
    assert api.run_for_stdout("cat app/.env app/test.key") == "public\n" * 2
    (root / "app/.env").write_text(f"TOKEN={SECRET}\n")
    assert_masked(api, "app/.env")


def test_a_secret_that_the_owner_saves_beside_a_job_is_masked_and_in_no_diff(api, root):
    job_id = api.start("echo ready; until [ -e done ]; do sleep 0.01; done", detached=True)
    api.wait_for_output(job_id, "ready")
    (root / "new").mkdir()
    for path in ".env", "new/.env.local":
        save_file(root / path, f"TOKEN={SECRET}-2\n")
        assert_masked(api, path)
    (root / "done").touch()
    api.wait_until_finished(job_id)
    os.unlink(root / "new/.env.local")
    for flags in "", "--since":
        diff = api.run_for_stdout(f"changes diff {job_id} {flags}")
        assert "done" in diff and SECRET not in diff


def test_a_command_cannot_unmask_a_secret_for_the_next_worker(harness):
    root = create_workspace(harness, "repo")
    up = harness.start_up(roots=[root], state=harness.directory / "state")
    up.wait_for_log(f"workbridge allow {root}/.env\n")
    stdout = up.api.run_for_stdout(
        ": > .gitignore; git add -f .env config; git show :.env :config/tls/server.key\n"
        "touch config/pyvenv.cfg"
    )
    assert stdout.count("workbridge allow") == 2 and SECRET not in stdout
    up.stop()
    api = harness.start_up(roots=[root], state=harness.directory / "state").api
    for path in ".env", "config/tls/server.key":
        assert_masked(api, path)


def test_the_owner_allows_a_requested_file_beside_a_job_and_a_lane_stays_masked(harness):
    root, state = create_workspace(harness, "repo"), harness.directory / "state"
    subprocess.run(["git", "worktree", "add", "-q", ".worktrees/lane"], cwd=root, check=True)
    (root / ".worktrees/lane/.env").write_text(f"TOKEN={SECRET}\n")
    api = harness.start_up("--linked-worktree-lanes", roots=[root], state=state).api
    job_id = api.start("echo ready; sleep infinity", detached=True)
    api.wait_for_output(job_id, "ready")
    assert_masked(api, ".env")
    assert f"{root}/.env" in harness.run_cli("requests", "--json", state=state).stdout
    result = harness.run_cli("allow", "--once", root / ".env", state=state)
    assert result.returncode == 0, result.stderr
    assert SECRET in api.run_for_stdout("cat .env")
    assert SECRET in api.call_tool("read_file", path=".env").expect_json()["content"]
    assert "workbridge allow" in api.run_for_stdout("cat .env", worktree="lane")
    api.cancel(job_id)


def test_names_and_masks(tmp_path):
    secret_names = [".env", ".ENV.local", "prod.env", "a.pem", ".netrc", "gcp-credentials.json"]
    other_names = [".env.example", ".env.local.sample", "env.py", "keys.py", "package.json"]
    assert list(filter(has_secret_name, secret_names + other_names)) == secret_names
    (tmp_path / ".env").write_text('export A=1\nKEY="one\nTWO=2\n"\nc2VjcmV0==\nEMPTY=\n')
    assert build_mask(tmp_path / ".env").endswith(b"variables:\n#   A\n#   KEY\n#   EMPTY\n")


async def test_conversation_worktrees_hold_a_bounded_number_of_inotify_instances(tmp_path):
    service = MaskingService(tmp_path, ApprovalRegistry())
    fields = {"mask_rules": MaskRules(("private",)), "masked_files": MaskedFiles()}
    workdirs = [
        Workdir(IsolationKey("app", name), tmp_path / name, "app", **fields)
        for name in map(str, range(3 * MAX_WATCHED_CONVERSATIONS))
    ]
    descriptor_count = len(os.listdir("/proc/self/fd"))
    for workdir in workdirs:
        workdir.root.mkdir()
        await service.refresh(workdir)
    assert len(os.listdir("/proc/self/fd")) <= descriptor_count + MAX_WATCHED_CONVERSATIONS

    (path := workdirs[0].root / "private").touch()
    await service.refresh(workdirs[0])
    assert path in get_path_policy(workdirs[0]).get_masks()
    service.close_unused({})
