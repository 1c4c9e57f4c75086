"""How a gateway handles `Suspended`. The test takes the role of the worker and its link."""

import asyncio

import pytest

from tests.harness.records import PUBLIC_KEY
from tests.harness.waiting import WAIT_TIMEOUT
from workbridge.gateway.app import Gateway
from workbridge.gateway.auth.caller import Caller
from workbridge.gateway.operations.admission import AdmissionRequest
from workbridge.gateway.settings import GatewaySettings, Limits
from workbridge.gateway.store import open_database
from workbridge.protocol.errors import Failure
from workbridge.protocol.link import frames
from workbridge.protocol.link.offer import Offer, WorkspaceOffer
from workbridge.protocol.tools import ExecuteCommand, ReadFile

WORKSPACE = WorkspaceOffer("api", "api", conversation_worktrees=True)
OFFER = Offer((WORKSPACE,), 1, 0, True, True, "none")
CONVERSATION = {"workspace_instance_id": "c" * 64}
MAX_QUEUED = 40  # more than the read slots


class MockLink:
    def __init__(self):
        self.frames = asyncio.Queue()
        self.send = self.frames.put_nowait

    def close(self, reason):
        self.frames.shutdown()

    async def receive_frame(self):
        async with asyncio.timeout(WAIT_TIMEOUT):
            return await self.frames.get()


class MockWorker:
    def __init__(self, gateway: Gateway, dispatcher, link):
        self.gateway, self.dispatcher, self.link = gateway, dispatcher, link

    async def submit(self, work, queue_wait=600, **fields):
        request = AdmissionRequest(Caller("ada", "laptop"), work, "execute", queue_wait, **fields)
        return await self.gateway.operations.submit(request)

    async def submit_and_suspend(self, work):
        operation = await self.submit(work)
        start = await self.link.receive_frame()
        assert start.id == operation.id
        self.dispatcher.receive(frames.Suspended(start.id, start.attempt))
        return operation


@pytest.fixture
async def worker(database_url):
    database = await open_database(database_url, True)
    gateway = Gateway(GatewaySettings(limits=Limits(max_queued=MAX_QUEUED)), database)
    await gateway.store.workers.enrol_worker("laptop", PUBLIC_KEY, None)
    dispatcher, link = await gateway.dispatchers.take_over("laptop", 0), MockLink()
    dispatcher.attach(link, frames.Hello(frames.LINK_VERSION, "laptop", b"", "1", 0, OFFER, []))
    assert frames.GatewayFeature.SUSPENSION in (await link.receive_frame()).features
    yield MockWorker(gateway, dispatcher, link)
    await gateway.dispatchers.close()
    await database.close()


def build_command(**fields):
    return ExecuteCommand(protocol_version=1, workspace_id="api", command="true", **fields)


def build_read(**fields):
    return ReadFile(protocol_version=1, workspace_id="api", path="file", **fields)


async def test_a_suspended_command_releases_its_slot_and_keeps_its_lock_and_position(worker):
    suspended = await worker.submit_and_suspend(build_command(**CONVERSATION))
    await worker.submit(build_command(**CONVERSATION))
    unrelated = await worker.submit_and_suspend(build_command(workspace_instance_id="d" * 64))
    assert unrelated.status == "dispatched"

    worker.dispatcher.receive(frames.Declined(suspended.id, 1, "its checkout is ready"))
    restart = await worker.link.receive_frame()
    assert (restart.id, restart.attempt) == (suspended.id, 2)
    assert suspended.decline is None


async def test_suspended_reads_are_bounded_and_do_not_block_other_reads(worker):
    for _ in range(MAX_QUEUED):
        await worker.submit_and_suspend(build_read(**CONVERSATION))
    # Its `Start` shows that the dispatcher has processed every earlier frame.
    unrelated = await worker.submit(build_read())
    assert (await worker.link.receive_frame()).id == unrelated.id

    with pytest.raises(Failure) as rejection:
        await worker.submit(build_read(**CONVERSATION))
    assert rejection.value.code == "WORKER_QUEUE_FULL"


async def test_a_first_snapshot_extends_only_the_extensible_queue_waits_of_its_checkout(worker):
    first = await worker.submit(build_command(), 0.5, is_wait_extensible=True)
    start = await worker.link.receive_frame()
    worker.dispatcher.receive(frames.Suspended(start.id, start.attempt, for_snapshot=True))
    second = await worker.submit(build_command(), 0.5, is_wait_extensible=True)
    await worker.submit_and_suspend(build_command(**CONVERSATION))
    unrelated = await worker.submit(build_command(**CONVERSATION), 0.5, is_wait_extensible=True)
    with_deadline = await worker.submit(build_command(), 0.5)

    for operation, cause in (unrelated, b"expired after"), (with_deadline, b"first snapshot"):
        assert cause in (await worker.gateway.operations.wait(operation, WAIT_TIMEOUT)).error
    worker.dispatcher.receive(frames.Declined(first.id, 1, "its checkout is ready"))
    restart = await worker.link.receive_frame()
    assert (restart.id, restart.attempt) == (first.id, 2)
    worker.dispatcher.receive(frames.Finished(first.id, error=frames.ErrorInfo("CANCELLED", "")))
    while isinstance(frame := await worker.link.receive_frame(), frames.ResultsAck):
        pass
    assert (type(frame), frame.id) == (frames.Start, second.id)
