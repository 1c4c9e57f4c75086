import pytest

from tests.worker.files.driver import FileToolsDriver


@pytest.fixture
def files(tmp_path):
    with FileToolsDriver(tmp_path / "root", tmp_path / "staging") as driver:
        yield driver


@pytest.fixture
def outside(tmp_path):
    (directory := tmp_path / "outside").mkdir()
    (directory / "secret").write_text("needle outside\n")
    return directory
