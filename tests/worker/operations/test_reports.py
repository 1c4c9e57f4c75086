"""The frames that a real worker sends when an operation cannot run yet, on a recorded link."""

import asyncio
import threading
from contextlib import asynccontextmanager
from itertools import count

import msgspec
import pytest

from workbridge import threads
from workbridge.clock import get_boottime
from workbridge.protocol.link import frames
from workbridge.protocol.operation_types import build_claim
from workbridge.protocol.output import OutputRetention
from workbridge.protocol.work import Work
from workbridge.worker.history.engine import History
from workbridge.worker.link.identity import Identity
from workbridge.worker.link.session import LinkSession
from workbridge.worker.operations.journal import Journal
from workbridge.worker.service import run_worker
from workbridge.worker.settings import WorkerSettings
from workbridge.worker.worktrees.settings import WorktreeSettings

# It blocks until the test writes an exit code to the file `status` in the new worktree.
SETUP = "repo=touch blocked; until [ -s status ]; do sleep 0.02; done; exit $(cat status)"
IN_CONVERSATION = {"workspaceInstanceId": "a" * 64}
ATTEMPT = 3
EPOCH = 1


class RecordingGateway:
    """Stands in for the link: it passes frames to a worker, and queues those that it sends."""

    def __init__(self, operations, directory):
        self.operations, self.directory = operations, directory
        self._frames = asyncio.Queue()
        self._operation_numbers = count()

    def send(self, frame):
        self._frames.put_nowait(frame)

    def connect(self, features=tuple(frames.GatewayFeature)):
        hello_ack = frames.HelloAck(EPOCH, {}, OutputRetention(1000, 1000), True, features)
        self.operations.attach_session(LinkSession(self, hello_ack, ping_interval=60))

    def start(self, operation, operation_id=None, **fields):
        operation_id = operation_id or f"op_{next(self._operation_numbers):029x}"
        body = {"protocolVersion": 1, "operation": operation, "workspaceId": "repo"} | fields
        work = msgspec.json.encode(body)
        claim = build_claim(msgspec.json.decode(work, type=Work))
        self.operations.handle_frame(
            frames.Start(operation_id, ATTEMPT, EPOCH, get_boottime(), claim, "", "", 60_000, work)
        )
        return operation_id

    async def receive_frame(self):
        async with asyncio.timeout(60):
            return await self._frames.get()

    async def receive_report(self):
        while isinstance(frame := await self.receive_frame(), frames.Started):
            pass
        return frame

    async def finish_setup(self, exit_code):
        async with asyncio.timeout(60):
            while not (markers := list(self.directory.glob("trees/*/checkout/blocked"))):
                await asyncio.sleep(0.01)
        markers[0].with_name("status").write_text(str(exit_code))


@asynccontextmanager
async def open_worker(harness, monkeypatch):
    directory = harness.directory
    monkeypatch.setenv("WORKBRIDGE_STATE_DIR", str(directory / "state"))
    settings = WorkerSettings(
        workspace=(str(harness.create_repository()),),
        allow_workspace_writes=True,
        allow_workspace_commands=True,
        worktrees=WorktreeSettings(
            conversation_worktree_root=str(directory / "trees"), setup=(SETUP,)
        ),
    )
    identity = Identity.generate("local", url="")
    async with run_worker(settings, identity, directory / "state/worker", []) as worker:
        yield RecordingGateway(worker.operations, directory)


def forbid_new_threads(monkeypatch):
    def fail_to_start(_thread):
        raise RuntimeError("can't start new thread")

    threads.stop_idle_threads()
    monkeypatch.setattr(threads, "_idle_threads", [])
    monkeypatch.setattr(threading.Thread, "start", fail_to_start)


async def test_suspension_is_repeated_on_a_new_link_and_ends_with_a_decline(harness, monkeypatch):
    async with open_worker(harness, monkeypatch) as gateway:
        gateway.connect()
        fields = {"path": "new", "content": "", **IN_CONVERSATION}
        operation_id = gateway.start("write_file", **fields)
        assert await gateway.receive_frame() == frames.Suspended(operation_id, ATTEMPT)
        gateway.operations.detach_session()
        gateway.connect()
        assert await gateway.receive_frame() == frames.Suspended(operation_id, ATTEMPT)
        await gateway.finish_setup(0)
        decline = await gateway.receive_frame()
        assert (type(decline), decline.attempt) == (frames.Declined, ATTEMPT)
        assert not list(harness.directory.glob("trees/*/checkout/new"))

        gateway.start("write_file", operation_id, **fields)
        assert (await gateway.receive_report()).error is None
        assert list(harness.directory.glob("trees/*/checkout/new"))


@pytest.mark.parametrize("is_supported", [True, False])
async def test_a_long_first_snapshot_is_logged_and_suspends_a_command(
    harness, monkeypatch, caplog, is_supported
):
    may_scan = threading.Event()
    monkeypatch.setattr(History, "prepare_checkout", lambda *_: may_scan.wait(60))
    monkeypatch.setattr("workbridge.worker.history.service.LONG_WAIT_SECONDS", 0)
    caplog.set_level("INFO")
    async with open_worker(harness, monkeypatch) as gateway:
        gateway.connect(tuple(frames.GatewayFeature) if is_supported else ("suspension",))
        operation_id = gateway.start("execute_command", command="touch new")
        async with asyncio.timeout(60):
            while "history_scanning" not in caplog.text:
                await asyncio.sleep(0.01)
        may_scan.set()
        if is_supported:
            assert await gateway.receive_frame() == frames.Suspended(operation_id, ATTEMPT, True)
            assert isinstance(await gateway.receive_frame(), frames.Declined)
            gateway.start("execute_command", operation_id, command="touch new")
        assert (await gateway.receive_report()).changes.files == 1
        assert "history_scanned" in caplog.text


async def test_operation_waits_and_runs_if_the_gateway_lacks_suspension(harness, monkeypatch):
    async with open_worker(harness, monkeypatch) as gateway:
        gateway.connect(features=())
        gateway.start("read_file", path="README.md", **IN_CONVERSATION)
        await gateway.finish_setup(0)
        assert (await gateway.receive_frame()).result.content == "# repo"


@pytest.mark.parametrize("event", ["failed setup", "cancel", "drain"])
async def test_suspended_operation_ends_without_running(harness, monkeypatch, event):
    async with open_worker(harness, monkeypatch) as gateway:
        gateway.connect()
        operation_id = gateway.start("execute_command", command="true", **IN_CONVERSATION)
        assert isinstance(await gateway.receive_frame(), frames.Suspended)
        if event == "failed setup":
            await gateway.finish_setup(3)
            assert (await gateway.receive_frame()).error.code == "INVALID_REQUEST"
        elif event == "cancel":
            gateway.operations.handle_frame(frames.Cancel(operation_id))
            assert (await gateway.receive_frame()).error.code == "CANCELLED"
        else:
            gateway.operations.start_draining()
            assert (await gateway.receive_frame()).reason == "the worker is shutting down"
        assert gateway.operations.list_retained() == []


@pytest.mark.parametrize(
    "fields",
    [
        {"operation": "write_file", "path": "README.md", "content": "changed"},
        {"operation": "edit_file", "path": "README.md", "oldText": "repo", "newText": "changed"},
        {"operation": "list_files"},
        {"operation": "list_files", **IN_CONVERSATION},
    ],
)
async def test_operation_without_a_thread_is_declined(harness, monkeypatch, fields):
    async with open_worker(harness, monkeypatch) as gateway:
        gateway.connect(features=())
        with monkeypatch.context() as patch:
            forbid_new_threads(patch)
            gateway.start(**fields)
            assert "no thread can be started" in (await gateway.receive_frame()).reason
        gateway.start("search_text", query="# repo")
        assert len((await gateway.receive_frame()).result.matches) == 1
    journal = Journal(harness.directory / "state/worker/journal.jsonl")
    journal.close()
    assert journal.entries == {}


async def test_command_result_survives_the_lack_of_a_thread_for_lane_git(harness, monkeypatch):
    async with open_worker(harness, monkeypatch) as gateway:
        gateway.connect()
        gateway.start("execute_command", command="true")
        assert (await gateway.receive_report()).result.lane_git.branch == "main"
        with monkeypatch.context() as patch:
            forbid_new_threads(patch)
            gateway.start("execute_command", command="exit 7")
            result = (await gateway.receive_report()).result
        assert result.exit_code == 7
        assert not result.lane_git
