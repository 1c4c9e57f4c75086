"""SWE-ReX, sandbox-agent and Workbridge over HTTP, behind the same methods.

`root` is a workspace's directory, and `path` is relative to it. `run_command` returns the stdout
of a bash command that must succeed, and `edit_text` replaces text that must occur exactly once.
`search_paths` and `list_paths` return the sorted paths under `directory`.
"""

import secrets
import shlex
import subprocess
from contextlib import asynccontextmanager
from functools import partial
from urllib.parse import quote

from bench.clients import HttpClient, WorkbridgeClient, collect_pages, wait_until_listening
from bench.peers import NODE_MODULES, PEERS_DIRECTORY
from tests.harness.daemons import BIN, reserve_port


class WorkbridgeContender(WorkbridgeClient):
    async def run_command(self, root, command):
        return await self.call_command(command, root.name)

    async def read_text(self, root, path):
        """Read all pages of the file, which must end with a newline."""
        page = await self.call_tool("read_file", root.name, path=path, maxLines=500)
        text = page["content"] + "\n"
        while start_line := page.get("nextStartLine"):
            page = await self.call_tool(
                "read_file", root.name, path=path, maxLines=500, startLine=start_line
            )
            text += page["content"] + "\n"
        return text

    async def edit_text(self, root, path, old_text, new_text):
        result = await self.call_tool(
            "edit_file", root.name, path=path, oldText=old_text, newText=new_text
        )
        assert result["replacements"] == 1, result

    async def search_paths(self, root, query, directory):
        scope = {"path": directory} if directory else {}
        result = await self.call_tool("search_text", root.name, query=query, **scope)
        return sorted({match["path"] for match in result["matches"]})

    async def list_paths(self, root, directory):
        return await collect_pages(partial(self.call_tool, workspace=root.name), directory)


class _PeerClient(HttpClient):
    """Neither peer can edit, search or list recursively, so this builds on what they offer."""

    async def _run_ripgrep(self, root, directory, *arguments):
        command = shlex.join([str(BIN / "rg"), *arguments, directory or "."])
        lines = (await self.run_command(root, command)).splitlines()
        return sorted({line.removeprefix("./").partition(":")[0] for line in lines})

    def search_paths(self, root, query, directory):
        return self._run_ripgrep(root, directory, "-nF", query)

    def list_paths(self, root, directory):
        return self._run_ripgrep(root, directory, "--files")

    async def edit_text(self, root, path, old_text, new_text):
        before, after = (await self.read_text(root, path)).split(old_text)
        await self.write_text(root, path, before + new_text + after)


class SweRexClient(_PeerClient):
    async def run_command(self, root, command):
        body = {"command": ["bash", "-c", command], "cwd": str(root)}
        result = await self.call("POST", "/execute", body)
        assert result["exit_code"] == 0, result
        return result["stdout"]

    async def read_text(self, root, path):
        return (await self.call("POST", "/read_file", {"path": f"{root}/{path}"}))["content"]

    async def write_text(self, root, path, text):
        await self.call("POST", "/write_file", {"path": f"{root}/{path}", "content": text})


class SandboxAgentClient(_PeerClient):
    async def run_command(self, root, command):
        body = {"command": "bash", "args": ["-c", command], "cwd": str(root)}
        result = await self.call("POST", "/v1/processes/run", body)
        assert result["exitCode"] == 0, result
        return result["stdout"]

    def _transfer_file(self, method, root, path, data=b""):
        return self.send(method, f"/v1/fs/file?path={quote(f'{root}/{path}')}", data)

    async def read_text(self, root, path):
        return (await self._transfer_file("GET", root, path)).decode()

    async def write_text(self, root, path, text):
        await self._transfer_file("PUT", root, path, text.encode())


@asynccontextmanager
async def _run_server(harness, argv, client_class, headers):
    """Run `argv` on a loopback port with a HOME of its own, and yield its client."""
    port = reserve_port()

    (home := harness.make_unique_path("home")).mkdir()
    with (
        (home / "log").open("w") as log,
        subprocess.Popen(
            [*argv, "--host", "127.0.0.1", "--port", str(port)],
            env=harness.build_environment(home, {"HOME": home}),
            stdin=subprocess.DEVNULL,
            stdout=log,
            stderr=log,
        ) as process,
    ):
        try:
            wait_until_listening(port)
            async with client_class(f"http://127.0.0.1:{port}", headers) as client:
                yield client
        finally:
            process.kill()


def run_swe_rex(harness):
    token = secrets.token_hex(16)
    argv = [PEERS_DIRECTORY / "swerex/bin/swerex-remote", "--auth-token", token]
    return _run_server(harness, argv, SweRexClient, {"X-API-Key": token})


def run_sandbox_agent(harness):
    token = secrets.token_hex(16)
    # The native program, because its Node.js launcher does not pass signals on.
    (program,) = NODE_MODULES.glob("@sandbox-agent/cli-linux-*/bin/sandbox-agent")
    argv = [program, "server", "--token", token, "--no-telemetry"]
    return _run_server(harness, argv, SandboxAgentClient, {"Authorization": f"Bearer {token}"})
