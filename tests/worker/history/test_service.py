"""`HistoryService`: the lifetime of a workdir's history."""

import shutil

import pytest

from workbridge.protocol.claims import IsolationKey
from workbridge.protocol.tools import ListChanges
from workbridge.worker.history.models import Requester
from workbridge.worker.history.service import HistoryService, OperationRecording
from workbridge.worker.history.settings import HistorySettings
from workbridge.worker.history.tools import HistoryTools
from workbridge.worker.workdir import Workdir


@pytest.fixture
async def service(tmp_path):
    service = HistoryService(HistorySettings(), tmp_path / "state")
    yield service
    await service.close()


async def record_new_file(service, workdir):
    workdir.root.mkdir(exist_ok=True)
    checkout = await service.open_checkout(workdir)
    recording = OperationRecording(service, checkout, "op", "alice", "write_file", "new")
    await recording.begin()
    (workdir.root / "new").touch()
    return await recording.finish()


async def count_entries(service, workdir):
    tools = await HistoryTools.open(service, workdir, Requester("alice"))
    result = await tools.list_changes(ListChanges(protocol_version=1, workspace_id="app"))
    return len(result.entries)


async def test_the_history_of_a_deleted_worktree_is_deleted(service, tmp_path):
    worktree = Workdir(IsolationKey("app", "conversation"), tmp_path / "worktree", "app")
    await record_new_file(service, worktree)
    assert await count_entries(service, worktree) == 1
    shutil.rmtree(worktree.root)
    await service.run_maintenance()
    worktree.root.mkdir()
    assert await count_entries(service, worktree) == 0


async def test_a_workspace_that_is_served_again_has_its_history(service, tmp_path):
    workspace = Workdir(IsolationKey("app"), tmp_path / "app", "app")
    await record_new_file(service, workspace)
    service.set_workspaces([])
    await service.run_maintenance()
    service.set_workspaces([workspace])
    assert await count_entries(service, workspace) == 1


async def test_a_state_directory_inside_the_workspace_is_not_recorded(service, tmp_path):
    workspace = Workdir(IsolationKey("app"), tmp_path, "app", hidden=(tmp_path / "state",))
    assert (await record_new_file(service, workspace)).paths == ("new",)
