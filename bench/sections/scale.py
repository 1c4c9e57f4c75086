"""Many workers, many waiting clients, a deep queue and many stored operations."""

import asyncio
import time
from contextlib import AsyncExitStack

import psutil

from bench.clients import HttpClient, WorkbridgeClient, wait_for_steady_state
from bench.options import is_selected, scale
from bench.report import record_maximum, record_time_ratio
from bench.timing import measure_medians
from workbridge.protocol.link.offer import Offer, WorkspaceOffer
from workbridge.worker.link.connection import GatewayConnection
from workbridge.worker.link.identity import Identity
from workbridge.worker.operations.registry import OperationRegistry

HIGH_QUEUE_LIMITS = ("--max-queued", "10000", "--max-queued-per-principal", "10000")


async def run_section(harness):
    worker_count, poll_count = scale(1000), scale(2000)
    if is_selected(label := f"{worker_count:,} idle workers and {poll_count:,} long-polls"):
        await measure_idle_cost(harness, label, worker_count, poll_count)
    length = scale(200)
    if is_selected(label := f"A command in a queue of {10 * length:,}, against {length:,}"):
        await measure_queue_depth(harness, label, length)
    count = scale(1000)
    if is_selected(label := f"with {10 * count:,} stored operations, against {count:,}"):
        await measure_store_size(harness, label, count)


async def measure_idle_cost(harness, label, worker_count, poll_count):
    """The workers are real links and journals, all in this process, with no sandboxes."""
    gateway = harness.start_gateway()
    harness.start_worker(harness.pair(gateway))
    offer = Offer((WorkspaceOffer("repo", "repo"),), 4, 16, True, True, "bubblewrap")
    async with AsyncExitStack() as stack:
        admin = await stack.enter_async_context(WorkbridgeClient(gateway, gateway.admin.token))
        client = await stack.enter_async_context(WorkbridgeClient(gateway))
        tasks = [
            await connect_worker(harness, admin, f"w{number}", offer)
            for number in range(worker_count)
        ]
        operation_id = await client.start_command("sleep 600")
        tasks += [
            asyncio.create_task(client.poll_operation(operation_id)) for _ in range(poll_count)
        ]
        process = psutil.Process(gateway.pid)
        while process.num_fds() < worker_count + poll_count:
            done_tasks = [task for task in tasks if task.done()]
            assert not done_tasks, done_tasks[0]
            await asyncio.sleep(0.1)
        await asyncio.sleep(2)
        process.cpu_percent()
        await asyncio.sleep(scale(15.0))  # one round of pings
        rss_mb, cpu_percent = process.memory_info().rss / 1e6, process.cpu_percent()
        assert not any(task.done() for task in tasks)
        assert "link_down" not in gateway.log
        for task in tasks:
            task.cancel()
        await asyncio.wait(tasks)
    record_maximum(f"{label}: the gateway's RSS", rss_mb, 300, " MB")
    record_maximum(f"{label}: its CPU", cpu_percent, 5, "% of a core")


async def connect_worker(harness, admin: HttpClient, worker_id, offer):
    identity = Identity.generate(worker_id, admin.url)
    code = (await admin.call("POST", "/bridge/pairings", {"workerId": worker_id}))["code"]
    enrolment = {"workerId": worker_id, "code": code, "publicKey": identity.public_key}
    await admin.call("POST", "/bridge/enrol", enrolment)
    (directory := harness.directory / worker_id).mkdir()
    connection = GatewayConnection(
        identity, OperationRegistry(directory, run_operation=None), lambda: offer
    )
    task = asyncio.create_task(connection.run_forever())
    await connection.connected.wait()
    return task


async def measure_queue_depth(harness, label, short_length):
    up = harness.start_up(*HIGH_QUEUE_LIMITS, roots=[harness.create_repository("deep")])
    async with WorkbridgeClient(up) as client:
        await wait_for_steady_state(client, up, [up.root])

        async def measure_drain(length):
            blocker = await client.start_command("sleep 600", "deep")
            start_time = time.perf_counter()
            queued = [await client.start_command("true", "deep") for _ in range(length)]
            await client.cancel_operation(blocker)
            assert (await client.wait_for_operation(queued[-1]))["exitCode"] == 0
            return 1000 * (time.perf_counter() - start_time) / length

        short_ms, long_ms, repeat_ms = (
            await measure_drain(short_length),
            await measure_drain(10 * short_length),
            await measure_drain(short_length),
        )
    record_time_ratio(label, long_ms, (short_ms + repeat_ms) / 2, 1.2)


async def measure_store_size(harness, label, count):
    async with AsyncExitStack() as stack:
        calls = {}
        for stored_count in (count, 10 * count):
            names = [f"store{stored_count}-{number}" for number in range(4)]
            up = harness.start_up(roots=[harness.create_repository(name) for name in names])
            client = await stack.enter_async_context(WorkbridgeClient(up))
            for _ in range(stored_count // len(names)):
                await asyncio.gather(*(client.call_command("echo hi", name) for name in names))
            calls["`true`", stored_count] = lambda client=client, name=names[0]: (
                client.call_command("true", name)
            )
            calls["Listing", stored_count] = lambda client=client: client.call(
                "GET", "/workspace-tools/operations"
            )
        p50 = await measure_medians(calls, count=100)
    for work in "`true`", "Listing":
        record_time_ratio(f"{work} {label}", p50[work, 10 * count], p50[work, count], 1.2)
