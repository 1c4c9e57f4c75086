"""Fixtures and Hypothesis settings shared by all tests."""

from contextlib import closing

import pytest
from hypothesis import HealthCheck, settings

pytest.register_assert_rewrite("tests.harness", "tests.worker.history.support")

from tests.harness.daemons import ProcessHarness  # noqa: E402

pytest_plugins = ["tests.harness.postgres"]

settings.register_profile(
    "seeded",
    derandomize=True,
    database=None,
    deadline=None,
    suppress_health_check=[HealthCheck.too_slow],
)
settings.load_profile("seeded")


@pytest.fixture
def harness(tmp_path):
    """Starts real processes, and afterwards checks their logs for tracebacks and secrets."""
    with closing(ProcessHarness(tmp_path)) as harness:
        yield harness


@pytest.fixture(scope="module")
def module_harness(tmp_path_factory):
    with closing(ProcessHarness(tmp_path_factory.mktemp("harness"))) as harness:
        yield harness


@pytest.fixture(scope="module")
def up(module_harness):
    """One `workbridge up` with default settings, shared by a module's tests."""
    return module_harness.start_up()
