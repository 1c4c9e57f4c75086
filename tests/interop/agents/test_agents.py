"""The real agents, set up by `workbridge setup` and driven by a scripted model."""

import fcntl
import json
import os
import re
import subprocess
from pathlib import Path

import pytest

from tests.harness.daemons import reserve_port
from tests.harness.waiting import wait_until
from tests.interop.agents.agent_clients import CLIENTS
from tests.interop.agents.mock_model import MockModel

pytestmark = [pytest.mark.interop, pytest.mark.timeout(600)]

PACKAGE_DIRECTORY = Path(__file__).parent
WORKBRIDGE_TOOLS = {
    *("list_workspaces", "read_file", "search_text", "list_files", "preview_edit", "write_file"),
    *("edit_file", "run", "wait", "send_input", "cancel", "diff", "undo"),
}


@pytest.fixture(scope="session")
def client_directory():
    """The directory with the clients' executables."""
    with (PACKAGE_DIRECTORY / "package.json").open() as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)  # test processes share the directory
        npm_flags = ("--no-package-lock", "--no-audit", "--no-fund")
        subprocess.run(["npm", "install", *npm_flags], cwd=PACKAGE_DIRECTORY, check=True)
    return PACKAGE_DIRECTORY / "node_modules/.bin"


@pytest.fixture
def run_agent(harness, client_directory):
    """Sets a client up under a new HOME, and runs it until its model's script has ended."""
    root, home = harness.create_repository(), harness.directory / "home"
    state = harness.directory / "state"

    def run(name, setup_flags, script, has_gateway=True):
        if has_gateway:
            harness.start_up(state=state, env={"WORKBRIDGE_TOKEN": None})
        else:
            setup_flags = [*setup_flags, f"--up-flags=--port {reserve_port()}"]
            harness.cleanup.callback(harness.run_cli, "down", state=state)
        client = CLIENTS[name]
        model = MockModel(client.api, lambda model: script(model, client, root))
        harness.register_cleanup(model)
        argv, client_env = client.configure(home, root, model.url)
        # Nothing else is inherited, so that a client finds no account or setting of the tester's.
        env = {"HOME": str(home), "PATH": f"{client_directory}:{os.environ['PATH']}"}
        setup_env = dict.fromkeys(os.environ) | env | {"WORKBRIDGE_STATE_DIR": state}
        result = harness.run_cli("setup", name, *setup_flags, env=setup_env, cwd=root)
        assert result.returncode == 0, result.stderr
        result = subprocess.run(
            argv, cwd=root, env=env | client_env, stdin=subprocess.DEVNULL, timeout=150
        )
        model.assert_finished()
        assert result.returncode == 0

    return run


def find_operation_id(result):
    match = re.search("op_[0-9a-f]+", result)
    assert match, result
    return match[0]


def call_native_tools(client, root):
    """Yield each native call, and return whether each created its file."""
    outcomes = []
    for name, arguments in client.native_calls:
        print((yield name, json.loads(json.dumps(arguments).replace("ROOT", str(root)))))
        outcomes.append((root / "native.txt").exists())
        (root / "native.txt").unlink(missing_ok=True)
    return outcomes


def use_workbridge_tools(model, client, root):
    prefix = client.tool_prefix
    if "tool_search" in model.tools:
        yield "tool_search", {"query": "workbridge", "limit": 50}
    while "WaitForMcpServers" in model.tools and prefix + "run" not in model.tools:
        print((yield "WaitForMcpServers", {}))
    print(model.tools)
    assert {prefix + name for name in WORKBRIDGE_TOOLS} <= set(model.tools)
    native_tools = {name for name in model.tools if not name.startswith(prefix)}

    edits = [{"old_text": "# repo", "new_text": "# edited"}]
    result = yield prefix + "edit_file", {"path": "README.md", "edits": edits}
    assert (root / "README.md").read_text() == "# edited\n", result
    assert "# edited" in (yield prefix + "read_file", {"path": "README.md"})

    # A command that outlasts its call.
    command = "until [ -e release ]; do sleep 0.1; done; echo $((6 * 7))-finished"
    result = yield prefix + "run", {"command": command, "wait_seconds": 1}
    assert "42-finished" not in result
    (root / "release").touch()
    assert "42-finished" in (yield prefix + "wait", {"operation_id": find_operation_id(result)})

    command = "rm README.md; sleep 600"
    result = yield prefix + "run", {"command": command, "wait_seconds": 1}
    operation = {"operation_id": find_operation_id(result)}
    wait_until(lambda: not (root / "README.md").exists(), "the file's deletion")
    assert "cancelled" in (yield prefix + "cancel", operation).lower()
    result = yield prefix + "undo", operation
    assert (root / "README.md").read_text() == "# edited\n", result

    assert (yield from call_native_tools(client, root)) == [False, False]
    assert native_tools <= client.remaining_tools, sorted(native_tools - client.remaining_tools)


@pytest.mark.parametrize("setup_flags", [(), ("--project",)], ids=["user", "project"])
@pytest.mark.parametrize("name", CLIENTS)
def test_an_agent_uses_our_tools_and_cannot_use_its_own(run_agent, name, setup_flags):
    run_agent(name, setup_flags, use_workbridge_tools)


def test_the_server_starts_a_gateway_if_none_is_running(run_agent):
    run_agent("codex", (), use_workbridge_tools, has_gateway=False)


@pytest.mark.parametrize("name", CLIENTS)
def test_the_same_native_calls_succeed_with_keep_native(run_agent, name):
    def use_native_tools(model, client, root):
        assert (yield from call_native_tools(client, root)) == [True, True]

    run_agent(name, ["--keep-native"], use_native_tools)
