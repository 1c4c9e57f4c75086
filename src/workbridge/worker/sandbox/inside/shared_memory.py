"""Measures and frees the memory that a command holds without mapping it.

That is its memfds, its System V segments, and its temporary files if those are on a tmpfs.
"""

import os
import stat
from collections.abc import Iterable, Iterator
from contextlib import suppress

from . import linux
from .private_directories import TEMPORARY_DIRECTORIES

# Column indexes in /proc/sysvipc/shm.
_SEGMENT_ID, _SEGMENT_MODE, _CREATOR_PID, _RESIDENT_BYTES, _SWAPPED_BYTES = 1, 2, 4, 14, 15
_SHM_DEST = 0o1000
_BLOCK_BYTES = 512


class SharedMemory:
    """Counts only memfds, as the host's segments and temporary files are not the command's own."""

    def begin_command(self) -> None:
        """Call this before the command starts."""

    def end_command(self, *, has_exceeded_limit: bool) -> None:
        """Free what outlives the command's processes, which have all exited."""

    def measure_bytes(self, pids: Iterable[int]) -> int:
        """Return the size of what the command, whose processes are `pids`, holds."""
        sizes = {}
        for pid in pids:
            with suppress(OSError):  # it has exited
                for name in os.listdir(f"/proc/{pid}/fd"):
                    with suppress(OSError):
                        link = f"/proc/{pid}/fd/{name}"
                        if self._is_counted(link, os.readlink(link)):
                            status = os.stat(link)
                            sizes[status.st_dev, status.st_ino] = status.st_blocks * _BLOCK_BYTES
        return sum(sizes.values())

    def get_upper_bound(self) -> float:
        """Return a cheap bound on `measure_bytes`: the machine's shared and swapped memory."""
        with open("/proc/meminfo", "rb") as file:
            kibibytes = {fields[0]: int(fields[1]) for fields in map(bytes.split, file)}
        return 1024 * (kibibytes[b"Shmem:"] + kibibytes[b"SwapTotal:"] - kibibytes[b"SwapFree:"])

    def _is_counted(self, link: str, target: str) -> bool:
        return target.startswith("/memfd:")


class SandboxSharedMemory(SharedMemory):
    """For a supervisor that is PID 1, and has the sandbox's temporary directories."""

    def __init__(self) -> None:
        self._segment_table: int | None = None
        with suppress(FileNotFoundError):  # the kernel has no System V IPC
            self._segment_table = os.open("/proc/sysvipc/shm", os.O_RDONLY)
        self._tmpfs_mount_ids = {
            linux.get_extended_status(path).mount_id
            for path in TEMPORARY_DIRECTORIES
            if linux.is_on_tmpfs(path)
        }
        self._temporary_files: dict[int, str] = {}
        """The path of each file that the command has created and been seen to write, by inode."""
        self._started_at_ns = 0

    def begin_command(self) -> None:
        self._started_at_ns = linux.get_file_clock_ns()

    def measure_bytes(self, pids: Iterable[int]) -> int:
        return (
            super().measure_bytes(pids)
            + sum(size for _, size in self._list_temporary_files())
            + sum(size for _, size in self._list_segments())
        )

    def get_upper_bound(self) -> float:
        # A temporary file is attributed only while it is open, so no sample may be skipped.
        return float("inf") if self._tmpfs_mount_ids else super().get_upper_bound()

    def end_command(self, *, has_exceeded_limit: bool) -> None:
        for segment_id, _ in self._list_segments():
            with suppress(OSError):
                linux.remove_segment(segment_id)
        if has_exceeded_limit:
            for path, _ in self._list_temporary_files():
                with suppress(OSError):
                    os.unlink(path)
        self._temporary_files.clear()

    def _is_counted(self, link: str, target: str) -> bool:
        if super()._is_counted(link, target):
            return True
        # The link's mode shows whether the descriptor is open for writing.
        if self._tmpfs_mount_ids and os.lstat(link).st_mode & stat.S_IWUSR:
            mount_id, birth_time_ns = linux.get_extended_status(link)
            if mount_id in self._tmpfs_mount_ids and birth_time_ns >= self._started_at_ns:
                status = os.stat(link)
                if not status.st_nlink:
                    return True
                self._temporary_files[status.st_ino] = target
        return False

    def _list_temporary_files(self) -> Iterator[tuple[str, int]]:
        """Yield the path and the size in bytes of each of `_temporary_files` that still exists."""
        for inode, path in self._temporary_files.items():
            with suppress(OSError):
                if (status := os.lstat(path)).st_ino == inode:
                    yield path, status.st_blocks * _BLOCK_BYTES

    def _list_segments(self) -> Iterator[tuple[int, int]]:
        """Yield the id and the size in bytes of each segment that the command has created.

        Commands share an IPC namespace, but a creator in another PID namespace is listed as 0.
        """
        table = b""
        while self._segment_table and (chunk := os.pread(self._segment_table, 65536, len(table))):
            table += chunk
        for fields in map(bytes.split, table.splitlines()[1:]):
            # A segment that is marked for removal exists only while it is mapped.
            if int(fields[_CREATOR_PID]) and not int(fields[_SEGMENT_MODE], 8) & _SHM_DEST:
                size = int(fields[_RESIDENT_BYTES]) + int(fields[_SWAPPED_BYTES])
                yield int(fields[_SEGMENT_ID]), size
