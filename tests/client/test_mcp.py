"""The official MCP client against `workbridge mcp`."""

import asyncio
import json
import os
import re
import sys
from contextlib import asynccontextmanager, suppress

import httpx2
import mcp
import psutil
import pytest
from mcp.client.streamable_http import streamable_http_client

from tests.client.support import WAIT_FOR_RELEASE
from tests.harness.waiting import wait_until
from workbridge import AsyncClient
from workbridge.client.mcp import access, commands
from workbridge.client.mcp.report import HEAD_CHARACTERS, TAIL_CHARACTERS
from workbridge.client.mcp.server import build_server


def connect_stdio(env, *arguments, **options):
    command = ["-m", "workbridge", "mcp", *map(str, arguments)]
    server = mcp.StdioServerParameters(command=sys.executable, args=command, env=env)
    return mcp.Client(server, **options)


@asynccontextmanager
async def connect_http(url, token, **options):
    async with (
        httpx2.AsyncClient(headers={"Authorization": f"Bearer {token}"}, timeout=60) as http,
        mcp.Client(streamable_http_client(url, http_client=http), **options) as session,
    ):
        yield session


@asynccontextmanager
async def connect_in_process(gateway, *workspace_ids, **options):
    async with (
        AsyncClient(gateway.url, gateway.token, **options) as client,
        mcp.Client(build_server(access.WorkspaceAccess(client, workspace_ids))) as session,
    ):
        yield session


@pytest.fixture(scope="module")
def http_url(shared_deployment):
    with shared_deployment.spawn_cli(
        "mcp", "--http", "--port", "0", "--allow-origin", "https://chat.example/"
    ) as process:
        yield re.search(r"http://\S+", process.stderr.readline().decode())[0]
        process.terminate()


@pytest.fixture
def env_without_gateway(tmp_path):
    """The environment with no gateway. A gateway that the test starts is killed."""
    state = tmp_path / "state"
    yield {
        "PATH": os.environ["PATH"],
        "WORKBRIDGE_STATE_DIR": str(state),
        "XDG_CONFIG_HOME": f"{state}-config",
    }
    with suppress(FileNotFoundError, psutil.NoSuchProcess):
        gateway = psutil.Process(json.loads((state / "up.json").read_text())["pid"])
        gateway.kill()


async def call_tool(session, tool, **arguments):
    result = await session.call_tool(tool, arguments)
    text = "\n".join(block.text for block in result.content)
    return f"ERROR {text}" if result.is_error else text


async def check_read_edit_and_long_command(session, gateway):
    (gateway.directory / "app.py").write_text("one\ntwo\n")
    api = {"workspace": "api"}
    assert await call_tool(session, "read_file", path="app.py", **api) == "one\ntwo"
    edits = [{"old_text": "two", "new_text": "2"}]
    assert "Edited app.py" in await call_tool(
        session, "edit_file", path="app.py", edits=edits, **api
    )

    command = f"cat app.py; {WAIT_FOR_RELEASE}; echo end; exit 5"
    result = await session.call_tool("run", {"command": command, "wait_seconds": 0.1, **api})
    received_stdout = result.structured_content["stdout"]
    while True:
        # As a model would, take the next call from the text.
        hint = re.search(
            r'`wait` with operation_id="(.+)" and cursor="(.+?)"', result.content[0].text
        )
        wait_arguments = {"operation_id": hint[1], "cursor": hint[2]}
        if received_stdout == "one\n2\n":
            break
        result = await session.call_tool("wait", {**wait_arguments, "wait_seconds": 0.1})
        received_stdout += result.structured_content["stdout"]
    gateway.release_commands()
    changes = f'<changes operation_id="{hint[1]}">\nA release +0 -0\n</changes>'
    assert (
        await call_tool(session, "wait", **wait_arguments)
        == f"<stdout>\nend\n</stdout>\n{changes}\nExit code 5."
    )


async def test_a_read_an_edit_and_a_long_command_over_stdio(deployment):
    async with connect_stdio(deployment.env, mode="legacy") as session:
        await check_read_edit_and_long_command(session, deployment)


@pytest.mark.parametrize("mode", ["auto", "legacy"])
async def test_a_read_an_edit_and_a_long_command_over_http(deployment, http_url, mode):
    async with connect_http(http_url, deployment.token, mode=mode) as session:
        await check_read_edit_and_long_command(session, deployment)


@pytest.mark.parametrize("credential", [None, "Bearer", "Bearer wrong", "Basic {token}"])
def test_http_needs_a_token_of_the_gateway(deployment, http_url, credential):
    headers = {"Authorization": credential.format(token=deployment.token)} if credential else {}
    request = {"jsonrpc": "2.0", "id": 1, "method": "tools/list"}
    assert httpx2.post(http_url, json=request, headers=headers).status_code == 401


@pytest.mark.parametrize(
    ("origin", "is_allowed"),
    [
        *[("http://localhost:6274", True), ("http://[::1]", True), ("https://chat.example", True)],
        *[("null", False), ("http://localhost.example", False), ("http://chat.example", False)],
    ],
)
def test_http_rejects_a_foreign_origin(deployment, http_url, origin, is_allowed):
    headers = {"Authorization": f"Bearer {deployment.token}", "Origin": origin, "Host": "any.name"}
    request = {"jsonrpc": "2.0", "id": 1, "method": "tools/list"}
    response = httpx2.post(http_url, json=request, headers=headers)
    assert response.status_code == (200 if is_allowed else 403)


async def test_an_http_caller_acts_as_its_own_token(deployment, http_url, api):
    owner_operation_id = api.run("echo private").operation_id
    async with connect_http(http_url, deployment.create_token("guest")) as session:
        assert "UNKNOWN_RESOURCE" in await call_tool(
            session, "wait", operation_id=owner_operation_id
        )
        assert "Exit code 0" in await call_tool(session, "run", command="true", workspace="web")


async def test_servers_share_the_gateway_that_one_starts_and_commands_outlive_them(
    env_without_gateway, tmp_path, deployment
):
    directories = tmp_path / 'my "projé"', tmp_path / "second"
    same_name_directory = tmp_path / "old/second"
    for directory in *directories, same_name_directory:
        directory.mkdir(parents=True)

    up_flags = "--port 0 --allow-registries"

    async def start_command(directory):
        async with connect_stdio(env_without_gateway, "--up-flags", up_flags, directory) as session:
            arguments = {"command": f"{WAIT_FOR_RELEASE}; pwd", "wait_seconds": 0}
            return (await session.call_tool("run", arguments)).structured_content["operation_id"]

    ids = await asyncio.gather(*map(start_command, directories))
    env = env_without_gateway | {"WORKBRIDGE_URL": "", "WORKBRIDGE_TOKEN": ""}
    with_duplicate_id = deployment.run_cli(
        "mcp", "--up-flags", up_flags, str(same_name_directory), env=env
    )
    assert with_duplicate_id.returncode == 1
    assert b"Two workspaces have the id second" in with_duplicate_id.stderr
    with_other_flags = deployment.run_cli(
        "mcp", "--up-flags=--allow-registries", str(same_name_directory), env=env
    )
    assert with_other_flags.returncode == 1
    assert f"does not serve {same_name_directory}" in with_other_flags.stderr.decode()
    assert f"workspace add {same_name_directory}" in with_other_flags.stderr.decode()
    with_fewer_permissions = deployment.run_cli("mcp", directories[0], env=env)
    assert with_fewer_permissions.returncode == 1
    assert b"differs from --up-flags in --allow-registries." in with_fewer_permissions.stderr
    for directory, operation_id in zip(directories, ids, strict=True):
        (directory / "release").touch()
        assert (
            deployment.run_cli("logs", "-f", operation_id, env=env).stdout.decode()
            == f"{directory}\n"
        )


def test_a_gateway_start_failure_is_reported(env_without_gateway, tmp_path, deployment):
    env = env_without_gateway | {"WORKBRIDGE_URL": "", "WORKBRIDGE_TOKEN": ""}
    completed = deployment.run_cli(
        "mcp", "--up-flags", "--port 0 --no-such-flag", str(deployment.directory), env=env
    )
    assert completed.returncode == 1
    assert re.fullmatch(rb"workbridge: .* could not start: .*--no-such-flag.*\n", completed.stderr)


@pytest.mark.parametrize(
    ("up_flags", "expected_status", "expected_message"),
    [
        (
            "--no-allow-workspace-writes --no-allow-workspace-commands",
            1,
            "in --no-allow-workspace-writes, --no-allow-workspace-commands. Stop it",
        ),
        ("--allow-workspace-writes --config {config}", 1, "in --slots. Stop it"),
        ("--no-such-flag", 2, "--no-such-flag"),
        ("--allow-workspace-writes --port {port}", 0, ""),
    ],
)
def test_up_flags_must_match_a_running_gateway(
    deployment, tmp_path, up_flags, expected_status, expected_message
):
    config_path = tmp_path / "settings.toml"
    config_path.write_text("[worker]\nslots = 37\n")
    up_flags = up_flags.format(config=config_path, port=deployment.gateway.port)
    completed = deployment.run_cli("mcp", "--up-flags", up_flags, deployment.directory)
    assert completed.returncode == expected_status
    assert expected_message in completed.stderr.decode()


async def test_only_read_only_tools_have_the_read_only_hint(deployment):
    async with connect_in_process(deployment) as session:
        tools = (await session.list_tools()).tools
    mutating_tools = {tool.name for tool in tools if not tool.annotations.read_only_hint}
    assert mutating_tools == {"write_file", "edit_file", "run", "send_input", "cancel", "undo"}
    assert [tool.name for tool in tools if tool.annotations.open_world_hint] == [
        "run",
        "send_input",
    ]


async def test_the_file_tools_report_their_effect_and_how_to_continue(deployment):
    async with connect_in_process(deployment, "api") as session:
        for path in ("a.json", "b.json"):
            assert "Created" in await call_tool(session, "write_file", path=path, content="[1,\n2]")
        error_text = await call_tool(session, "write_file", path="a.json", content="")
        assert re.fullmatch(r"(?s)ERROR .*EDIT_CONFLICT.*Nothing was changed\.", error_text)
        assert "start_line=2" in await call_tool(session, "read_file", path="a.json", max_lines=1)
        assert 'after_path="a.json"' in await call_tool(
            session, "list_files", path=".", max_results=1
        )
        assert await call_tool(session, "search_text", query="2") == "a.json:2:2]\nb.json:2:2]"
        edits = [{"old_text": "1", "new_text": "0"}]
        assert await call_tool(session, "preview_edit", path="a.json", edits=edits) == "[0,\n2]"
        assert "one of: api" in await call_tool(session, "list_files", workspace="web")
    assert (deployment.directory / "a.json").read_text() == "[1,\n2]"


async def test_a_model_can_find_and_cancel_the_holder_of_a_workspace_lock(deployment, api):
    lock_holder = api.start("echo holding; sleep 600")
    next(lock_holder.stream())
    async with connect_in_process(deployment, "api") as session:
        assert f"Queued behind {lock_holder.id}" in await call_tool(
            session, "run", command="true", wait_seconds=0
        )
        listing = await call_tool(session, "list_workspaces")
        assert f"{lock_holder.id} running: 'echo holding" in listing
        assert "web" not in listing
        cancelled = await call_tool(session, "cancel", operation_id=lock_holder.id)
    assert cancelled == "<stdout>\nholding\n</stdout>\nCancelled."


async def test_an_operation_outside_the_offered_workspaces_is_not_reachable(deployment, client):
    operation = client.workspace("web").start("echo private; cat", open_stdin=True)
    next(operation.stream())
    async with connect_in_process(deployment, "api") as session:
        for tool, arguments in ("wait", {}), ("send_input", {"text": "x"}), ("cancel", {}):
            text = await call_tool(session, tool, operation_id=operation.id, **arguments)
            assert "FORBIDDEN" in text
            assert "private" not in text
    operation.close_stdin()
    assert operation.wait().check().stdout == "private\n"


async def test_a_model_can_send_input_to_a_running_command(deployment):
    async with connect_in_process(deployment, "api") as session:
        arguments = {"command": "echo ready; sort", "open_stdin": True, "wait_seconds": 0}
        started = (await session.call_tool("run", arguments)).structured_content
        send_input = {"operation_id": started["operation_id"], "wait_seconds": 0, "text": "b\n"}
        await call_tool(session, "send_input", **send_input)
        send_input |= {"text": "a\n", "close_stdin": True, "wait_seconds": 20}
        assert "ready\na\nb\n" in await call_tool(session, "send_input", **send_input)


async def test_long_output_is_cut_to_its_head_and_tail_with_a_count(deployment):
    printed = "".join(f"{n}\n" for n in range(1, 300_001))
    async with connect_in_process(deployment, "api") as session:
        result = await session.call_tool("run", {"command": "seq 300000"})
    gap = f"\n[... {len(printed) - HEAD_CHARACTERS - TAIL_CHARACTERS} characters omitted ...]\n"
    expected = printed[:HEAD_CHARACTERS] + gap + printed[-TAIL_CHARACTERS:]
    assert result.structured_content["stdout"] == expected


async def test_cancelling_a_run_call_cancels_its_command(deployment, client):
    async with connect_in_process(deployment, "api") as session:
        running = asyncio.create_task(call_tool(session, "run", command="touch started; sleep 600"))
        await asyncio.to_thread(wait_until, (deployment.directory / "started").exists)
        running.cancel()
        await asyncio.to_thread(wait_until, lambda: next(client.operations()).state == "cancelled")


@pytest.mark.parametrize("mode", ["auto", "legacy"])
async def test_cancelling_a_run_call_over_http_keeps_the_session_usable(
    deployment, http_url, client, mode
):
    async with connect_http(http_url, deployment.token, mode=mode) as session:
        arguments = {"command": "touch started; sleep 600", "workspace": "api"}
        running = asyncio.create_task(call_tool(session, "run", **arguments))
        await asyncio.to_thread(wait_until, (deployment.directory / "started").exists)
        running.cancel()
        await asyncio.to_thread(wait_until, lambda: next(client.operations()).state == "cancelled")
        # This body is large enough to be authenticated before it is read.
        arguments = {"path": "large", "content": "x" * 200_000, "workspace": "api"}
        assert "(200000 bytes)" in await call_tool(session, "write_file", **arguments)


async def test_a_call_times_out_when_the_gateway_hangs(deployment, api, monkeypatch):
    monkeypatch.setattr(access, "CALL_TIMEOUT_SECONDS", 0.1)
    monkeypatch.setattr(commands, "CALL_TIMEOUT_SECONDS", 0.1)
    operation = api.start(WAIT_FOR_RELEASE)
    async with connect_in_process(deployment, "api") as session:
        with deployment.suspend_gateway():
            waited = await call_tool(session, "wait", operation_id=operation.id)
            written = await call_tool(session, "write_file", path="a", content="")
    assert (
        f'not affected. Do not run it again. Call `wait` with operation_id="{operation.id}'
        in waited
    )
    assert "did not respond in time\nIt may have taken effect" in written


async def test_run_lists_its_changes_and_diff_and_undo_take_its_id(deployment):
    (deployment.directory / "app.py").write_text("one\n")
    async with connect_in_process(deployment, "api") as session:
        result = await session.call_tool("run", {"command": "echo 1 > app.py; touch new{10..39}"})
        report = result.structured_content
        assert report["changed_files"][:2] == ["M app.py +1 -1", "A new10 +0 -0"]
        assert report["changed_files"][20:] == ["[11 files not listed]"]
        selection = {"operation_id": report["operation_id"]}
        assert "-one\n+1" in await call_tool(session, "diff", paths=["app.py"], **selection)
        assert "31 files restored" in await call_tool(session, "undo", **selection)
    assert [path.read_text() for path in deployment.directory.iterdir()] == ["one\n"]
