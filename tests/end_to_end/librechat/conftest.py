import pytest

from tests.harness.jwts import SIGNER


@pytest.fixture(scope="module")
def gateway(module_harness):
    """A `workbridge up` process that trusts SIGNER."""
    return module_harness.start_up("--linked-worktree-lanes", env=SIGNER.env)


@pytest.fixture
def alice(gateway):
    return SIGNER.create_user_api(gateway, "alice")
