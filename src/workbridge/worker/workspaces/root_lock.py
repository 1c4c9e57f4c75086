"""Prevents two workers on one machine from serving the same or nested directories.

A worker takes a read lock on one byte of a workspace's root directory, and on another byte of
every ancestor. A conflicting worker finds them by testing for a write lock. These are open file
description locks: the kernel releases them when the process exits and, unlike `flock`, they cannot
block another program.
"""

import fcntl
import os
import struct
import sys
from contextlib import suppress
from pathlib import Path

from workbridge.state import SetupError

# From <linux/fcntl.h>. A Python that was built against an old glibc does not export them.
_F_OFD_GETLK, _F_OFD_SETLK = 36, 37
_FLOCK_STRUCT = struct.Struct("hhqqi4x")
_ROOT_OFFSET, _ANCESTOR_OFFSET = 0x776201, 0x776202


class RootLock:
    """Locks `root` until it is closed, on Linux only. Raises `SetupError` on a conflict."""

    def __init__(self, root: Path) -> None:
        self._directory_fds: list[int] = []
        if sys.platform != "linux":
            return
        try:
            self._lock_directory(root, _ROOT_OFFSET, (_ROOT_OFFSET, _ANCESTOR_OFFSET), root)
            for ancestor in root.parents:
                self._lock_directory(ancestor, _ANCESTOR_OFFSET, (_ROOT_OFFSET,), root)
        except BaseException:
            self.close()
            raise

    def _lock_directory(
        self, directory: Path, offset: int, conflicting_offsets: tuple[int, ...], root: Path
    ) -> None:
        with suppress(PermissionError):  # An unreadable directory cannot be locked.
            self._directory_fds.append(fd := os.open(directory, os.O_RDONLY | os.O_DIRECTORY))
            _call_fcntl(fd, _F_OFD_SETLK, fcntl.F_RDLCK, offset)
            for other_offset in conflicting_offsets:
                if _call_fcntl(fd, _F_OFD_GETLK, fcntl.F_WRLCK, other_offset) != fcntl.F_UNLCK:
                    raise SetupError(
                        f"A worker already serves {root}, a directory inside it or an ancestor."
                    )

    def close(self) -> None:
        while self._directory_fds:
            os.close(self._directory_fds.pop())


def _call_fcntl(fd: int, command: int, lock_type: int, offset: int) -> int:
    """Apply a lock `command` to the byte at `offset`, and return the resulting lock type."""
    result = fcntl.fcntl(fd, command, _FLOCK_STRUCT.pack(lock_type, os.SEEK_SET, offset, 1, 0))
    return int(_FLOCK_STRUCT.unpack(result)[0])
