"""LangChain's conformance suite for sandboxes."""

import os
import random
import subprocess
import sys

import pytest
from langchain_tests.integration_tests import SandboxIntegrationTests

from workbridge import Client
from workbridge.integrations.deepagents import WorkbridgeSandbox

pytestmark = pytest.mark.interop

# Since 0.7 they contradict deepagents' own protocol, in which `write` overwrites and `glob`
# returns only files, with the absolute paths that its permission rules need.
OUTDATED_CHECKS = {
    "test_write_existing_file_fails",
    "test_glob",
    "test_glob_basic_pattern",
    "test_glob_with_directories",
    "test_glob_hidden_files_explicitly",
    "test_glob_with_character_class",
    "test_glob_with_question_mark",
}


@pytest.fixture(autouse=True)
def mark_outdated_check(request):
    if request.node.originalname in OUTDATED_CHECKS:
        request.applymarker(pytest.mark.xfail(reason="it contradicts deepagents", strict=True))


@pytest.fixture(scope="module")
def backend(gateway):
    with Client() as client:
        yield WorkbridgeSandbox(client)


class TestConformance(SandboxIntegrationTests):
    @pytest.fixture(scope="class")
    @classmethod
    def sandbox(cls, backend):
        return backend


@pytest.mark.timeout(600)
def test_the_whole_suite_passes_with_the_release_that_it_describes():
    environment = os.environ | {"PYTHONPATH": os.environ["SUITE_DEEPAGENTS_DIRECTORY"]}
    command = [sys.executable, "-m", "pytest", "-q", "-m", "interop", "--runxfail"]
    result = subprocess.run(
        [*command, f"{__file__}::TestConformance"], env=environment, capture_output=True, text=True
    )
    assert result.returncode == 0, result.stdout
    assert "skipped" not in result.stdout


def test_write_and_glob_follow_the_protocol(gateway, backend):
    path = gateway.root / "notes/a1.txt"
    assert [backend.write(str(path), text).error for text in ("old", "new")] == [None, None]
    assert path.read_text() == "new"
    matches = backend.glob("?[0-9].txt", str(path.parent)).matches
    assert [match["path"] for match in matches] == [str(path)]


def test_a_file_of_several_pages_is_transferred_intact(gateway, backend):
    path, content = f"{gateway.root}/new/large.bin", random.Random(0).randbytes(17 * 2**20)
    assert backend.upload_files([(path, content)])[0].error is None
    assert (gateway.root / "new/large.bin").read_bytes() == content
    assert backend.download_files([path])[0].content == content


def test_a_timeout_is_reported_with_the_output_so_far(backend):
    response = backend.execute("echo a; echo b >&2; echo c; sleep 60", timeout=1)
    assert response.exit_code == 124
    assert response.output.startswith("a\nb\nc\n")
    assert response.output.endswith("[The command timed out.]")
    assert backend.id == "workbridge:repo"
