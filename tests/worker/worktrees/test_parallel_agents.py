"""Conversation worktrees and lanes as LibreChat uses them, through the gateway."""

import pytest

from tests.harness.jwts import SIGNER
from tests.worker.sandbox_fixture import create_repository, run_git

USER_NAMES = ("ada", "bob", "cy", "di")

# Holds its port, its lock and its slot until the test has seen all four commands running.
SERVE_AND_COMMIT = """set -e
echo {name} > name
python3 -m http.server 3000 --bind 127.0.0.1 2>/dev/null >&2 &
until curl -s localhost:3000 >/dev/null; do sleep 0.05; done
echo serving
until [ -e /tmp/go ]; do sleep 0.05; done
curl -s localhost:3000/name
git add name && git commit -qm {name}
"""


@pytest.fixture(scope="module")
def up(module_harness):
    return module_harness.start_up(
        *(
            "--conversation-worktree-root",
            module_harness.directory / "trees",
            "--linked-worktree-lanes",
        ),
        *("--setup", "app=echo ready > prepared", "--librechat-features", "late"),
        roots=[create_repository(module_harness.directory / "app")],
        env=SIGNER.env,
    )


@pytest.mark.parametrize("key", ["workspaceInstanceId", "worktree"])
def test_four_agents_use_one_port_concurrently_and_all_commit(up, key):
    agents = []
    for index, name in enumerate(USER_NAMES):
        api = SIGNER.create_user_api(up, name)
        if key == "worktree":
            api.run_for_stdout(f"git worktree add -q -b {name} .worktrees/{name}")
        agents.append((name, api, {key: name if key == "worktree" else str(index) * 64}))
    operation_ids = [
        api.start(SERVE_AND_COMMIT.format(name=name), **key_fields)
        for name, api, key_fields in agents
    ]
    for (_, api, _), operation_id in zip(agents, operation_ids, strict=True):
        api.wait_for_output(operation_id, "serving")
    for _, api, key_fields in agents:
        api.run_for_stdout("touch /tmp/go", detached=True, **key_fields)
    for (name, api, key_fields), operation_id in zip(agents, operation_ids, strict=True):
        result = api.wait_until_finished(operation_id)["result"]
        assert (result["exitCode"], result["stdout"]) == (0, f"serving\n{name}\n"), result
        log = api.run_for_stdout(
            "git branch --show-current; git log -1 --format='%H %s'", **key_fields
        ).split()
        assert log == [result["laneGit"]["branch"], result["laneGit"]["head"], name]
    assert run_git(up.root, "log", "--format=%s", "main") == "First"


def test_same_instance_id_from_another_user_is_another_worktree(up):
    key_fields = {"workspaceInstanceId": "f" * 64}
    ada = SIGNER.create_user_api(up, "ada")
    assert (
        ada.call_tool("read_file", path="prepared", **key_fields).expect_json()["content"].strip()
        == "ready"
    )
    ada_worktree = ada.run_for_stdout(
        "touch ~/private; echo mine > private; pwd", **key_fields
    ).strip()
    for other_api in (
        SIGNER.create_user_api(up, "bob"),
        SIGNER.create_user_api(up, "ada", tenant="other"),
    ):
        assert other_api.call_tool("read_file", path="private", **key_fields).code == "NOT_FOUND"
        for fields in key_fields, {}:
            other_api.run_for_stdout(f"test ! -e {ada_worktree} && test ! -e ~/private", **fields)
    assert ada.run_for_stdout("cat private", **key_fields) == "mine\n"


def test_plain_directory_is_refused_as_a_lane(up):
    (up.root / ".worktrees/plain").mkdir(parents=True)
    error = up.api.call_command("true", worktree="plain").json
    assert (error["code"], error["outcome"]) == ("INVALID_REQUEST", "not_started")
