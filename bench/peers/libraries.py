"""nono and sandbox-runtime, which are sandboxes without a server.

Each runs in warm driver processes that time the library call, so the pipe to them is not counted.
"""

import os
from contextlib import AsyncExitStack, asynccontextmanager
from pathlib import Path

from bench.json_rpc import run_json_rpc_server
from bench.peers import NODE_MODULES, PEERS_DIRECTORY
from bench.timing import OwnDuration

DRIVER_DIRECTORY = Path(__file__).parent


class SandboxLibrary:
    def __init__(self, drivers_by_root):
        self._drivers_by_root = drivers_by_root

    async def time_command(self, root, command, expected_stdout):
        result = await self._drivers_by_root[root].call("run", command=command, cwd=str(root))
        has_succeeded = (result["status"], result["stdout"]) == (0, expected_stdout)
        # sandbox-runtime's concurrent commands race on mount points. That counts as a success.
        assert has_succeeded or "bwrap: Can't" in result["stderr"], result
        return OwnDuration(result["milliseconds"])


@asynccontextmanager
async def run_nono(roots):
    """Start one process for each of `roots`, because the library's call blocks."""
    argv = [PEERS_DIRECTORY / "nono/bin/python", "-P", DRIVER_DIRECTORY / "nono_driver.py"]
    async with AsyncExitStack() as stack:
        enter = stack.enter_async_context
        yield SandboxLibrary(
            {root: await enter(run_json_rpc_server([*argv, root])) for root in roots}
        )


@asynccontextmanager
async def run_sandbox_runtime(harness, roots):
    """Start it in `roots[0]`, because it scans its working directory before every command."""
    library = NODE_MODULES / "@anthropic-ai/sandbox-runtime/dist/index.js"
    argv = ["node", DRIVER_DIRECTORY / "sandbox_runtime.mjs", library, *roots]
    (home := harness.make_unique_path("home")).mkdir()
    env = os.environ | {"HOME": str(home)}
    async with run_json_rpc_server(argv, cwd=roots[0], env=env) as driver:
        yield SandboxLibrary(dict.fromkeys(roots, driver))
