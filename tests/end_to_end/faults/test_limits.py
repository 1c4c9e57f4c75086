"""Neither disk nor memory grows without bound."""

import asyncio
import socket

import psutil

from tests.end_to_end.faults.mock_worker import RESULT
from tests.harness.api import OPERATIONS
from tests.harness.daemons import OWNER_TOKEN
from tests.harness.jwts import SIGNER
from tests.harness.records import insert_operation, query_sqlite
from tests.harness.waiting import WAIT_TIMEOUT, wait_until
from workbridge.gateway.server import run_server
from workbridge.gateway.settings import GatewaySettings, StoreSettings

ASYNCHRONOUS = {"Prefer": "respond-async, wait=0"}


def build_raw_get(path):
    return (
        f"GET /v1{path} HTTP/1.1\r\nHost: x\r\nAuthorization: Bearer {OWNER_TOKEN}\r\n\r\n".encode()
    )


async def create_operation_with_output(gateway, link, data, should_finish=True):
    """Start an operation, report `data` as its stdout on `link`, and return its id."""
    operation_id = gateway.api.start("true", detached=True)
    while (await link.receive_frame())["type"] != "Start":
        pass
    await link.send_frame("Started", id=operation_id)
    for position in range(0, len(data), 2**17):
        chunk = [position, 1, data[position : position + 2**17]]
        await link.send_frame("Output", id=operation_id, chunks=[chunk])
    if should_finish:
        await link.send_frame("Finished", id=operation_id, result=RESULT)
        gateway.api.wait_until_finished(operation_id)
    return operation_id


async def test_a_burst_cannot_exceed_either_queue_limit(harness, mock_worker, database_url):
    limits = ("--max-queued", 5, "--max-queued-per-principal", 3)
    gateway = harness.start_gateway("--database-url", database_url, *limits, env=SIGNER.env)
    link = await mock_worker(gateway).connect()
    gateway.api.start("true")
    await link.expect_frame("Start")
    for user, capacity, flag in (
        ("ada", 3, "(--max-queued-per-principal)"),
        ("bob", 2, "-queued)"),
    ):
        api = SIGNER.create_user_api(gateway, user)
        responses = [
            pending.read_response()
            for pending in [api.send_command("true", ASYNCHRONOUS) for _ in range(12)]
        ]
        assert sorted(response.status for response in responses) == [202] * capacity + [429] * (
            12 - capacity
        )
        assert flag in api.call_command("true", ASYNCHRONOUS).json["message"]


async def test_a_finished_operation_expires_with_its_output_and_idempotency_key(
    harness, mock_worker
):
    gateway = harness.start_gateway("--retention-ms", 300)
    api, link = gateway.api, await mock_worker(gateway).connect()
    running = await create_operation_with_output(gateway, link, b"kept", should_finish=False)
    expiring = api.start("true", {"Idempotency-Key": "k"})
    await link.expect_frame("Start")
    await link.send_frame("Output", id=expiring, chunks=[[0, 1, b"dropped"]])
    await link.send_frame("Finished", id=expiring, result=RESULT)
    wait_until(lambda: api.get(f"{OPERATIONS}/{expiring}").status == 404, "its expiry")
    assert api.start("something else", {"Idempotency-Key": "k"}) != expiring
    assert api.get_output(running) == b"kept"
    assert query_sqlite(gateway.state / "gateway.db", "SELECT data FROM output") == [(b"kept",)]


async def test_the_oldest_output_is_evicted_and_counted_when_the_total_limit_is_exceeded(
    harness, mock_worker
):
    gateway = harness.start_gateway("--max-total-output-bytes", 2500, "--retention-ms", 600_000)
    api, link = gateway.api, await mock_worker(gateway).connect()
    oldest, *others = [
        await create_operation_with_output(gateway, link, b"x" * 1000) for _ in range(3)
    ]
    wait_until(lambda: not api.get_output(oldest), "the oldest output to be evicted")
    document = api.get_operation(oldest, cursor=0)
    assert (document["state"], document["output"]["omittedBytes"]) == ("completed", 1000)
    assert [len(api.get_output(other)) for other in others] == [1000, 1000]


def test_stalled_readers_use_little_memory_and_are_disconnected(harness):
    gateway = harness.start_up("--request-budget-ms", 1500, "--ping-interval-ms", 500)
    operation_id = gateway.api.start("head -c 16M /dev/zero")
    gateway.api.wait_until_finished(operation_id)
    process = psutil.Process(gateway.pid)
    initial_rss = peak_rss = process.memory_info().rss
    readers = [
        harness.register_cleanup(socket.create_connection(("127.0.0.1", gateway.port)))
        for _ in range(10)
    ]
    for reader in readers:
        reader.sendall(build_raw_get(f"{OPERATIONS}/{operation_id}/output"))
    for reader in readers:
        assert reader.recv(12) == b"HTTP/1.1 200"
    addresses = {reader.getsockname() for reader in readers}

    def are_readers_disconnected():
        nonlocal peak_rss
        peak_rss = max(peak_rss, process.memory_info().rss)
        return not any(connection.raddr in addresses for connection in process.net_connections())

    wait_until(are_readers_disconnected, "the readers to be dropped")
    assert peak_rss - initial_rss < len(readers) * 6 * 2**20


async def test_abandoned_long_polls_leak_no_tasks_or_watches(tmp_path):
    store = StoreSettings(database_url=f"sqlite://{tmp_path}/gateway.db")
    settings = GatewaySettings(port=0, store=store, token=OWNER_TOKEN, request_budget_ms=600_000)

    async def wait_for_task_count(predicate):
        async with asyncio.timeout(WAIT_TIMEOUT):
            while not predicate(len(asyncio.all_tasks())):
                await asyncio.sleep(0.01)

    async with run_server(settings) as server:
        operation = await insert_operation(server.gateway.store, worker_id="local")
        idle_task_count, port = (
            len(asyncio.all_tasks()),
            int(server.url.split(":")[2].removesuffix("/v1")),
        )
        writers = [(await asyncio.open_connection("127.0.0.1", port))[1] for _ in range(50)]
        for writer, cursor in zip(writers, ["", "&cursor=0"] * 25, strict=True):
            writer.write(build_raw_get(f"{OPERATIONS}/{operation.id}?waitMs=600000{cursor}"))
        await wait_for_task_count(
            lambda count: count >= idle_task_count + 100
        )  # 2 tasks per long-poll
        assert server.gateway.notifier._watches
        for writer in writers:
            writer.close()
        await wait_for_task_count(lambda count: count == idle_task_count)
        assert not server.gateway.notifier._watches
