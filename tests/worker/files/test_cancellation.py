"""A cancelled call closes no descriptor that a thread still uses, and leaks none."""

import asyncio
import errno
import os
import stat
import threading
from dataclasses import replace

import psutil
import pytest

from tests.harness.waiting import wait_until
from tests.worker.files.driver import compute_sha256
from workbridge.protocol.errors import Failure
from workbridge.protocol.tools import WriteFile

UPLOAD = b"uploaded bytes"


class BlockedCall:
    """Replaces `os.<name>`. The first call off the main thread blocks until `released` is set."""

    def __init__(self, monkeypatch, name):
        self.entered, self.released, self.returned = (threading.Event() for _ in range(3))
        self.error = None
        self._function = getattr(os, name)
        monkeypatch.setattr(os, name, self)

    def __call__(self, *arguments, **options):
        if self.entered.is_set() or threading.current_thread() is threading.main_thread():
            return self._function(*arguments, **options)
        self.entered.set()
        self.released.wait(60)
        try:
            return self._function(*arguments, **options)
        except OSError as error:
            self.error = error
            raise
        finally:
            self.returned.set()


def start_import(files):
    async def generate_chunks():
        yield UPLOAD

    fields = {"source": {"storage_session_id": "s", "id": "i"}, "sha256": compute_sha256(UPLOAD)}
    return asyncio.create_task(
        files.send_request("import_file", generate_chunks(), path="f", bytes=len(UPLOAD), **fields)
    )


@pytest.mark.parametrize("system_call", ["open", "fstatvfs", "write"])
def test_a_cancelled_import_writes_to_no_other_file(files, tmp_path, monkeypatch, system_call):
    (other_root := tmp_path / "other").mkdir()

    async def cancel_import_and_write():
        descriptor_count = psutil.Process().num_fds()
        blocked_call = BlockedCall(monkeypatch, system_call)
        import_task = start_import(files)
        try:
            await asyncio.to_thread(blocked_call.entered.wait, 60)
            files.workdir = replace(files.workdir, root=other_root)
            for _ in range(2):
                import_task.cancel()
                await files.send_request("write_file", path="g", content="other")
            assert not import_task.done()
        finally:
            blocked_call.released.set()
        with pytest.raises(asyncio.CancelledError):
            await import_task
        assert blocked_call.returned.is_set() and blocked_call.error is None
        # A replaced file is closed after its write has returned.
        wait_until(lambda: psutil.Process().num_fds() == descriptor_count)

    files.runner.run(cancel_import_and_write())
    assert files.list_entries() == []
    assert (other_root / "g").read_bytes() == b"other"


def test_a_cancelled_write_ends_before_its_caller_can_release_the_lock(files, monkeypatch):
    async def cancel_write():
        blocked_call = BlockedCall(monkeypatch, "fsync")
        write_task = asyncio.create_task(files.send_request("write_file", path="f", content="new"))
        try:
            await asyncio.to_thread(blocked_call.entered.wait, 60)
            write_task.cancel()
            await files.send_request("list_files")
            assert not write_task.done()
        finally:
            blocked_call.released.set()
        with pytest.raises(asyncio.CancelledError):
            await write_task
        assert (files.root / "f").read_bytes() == b"new"

    files.runner.run(cancel_write())


def test_a_write_returns_only_after_the_sync_that_overlaps_its_callback(files, monkeypatch):
    files.create_files({"f": "old"})
    callback_returned = threading.Event()
    contents_in_callback = []

    def fail_directory_sync(descriptor):
        if stat.S_ISDIR(os.fstat(descriptor).st_mode) and callback_returned.wait(60):
            raise OSError(errno.EIO, os.strerror(errno.EIO))

    async def on_written():
        contents_in_callback.append((files.root / "f").read_text())
        callback_returned.set()

    monkeypatch.setattr(os, "fsync", fail_directory_sync)
    request = WriteFile(protocol_version=1, workspace_id="w", path="f", content="new")
    with pytest.raises(Failure, match="may not have reached the disk"):
        files.runner.run(files.tools.run_tool(files.workdir, request, on_written))
    assert contents_in_callback == ["new"]
