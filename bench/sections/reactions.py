"""Latency of start-up, lock hand-over, output, cancellation, and reads on a busy worker."""

import asyncio
import subprocess
import time
from itertools import pairwise

from bench.clients import WorkbridgeClient, wait_for_steady_state, wrap_with_check
from bench.options import is_selected, scale
from bench.report import record_maximum, record_time_ratio
from bench.sample_data import generate_source_text
from bench.timing import LatencySamples, measure_latency
from tests.harness.daemons import BIN, reserve_port

TEXT = generate_source_text(4096)


async def run_section(harness):
    roots = [harness.create_repository(name) for name in ("repo", "b", "c", "d")]
    (roots[0] / "source.py").write_text(TEXT)
    async with WorkbridgeClient(up := harness.start_up(roots=roots)) as client:
        await wait_for_steady_state(client, up, roots)
        if is_selected(label := "Hand-over between queued commands, against `true`"):
            true_latency = await measure_latency(lambda: client.call_command("true"), count=100)
            record_time_ratio(label, (await measure_hand_over(client)).p50, true_latency.p50, 2)
        if is_selected(*(labels := ["Output to a waiting client", "Cancel to the process"])):
            for label, latency in zip(labels, await measure_output_and_cancel(client), strict=True):
                record_maximum(label, latency.p50, 10, " ms")
        if is_selected(label := "Read p99 with all slots busy and one flooding, against idle"):
            busy_latency, idle_latency = await measure_busy_and_idle_reads(client, roots)
            record_time_ratio(label, busy_latency.p99, idle_latency.p99, 5)
    if is_selected(label := "`workbridge up` to ready"):
        latency = LatencySamples([measure_start_up(harness) for _ in range(5)])
        record_maximum(label, latency.p50, 1000, " ms")


async def measure_busy_and_idle_reads(client, roots):
    read = wrap_with_check(lambda: client.read_file("source.py"), TEXT)
    idle_latency = await measure_latency(read, count=700, pause_seconds=0.005)
    busy_ids = [await client.start_command("sleep 600", root.name) for root in roots[1:]]
    busy_ids.append(await client.start_command("yes"))
    for operation_id in busy_ids:
        while (await client.poll_operation(operation_id, "waitMs=10"))["state"] != "running":
            pass
    busy_latency = await measure_latency(read, count=700, pause_seconds=0.005)
    for operation_id in busy_ids:
        assert (await client.poll_operation(operation_id, ""))["state"] == "running"
        await client.cancel_operation(operation_id)
        await client.poll_operation(operation_id)
    return busy_latency, idle_latency


async def measure_hand_over(client):
    blocker = await client.start_command("sleep 600")
    queued = [await client.start_command("echo $EPOCHREALTIME") for _ in range(scale(200))]
    await client.cancel_operation(blocker)
    await client.poll_operation(queued[-1])
    timestamps = [
        float((await client.poll_operation(operation_id))["result"]["stdout"])
        for operation_id in queued
    ]
    return LatencySamples([1000 * (later - earlier) for earlier, later in pairwise(timestamps)])


async def measure_output_and_cancel(client):
    """The command prints timestamps, so both ends of an interval use the system clock."""
    print_time = "echo $EPOCHREALTIME"
    script = f"trap '{print_time} >&2; exit' TERM; sleep 0.05; {print_time}; sleep 600 & wait"
    output_latencies, cancel_latencies = [], []
    for _ in range(scale(50)):
        operation_id = await client.start_command(script)
        page = (await client.poll_operation(operation_id, "cursor=0&waitMs=45000"))["output"]
        output_latencies.append(1000 * (time.time() - float(page["stdout"])))
        await asyncio.sleep(0.02)
        cancel_time = time.time()
        await client.cancel_operation(operation_id)
        signal_time = (await client.poll_operation(operation_id))["result"]["stderr"].split()[0]
        cancel_latencies.append(1000 * (float(signal_time) - cancel_time))
    return LatencySamples(output_latencies), LatencySamples(cancel_latencies)


def measure_start_up(harness):
    argv = [
        BIN / "workbridge",
        "up",
        harness.create_repository("start"),
        "--port",
        str(reserve_port()),
    ]
    env, start_time = (
        harness.build_environment(harness.make_unique_path("state")),
        time.perf_counter(),
    )
    with subprocess.Popen(argv, env=env, stdout=subprocess.PIPE, stderr=subprocess.DEVNULL) as up:
        line = up.stdout.readline()
        elapsed = time.perf_counter() - start_time
        up.terminate()
    assert b"is ready" in line, line
    return 1000 * elapsed
