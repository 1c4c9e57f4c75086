"""`write_file` and `import_file`, and the atomic write that they share with `edit_file`."""

import errno
import os
import resource
import signal
import stat
import subprocess
import sys
import tempfile
from pathlib import Path

import pytest

from tests.worker.files.driver import FileToolsDriver, expect_error
from workbridge.protocol.errors import Failure
from workbridge.worker.files import FileTools


@pytest.fixture(params=["same mount", "other mount", "no unnamed files"])
def staging(request, tmp_path, monkeypatch):
    """A staging directory for each way in which a temporary file gets its name."""
    if request.param == "no unnamed files":
        monkeypatch.delattr(os, "O_TMPFILE")
    parent = "/dev/shm" if request.param == "other mount" else tmp_path
    with tempfile.TemporaryDirectory(dir=parent) as directory:
        yield Path(directory)


@pytest.fixture
def files(tmp_path, staging):
    with FileToolsDriver(tmp_path / "root", staging) as driver:
        yield driver
    assert os.listdir(staging) == []


def get_mode(path):
    return stat.S_IMODE(path.stat().st_mode)


def create_failing_function(error_number):
    def fail(*_, **__):
        raise OSError(error_number, os.strerror(error_number))

    return fail


def test_a_write_stores_its_bytes_and_replaces_only_if_allowed(files):
    assert files.write_file("a/b/f", "\ufeffé\r\n\0", overwrite=False)["created"]
    expect_error("EDIT_CONFLICT", files.write_file, "a/b/f", overwrite=False)
    assert files.read_bytes("a/b/f") == "\ufeffé\r\n\0".encode()
    assert not files.write_file("a/b/f", "")["created"]
    assert (files.list_entries(), files.read_bytes("a/b/f")) == (["a", "a/b", "a/b/f"], b"")


def test_new_files_follow_the_umask_and_old_ones_keep_their_mode(files):
    files.create_files({"script": "old"})
    (files.root / "script").chmod(0o750)
    previous_umask = os.umask(0o002)
    try:
        files.edit_file("script")
        files.write_file("script")
        files.write_file("a/f")
        files.import_file("a/g")
    finally:
        os.umask(previous_umask)
    modes = [get_mode(files.root / path) for path in ("script", "a", "a/f", "a/g")]
    assert modes == [0o750, 0o775, 0o664, 0o664]


def test_files_keep_their_owners_and_new_ones_get_their_directorys(files):
    files.create_files({"f": "old"})
    owners = dict.fromkeys([".", "f"], (os.getuid(), os.getgid()))
    if os.geteuid() == 0:
        owners = {".": (1234, 1235), "f": (1234, 2346)}
    for path, owner in owners.items():
        os.chown(files.root / path, *owner)
    files.edit_file("f")
    files.write_file("a/b/g")
    for path in files.list_entries():
        file_stat = (files.root / path).stat()
        assert (file_stat.st_uid, file_stat.st_gid) == owners.get(path, owners["."])


def test_a_write_does_not_change_other_hard_links(files, outside):
    os.link(outside / "secret", files.root / "f")
    files.write_file("f")
    assert (outside / "secret").read_text() == "needle outside\n"


def test_a_storage_error_changes_nothing(files):
    files.create_files({"f": "old"})
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (500_000, limits[1]))
    try:
        for path in ("f", "a/b/f"):
            expect_error("WRITE_UNAVAILABLE", files.write_file, path, "x" * 600_000)
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    expect_error("INVALID_PATH", files.write_file, "a/b/" + "n" * 300)
    assert (files.list_entries(), files.read_bytes("f")) == (["f"], b"old")


def test_a_failure_with_side_effects_is_outcome_unknown(files, monkeypatch):
    with monkeypatch.context() as patch:
        patch.setattr(os, "rmdir", create_failing_function(errno.ENOTEMPTY))
        expect_error("OUTCOME_UNKNOWN", files.write_file, "a/" + "n" * 300)
    fail = create_failing_function(errno.EIO)
    monkeypatch.setattr(os, "fsync", lambda fd: stat.S_ISDIR(os.fstat(fd).st_mode) and fail())
    expect_error("OUTCOME_UNKNOWN", files.write_file, "f")


def test_a_concurrent_write_is_not_overwritten(files, monkeypatch):
    files.create_files({"f": "old"})
    monkeypatch.setattr(os, "fsync", lambda _: files.create_files({"f": "theirs"}))
    assert expect_error("EDIT_CONFLICT", files.edit_file, "f").startswith("Workspace file changed")
    monkeypatch.setattr(os, "fsync", lambda _: files.create_files({"g": "theirs"}))
    expect_error("EDIT_CONFLICT", files.write_file, "g", overwrite=False)
    assert [files.read_bytes(path) for path in files.list_entries()] == [b"theirs", b"theirs"]


CRASH_BEFORE_THE_RENAME = """
import os, signal, sys
from pathlib import Path
from tests.worker.files.driver import FileToolsDriver
if sys.argv[3] == "False":
    del os.O_TMPFILE
os.rename = lambda *_, **__: os.kill(os.getpid(), signal.SIGKILL)
FileToolsDriver(Path(sys.argv[1]), Path(sys.argv[2])).write_file("f")
"""


def test_a_crash_during_a_write_leaves_the_original_and_no_temporary_file(files, staging, request):
    files.create_files({"f": "old"})
    arguments = [files.root, staging, str(hasattr(os, "O_TMPFILE"))]
    command = [sys.executable, "-c", CRASH_BEFORE_THE_RENAME, *arguments]
    assert subprocess.run(command, cwd=request.config.rootpath).returncode == -signal.SIGKILL
    assert files.list_files() == ["f"]
    if request.node.callspec.id != "same mount":
        FileTools(staging).close()
    assert (files.list_entries(), files.read_bytes("f")) == (["f"], b"old")
    FileTools(staging).close()


async def generate_download_error():
    raise Failure("IMPORT_SOURCE_UNAUTHORIZED", "The upload has expired")
    yield


def test_an_import_fetches_only_what_it_will_install(files):
    assert files.import_file("a/f", b"first")["created"]
    assert files.import_file("a/f", b"first", generate_download_error())["unchanged"]
    expect_error("EDIT_CONFLICT", files.import_file, "a/f", b"other", generate_download_error())
    expect_error(
        "WRITE_LIMIT_EXCEEDED",
        files.import_file,
        "g",
        chunks=generate_download_error(),
        bytes=2**52,
    )
    assert not files.import_file("a/f", b"other", overwrite=True)["created"]
    assert files.read_bytes("a/f") == b"other"


def test_an_incomplete_import_creates_nothing(files):
    for invalid_fields in ({"bytes": 2}, {"bytes": 4}, {"sha256": "0" * 64}):
        expect_error("INVALID_REQUEST", files.import_file, "a/f", b"new", **invalid_fields)
    expect_error(
        "IMPORT_SOURCE_UNAUTHORIZED", files.import_file, "a/f", chunks=generate_download_error()
    )
    assert files.list_entries() == []


@pytest.mark.parametrize("expected_cause", ["read-only", "another user"])
def test_a_file_that_a_command_cannot_write_is_not_replaced(files, monkeypatch, expected_cause):
    files.create_files({"f": "old"})
    if expected_cause == "read-only":
        (files.root / "f").chmod(0o444)
    elif os.geteuid() == 0:
        os.chown(files.root / "f", 2345, 2345)
    else:  # only root can create such a file, so report another owner for this one
        status = os.stat_result((0o100644, 0, 0, 1, 2345, 2345, 3, 0, 0, 0))
        monkeypatch.setattr(os, "lstat", lambda *_, **__: status)
    for tool, fields in [(files.edit_file, {}), (files.import_file, {"overwrite": True})]:
        assert expected_cause in expect_error("INVALID_PATH", tool, "f", **fields)
    assert expected_cause in expect_error("INVALID_PATH", files.write_file, "f")
    assert files.read_bytes("f") == b"old"
