"""Disk space and inodes that are allocated in advance, so that a command cannot take them."""

import ctypes
import errno
import os
from contextlib import suppress
from functools import cache
from pathlib import Path

MIB = 2**20
MAX_RESERVE_BYTES = 8 * MIB
# Refilling a reserve leaves this much free, so it never takes what another one has released.
REFILL_MARGIN_BYTES = MIB
# Enough to start a sandbox, or to open the worker's files.
WORKING_BYTES = MIB // 2
WORKING_INODES = 96
_MAX_RESERVED_INODES = 256
_FALLOC_FL_KEEP_SIZE = 1


def get_reserve_capacity(path: int | Path) -> int:
    """Return the size in bytes of one reserve on the filesystem of `path`."""
    filesystem = os.statvfs(path)
    return min(MAX_RESERVE_BYTES, filesystem.f_blocks * filesystem.f_frsize // 16)


def try_allocate(descriptor: int, size: int, *, keep_size: bool = True) -> bool:
    """Allocate the first `size` bytes of a file. Return False only if the disk is full.

    Unlike `os.posix_fallocate`, it never falls back to writing, which would race with SQLite.
    """
    library = _load_library()
    if size <= 0 or not hasattr(library, "fallocate"):
        return True
    mode = _FALLOC_FL_KEEP_SIZE if keep_size else 0
    has_failed = library.fallocate(descriptor, mode, ctypes.c_int64(0), ctypes.c_int64(size))
    return not (has_failed and ctypes.get_errno() in (errno.ENOSPC, errno.EDQUOT))


@cache
def _load_library() -> ctypes.CDLL:
    return ctypes.CDLL(None, use_errno=True)


def refill_allocation(descriptor: int, *, keep_size: bool) -> None:
    """Allocate a file's blocks up to the reserve capacity, as far as the free space allows."""
    filesystem, allocated_bytes = os.statvfs(descriptor), os.fstat(descriptor).st_blocks * 512
    available_bytes = filesystem.f_bavail * filesystem.f_frsize - REFILL_MARGIN_BYTES
    size = min(get_reserve_capacity(descriptor), allocated_bytes + available_bytes)
    if size > allocated_bytes:
        try_allocate(descriptor, size, keep_size=keep_size)


class ReserveFile:
    """A file without content that occupies space. An I/O error only leaves it as it is."""

    def __init__(self, path: Path) -> None:
        self._path = path

    def get_size(self) -> int:
        with suppress(OSError):
            return self._path.stat().st_size
        return 0

    def refill(self) -> None:
        with suppress(OSError), open(os.open(self._path, os.O_WRONLY | os.O_CREAT, 0o600)) as file:
            refill_allocation(file.fileno(), keep_size=False)

    def release(self, byte_count: int) -> None:
        with suppress(OSError):
            os.truncate(self._path, max(0, self.get_size() - byte_count))


class StateReserve:
    """The space and inodes with which a process or a sandbox can start on a full disk."""

    def __init__(self, state_directory: Path) -> None:
        self._directory = state_directory / "reserve"
        self._blocks = ReserveFile(self._directory / "blocks")

    def refill(self) -> None:
        with suppress(OSError):
            self._directory.mkdir(mode=0o700, exist_ok=True)
            self._blocks.refill()
            filesystem, count = os.statvfs(self._directory), self._count_inodes()
            capacity = min(_MAX_RESERVED_INODES, filesystem.f_files // 4)
            for index in range(count, min(capacity, count + filesystem.f_favail - WORKING_INODES)):
                (self._directory / str(index)).touch(0o600)

    def release_if_full(self) -> None:
        """Release enough to have `WORKING_BYTES` and `WORKING_INODES` free."""
        if not self._directory.is_dir():
            return
        with suppress(OSError):
            filesystem = os.statvfs(self._directory)
            if (missing_bytes := WORKING_BYTES - filesystem.f_bavail * filesystem.f_frsize) > 0:
                self._blocks.release(missing_bytes)
            if (missing_count := WORKING_INODES - filesystem.f_favail) > 0:
                for index in range(self._count_inodes())[::-1][:missing_count]:
                    (self._directory / str(index)).unlink(missing_ok=True)

    def _count_inodes(self) -> int:
        return sum(map(str.isdigit, os.listdir(self._directory)))
