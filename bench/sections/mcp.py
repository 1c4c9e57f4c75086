"""`workbridge mcp` and its gateway beside the MCP filesystem server, both over stdio."""

import json
import time
from functools import partial

from bench.adapters import McpInterface
from bench.clients import (
    WorkbridgeClient,
    build_client_environment,
    wait_for_steady_state,
    wrap_with_check,
)
from bench.json_rpc import run_mcp_server
from bench.options import is_selected
from bench.peers import NODE_MODULES
from bench.report import print_table, record_speedup
from bench.sample_data import (
    VersionedFile,
    create_source_tree,
    generate_source_text,
    get_source_path,
)
from bench.timing import get_milliseconds_since, measure_interleaved
from tests.harness.daemons import BIN

FILE_COUNT = 2000
FILE, TEXT = "source.py", generate_source_text(4096)
PATHS = sorted(f"src/{get_source_path(number)}" for number in range(FILE_COUNT))
SEARCHED_PATH = f"src/{get_source_path(1234)}"


class Server:
    def __init__(self, argv, env, root):
        self.start, self.root = partial(run_mcp_server, argv, env), root
        self.edited_file = VersionedFile(root / "edited.py", 4096)
        (root / FILE).write_text(TEXT)
        create_source_tree(root / "src", FILE_COUNT)

    async def time_first_response(self):
        start_time = time.perf_counter()
        async with self.start() as client:
            assert await self.read_file(client) == TEXT
            return get_milliseconds_since(start_time)


class WorkbridgeServer(Server):
    warm_up_count = 10

    def read_file(self, client):
        return McpInterface(client).read_lines(FILE, 1)

    def edit_file(self, client):
        return McpInterface(client).edit_text("edited.py", *self.edited_file.generate_edit())

    def list_files(self, client):
        return McpInterface(client).list_paths("src")

    async def search_files(self, client):
        (path,) = await McpInterface(client).search_paths("function_1234(", "src")
        return path

    def find_by_name(self, client):
        return client.call_tool("list_files", path="src", glob="file1234.py")


class FilesystemServer(Server):
    warm_up_count = 200  # for Node.js's compiler

    async def read_file(self, client):
        return await client.call_tool("read_text_file", path=f"{self.root}/{FILE}")

    async def edit_file(self, client):
        old_text, new_text = self.edited_file.generate_edit()
        edits = [{"oldText": old_text, "newText": new_text}]
        await client.call_tool("edit_file", path=str(self.edited_file.path), edits=edits)

    async def list_files(self, client):
        def iterate_paths(directory, entries):
            for entry in entries:
                path = f"{directory}/{entry['name']}"
                yield from iterate_paths(path, entry["children"]) if "children" in entry else [path]

        tree = await client.call_tool("directory_tree", path=f"{self.root}/src")
        return sorted(iterate_paths("src", json.loads(tree)))

    async def find_by_name(self, client):
        arguments = {"path": f"{self.root}/src", "pattern": "**/file1234.py"}
        return (await client.call_tool("search_files", **arguments)).removeprefix(f"{self.root}/")

    search_files = find_by_name  # It cannot search contents.


BURSTS = {"count": 15, "burst_size": 20, "warm_up_count": 2}
# The method, its expected result, the least speed over the peer's, and the sampling options.
ROWS = {
    "Read 4 KB, 20 ms apart": ("read_file", TEXT, 0.35, {"count": 60}),
    "Read 4 KB, back to back": ("read_file", TEXT, 0.35, BURSTS),
    "Edit 4 KB, 20 ms apart": ("edit_file", None, 0.4, {"count": 60}),
    "Edit 4 KB, back to back": ("edit_file", None, 0.4, BURSTS),
    f"List {FILE_COUNT:,} files": ("list_files", PATHS, 1, {"count": 40}),
    "Search: our contents, the peer's names": ("search_files", SEARCHED_PATH, 10, {"count": 20}),
    "Find a file by name": ("find_by_name", SEARCHED_PATH, None, {"count": 20}),
}


async def run_section(harness):
    up = harness.start_up()
    env = build_client_environment(harness, up)
    peer_root = harness.create_repository("peer")
    peer_argv = ["node", NODE_MODULES / ".bin/mcp-server-filesystem", peer_root]
    ours = WorkbridgeServer([BIN / "workbridge", "mcp"], env, up.root)
    peer = FilesystemServer(peer_argv, harness.build_environment(harness.directory), peer_root)
    async with WorkbridgeClient(up) as client:
        await wait_for_steady_state(client, up, [up.root])
    rows = []

    async def compare_calls(label, calls, minimum, **options):
        if not is_selected(label):
            return
        latencies = await measure_interleaved(calls, **options)
        rows.append([label, latencies[ours], latencies[peer]])
        if minimum:
            record_speedup(f"MCP: {label}", latencies[ours].p50, latencies[peer].p50, minimum)

    async with ours.start() as our_client, peer.start() as peer_client:
        clients = {ours: our_client, peer: peer_client}
        for server, client in clients.items():
            for _ in range(server.warm_up_count):
                await server.read_file(client)
                await server.edit_file(client)
        for label, (method, expected, minimum, options) in ROWS.items():
            calls = {
                server: wrap_with_check(partial(getattr(server, method), client), expected)
                for server, client in clients.items()
            }
            await compare_calls(label, calls, minimum, **options)
    for server in clients:
        server.edited_file.verify()
    calls = {server: server.time_first_response for server in clients}
    await compare_calls("From spawning to the first read", calls, 0.4, count=7, warm_up_count=1)
    print_table(["p50 / p99, ms", "`workbridge mcp`", "MCP filesystem server"], rows)
