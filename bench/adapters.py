"""Workbridge's interfaces behind the same async methods, on the workspace `repo`.

An adapter lacks the methods that its interface does not offer.

| Method | Returns |
|---|---|
| `run_command(command)`, `run_with_stdin(command, text)` | The stdout |
| `read_lines(path, start_line)`, `preview_edit(path, old_text, new_text)` | The text |
| `write_text(path, text)`, `edit_text(path, old_text, new_text)`, `undo_latest()` | Nothing |
| `search_paths(query, directory)`, `list_paths(directory)` | The sorted paths |
| `upload_file(source, path)`, `download_file(path, destination)` | Nothing |
| `diff_latest()`, `list_changes()`, `list_operations()`, `list_workspaces()` | A text |
"""

import inspect
import re
import secrets
import subprocess

import aiohttp

from bench.clients import build_tool_body, collect_pages, wait_until_listening
from bench.json_rpc import McpHttpClient, run_mcp_server
from tests.harness.daemons import BIN, Daemon, reserve_port
from workbridge import AsyncClient, Client
from workbridge.protocol.tools import MAX_LISTED_PATHS

HTTP, CLI = "HTTP", "CLI"


class ToolInterface:
    """The tool calls, which `call_tool(operation, **fields)` sends."""

    def __init__(self, call_tool):
        self._call_tool = call_tool

    async def run_command(self, command, **fields):
        return (await self._call_tool("execute_command", command=command, **fields))["stdout"]

    def run_with_stdin(self, command, text):
        return self.run_command(command, stdin=text)

    async def read_lines(self, path, start_line):
        result = await self._call_tool("read_file", path=path, startLine=start_line)
        return result["content"] + "\n"

    async def write_text(self, path, text):
        await self._call_tool("write_file", path=path, content=text)

    async def edit_text(self, path, old_text, new_text):
        await self._call_tool("edit_file", path=path, oldText=old_text, newText=new_text)

    async def preview_edit(self, path, old_text, new_text):
        fields = {"path": path, "oldText": old_text, "newText": new_text}
        return (await self._call_tool("preview_edit", **fields))["content"]

    async def search_paths(self, query, directory):
        result = await self._call_tool("search_text", query=query, path=directory)
        return [match["path"] for match in result["matches"]]

    def list_paths(self, directory):
        return collect_pages(self._call_tool, directory)

    async def diff_latest(self):
        return (await self._call_tool("diff"))["patch"]

    async def undo_latest(self):
        await self._call_tool("undo")

    async def list_changes(self):
        return str(await self._call_tool("list_changes"))


class HttpInterface(ToolInterface):
    """The tool calls and the other routes. `session` reads the responses that are streamed."""

    def __init__(self, client, session):
        super().__init__(client.call_tool)
        self._client, self._session = client, session

    async def list_operations(self):
        return (await self._client.send("GET", "/workspace-tools/operations", b"")).decode()

    async def list_workspaces(self):
        return (await self._client.send("GET", "/workspace-tools/workspaces", b"")).decode()

    def _request_transfer(self, method, transfer_id, **options):
        url = f"{self._client.url}/workspace-tools/transfers/{transfer_id}"
        return self._session.request(method, url, **options)

    async def upload_file(self, source, path):
        transfer_id = secrets.token_hex(16)
        with source.open("rb") as file:
            async with self._request_transfer("PUT", transfer_id, data=file):
                pass
        await self._call_tool("write_bytes", path=path, transferId=transfer_id)

    async def download_file(self, path, destination):
        transfer_id = (await self._call_tool("read_bytes", path=path))["transferId"]
        async with self._request_transfer("GET", transfer_id) as response:
            destination.write_bytes(await response.read())


class SdkInterface:
    """`client` is a `Client` or an `AsyncClient`."""

    def __init__(self, client):
        self._client, self._workspace = client, client.workspace("repo")

    async def run_command(self, command):
        return (await _resolve(self._workspace.run(command))).stdout

    async def run_with_stdin(self, command, text):
        return (await _resolve(self._workspace.run(command, stdin=text))).stdout

    async def read_lines(self, path, start_line):
        result = await _resolve(self._workspace.read_file(path, start_line=start_line))
        return result.content + "\n"

    async def write_text(self, path, text):
        await _resolve(self._workspace.write_file(path, text))

    async def edit_text(self, path, old_text, new_text):
        await _resolve(self._workspace.edit_file(path, [(old_text, new_text)]))

    async def preview_edit(self, path, old_text, new_text):
        return (await _resolve(self._workspace.preview_edit(path, [(old_text, new_text)]))).content

    async def search_paths(self, query, directory):
        result = await _resolve(self._workspace.search_text(query, directory))
        return [match.path for match in result.matches]

    async def list_paths(self, directory):
        return await _collect(self._workspace.walk(directory))

    async def upload_file(self, source, path):
        await _resolve(self._workspace.write_bytes(path, source.read_bytes()))

    async def download_file(self, path, destination):
        destination.write_bytes(await _resolve(self._workspace.read_bytes(path)))

    async def diff_latest(self):
        return (await _resolve(self._workspace.diff())).patch

    async def undo_latest(self):
        await _resolve(self._workspace.undo())

    async def list_changes(self):
        return str(await _resolve(self._workspace.list_changes()))

    async def list_operations(self):
        return str(await _collect(self._client.operations(limit=50)))

    async def list_workspaces(self):
        return str(await _resolve(self._client.workspaces()))


async def _resolve(result):
    return await result if inspect.isawaitable(result) else result


async def _collect(items):
    return [item async for item in items] if inspect.isasyncgen(items) else list(items)


class CliInterface:
    def __init__(self, env):
        self._env = env

    async def run_cli(self, *arguments, stdin_text=""):
        result = subprocess.run(
            [BIN / "workbridge", *arguments],
            env=self._env,
            input=stdin_text,
            capture_output=True,
            text=True,
        )
        assert result.returncode == 0, result
        return result.stdout

    def run_command(self, command):
        return self.run_cli("exec", "--no-stdin", "--", command)

    def run_with_stdin(self, command, text):
        return self.run_cli("exec", "--", command, stdin_text=text)

    def upload_file(self, source, path):
        return self.run_cli("cp", source, f":{path}")

    def download_file(self, path, destination):
        return self.run_cli("cp", f":{path}", destination)

    def diff_latest(self):
        return self.run_cli("diff")

    def undo_latest(self):
        return self.run_cli("undo")

    def list_changes(self):
        return self.run_cli("changes")

    def list_operations(self):
        return self.run_cli("ops")

    def list_workspaces(self):
        return self.run_cli("status")


class McpInterface:
    """The server shortens long output, previews and patches."""

    def __init__(self, client):
        self._client, self._call_tool = client, client.call_tool

    async def run_command(self, command):
        result = await self._client.call("tools/call", name="run", arguments={"command": command})
        return result["structuredContent"]["stdout"]

    async def read_lines(self, path, start_line):
        return await self._call_tool("read_file", path=path, start_line=start_line) + "\n"

    async def write_text(self, path, text):
        await self._call_tool("write_file", path=path, content=text, overwrite=True)

    async def edit_text(self, path, old_text, new_text):
        edits = [{"old_text": old_text, "new_text": new_text}]
        await self._call_tool("edit_file", path=path, edits=edits)

    def preview_edit(self, path, old_text, new_text):
        edits = [{"old_text": old_text, "new_text": new_text}]
        return self._call_tool("preview_edit", path=path, edits=edits)

    async def search_paths(self, query, directory):
        text = await self._call_tool("search_text", query=query, path=directory)
        return [line.partition(":")[0] for line in text.splitlines()]

    async def list_paths(self, directory):
        paths, arguments = [], {"path": directory, "max_results": MAX_LISTED_PATHS}
        while True:
            paths += (await self._call_tool("list_files", **arguments)).splitlines()
            if not (continuation := re.search('after_path="(.*?)"', paths[-1])):
                return paths
            paths.pop()
            arguments["after_path"] = continuation[1]

    def diff_latest(self):
        return self._call_tool("diff")

    def undo_latest(self):
        return self._call_tool("undo")

    def list_workspaces(self):
        return self._call_tool("list_workspaces")


async def connect_interfaces(harness, deployment, stack):
    """Return an adapter for each interface of `deployment`, by name. `stack` closes them."""
    enter, url, token = stack.enter_async_context, deployment.up.url, deployment.token
    headers = {"Authorization": f"Bearer {token}"}
    session = await enter(aiohttp.ClientSession(headers=headers, raise_for_status=True))
    port = reserve_port()
    mcp_arguments = ["mcp", "--http", "--port", port, "--url", url]
    harness.create_daemon(Daemon, mcp_arguments, deployment.up.state).start(wait=False)
    mcp_stdio_client = await enter(run_mcp_server([BIN / "workbridge", "mcp"], deployment.env))
    wait_until_listening(port)

    def call_with_key(operation, **fields):
        headers = {"Idempotency-Key": secrets.token_hex(8)}
        return deployment.client.call_tool(operation, headers=headers, **fields)

    async def call_durably(operation, **fields):
        """Poll without LibreChat's 500 ms delay."""
        request_id, path = secrets.token_hex(16), "/workspace-tools/requests"
        headers = {"X-LibreChat-Workspace-Request-Id": request_id}
        body = build_tool_body(operation, "repo", **fields)
        status = await deployment.jwt_client.call("POST", path, body, headers, 202)
        while status["state"] in ("queued", "admitted"):
            status = await deployment.jwt_client.call("GET", f"{path}/{request_id}")
        return status["result"]

    return {
        HTTP: HttpInterface(deployment.client, session),
        "HTTP, JWT": ToolInterface(deployment.jwt_client.call_tool),
        "HTTP, idempotency key": ToolInterface(call_with_key),
        "Durable request": ToolInterface(call_durably),
        "SDK": SdkInterface(stack.enter_context(Client(url, token))),
        "SDK, async": SdkInterface(await enter(AsyncClient(url, token))),
        CLI: CliInterface(deployment.env),
        "MCP, stdio": McpInterface(mcp_stdio_client),
        "MCP, HTTP": McpInterface(McpHttpClient(session, f"http://127.0.0.1:{port}/mcp")),
    }
