"""Large files, trees and output, compared with rg and wc."""

import asyncio
import os
import subprocess
import time

import psutil

from bench.clients import WorkbridgeClient, wait_for_steady_state
from bench.options import is_selected, scale
from bench.report import print_table, record_maximum, record_minimum, record_time_ratio
from bench.sample_data import generate_source_text, get_shared_tree, get_source_path
from bench.timing import measure_latency, measure_medians
from tests.harness.daemons import BIN

GB = 10**9
LOG_CONTENTS = {
    "source text": generate_source_text(100_000),
    "7-byte lines": "".join(f"{number:06}\n" for number in range(15_000)),
}


async def run_section(harness):
    file_count, size = scale(100_000), scale(GB)
    root, logs = get_shared_tree(file_count), harness.create_repository("logs")
    gateway = harness.start_gateway()
    worker = harness.start_worker(harness.pair(gateway), roots=[root, logs])
    async with WorkbridgeClient(gateway) as client:
        await wait_for_steady_state(client, worker, [root, logs])
        if is_selected(label := f"A command printing {size // 10**6:,} MB"):
            await measure_large_output(client, label, size, {"gateway": gateway, "worker": worker})
        await measure_tree_walks(client, root, file_count)
        for kind, text in LOG_CONTENTS.items():
            if is_selected(label := f"The last lines of {size // 10**6:,} MB of {kind}"):
                await measure_tail_read(client, label, logs, text.encode(), size)
        print_table(["Work", "p50 / p99, ms"], await measure_edits(client, logs))


async def compare_with_tool(label, call, argv, cwd, maximum):
    async def run_tool():
        subprocess.run(
            argv, cwd=cwd, stdin=subprocess.DEVNULL, stdout=subprocess.DEVNULL, check=True
        )

    p50 = await measure_medians({"ours": call, "tool": run_tool}, count=7, warm_up_count=1)
    label += f", against `{os.path.basename(argv[0])} {argv[1]}`"
    record_time_ratio(label, p50["ours"], p50["tool"], maximum)


async def measure_tree_walks(client, root, file_count):
    async def measure_walk(label, rg_arguments, tool, key, expected_count, **fields):
        async def call():
            assert len((await client.call_tool(tool, root.name, **fields))[key]) == expected_count

        if is_selected(label):
            await compare_with_tool(label, call, [BIN / "rg", *rg_arguments], root, 1.3)

    late_number = file_count * 98 // 100
    for query, match_count in (f"function_{late_number}(", 1), ("return", 50):
        label = f"Search {file_count:,} files for `{query}`"
        await measure_walk(
            label, ["-nF", query], "search_text", "matches", match_count, query=query
        )
    for page, fields in ("first", {}), ("late", {"afterPath": get_source_path(late_number)}):
        label = f"List {file_count:,} files, {page} page"
        await measure_walk(label, ["--files"], "list_files", "paths", 100, **fields)


async def measure_tail_read(client, label, root, block, size):
    block_count = size // len(block)
    with (root / "big.log").open("wb") as file:
        file.writelines([block] * block_count)
    os.sync()
    line_count = block.count(b"\n") * block_count

    async def call():
        text = await client.read_file("big.log", root.name, startLine=line_count - 9)
        assert block.endswith(text.encode())
        assert text.count("\n") == 10

    await compare_with_tool(label, call, ["wc", "-l", "big.log"], root, 3)
    (root / "big.log").unlink()


async def measure_edits(client, root):
    def build_preview_call(line_count):
        (root / f"same{line_count}.py").write_text(
            "    x = x + 1\n" * line_count + "    done  ()\n"
        )
        change = {"oldText": "x = x + 1\n" * 40 + "done ()", "newText": "done()"}

        async def call():
            result = await client.call_tool(
                "preview_edit",
                root.name,
                path=f"same{line_count}.py",
                edits=[change],
                matching="tolerant",
            )
            assert result["content"].endswith("done()\n")

        return call

    calls = {
        "Tolerant edit of 100 KB of repeated lines": build_preview_call(7_000),
        "Tolerant edit of 1 MB of repeated lines": build_preview_call(70_000),
    }
    return [
        [name, await measure_latency(call, count=10, warm_up_count=1)]
        for name, call in calls.items()
        if is_selected(name)
    ]


async def measure_large_output(client, label, size, daemons):
    processes = [psutil.Process(daemon.pid) for daemon in daemons.values()]
    initial_rss = [process.memory_info().rss for process in processes]
    peak_rss, start_time = initial_rss, time.perf_counter()
    command_task = asyncio.create_task(
        client.call_command(f"yes | head -c {size}; echo END", "logs", timeoutMs=300_000)
    )
    while not (await asyncio.wait([command_task], timeout=0.05))[0]:
        peak_rss = [
            max(rss, process.memory_info().rss)
            for rss, process in zip(peak_rss, processes, strict=True)
        ]
    assert command_task.result().endswith("END\n")
    record_minimum(label, size / 1e6 / (time.perf_counter() - start_time), 200, " MB/s")
    for name, peak, rss in zip(daemons, peak_rss, initial_rss, strict=True):
        record_maximum(f"{label}: RSS added to the {name}", (peak - rss) / 1e6, 50, " MB")
