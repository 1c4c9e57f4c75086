"""Reads a small file on the event loop, with system calls that fail instead of blocking.

Switching to a thread and back costs several times as much as a read from the page cache. This
module reports no errors: on any failure the caller repeats the read on a thread, which reports it.
"""

import ctypes
import os
import stat
import struct
import sys
from pathlib import Path

from workbridge.protocol.fields import KIB

_MAX_BYTES = 128 * KIB
_SYS_OPENAT2 = ctypes.c_long(437)
_RESOLVE_NO_XDEV = 0x01
_RESOLVE_NO_SYMLINKS = 0x04
_RESOLVE_BENEATH = 0x08
_RESOLVE_CACHED = 0x20
_RWF_NOWAIT = 0x08
# On other filesystems, such as NFS and FUSE, even opening a cached name may wait for a server.
_LOCAL_FILESYSTEMS = {
    0xEF53: "ext4",
    0x58465342: "xfs",
    0x9123683E: "btrfs",
    0xF2F52010: "f2fs",
    0x01021994: "tmpfs",
    0x794C7630: "overlay",
}
_libc = ctypes.CDLL(None)


def is_local_filesystem(root: Path) -> bool:
    """Whether `read_cached_file` may be used under `root`. This call may block."""
    statfs = (ctypes.c_ulong * 32)()
    return (
        sys.platform == "linux"
        and hasattr(_libc, "preadv2")
        and _libc.statfs(bytes(root), statfs) == 0
        and statfs[0] in _LOCAL_FILESYSTEMS
    )


def _open_cached_path(directory_descriptor: int, path: bytes, resolve_flags: int) -> int:
    """Return an `O_PATH` descriptor, or -1 if `path` has a symlink or is not cached."""
    open_how = struct.pack(
        "QQQ", os.O_PATH | os.O_CLOEXEC, 0, resolve_flags | _RESOLVE_NO_SYMLINKS | _RESOLVE_CACHED
    )
    return int(
        _libc.syscall(
            _SYS_OPENAT2, directory_descriptor, path, open_how, ctypes.c_size_t(len(open_how))
        )
    )


def _read_without_blocking(descriptor: int, size: int) -> bytes | None:
    """Return the first `size` bytes, or None unless all of them are in the page cache.

    `os.preadv` accepts no flags in Python builds for an old glibc, such as conda's.
    """
    buffer = ctypes.create_string_buffer(size)
    iovec = (ctypes.c_size_t * 2)(ctypes.addressof(buffer), size)
    byte_count = _libc.preadv2(descriptor, iovec, 1, ctypes.c_long(0), _RWF_NOWAIT)
    return buffer.raw if byte_count == size else None


def read_cached_file(root: Path, path: str) -> bytes | None:
    """Return the content of the regular file `root / path`, or None if a thread must read it."""
    if (directory_descriptor := _open_cached_path(-1, bytes(root), 0)) < 0:
        return None
    path_descriptor = _open_cached_path(
        directory_descriptor, path.encode(), _RESOLVE_BENEATH | _RESOLVE_NO_XDEV
    )
    os.close(directory_descriptor)
    if path_descriptor < 0:
        return None
    try:
        file_stat = os.fstat(path_descriptor)
        if not stat.S_ISREG(file_stat.st_mode) or file_stat.st_size > _MAX_BYTES:
            return None
        file_descriptor = os.open(f"/proc/self/fd/{path_descriptor}", os.O_RDONLY | os.O_NONBLOCK)
        try:
            return _read_without_blocking(file_descriptor, file_stat.st_size)
        finally:
            os.close(file_descriptor)
    except OSError:
        return None
    finally:
        os.close(path_descriptor)
