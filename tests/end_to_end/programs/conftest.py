import secrets
import subprocess
from contextlib import closing

import pytest

from tests.harness.daemons import ProcessHarness
from tests.harness.jwts import SIGNER


@pytest.fixture(scope="session")
def shared_gateway(tmp_path_factory):
    with closing(ProcessHarness(tmp_path_factory.mktemp("programs"))) as harness:
        roots = [
            harness.create_repository(name) for name in ("repo", *(f"other{n}" for n in range(7)))
        ]
        worktrees = harness.directory / "worktrees"
        yield harness.start_up(
            "--conversation-worktree-root", worktrees, roots=roots, env=SIGNER.env
        )


@pytest.fixture
def gateway(shared_gateway):
    """One `workbridge up` with default limits. After each test it is idle and clean again."""
    yield shared_gateway
    owner = shared_gateway.api
    while unfinished := owner.list_operations(state="queued,running"):
        for operation in unfinished:
            owner.cancel(operation["operationId"])
        for operation in unfinished:
            owner.wait_until_finished(operation["operationId"])
    subprocess.run(["git", "clean", "-qfdx"], cwd=shared_gateway.root, check=True)


@pytest.fixture
def api(gateway):
    """A LibreChat user that is unique to the test."""
    return SIGNER.create_user_api(gateway, f"user-{secrets.token_hex(4)}")
