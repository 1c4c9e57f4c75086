"""The directories of sandboxes. They are on disk, so HOME and /tmp cannot exhaust memory."""

import asyncio
import fcntl
import hashlib
import os
import re
import shutil
import stat
import time
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

from workbridge.threads import run_in_thread
from workbridge.worker.sandbox.interface import SandboxBusyError
from workbridge.worker.workdir import Workdir

GIT_SHADOW_NAME = "shadow"
_LANE_RECORD_NAME = "lane"
_LOCK_TIMEOUT_SECONDS = 10
_LOCK_POLL_SECONDS = 0.01
_MAX_TEMPORARY_FILE_AGE_SECONDS = 10 * 86400  # as systemd's rule for /tmp


@dataclass(frozen=True)
class SandboxDirectories:
    """Host paths. `home` may be shared; `private` belongs to one isolation key and has the rest."""

    home: Path
    private: Path
    git_shadow: Path
    """The private git config and hooks, which a workspace shares with its lanes."""
    run_index: int = 0
    """Distinguishes the run directories of one isolation key's concurrent sandboxes."""

    @property
    def pnpm_store(self) -> Path:
        """Used if the owner's store is outside HOME."""
        return self.home.with_name(f"{self.home.name}-pnpm")

    @property
    def tmp(self) -> Path:
        return self.private / "tmp"

    @property
    def shm(self) -> Path:
        return self.private / "shm"

    @property
    def run(self) -> Path:
        return self.private / (f"run-{self.run_index}" if self.run_index else "run")


class RunDirectory(NamedTuple):
    """The directory of the files and Unix sockets that the worker provides to commands."""

    host_path: Path
    sandbox_path: Path


class SandboxStorage:
    """The directory that contains all of a worker's `SandboxDirectories`, and its lock file."""

    def __init__(self, directory: Path) -> None:
        self.directory = directory.resolve()
        self._lock_descriptor: int | None = None
        self._acquire_mutex = asyncio.Lock()

    def get_directories(self, workdir: Workdir) -> SandboxDirectories:
        key = workdir.key
        key_name = _build_directory_name(key.workspace, key.instance, key.worktree)
        guard_directory = self.get_guard_directory(workdir.parent_checkout or workdir.root)
        return SandboxDirectories(
            home=self.directory / "homes" / _build_directory_name(workdir.home),
            private=self.directory / "keys" / key_name,
            git_shadow=guard_directory / GIT_SHADOW_NAME,
        )

    def prepare_lane(self, lane: Workdir) -> None:
        """Delete the private directory of an earlier lane with the same name, and record this one.

        No sandbox of `lane` may be running. This blocks.
        """
        assert lane.parent_checkout
        record_file = self.get_directories(lane).private / _LANE_RECORD_NAME
        _remove_if_lane_is_gone(record_file)
        # Git writes this file once, when it creates the lane.
        path = bytes(lane.parent_checkout / ".git/worktrees" / lane.key.worktree / "commondir")
        with suppress(OSError):  # A full disk must not stop the command that frees it.
            record_file.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
            record_file.write_bytes(_build_lane_record(path))

    def get_guard_directory(self, checkout: Path) -> Path:
        return self.directory / "guards" / _build_directory_name("checkout", ascii(str(checkout)))

    def list_guard_directories(self) -> list[Path]:
        return list(self.directory.glob("guards/*"))

    async def acquire_lock(self) -> int:
        """Wait until a previous worker's processes have exited, and return the lock's descriptor.

        Every zygote inherits the descriptor, and holds it until all of its commands have exited.
        """
        async with self._acquire_mutex:
            if self._lock_descriptor is None:
                self.directory.mkdir(mode=0o700, parents=True, exist_ok=True)
                descriptor = os.open(self.directory / "lock", os.O_RDONLY | os.O_CREAT, 0o600)
                try:
                    await _wait_for_flock(descriptor)
                    with suppress(OSError):  # no thread is available
                        await run_in_thread(self._remove_old_temporary_files)
                except BaseException:
                    os.close(descriptor)
                    raise
                self._lock_descriptor = descriptor
            return self._lock_descriptor

    def _remove_old_temporary_files(self) -> None:
        """No command may be running. A directory is kept whole if anything in it is recent."""
        for record_file in list(self.directory.glob(f"keys/*/{_LANE_RECORD_NAME}")):
            _remove_if_lane_is_gone(record_file)
        cutoff = time.time() - _MAX_TEMPORARY_FILE_AGE_SECONDS
        for path in *self.directory.glob("keys/*/tmp/*"), *self.directory.glob("keys/*/shm/*"):
            with suppress(OSError, RecursionError):
                if _is_unused_since(path, cutoff):
                    remove_tree(path) if path.is_dir(follow_symlinks=False) else path.unlink()

    def release_lock(self) -> None:
        if self._lock_descriptor is not None:
            os.close(self._lock_descriptor)
            self._lock_descriptor = None


def _build_lane_record(path: bytes) -> bytes:
    """An inode number alone does not identify the file at `path`, since numbers are reused."""
    status = os.lstat(path)
    return b"%b\0%d\0%d" % (path, status.st_ino, status.st_mtime_ns)


def _remove_if_lane_is_gone(record_file: Path) -> None:
    with suppress(OSError):
        if record := record_file.read_bytes():
            with suppress(FileNotFoundError, NotADirectoryError):
                if _build_lane_record(record.partition(b"\0")[0]) == record:
                    return
            remove_tree(record_file.parent)


def _is_unused_since(path: Path, cutoff: float) -> bool:
    status = path.lstat()
    if not stat.S_ISDIR(status.st_mode):
        return max(status.st_mtime, status.st_atime) < cutoff
    return status.st_mtime < cutoff and all(
        _is_unused_since(child, cutoff) for child in path.iterdir()
    )


async def _wait_for_flock(descriptor: int) -> None:
    for _ in range(round(_LOCK_TIMEOUT_SECONDS / _LOCK_POLL_SECONDS)):
        try:
            return fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            await asyncio.sleep(_LOCK_POLL_SECONDS)
    raise SandboxBusyError("the commands of a previous worker process are still running")


def remove_tree(directory: Path) -> None:
    """Delete `directory` recursively, including subdirectories that a command made read-only."""
    with suppress(OSError):
        directory.chmod(0o700)
    for parent, names, _ in os.walk(directory):
        for name in names:
            path = os.path.join(parent, name)
            with suppress(OSError):  # `path` exceeds PATH_MAX
                if stat.S_ISDIR(os.lstat(path).st_mode):
                    os.chmod(path, 0o700)
    shutil.rmtree(directory, ignore_errors=True)


def _build_directory_name(*parts: str) -> str:
    """Return a readable prefix of `parts[0]`, followed by a hash of all `parts`."""
    digest = hashlib.sha256("\0".join(parts).encode()).hexdigest()
    return re.sub(r"[^\w-]", "_", parts[0], flags=re.ASCII)[:24] + "-" + digest[:24]
