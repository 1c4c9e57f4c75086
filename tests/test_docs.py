"""The docs agree with the product."""

import os
import re
import subprocess
import sys

import pytest

from tests import reference
from tests.harness.daemons import BIN


def find_code_blocks(page, language):
    return re.findall(rf"```{language}\n(.*?)```", (reference.ROOT / page).read_text(), re.DOTALL)


@pytest.mark.parametrize("page", reference.list_pages(), ids=lambda page: page.name)
def test_generated_tables_are_current_and_relative_links_resolve(page):
    text = page.read_text()
    assert text == reference.regenerate_tables(text), "run: python -m tests.reference"
    for target in re.findall(r"\]\((?!https?:|#)([^)#\s]+)", text):
        assert (page.parent / target).exists(), target


def test_the_readmes_examples_run(harness):
    up = harness.start_up(roots=[harness.create_repository("api")], env={"WORKBRIDGE_TOKEN": None})
    env = harness.build_environment(up.state, {"PATH": f"{BIN}:{os.environ['PATH']}"})
    (shell_example,) = [
        block for block in find_code_blocks("README.md", "sh") if "workbridge exec" in block
    ]
    stdout = subprocess.check_output(["bash", "-ec", shell_example], env=env, text=True)
    assert " start\n" in stdout
    assert "sleep 1; ls" in stdout
    (python_example,) = find_code_blocks("README.md", "python")
    assert subprocess.check_output([sys.executable, "-c", python_example], env=env) == b"0\n"


def test_the_example_settings_file_works(harness):
    (settings,) = find_code_blocks("docs/reference/configuration.md", "toml")
    (harness.directory / "workbridge.toml").write_text(settings)
    for name in ("api", "site"):
        harness.create_repository(f"home/src/{name}")
    up = harness.start_up(
        "--config",
        harness.directory / "workbridge.toml",
        roots=[],
        env={"HOME": harness.directory / "home"},
    )
    assert [(workspace["id"], workspace["slots"]) for workspace in up.api.list_workspaces()] == [
        ("api", 8),
        ("site", 8),
    ]
