"""Pydantic AI's conformance suite for workspace backends."""

import pytest
from pydantic_ai.workspaces.conformance import WorkspaceBackendSuite

from tests.harness.daemons import OWNER_TOKEN
from workbridge import AsyncClient
from workbridge.integrations.pydantic_ai import WorkbridgeBackend

pytestmark = pytest.mark.interop


@pytest.fixture
def anyio_backend():
    return "asyncio"


@pytest.fixture
async def client(gateway):
    async with AsyncClient() as client:
        yield client


class TestConformance(WorkspaceBackendSuite):
    @pytest.fixture
    def backend(self, client):
        return WorkbridgeBackend(client, "repo")

    @pytest.fixture
    def fresh_backend(self, client):
        return lambda: WorkbridgeBackend(client)

    @pytest.fixture
    def attach_backend(self, client):
        return lambda ref: WorkbridgeBackend(client, ref=ref)

    @pytest.fixture
    def control_worker(self, gateway, module_harness):
        def run(*arguments):
            env = {"WORKBRIDGE_TOKEN": OWNER_TOKEN}
            result = module_harness.run_cli(*arguments, "--once", state=gateway.state, env=env)
            assert result.returncode == 0, result.stderr

        return run

    @pytest.fixture
    async def destructive_backend(self, client, control_worker, module_harness):
        root = module_harness.create_repository(module_harness.make_unique_path("extra").name)
        control_worker("workspace", "add", root)
        return lambda: WorkbridgeBackend(client, root.name)

    @pytest.fixture
    def destroy_environment(self, client, control_worker):
        async def remove_workspace(backend):
            control_worker("workspace", "remove", backend.ref.id)
            async for document in client.operations(state="running", workspace_id=backend.ref.id):
                await client.operation(document.operation_id).cancel()

        return remove_workspace
