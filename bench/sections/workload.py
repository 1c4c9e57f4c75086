"""Seven agents on six repositories and four slots, mixing reads, edits and commands."""

import asyncio
import random
import time
from datetime import datetime

from bench.clients import WorkbridgeClient, wait_for_steady_state
from bench.options import is_selected, scale
from bench.report import print_table
from bench.sample_data import generate_source_text
from bench.timing import LatencySamples, time_call

CALL_COUNT, AGENT_COUNT, SLOT_COUNT = 680, 7, 4


async def run_section(harness):
    if not is_selected("Seven agents"):
        return
    roots = [harness.create_repository(f"repo{number}") for number in range(6)]
    for root in roots:
        for agent in range(AGENT_COUNT):
            (root / f"agent{agent}.py").write_text("edits = 0\n" + generate_source_text(4000))
    up = harness.start_up("--slots", SLOT_COUNT, roots=roots)
    async with WorkbridgeClient(up) as client:
        await wait_for_steady_state(client, up, roots)
        times = {"read": [], "edit": [], "command": []}
        start_time = time.perf_counter()
        failures = await asyncio.gather(
            *(run_agent(client, n, roots, times) for n in range(AGENT_COUNT))
        )
        elapsed = time.perf_counter() - start_time
        listing = await client.call("GET", "/workspace-tools/operations?limit=500")

    def get_seconds_between(document, first, second):
        interval = datetime.fromisoformat(document[second]) - datetime.fromisoformat(
            document[first]
        )
        return interval.total_seconds()

    commands = [
        document for document in listing["operations"] if document["summary"].startswith("git")
    ]
    assert len(commands) + sum(failures) >= len(times["command"])
    utilization = sum(
        get_seconds_between(document, "startedAt", "finishedAt") for document in commands
    ) / (SLOT_COUNT * elapsed)
    waits = LatencySamples(
        [1000 * get_seconds_between(document, "createdAt", "startedAt") for document in commands]
    )
    rows = [
        [f"{len(samples)} {kind}s, p50 / p99, ms", LatencySamples(samples)]
        for kind, samples in times.items()
    ]
    rows += [["a command's queue wait, p50 / p99, ms", waits], ["slots busy", f"{utilization:.0%}"]]
    print_table([f"{scale(CALL_COUNT)} calls in {elapsed:.1f} s", f"{sum(failures)} failed"], rows)


async def run_agent(client, agent, roots, times):
    """Make one agent's calls, append their latencies to `times`, and return the failure count."""
    rng, path = random.Random(agent), f"agent{agent}.py"
    edits = dict.fromkeys((root.name for root in roots), 0)

    async def read():
        assert (await client.read_file(path, name)).startswith(f"edits = {edits[name]}\n")

    async def edit():
        change = {"oldText": f"edits = {edits[name]}\n", "newText": f"edits = {edits[name] + 1}\n"}
        await client.call_tool("edit_file", name, path=path, edits=[change])
        edits[name] += 1

    async def command():
        text = f"git status --short >/dev/null; sleep {rng.uniform(0, 0.2):.3f}; head -1 {path}"
        assert await client.call_command(text, name) == f"edits = {edits[name]}\n"

    failures = 0
    for _ in range(agent, scale(CALL_COUNT), AGENT_COUNT):
        name, call = rng.choice(roots).name, rng.choice([read, read, edit, command, command])
        try:
            times[call.__name__].append(await time_call(call))
        except AssertionError:
            failures += 1
    return failures
