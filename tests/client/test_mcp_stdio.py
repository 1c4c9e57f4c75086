"""The MCP server's stdio transport, on each kind of descriptor, and its default workspace."""

import json
import socket
import subprocess
import sys

import pytest

from tests.client.support import Deployment
from tests.client.test_mcp import call_tool, connect_in_process
from tests.harness.waiting import wait_until

COMMAND = [sys.executable, "-m", "workbridge", "mcp"]
CLIENT_INFO = {"name": "test", "version": "1"}
INITIALIZE = {"protocolVersion": "2025-06-18", "capabilities": {}, "clientInfo": CLIENT_INFO}


def encode_request(request_id, method, params):
    message = {"jsonrpc": "2.0", "id": request_id, "method": method, "params": params}
    return json.dumps(message, ensure_ascii=False).encode() + b"\n"


def encode_call(request_id, tool, **arguments):
    params = {"name": tool, "arguments": {"workspace": "api", **arguments}}
    return encode_request(request_id, "tools/call", params)


def test_large_concurrent_and_malformed_messages_on_one_socket(deployment):
    line = "é" * 100
    (deployment.directory / "wide").write_text(f"{line}\n" * 500)
    client_end, server_end = socket.socketpair()
    server_end.setsockopt(socket.SOL_SOCKET, socket.SO_SNDBUF, 4096)  # forces partial writes
    client_end.settimeout(60)
    with server_end:
        process = subprocess.Popen(COMMAND, env=deployment.env, stdin=server_end, stdout=server_end)
    with process, client_end, client_end.makefile("rb") as responses:
        client_end.sendall(
            encode_request(0, "initialize", INITIALIZE)
            + b"".join(encode_call(number, "read_file", path="wide") for number in range(1, 9))
            + b"not JSON \xff\n"
            + encode_request(9, "tools/call", "not an object")
            + encode_call(10, "write_file", path="large", content="é" * 400_000)
        )
        by_id = {(r := json.loads(responses.readline()))["id"]: r for _ in range(11)}
    assert process.returncode == 0
    for number in range(1, 9):
        assert by_id[number]["result"]["content"][0]["text"] == "\n".join([line] * 500)
    assert by_id[9]["error"]["message"] == "Invalid request"
    assert (deployment.directory / "large").read_text() == "é" * 400_000


def test_stdout_may_be_a_regular_file(deployment, tmp_path):
    with (
        (output_path := tmp_path / "responses").open("wb") as output_file,
        subprocess.Popen(
            COMMAND, env=deployment.env, stdin=subprocess.PIPE, stdout=output_file, bufsize=0
        ) as process,
    ):
        process.stdin.write(encode_request(0, "initialize", INITIALIZE))
        response = json.loads(wait_until(output_path.read_bytes))
    assert response["result"]["serverInfo"]["name"] == "workbridge"
    assert process.returncode == 0


@pytest.fixture
def single_deployment(harness):
    return Deployment.start_up(harness, ["api"])


async def test_the_default_workspace_lasts_until_the_model_lists_or_gets_an_error(
    single_deployment, tmp_path
):
    deployment = single_deployment
    (deployment.directory / "name").write_text("api")
    (other_root := tmp_path / "web").mkdir()
    (other_root / "name").write_text("web")

    def change_workspaces(*arguments, expected):
        assert deployment.run_cli("workspace", *arguments).returncode == 0
        with deployment.create_client() as client:
            wait_until(lambda: {workspace.id for workspace in client.workspaces()} == expected)

    async with connect_in_process(deployment) as first, connect_in_process(deployment) as second:
        for session in first, second:
            assert await call_tool(session, "read_file", path="name") == "api"
        change_workspaces("add", str(other_root), expected={"api", "web"})
        assert await call_tool(first, "read_file", path="name") == "api"
        await call_tool(first, "list_workspaces")
        assert "WORKSPACE_REQUIRED" in await call_tool(first, "read_file", path="name")

        change_workspaces("remove", "api", expected={"web"})
        assert "Nothing was changed" in await call_tool(second, "read_file", path="name")
        assert await call_tool(second, "read_file", path="name") == "web"
