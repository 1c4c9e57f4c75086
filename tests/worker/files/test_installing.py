"""The order in which `write_bytes` syncs and installs the entries of an archive."""

import errno
import io
import os
import tarfile

import pytest

from workbridge.protocol.errors import Failure
from workbridge.protocol.tools import WriteBytes
from workbridge.worker.files.staging import StagingDirectory
from workbridge.worker.files.transfer import installing


def install_archive(files, tmp_path, paths):
    """Install a file at each of `paths`, with its path as its content."""
    upload = io.BytesIO()
    with tarfile.open(fileobj=upload, mode="w") as archive:
        for path in paths:
            entry = tarfile.TarInfo(path)
            entry.size = len(path)
            archive.addfile(entry, io.BytesIO(path.encode()))
    request = WriteBytes(protocol_version=1, workspace_id="w", transfer_id="t" * 16, archive=True)
    staging = StagingDirectory(tmp_path / "staging")
    return installing.Installer(files.workdir, request, staging, True).install(upload)


def count_files(files):
    return sum(path.is_file() for path in files.workdir.root.rglob("*"))


def test_each_batch_is_synced_before_and_after_it_is_installed(files, tmp_path, monkeypatch):
    counts_at_syncfs, counts_at_fsync = [], []
    monkeypatch.setattr(
        installing, "sync_filesystem", lambda _: counts_at_syncfs.append(count_files(files))
    )
    monkeypatch.setattr(os, "fsync", lambda _: counts_at_fsync.append(count_files(files)))
    paths = [f"{index % 7}/nested/{index}" for index in range(514)]
    result = install_archive(files, tmp_path, paths)
    assert (result.files, result.bytes_written) == (514, len("".join(paths)))
    assert counts_at_syncfs == [0, 256, 256, 512]
    assert counts_at_fsync == [512, 513, 513, 514]
    assert [(files.workdir.root / path).read_text() for path in paths] == paths


def test_a_batch_that_cannot_be_synced_is_not_installed(files, tmp_path, monkeypatch):
    def fail_sync(_):
        raise OSError(errno.EIO, os.strerror(errno.EIO))

    monkeypatch.setattr(installing, "sync_filesystem", fail_sync)
    with pytest.raises(Failure, match="after 0 files: Input/output error"):
        install_archive(files, tmp_path, map(str, range(40)))
    assert count_files(files) == 0


def test_a_git_directory_that_the_same_batch_creates_is_protected(files, tmp_path):
    paths = ["bare/HEAD", "bare/commondir", "bare/config", "bare/hooks/pre-commit"]
    result = install_archive(files, tmp_path, paths)
    assert result.skipped == paths[2:]
    assert sorted(os.listdir(files.workdir.root / "bare")) == ["HEAD", "commondir"]
