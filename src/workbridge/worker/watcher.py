"""A non-blocking inotify instance. It reports events and leaves their meaning to the caller."""

import ctypes
import enum
import errno
import fcntl
import os
import select
import struct
import sys
import termios
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple


class Mask(enum.IntEnum):
    """The `IN_*` constants of inotify(7). Combine them with `|`."""

    MODIFY = 0x2
    ATTRIB = 0x4
    CLOSE_WRITE = 0x8
    MOVED_FROM = 0x40
    MOVED_TO = 0x80
    CREATE = 0x100
    DELETE = 0x200
    DELETE_SELF = 0x400
    MOVE_SELF = 0x800
    UNMOUNT = 0x2000
    Q_OVERFLOW = 0x4000
    IGNORED = 0x8000
    ONLYDIR = 0x1000000
    DONT_FOLLOW = 0x2000000
    MASK_ADD = 0x20000000
    ISDIR = 0x40000000


class Event(NamedTuple):
    watch_id: int
    mask: int
    name: bytes
    """The entry of a watched directory, or empty if the event is about the watched inode."""


# statfs(2) types of the filesystems that only this kernel modifies. NFS, 9p, FUSE, SMB and
# unknown types can change without an event.
_LOCAL_FILESYSTEMS = {
    0xEF53: "ext4",
    0x58465342: "xfs",
    0x9123683E: "btrfs",
    0x01021994: "tmpfs",
    0x794C7630: "overlay",
    0xF2F52010: "f2fs",
    0x2FC12FC1: "zfs",
    0xCA451A4E: "bcachefs",
}
_EVENT_HEADER = struct.Struct("iIII")
_libc = ctypes.CDLL(None, use_errno=True)


def _check_result(result: int) -> int:
    if result < 0:
        error_number = ctypes.get_errno()
        raise OSError(error_number, os.strerror(error_number))
    return result


def has_reliable_events(descriptor: int) -> bool:
    """Whether inotify reports every change on the filesystem that holds `descriptor`."""
    buffer = (ctypes.c_ulong * 32)()  # Larger than struct statfs, which starts with f_type.
    _check_result(_libc.fstatfs(descriptor, buffer))
    return buffer[0] & 0xFFFFFFFF in _LOCAL_FILESYSTEMS


def get_watch_limit() -> int:
    """Return the number of watches that all processes of this user may hold, or 0 if unknown."""
    try:
        return int(Path("/proc/sys/fs/inotify/max_user_watches").read_bytes())
    except OSError:
        return 0


class Watcher:
    """One inotify instance. Not thread-safe. The constructor raises `OSError` if none is left."""

    def __init__(self) -> None:
        if sys.platform != "linux":
            raise OSError(errno.ENOSYS, "inotify requires Linux")
        self._descriptor = _check_result(_libc.inotify_init1(os.O_NONBLOCK | os.O_CLOEXEC))
        self._poller = select.poll()
        self._poller.register(self._descriptor, select.POLLIN)

    def fileno(self) -> int:
        """Return a descriptor that is readable while events are queued, for `loop.add_reader`."""
        return self._descriptor

    def add_watch(self, directory_descriptor: int, name: bytes, mask: int) -> int:
        """Watch `name` (b"." for the directory itself) without following a symlink.

        Returns the watch id, which is the same for every link to one inode. Raises `OSError`,
        with `ENOSPC` if the user has no watches left.
        """
        path = b"/proc/self/fd/%d/%b" % (directory_descriptor, name)
        return _check_result(
            _libc.inotify_add_watch(self._descriptor, path, mask | Mask.DONT_FOLLOW)
        )

    def remove_watch(self, watch_id: int) -> None:
        """Stop watching. A watch that the kernel has removed already is not an error."""
        _libc.inotify_rm_watch(self._descriptor, watch_id)

    def has_events(self) -> bool:
        return bool(self._poller.poll(0))

    def get_queued_bytes(self) -> int:
        queued_bytes = ctypes.c_int()
        fcntl.ioctl(self._descriptor, termios.FIONREAD, queued_bytes)
        return queued_bytes.value

    def read_events(self) -> Iterator[Event]:
        """Yield at least the events queued now. Ends even if a writer keeps the queue filled."""
        remaining_bytes = self.get_queued_bytes()
        while remaining_bytes > 0:
            data = os.read(self._descriptor, 65536)
            remaining_bytes -= len(data)
            offset = 0
            while offset < len(data):
                watch_id, mask, _cookie, length = _EVENT_HEADER.unpack_from(data, offset)
                offset += _EVENT_HEADER.size + length
                yield Event(watch_id, mask, data[offset - length : offset].rstrip(b"\0"))

    def close(self) -> None:
        os.close(self._descriptor)
