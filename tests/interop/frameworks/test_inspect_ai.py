"""Inspect AI's conformance suite for sandboxes."""

import pytest
from inspect_ai.util import OutputLimitExceededError
from inspect_ai.util._sandbox.self_check import *  # noqa: F403

from workbridge.integrations.inspect_ai import WorkbridgeSandboxEnvironment

pytestmark = pytest.mark.interop

CHECKS_THAT_NEED_ROOT = {"test_exec_as_user", "test_read_file_as_user", "test_write_file_as_user"}


@pytest.fixture
async def sandbox_env(gateway, request):
    if request.node.originalname in CHECKS_THAT_NEED_ROOT:
        request.applymarker(pytest.mark.xfail(reason="it runs adduser as root", strict=True))
    environments = await WorkbridgeSandboxEnvironment.sample_init("test", None, {})
    yield environments["default"]
    await WorkbridgeSandboxEnvironment.sample_cleanup("test", None, environments, False)


async def test_output_is_complete_or_an_error(sandbox_env):
    result = await sandbox_env.exec(["seq", "500000"])
    assert result.stdout.split() == [str(number) for number in range(1, 500_001)]
    with pytest.raises(OutputLimitExceededError):
        await sandbox_env.exec(["head", "-c", "11M", "/dev/zero"])
