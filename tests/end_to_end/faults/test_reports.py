"""How the gateway handles late, incorrect or malformed frames from a worker."""

import pytest
from msgspec import msgpack

from tests.end_to_end.faults.mock_worker import RESULT
from tests.harness.records import query_sqlite
from tests.harness.waiting import wait_until

UNKNOWN_OPERATION_ID = "op_" + "0" * 29


@pytest.fixture(scope="module")
def gateway(module_harness):
    return module_harness.start_gateway()


async def dispatch_command(gateway, link, **fields):
    """Submit a command, wait for its Start frame on `link`, and return its operation id."""
    operation_id = gateway.api.start("true", **fields)
    assert (await link.expect_frame("Start"))["id"] == operation_id
    return operation_id


async def wait_until_frames_processed(link):
    """Wait until the gateway has processed every frame sent on `link`.

    The link's Hello must have listed UNKNOWN_OPERATION_ID as held.
    """
    await link.send_frame("Finished", id=UNKNOWN_OPERATION_ID)
    while (frame := await link.receive_frame())[
        "type"
    ] != "Forget" or UNKNOWN_OPERATION_ID not in frame["ids"]:
        assert frame["type"] in ("Cancel", "Forget"), frame


@pytest.mark.parametrize(
    "message",
    [
        "text",
        b"\xc1 is never MessagePack",
        b"\x91" * 100_000,
        b"\0" * 3 * 2**20,
        msgpack.encode([{"type": "Start", "id": UNKNOWN_OPERATION_ID}]),
        msgpack.encode([{"type": "Echo"}]),
        msgpack.encode([{"type": "Output", "id": UNKNOWN_OPERATION_ID, "chunks": [[-1, 1, b"x"]]}]),
        msgpack.encode([{"type": "Piece", "lane": "x", "data": b"\xc1", "last": True}]),
        msgpack.encode(
            [{"type": "Piece", "lane": str(n), "data": b"", "last": False} for n in range(5000)]
        ),
    ],
    ids=range(9),
)
async def test_a_malformed_message_closes_the_link_and_affects_no_operation(
    gateway, mock_worker, message
):
    worker = mock_worker(gateway)
    link = await worker.connect()
    operation_id = await dispatch_command(gateway, link)
    try:
        send = link.socket.send_str if isinstance(message, str) else link.socket.send_bytes
        await send(message)
    except ConnectionError:
        assert len(message) > 2**20  # rejected before it was fully sent
    await link.wait_until_closed()
    link = await worker.connect(held=[operation_id])
    await link.send_frame("Finished", id=operation_id, result=RESULT)
    assert gateway.api.wait_until_finished(operation_id)["result"]["stdout"] == "valid output"


@pytest.mark.parametrize(
    "report",
    [
        {},
        {"result": RESULT | {"workspaceId": "another"}},
        {"problem": {"code": "NO_SUCH_CODE", "message": "?"}},
    ],
)
async def test_an_invalid_report_is_an_unknown_outcome(gateway, mock_worker, report):
    link = await mock_worker(gateway).connect()
    operation_id = await dispatch_command(gateway, link)
    await link.send_frame("Finished", id=operation_id, **report)
    assert gateway.api.wait_until_finished(operation_id)["error"]["code"] == "OUTCOME_UNKNOWN"


async def test_a_worker_cannot_modify_another_workers_operation(gateway, mock_worker):
    link = await mock_worker(gateway).connect()
    operation_id = await dispatch_command(gateway, link)
    other = await mock_worker(gateway, "other").connect(held=[operation_id, UNKNOWN_OPERATION_ID])
    await other.send_frame("Started", id=operation_id)
    await other.send_frame("Output", id=operation_id, chunks=[[0, 1, b"forged output"]])
    await other.send_frame("Finished", id=operation_id, result=RESULT | {"stdout": "forged output"})
    await wait_until_frames_processed(other)
    assert gateway.api.get_operation(operation_id)["state"] == "queued"
    await link.send_frame("Finished", id=operation_id, result=RESULT)
    assert gateway.api.wait_until_finished(operation_id)["result"]["stdout"] == "valid output"
    assert gateway.api.get_output(operation_id) == b""


async def test_a_worker_cannot_decline_after_starting_or_change_a_result(gateway, mock_worker):
    worker = mock_worker(gateway)
    link = await worker.connect(held=[UNKNOWN_OPERATION_ID])
    await link.expect_frame("Cancel")
    queued = gateway.api.start("true")
    operation_id = await dispatch_command(gateway, link, detached=True)
    await link.send_frame("Finished", id=queued, result=RESULT)
    await link.send_frame("Started", id=operation_id)
    await link.send_frame("Declined", id=operation_id, attempt=1, reason="declined after start")
    await link.send_frame("Finished", id=operation_id, result=RESULT)
    await link.send_frame("Finished", id=operation_id, result=RESULT | {"stdout": "forged output"})
    assert (await link.expect_frame("Forget"))["ids"] == [operation_id]
    assert gateway.api.get_operation(operation_id)["result"]["stdout"] == "valid output"
    assert gateway.api.cancel(queued)["error"]["code"] == "CANCELLED"


async def test_a_stale_hello_does_not_mark_a_dispatched_operation_as_not_started(
    gateway, mock_worker
):
    worker = mock_worker(gateway)
    abandoned, old_hello = await worker.open_link()
    link = await worker.connect()
    operation_id = await dispatch_command(gateway, link)
    await abandoned.send_frame("Hello", **old_hello)
    await abandoned.receive_frame()
    assert "error" not in gateway.api.cancel(operation_id), "it runs, so it is not `not_started`"
    link = await worker.connect(held=[operation_id])
    await link.expect_frame("Cancel")
    await link.send_frame("Finished", id=operation_id, result=RESULT)
    assert gateway.api.wait_until_finished(operation_id)["state"] == "completed"


async def test_an_unknown_outcome_is_replaced_by_a_late_result(harness, mock_worker):
    gateway = harness.start_gateway("--offline-after-ms", 200)
    api, worker = gateway.api, mock_worker(gateway)
    link = await worker.connect()
    late, queued = await dispatch_command(gateway, link, timeoutMs=1), api.start("true")
    await link.socket.close()
    assert api.wait_until_finished(queued)["error"]["code"] == "WORKER_OFFLINE"
    assert api.wait_until_finished(late)["error"]["code"] == "OUTCOME_UNKNOWN"
    link = await worker.connect(held=[late])
    await link.send_frame("Output", id=late, chunks=[[0, 1, b"late"]])
    await link.send_frame("Finished", id=late, result=RESULT)
    document = wait_until(
        lambda: (current := api.get_operation(late))["state"] == "completed" and current
    )
    assert "error" not in document
    assert api.get_output(late) == b"late"


@pytest.mark.parametrize(("rebooted", "outcome"), [(False, "not_started"), (True, "unknown")])
async def test_after_a_reboot_a_synchronous_call_is_not_reported_as_not_started(
    harness, mock_worker, rebooted, outcome
):
    gateway = harness.start_gateway()
    link = await mock_worker(gateway).connect()
    await dispatch_command(gateway, link)
    call = gateway.api.send_command("true")
    (synchronous,) = wait_until(lambda: gateway.api.list_operations()[:-1])
    gateway.kill()
    call.connection.close()
    if rebooted:
        query_sqlite(
            gateway.state / "gateway.db",
            "UPDATE operations SET tether = tether || ' of another boot'",
        )
    gateway.start()
    assert gateway.api.get_operation(synchronous["operationId"])["error"]["outcome"] == outcome


async def test_gateway_downtime_does_not_count_toward_the_workers_offline_timeout(
    harness, mock_worker
):
    gateway = harness.start_gateway()
    worker = mock_worker(gateway)
    link = await worker.connect()
    running, queued = await dispatch_command(gateway, link), gateway.api.start("true")
    await link.socket.close()
    wait_until(lambda: not gateway.api.list_workspaces()[0]["connected"])
    gateway.kill()
    query_sqlite(gateway.state / "gateway.db", "UPDATE workers SET away_since = away_since - 600")
    gateway.start()
    link = await worker.connect(held=[running])
    await link.send_frame("Finished", id=running, result=RESULT)
    assert (await link.expect_frame("Start"))["id"] == queued


async def test_a_search_option_is_refused_for_a_worker_without_the_feature(gateway, mock_worker):
    await mock_worker(gateway).connect()
    for response in (
        gateway.api.call_tool("search_text", query="a", regex=True),
        gateway.api.call_tool("list_files", depth=1),
        gateway.api.call_tool("list_files", maxResults=501),
    ):
        assert response.code == "WORKER_MISMATCH"
        assert "`search_options`" in response.json["error"]
