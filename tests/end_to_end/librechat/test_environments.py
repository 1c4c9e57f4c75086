"""`--environment` files, their actions, and the `repo` label of the pull-request chip."""

import signal
import subprocess

import pytest
import yaml

from tests.harness import librechat_checker
from tests.harness.jwts import SIGNER
from tests.harness.waiting import wait_until
from workbridge.state import SetupError
from workbridge.worker.github.origin import find_github_repository
from workbridge.worker.settings import WorkerSettings
from workbridge.worker.workspaces.environments import load_environment
from workbridge.worker.workspaces.roots import build_workspace_workdirs

DEFINITION = {
    "name": "api",
    "root": "project",
    "repo": "acme/api",
    "ref": "main",
    "setup": {"command": "echo setup >> runs"},
    "actions": [
        {"name": "whoami", "command": "cat runs"},
        {"name": "slow", "command": "sleep 600", "timeoutMs": 100},
        {"name": "slower", "command": "sleep 600", "timeoutMs": 300_000},
    ],
}


def write_definition(directory, **changes):
    path = directory / "environment.yaml"
    path.write_text(yaml.safe_dump(DEFINITION | changes))
    path.chmod(0o644)
    return path


def set_origin(root, url):
    subprocess.run(["git", "config", "remote.origin.url", url], cwd=root, check=True)


@pytest.fixture(scope="module")
def gateway(module_harness):
    _, labelled, plain = map(module_harness.create_repository, ("project", "labelled", "plain"))
    set_origin(labelled, "https://user:secret@github.com/Acme/Site.git")
    gateway = module_harness.start_up(
        *("--environment", write_definition(module_harness.directory)),
        *("--conversation-worktree-root", module_harness.directory / "trees"),
        *("--librechat-features", "0.8.9"),
        roots=[labelled, plain],
        env=SIGNER.env,
    )
    gateway.directory = module_harness.directory
    return gateway


def get_environments(gateway, late=True):
    response = gateway.admin.get("/bridge/workers/local/status")
    librechat_checker.check_worker_status("local", response.body, late)
    workspaces = response.json["capabilities"]["workspaceTools"]["workspaces"]
    return {workspace["id"]: workspace.get("environment") for workspace in workspaces}


def call_action(gateway, name, fingerprint=None, command=None, **fields):
    fingerprint = fingerprint or get_environments(gateway)["api"]["fingerprint"]
    return SIGNER.create_user_api(gateway).call_command(
        command or name,
        environmentAction={"name": name, "fingerprint": fingerprint},
        **{"workspaceId": "api"} | fields,
    )


def test_the_status_has_the_labels_and_actions_and_a_result_has_the_branch(gateway, alice):
    environments = get_environments(gateway)
    for name in ("api", "labelled"):
        del environments[name]["fingerprint"]
    assert environments == {
        "api": {"repo": "acme/api", "ref": "main", "actions": ["whoami", "slow", "slower"]},
        "labelled": {"repo": "Acme/Site", "actions": []},
        "plain": None,
    }
    assert alice.run("true")["laneGit"]["branch"] == "main"


def test_an_action_runs_the_stored_command_after_setup_in_the_source_and_a_worktree(gateway):
    for fields in ({}, {"cwd": "."}, {"workspaceInstanceId": "a" * 64}, {"command": "job list"}):
        response = call_action(gateway, "whoami", **fields)
        assert response.expect_json()["stdout"] == "setup\n"
        assert gateway.api.get_operation(response.id)["summary"] == "whoami"


def test_an_action_has_the_lower_of_the_two_timeouts(gateway):
    assert call_action(gateway, "slow", timeoutMs=300_000).expect_json()["timedOut"]
    assert call_action(gateway, "slower", timeoutMs=100).expect_json()["timedOut"]


def test_an_unknown_or_stale_action_is_rejected(gateway):
    for response in (
        call_action(gateway, "true"),
        call_action(gateway, "whoami", "0" * 64),
        call_action(gateway, "whoami", cwd=".git"),
        call_action(gateway, "whoami", workspaceId="plain"),
    ):
        assert (response.status, response.code) == (422, "INVALID_REQUEST")
    assert call_action(gateway, "whoami", detached=True).status == 400


def test_a_reload_replaces_the_actions_and_the_fingerprint(gateway):
    previous = get_environments(gateway)["api"]
    write_definition(gateway.directory, actions=[{"name": "whoami", "command": "echo new"}])
    gateway.signal(signal.SIGHUP)
    try:
        wait_until(lambda: get_environments(gateway)["api"] != previous)
        assert call_action(gateway, "whoami", previous["fingerprint"]).status == 422
        assert call_action(gateway, "whoami").expect_json()["stdout"] == "new\n"
    finally:
        write_definition(gateway.directory)
        gateway.signal(signal.SIGHUP)
        wait_until(lambda: get_environments(gateway)["api"] == previous)


def test_a_failed_setup_stops_the_worker_and_its_output_stays_out_of_the_log(harness):
    harness.create_repository("project")
    path = write_definition(harness.directory, setup={"command": "echo secret-output; exit 3"})
    up = harness.start_up("--environment", path, roots=[], wait=False)
    assert up.wait() == 78
    assert "ended with status 3" in up.log
    assert "secret-output" not in up.log
    assert "link_up" not in up.log
    assert (up.state / "up/local/setup.log").read_text() == "secret-output\n"


def test_without_commands_no_action_is_advertised_or_run(harness):
    harness.create_repository("project")
    flags = ("--environment", write_definition(harness.directory), "--no-allow-workspace-commands")
    up = harness.start_up(*flags, roots=[], env=SIGNER.env)
    assert get_environments(up, late=False)["api"]["actions"] == []
    assert call_action(up, "whoami").code == "WORKER_MISMATCH"


@pytest.mark.parametrize(
    ("changes", "cause"),
    [
        ({"unknown": 1}, "unknown field `unknown`"),
        ({"name": "two words"}, "name"),
        ({"repo": "https://github.com/acme/api"}, "repo"),
        ({"repo": None}, "repo"),
        ({"ref": " "}, "ref"),
        ({"ref": "a\nb"}, "ref"),
        ({"ref": "😀" * 129}, "UTF-16"),
        ({"setup": {"command": " "}}, "blank"),
        ({"setup": {"command": "true", "timeoutMs": 300_001}}, "timeoutMs"),
        ({"actions": [{"name": "test", "command": "true"}] * 2}, "same name"),
        ({"actions": [{"name": f"a{n}", "command": "true"} for n in range(33)]}, "actions"),
        ({"root": "x" * 70_000}, "larger than"),
    ],
    ids=range(12),
)
def test_an_invalid_definition_is_rejected_with_its_cause(tmp_path, changes, cause):
    with pytest.raises(SetupError) as rejection:
        load_environment(str(write_definition(tmp_path, **changes)))
    assert cause in str(rejection.value).partition("environment.yaml: ")[2]


def test_a_file_that_an_agent_or_another_user_can_change_is_rejected(tmp_path):
    (root := tmp_path / "project").mkdir()
    outside_file = write_definition(tmp_path)
    (root / "link.yaml").symlink_to(outside_file)
    for path in (write_definition(root, root="."), root / "link.yaml"):
        with pytest.raises(SetupError, match="inside a workspace"):
            build_workspace_workdirs(WorkerSettings(environment=(str(path),)), "local", [])
    outside_file.chmod(0o664)
    with pytest.raises(SetupError, match="chmod go-w"):
        load_environment(str(outside_file))


@pytest.mark.parametrize(
    ("url", "expected"),
    [
        ("git@github.com:acme/api.git", "acme/api"),
        ("ssh://git@ssh.github.com:443/acme/api.js", "acme/api.js"),
        ("https://gitlab.com/acme/api.git", None),
        ("/srv/git/api", None),
    ],
)
def test_only_a_github_origin_becomes_the_repo_label(harness, url, expected):
    set_origin(root := harness.create_repository(), url)
    assert find_github_repository(root) == expected
