import os
import sys
from pathlib import Path

import pytest

from tests.harness.daemons import OWNER_TOKEN


def pytest_ignore_collect(config):
    """The frameworks are installed only for `scripts/test --interop`."""
    return config.option.markexpr == "not interop" or None


@pytest.fixture(scope="module")
def gateway(module_harness):
    """An `up` that the SDK finds through the environment. Its commands have a `python`."""
    path = f"{Path(sys.executable).resolve().parent}:{os.environ['PATH']}"
    up = module_harness.start_up(env={"PATH": path})
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("WORKBRIDGE_URL", up.url)
        patch.setenv("WORKBRIDGE_TOKEN", OWNER_TOKEN)
        yield up
