"""Programs, jobs, worktrees, approvals and administration: the p50 in ms, on each store."""

import asyncio
import itertools
import json
import random
import re
import secrets
import time
from functools import partial

import aiohttp

from bench.adapters import CliInterface
from bench.deployments import SQLITE, STORES, run_on_each_store
from bench.options import is_selected
from bench.report import collect_table, record_maximum, record_time_ratio
from bench.sample_data import create_source_tree, generate_source_text, run_git
from bench.timing import get_milliseconds_since, measure_medians
from workbridge import AsyncClient

MB = 10**6
ROUND_LABEL = "A programmatic round"
JOB_LABEL = "`job start`, then `job wait`"
TRUE_LABEL = "`true`"

_numbers = itertools.count()


class Features:
    """Checked calls on one deployment. Those with a set-up return their own duration."""

    def __init__(self, deployment, host_port):
        self.root, self.client = deployment.root, deployment.client
        self.deployment, self.host_port = deployment, host_port
        self.run_cli = CliInterface(deployment.env).run_cli

    async def run_command(self, command, expected_stdout="", **fields):
        stdout = await self.client.call_command(command, **fields)
        assert re.fullmatch(expected_stdout, stdout, re.DOTALL), stdout

    async def run_program(self, round_count, result_text="pong"):
        body = {
            "lang": "bash",
            "code": "{ :\n" + "ping '{}'\n" * round_count + "} >/tmp/results; wc -c </tmp/results",
            "tools": [{"name": "ping"}],
        }
        headers = {"X-LibreChat-Code-Workspace-ID": "repo"}
        self.deployment.renew_jwt()
        client, start_time = self.deployment.jwt_client, time.perf_counter()
        while True:
            response = await client.call("POST", "/exec/programmatic", body, headers)
            if response["status"] != "tool_call_required":
                break
            results = [
                {"call_id": call["id"], "result": result_text, "is_error": False}
                for call in response["tool_calls"]
            ]
            body = {"continuation_token": response["continuation_token"], "tool_results": results}
        duration = get_milliseconds_since(start_time)
        assert int(response["stdout"]) == len(json.dumps(result_text)) * round_count, response
        return duration

    async def run_in_lane(self, name):
        await self.run_command("pwd", rf".*/\.worktrees/{name}\n", worktree=name)

    async def run_in_new_lane(self):
        name = f"lane{next(_numbers)}"
        await self.run_command(f"git worktree add -q .worktrees/{name}")
        start_time = time.perf_counter()
        await self.run_in_lane(name)
        return get_milliseconds_since(start_time)

    async def run_in_conversation(self, instance_id=None):
        instance_id = instance_id or secrets.token_hex(32)
        command = "git branch --show-current"
        await self.run_command(command, r"workbridge/\w+\n", workspaceInstanceId=instance_id)

    async def connect_to_host_port(self):
        await self.run_command(f"cat </dev/tcp/127.0.0.1/{self.host_port}", "hi\n")

    async def import_file(self, size):
        data, path = random.randbytes(size), f"imported{size}"
        async with AsyncClient(self.client.url, self.deployment.token) as client:
            start_time = time.perf_counter()
            await client.workspace("repo").import_file(path, data, overwrite=True)
            duration = get_milliseconds_since(start_time)
        assert (self.root / path).read_bytes() == data
        return duration

    async def copy_directory(self, file_count, is_upload):
        name, local_directory = f"copy{next(_numbers)}", self.root.parent
        source, destination = (
            (local_directory / f"tree{file_count}", f":{name}")
            if is_upload
            else (f":tree{file_count}", local_directory / name)
        )
        start_time = time.perf_counter()
        await self.run_cli("cp", source, destination)
        duration = get_milliseconds_since(start_time)
        copy = (self.root if is_upload else local_directory) / name
        assert len(list(copy.rglob("*.py"))) == file_count
        return duration

    async def quarantine_change(self):
        """Return the content that a command wrote to an auto-run file, and that was reverted."""
        content = json.dumps({"mcpServers": {f"server{next(_numbers)}": {"command": "true"}}})
        await self.run_command(f"printf %s '{content}' > .mcp.json")
        path = self.root / ".mcp.json"
        assert not path.exists() or path.read_text() != content
        return content

    async def list_requests(self):
        await self.quarantine_change()
        start_time = time.perf_counter()
        assert ".mcp.json" in await self.run_cli("requests")
        return get_milliseconds_since(start_time)

    async def allow_change(self):
        content = await self.quarantine_change()
        start_time = time.perf_counter()
        await self.run_cli("allow", self.root / ".mcp.json")
        assert (self.root / ".mcp.json").read_text() == content
        return get_milliseconds_since(start_time)

    async def allow_path(self):
        (directory := self.root.parent / f"allowed{next(_numbers)}").mkdir()
        (directory / "file").write_text("hi\n")
        await self.run_cli("allow", directory)
        await self.run_command(f"cat {directory}/file", "hi\n")

    async def add_and_remove_workspace(self):
        (directory := self.root.parent / f"added{next(_numbers)}").mkdir()
        await self.run_cli("workspace", "add", directory)
        assert await self.client.call_command("pwd", directory.name) == f"{directory}\n"
        await self.run_cli("workspace", "remove", directory.name)

    async def read_page(self, path, expected_text):
        headers = {"Authorization": f"Bearer {self.deployment.token}"}
        url = self.client.url.removesuffix("/v1") + path
        async with aiohttp.request("GET", url, headers=headers, raise_for_status=True) as response:
            assert expected_text in await response.text()

    async def print_audit_log(self):
        assert "execute_command" in await self.run_cli("audit", "--json")


def list_rows():
    """Yield each row's label, its sample count, its method of `Features`, and the arguments."""
    run, program = Features.run_command, Features.run_program
    yield TRUE_LABEL, 25, run, "true"
    yield "`true`, detached", 25, partial(run, detached=True), "true"
    terminal = {"columns": 80, "rows": 24}
    yield "`echo hi` on a terminal", 15, partial(run, terminal=terminal), "echo hi", "hi\r\n"
    yield JOB_LABEL, 25, run, "job wait $(job start 'echo hi')", "hi\n"
    yield "`job list`", 15, run, "job list", ".*echo hi.*"
    yield "`changes` in the sandbox", 15, run, "changes", ".*note.txt.*"
    for round_count, sample_count in (0, 15), (5, 15), (50, 3):
        yield f"A program with {round_count} rounds", sample_count, program, round_count
    for size in MB // 10, MB:
        label = f"A program with a tool result of {size // 1000:,} KB"
        yield label, 5, program, 1, generate_source_text(size).replace("é", "e")
    yield "A command in a lane", 25, Features.run_in_lane, "lane"
    yield "A lane's first command", 5, Features.run_in_new_lane
    yield "A command in a conversation", 25, Features.run_in_conversation, "0" * 64
    yield "A conversation's first command", 5, Features.run_in_conversation
    yield "A connection to an allowed host port", 15, Features.connect_to_host_port
    for size in MB, 10 * MB:
        yield f"Import {size // MB} MB", 3, Features.import_file, size
    for file_count, is_upload in itertools.product((100, 1000), (True, False)):
        label = f"`cp` of {file_count:,} files {'to' if is_upload else 'from'} the workspace"
        yield label, 3, Features.copy_directory, file_count, is_upload
    yield "A command whose change is quarantined", 10, Features.quarantine_change
    yield "`workbridge requests`", 3, Features.list_requests
    yield "`workbridge allow` of that change", 3, Features.allow_change
    yield "`workbridge allow` of a path, then a command", 3, Features.allow_path
    yield "`workspace add`, a command, `workspace remove`", 3, Features.add_and_remove_workspace
    yield "A page of the audit log", 10, Features.read_page, "/v1/audit", "execute_command"
    yield "`workbridge audit`", 3, Features.print_audit_log
    yield "`/metrics`", 10, Features.read_page, "/metrics", "workbridge_"


def populate_root(root):
    (root / ".gitignore").write_text(".worktrees/\n")
    create_source_tree(root / "tree100", 100)
    run_git(root, "add", "-A")
    run_git(root, "commit", "-qm", "Add files")
    run_git(root, "worktree", "add", "-q", ".worktrees/lane")
    create_source_tree(root / "tree1000", 1000)
    for file_count in 100, 1000:
        create_source_tree(root.parent / f"tree{file_count}", file_count)


def send_greeting(reader, writer):
    writer.write(b"hi\n")
    writer.close()


async def run_section(harness):
    if not (rows := [row for row in list_rows() if is_selected(row[0])]):
        return
    async with await asyncio.start_server(send_greeting, "127.0.0.1") as server:
        port = server.sockets[0].getsockname()[1]

        def get_flags(root):
            return [
                *("--linked-worktree-lanes", "--librechat-features", "0.8.9"),
                *("--conversation-worktree-root", root.parent / "conversations"),
                *("--allow-host-port", port),
            ]

        async with run_on_each_store(harness, populate_root, get_flags) as deployments:
            features = {store: Features(deployments[store], port) for store in STORES}
            for store in STORES:  # so that `job list` and `changes` have an entry
                await features[store].run_command("job wait $(job start 'echo hi') > note.txt")
            with collect_table(["p50, ms", *STORES]) as table:
                for row in rows:
                    table.append(await measure_row(features, *row))
            await measure_targets(features[SQLITE], [label for label, *_ in rows])


async def measure_row(features, label, sample_count, method, *arguments):
    calls = {store: partial(method, features[store], *arguments) for store in STORES}
    # The rows with the fewest samples are too slow for a warm-up to matter.
    p50 = await measure_medians(calls, count=sample_count, warm_up_count=int(sample_count > 3))
    return [label, *p50.values()]


async def measure_targets(features, labels):
    if JOB_LABEL in labels:
        calls = {
            "job": partial(features.run_command, "job wait $(job start true)"),
            "true": partial(features.run_command, "true"),
        }
        p50 = await measure_medians(calls, count=50)
        record_time_ratio(f"{JOB_LABEL}, against `true`", p50["job"], p50["true"], 6)
    if any("rounds" in label for label in labels):
        calls = {count: partial(features.run_program, count) for count in (0, 10)}
        p50 = await measure_medians(calls, count=20, warm_up_count=1)
        record_maximum(ROUND_LABEL, (p50[10] - p50[0]) / 10, 3, " ms")
