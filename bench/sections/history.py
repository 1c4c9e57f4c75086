"""The cost of history, compared with --no-history and with a shadow git repository."""

import asyncio
import itertools
import os
import subprocess
import time
from functools import partial

import psutil

from bench.clients import WorkbridgeClient, wait_for_steady_state, wait_until_idle
from bench.options import is_selected, scale
from bench.report import record_maximum, record_speedup, record_time_ratio
from bench.sample_data import create_source_tree, get_shared_tree
from bench.timing import LatencySamples, measure_medians, time_call

SMALL_FILE_COUNT = 100
CHANGED_PATHS = [f"package0/module0/file{number}.py" for number in range(3)]

_versions = itertools.count()


async def run_section(harness):
    file_count = scale(100_000)
    large, in_large = get_shared_tree(file_count), f"in {file_count:,} files"
    small, unrecorded = map(harness.create_repository, ("small", "unrecorded"))
    for root in (small, unrecorded):
        create_source_tree(root, SMALL_FILE_COUNT)
    snapshot_label = f"First snapshot {in_large} with start-up, against `git add -A`"
    shadow = ShadowRepository(harness.directory / "shadow.git", large)
    if uses_shadow := is_selected(snapshot_label, "against shadow git"):
        git_snapshot_ms = await time_call(shadow.add_all)
    os.sync()  # Otherwise history's fsync would wait for git's object files.

    gateway_without_history = harness.start_up("--no-history", roots=[unrecorded])
    start_time = time.perf_counter()
    gateway = harness.start_up(roots=[large, small])
    async with (
        WorkbridgeClient(gateway) as client,
        WorkbridgeClient(gateway_without_history) as client_without_history,
    ):
        reads = await read_during_first_snapshot(client)
        snapshot_ms = (await wait_until_idle(gateway) - start_time) * 1000
        if uses_shadow:
            record_time_ratio(snapshot_label, snapshot_ms, git_snapshot_ms, 1)
        detail = f"{len(reads.samples)} reads, p50 / p99: {reads} ms"
        record_maximum("Slowest read during that snapshot", max(reads.samples), 1000, " ms", detail)
        await wait_for_steady_state(client, gateway, [large, small])
        targets = {"off": (client_without_history, "unrecorded")}
        targets |= {name: (client, name) for name in ("small", "large")}
        p50 = await measure_commands(targets)
        if is_selected("diff of three files", "undo of three files"):
            p50 |= await measure_diff_and_undo(client)
        if uses_shadow:
            p50 |= await measure_shadow_repository(client, shadow)
    for kind, work in ("true", "`true`"), ("change", "Changing three files"):
        small_ms, large_ms, off_ms = (p50[f"{kind} {name}"] for name in ("small", "large", "off"))
        maximum = 1.1 if kind == "true" else 1.5
        record_time_ratio(f"{work}, against `--no-history`", small_ms, off_ms, maximum)
        record_time_ratio(f"{work} {in_large}, against 100", large_ms, small_ms, 1.15)
        if git_ms := p50.get(f"{kind} git"):
            record_speedup(f"{work} {in_large}, against shadow git", large_ms, git_ms, 50)
    for tool in filter(p50.get, ("diff", "undo")):
        label = f"`{tool}` of three files, against `true`"
        record_time_ratio(label, p50[tool], p50["true beside undo"], 10)
    on_mb, off_mb = (
        psutil.Process(daemon.pid).memory_info().rss / 1e6
        for daemon in (gateway, gateway_without_history)
    )
    record_maximum(f"RSS {in_large}, above `--no-history`", on_mb - off_mb, 60, " MB")


class ShadowRepository:
    """Checkpoints `root` as other tools do: in a git directory outside it."""

    def __init__(self, git_directory, root):
        self._root = root
        self._environment = os.environ | {"GIT_DIR": git_directory, "GIT_WORK_TREE": root}
        self._run_git("init", "-q")

    async def add_all(self):
        self._run_git("add", "-A")

    async def take_checkpoint(self):
        await self.add_all()
        self._run_git("write-tree")

    def _run_git(self, *arguments):
        subprocess.run(
            ["git", *arguments],
            cwd=self._root,
            env=self._environment,
            stdout=subprocess.DEVNULL,
            check=True,
        )


def change_files(client, workspace):
    """Give three files a content that they have not had, with shell builtins only."""
    version = next(_versions)
    command = "; ".join(f"echo 'path = {path} {version}' > {path}" for path in CHANGED_PATHS)
    return client.call_command(command, workspace)


async def read_during_first_snapshot(client):
    """Return the latencies of reads until a command, which waits for the snapshot, has run."""
    # A synchronous call could get a keep-alive response, which this client cannot read.
    operation_id = await client.start_command("true", "large")
    command_task = asyncio.create_task(client.wait_for_operation(operation_id))
    samples = []
    while not command_task.done():
        samples.append(await time_call(lambda: client.read_file("README.md", "large")))
        await asyncio.wait([command_task], timeout=0.02)
    assert command_task.result()["exitCode"] == 0
    return LatencySamples(samples)


async def measure_commands(targets):
    calls = {}
    for name, (client, workspace) in targets.items():
        calls[f"true {name}"] = partial(client.call_command, "true", workspace)
        calls[f"change {name}"] = partial(change_files, client, workspace)
    return await measure_medians(calls, count=100, pause_seconds=0.01)


async def measure_diff_and_undo(client, count=25):
    for _ in range(count + 5):  # Each undo, including those that warm up, takes one back.
        await change_files(client, "large")

    async def call_diff():
        assert len((await client.call_tool("diff", "large"))["files"]) == len(CHANGED_PATHS)

    async def call_undo():
        assert (await client.call_tool("undo", "large"))["restored"] == CHANGED_PATHS

    call_true = partial(client.call_command, "true", "large")
    calls = {"diff": call_diff, "undo": call_undo, "true beside undo": call_true}
    return await measure_medians(calls, count=count)


async def measure_shadow_repository(client, shadow, count=5):
    """Time the checkpoint alone, without the command that precedes it."""
    samples = {"change git": [], "true git": []}
    await shadow.take_checkpoint()
    for _ in range(count):
        await change_files(client, "large")
        for name in samples:  # The second checkpoint finds no change.
            samples[name].append(await time_call(shadow.take_checkpoint))
    return {name: LatencySamples(values).p50 for name, values in samples.items()}
