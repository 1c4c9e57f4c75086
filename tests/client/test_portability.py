"""The client needs nothing that Windows lacks, and identifies itself to a proxy."""

import asyncio
import subprocess
import sys
from http.server import BaseHTTPRequestHandler, HTTPServer
from importlib.metadata import version
from threading import Thread

import mcp

from tests.client.test_mcp import call_tool
from workbridge import AsyncClient, Client
from workbridge.worker.link.connection import create_http_session

# Removes what CPython does not have on Windows, and then runs the command line.
WITHOUT_POSIX = """
import asyncio, os, select, selectors, signal, sys
import mcp.server.stdio  # the library selects its own POSIX imports by `sys.platform`
def reject_signal_handler(*_):
    raise NotImplementedError
asyncio.SelectorEventLoop.add_signal_handler = reject_signal_handler
sys.modules.update(dict.fromkeys("fcntl termios tty pty pwd grp resource uvloop".split()))
del select.poll, selectors.PollSelector, signal.SIGHUP, signal.SIGPIPE, signal.SIGWINCH
del signal.SIGKILL, os.fork, os.killpg, os.O_NOFOLLOW
from workbridge.cli import main
main()
"""


def test_the_sdk_and_the_client_commands_run_without_posix_modules(deployment):
    script = WITHOUT_POSIX.replace("import mcp.server.stdio", "")
    for arguments, expected in [(["exec", "-w", "api", "echo ran"], "ran"), (["status"], "api")]:
        completed = subprocess.run(
            [sys.executable, "-c", script, *arguments],
            env=deployment.env,
            stdin=subprocess.DEVNULL,
            capture_output=True,
            text=True,
        )
        assert completed.returncode == 0, completed.stderr
        assert expected in completed.stdout


async def test_the_mcp_server_runs_without_posix_modules(deployment):
    server = mcp.StdioServerParameters(
        command=sys.executable, args=["-c", WITHOUT_POSIX, "mcp"], env=deployment.env
    )
    async with mcp.Client(server) as session:
        assert await call_tool(session, "run", command="true", workspace="api") == "Exit code 0."


async def test_every_http_client_sends_the_user_agent():
    user_agents = []

    class Handler(BaseHTTPRequestHandler):
        def do_GET(self):
            user_agents.extend(self.headers.get_all("User-Agent"))
            self.send_response(200)
            self.end_headers()
            self.wfile.write(b'{"workspaces": []}')

    with HTTPServer(("127.0.0.1", 0), Handler) as server:
        Thread(target=server.serve_forever, args=[0.01], daemon=True).start()
        url = f"http://127.0.0.1:{server.server_port}"
        await asyncio.to_thread(Client(url, "token").workspaces)
        async with AsyncClient(url, "token") as client, create_http_session(url) as link_session:
            await client.workspaces()
            (await link_session.get(url)).close()
        server.shutdown()
    assert user_agents == [f"workbridge/{version('workbridge')}"] * 3
