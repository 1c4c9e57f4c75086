import shutil
from contextlib import closing

import pytest

from tests.client.support import Deployment
from tests.harness.daemons import ProcessHarness


@pytest.fixture(scope="package")
def shared_deployment(tmp_path_factory):
    with closing(ProcessHarness(tmp_path_factory.mktemp("client"))) as harness:
        yield Deployment.start_up(harness, ["api", "web"])


@pytest.fixture
def deployment(shared_deployment):
    """A gateway that serves `api` and `web`. A test starts with it idle and `api` empty."""
    yield shared_deployment
    with shared_deployment.create_client() as client:
        active = client.operations(state=["queued", "running"])
        for operation in [client.operation(document.operation_id) for document in active]:
            operation.cancel()
            operation.join()
    for path in shared_deployment.directory.iterdir():
        shutil.rmtree(path) if path.is_dir() else path.unlink()


@pytest.fixture
def client(deployment):
    with deployment.create_client() as client:
        yield client


@pytest.fixture
def api(client):
    return client.workspace("api")


@pytest.fixture
def split_deployment(harness):
    """A gateway and a worker in separate processes."""
    gateway = harness.start_gateway()
    worker = harness.start_worker(harness.pair(gateway))
    return Deployment(harness, gateway, worker.root, worker)
