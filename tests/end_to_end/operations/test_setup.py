"""Settings, workspaces, pairing and reloading, through the real commands."""

import os
import shlex
import signal
import subprocess

import pytest

from tests.harness.daemons import ADMIN_TOKEN, ALLOW_ALL, BIN
from tests.harness.waiting import WAIT_TIMEOUT, wait_until


def run_refused_cli(harness, *arguments, **options):
    """Run a command that must fail with a one-line message, and return that message."""
    process = harness.run_cli(*arguments, **options)
    assert process.returncode != 0
    assert len(process.stderr.splitlines()) == 1, process.stderr
    return process.stderr


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        (["home"], "home directory"),
        (["."], "home directory"),
        (["missing"], "not a directory"),
        (["a", "b=a/inner"], "nested"),
        (["a", "a=other"], "two workspaces"),
        (["bad id=a"], "not a workspace id"),
    ],
)
def test_invalid_workspace_directory_is_refused(harness, arguments, cause):
    for name in ("home", "a/inner", "other"):
        (harness.directory / name).mkdir(parents=True)
    error_message = run_refused_cli(
        harness, "up", *arguments, cwd=harness.directory, env={"HOME": harness.directory / "home"}
    )
    assert cause in error_message.lower()


def test_two_workers_cannot_serve_the_same_or_nested_directories(harness):
    inner = harness.directory / "outer/my répo/inner"
    inner.mkdir(parents=True)
    up = harness.start_up(roots=[inner.parent])
    assert [(entry["id"], entry["name"]) for entry in up.api.list_workspaces()] == [
        ("my-r-po", "my répo")
    ]
    for directory in (inner, inner.parent, inner.parent.parent):
        assert "already serves" in run_refused_cli(harness, "up", directory, "--port", "0")
    assert "--port" in run_refused_cli(
        harness, "up", harness.create_repository(), "--port", up.port
    )


def test_up_creates_a_token_that_local_clients_find(harness):
    up = harness.start_up(env={"WORKBRIDGE_TOKEN": None})
    assert harness.run_cli("exec", "--", "echo", "a  b", state=up.state).stdout == "a  b\n"
    assert up.state.stat().st_mode & 0o777 == 0o700
    assert (up.state / "token").read_text() not in up.log
    assert up.stop() == 0


def test_an_invitation_pairs_once_and_the_worker_is_read_only_unless_allowed(harness):
    gateway = harness.start_gateway()
    assert gateway.api.call_command("true").code == "WORKER_OFFLINE"
    admin = {"CODEAPI_BRIDGE_TOKEN": ADMIN_TOKEN}
    invitation = harness.run_cli("invite", "--worker-id", "local", state=gateway.state, env=admin)
    _, *pair_arguments = shlex.split(invitation.stdout)
    state = harness.make_unique_path("state")
    assert harness.run_cli(*pair_arguments, state=state).returncode == 0
    assert "pairing code" in run_refused_cli(harness, *pair_arguments, state=state)

    harness.start_worker(state, allow=())
    assert gateway.api.call_tool("read_file", path="README.md").expect_json()["content"] == "# repo"
    assert "--allow-workspace-commands" in gateway.api.call_command("true").json["error"]
    assert gateway.api.call_tool("write_file", path="a", content="").code == "WORKER_MISMATCH"
    assert "already running" in run_refused_cli(harness, "run", "--default-workspace", state=state)


def test_a_worker_refuses_plain_http_to_another_machine(harness):
    error_message = run_refused_cli(
        harness, "pair", "http://gateway.invalid/v1", "code", "--worker-id", "w"
    )
    assert "--allow-insecure-http" in error_message


def test_flags_override_variables_which_override_the_file(harness):
    config = harness.directory / "workbridge.toml"
    config.write_text(
        "\ufeff[gateway]\r\nrequest-budget-ms = 1111\r\nmax-command-timeout-ms = 2222\r\n"
        "max-operation-timeout-ms = 3333\r\n[worker]\r\nslots = 7\r\nworkspace = 'api=repo'\r\n"
    )
    harness.create_repository()
    flags = ("--config", config, "--max-operation-timeout-ms", "5555")
    api = harness.start_up(*flags, roots=[], env={"JOB_TIMEOUT": "4444"}).api
    limits = api.get("/workspace-tools/capabilities").expect_json()
    assert [
        limits[key] for key in ("requestBudgetMs", "maxCommandTimeoutMs", "maxOperationTimeoutMs")
    ] == [4444, 2222, 5555]
    assert [(entry["id"], entry["slots"]) for entry in api.list_workspaces()] == [("api", 7)]


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ("[worker]\nslotz = 2", "`slotz` in [worker]; did you mean `slots`"),
        ("slots = 2", "`slots`"),
        ("[gateway]\nport = 'many'", "`port`"),
        ("[worker\n", "line 1"),
    ],
)
def test_invalid_settings_file_is_refused_with_the_cause(harness, text, cause):
    (harness.directory / "bad.toml").write_text(text)
    assert cause in run_refused_cli(
        harness, "up", harness.create_repository(), "--config", harness.directory / "bad.toml"
    )


def test_reload_adds_a_workspace_during_a_command_and_an_invalid_file_changes_nothing(harness):
    gateway = harness.start_gateway()
    api, config = gateway.api, harness.create_repository() / "worker.toml"
    config.write_text("[worker]\nworkspace = ['.']")
    worker = harness.start_worker(
        harness.pair(gateway), "--config", config, roots=[], allow=ALLOW_ALL
    )
    assert "workspace" not in api.run("echo > worker.toml; cat worker.toml")["stdout"]
    assert api.call_tool("write_file", path="worker.toml", content="").code == "INVALID_PATH"
    operation_id = api.start("until [ -e stop ]; do sleep 0.02; done; echo whole")
    api.wait_for_state(operation_id, "running")

    harness.create_repository("added")
    config.write_text("[worker]\nworkspace = ['.', '../added']")
    worker.signal(signal.SIGHUP)
    wait_until(lambda: len(api.list_workspaces()) == 2)
    assert api.run_for_stdout("cat README.md", workspaceId="added") == "# added\n"

    config.write_text("[worker]\nworkspace = ['.', '../missing']")
    worker.signal(signal.SIGHUP)
    worker.wait_for_log("not a directory")
    assert api.run_for_stdout("cat README.md", workspaceId="added") == "# added\n"
    (harness.directory / "repo/stop").touch()
    assert api.wait_until_finished(operation_id)["result"]["stdout"] == "whole\n"
    assert api.run_for_stdout("cat README.md") == "# repo\n"


def test_closing_its_terminal_stops_up_although_sighup_otherwise_reloads(harness):
    master_fd, terminal_fd = os.openpty()
    argv = [
        "setsid",
        "--ctty",
        BIN / "workbridge",
        "up",
        harness.create_repository(),
        "--port",
        "0",
    ]
    streams = dict.fromkeys(("stdin", "stdout", "stderr"), terminal_fd)
    up = subprocess.Popen(
        argv, env=harness.build_environment(harness.make_unique_path("state")), **streams
    )
    harness.cleanup.callback(up.kill)
    os.close(terminal_fd)
    output = b""
    while b"workbridge status" not in output:
        output += os.read(master_fd, 4096)
    assert b"/#token=" in output
    os.close(master_fd)
    up.wait(WAIT_TIMEOUT)
