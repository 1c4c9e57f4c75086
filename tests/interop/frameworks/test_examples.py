"""The examples in the frameworks guide, with a scripted model."""

import os
import subprocess
import sys

import pytest

from tests.harness.daemons import OWNER_TOKEN
from tests.interop.agents.mock_model import AnthropicApi, MockModel
from tests.test_docs import find_code_blocks

pytestmark = pytest.mark.interop


@pytest.mark.parametrize(
    ("package", "tool"),
    [("inspect_ai", "bash"), ("pydantic_ai", "bash"), ("deepagents", "execute")],
)
def test_the_example_runs_a_command_in_the_sandbox(harness, package, tool):
    def read_title(model):
        assert "# api" in (yield tool, {"command": "cat README.md"})

    examples = find_code_blocks("docs/guides/frameworks.md", "python")
    (example,) = [block for block in examples if f"from {package} import" in block]
    up = harness.start_up(roots=[harness.create_repository("api")])
    model = harness.register_cleanup(MockModel(AnthropicApi, read_title))
    env = {
        "HOME": str(harness.directory),
        "PATH": os.environ["PATH"],
        "WORKBRIDGE_URL": up.url,
        "WORKBRIDGE_TOKEN": OWNER_TOKEN,
        "ANTHROPIC_BASE_URL": model.url,
        "ANTHROPIC_API_KEY": "mock",
    }
    stdout = subprocess.check_output(
        [sys.executable, "-c", example], cwd=harness.directory, env=env, text=True
    )
    model.assert_finished()
    assert stdout.splitlines()[-1] == "Done."
