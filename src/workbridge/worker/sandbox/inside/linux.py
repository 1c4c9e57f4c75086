"""Linux system calls and constants that the standard library lacks, in some builds or in all."""

import ctypes
import errno
import fcntl
import os
import socket
import struct
import time
from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial
from typing import NamedTuple

CLONE_NEWNS = 0x0002_0000
CLONE_NEWUSER = 0x1000_0000
CLONE_NEWPID = 0x2000_0000
CLONE_NEWNET = 0x4000_0000

MS_RDONLY = 1
MS_NOSUID_NOEXEC = 2 | 8
MS_NOSUID_NODEV_NOEXEC = 2 | 4 | 8
MS_REMOUNT_BIND = 32 | 4096
MS_RECURSIVE_SLAVE = 16384 | 1 << 19
MS_RECURSIVE_SHARED = 16384 | 1 << 20

PR_SET_DUMPABLE = 4
PR_SET_KEEPCAPS = 8
PR_CAPBSET_DROP = 24
PR_SET_CHILD_SUBREAPER = 36

CAP_SYS_PTRACE = 19

F_SETPIPE_SZ = 1031

INOTIFY_OVERFLOW_EVENT = struct.pack("iI", -1, 0x4000)
"""The start of the event that replaces those for which the queue had no space."""

# These numbers are the same on every architecture.
_SYS_OPEN_TREE, _SYS_MOVE_MOUNT, _SYS_MOUNT_SETATTR = 428, 429, 442
_AT_EMPTY_PATH, _AT_RECURSIVE = 0x1000, 0x8000
_OPEN_TREE_CLONE = 1
_MOUNT_ATTR_NOSUID_NODEV, _MOUNT_ATTR_IDMAP = 2 | 4, 0x10_0000
_MS_BIND, _MS_PRIVATE = 4096, 1 << 18
_PR_SET_SECCOMP, _SECCOMP_MODE_FILTER = 22, 2
_MOVE_MOUNT_EMPTY_PATHS = 0x04 | 0x40
_IN_MOVED_TO_OR_CREATE = 0x80 | 0x100
_SIOCSIFFLAGS, _IFF_UP = 0x8914, 1
_CAPABILITY_VERSION_3 = 0x2008_0522
_CLOCK_REALTIME_COARSE = 5
_TMPFS_MAGIC = 0x0102_1994
_AT_FDCWD, _STATX_BTIME_AND_MNT_ID = -100, 0x800 | 0x1000
_STATX_BTIME_OFFSET, _STATX_MNT_ID_OFFSET = 80, 144
_IPC_RMID = 0

_libc = ctypes.CDLL(None, use_errno=True)
_IoVector = ctypes.c_size_t * 2


def _call_libc(name: str, *arguments: object) -> int:
    """Call a function of the C library. Raises `OSError` if it returns a negative number."""
    c_arguments = [ctypes.c_long(value) if isinstance(value, int) else value for value in arguments]
    result: int = getattr(_libc, name)(*c_arguments)
    if result < 0:
        error_number = ctypes.get_errno()
        raise OSError(error_number, f"{name}: {os.strerror(error_number)}")
    return result


def call_system(number: int, *arguments: object) -> int:
    """Make the system call `number`, for which the C library may have no function."""
    return _call_libc("syscall", number, *arguments)


@contextmanager
def open_real_path(path: str) -> Iterator[int]:
    """Yield an `O_PATH` descriptor. Raise `FileNotFoundError` if `path` has a symlink."""
    descriptor = os.open(path, os.O_PATH)
    try:
        if os.readlink(f"/proc/self/fd/{descriptor}") != path:
            raise FileNotFoundError(errno.ENOENT, "a component is a symlink", path)
        yield descriptor
    finally:
        os.close(descriptor)


def unshare(flags: int) -> None:
    _call_libc("unshare", flags)


def setns(namespace: int) -> None:
    _call_libc("setns", namespace, 0)


def prctl(option: int, value: int) -> None:
    _call_libc("prctl", option, value, 0, 0, 0)


def install_seccomp_filter(program: bytes) -> None:
    """Apply the BPF `program` to this process and its descendants. Needs `no_new_privs`."""
    instructions = ctypes.create_string_buffer(program)
    header = struct.pack("HP", len(program) // 8, ctypes.addressof(instructions))
    _call_libc("prctl", _PR_SET_SECCOMP, _SECCOMP_MODE_FILTER, header, 0, 0)


def bind_path(source: str, target: str) -> None:
    _call_libc("mount", os.fsencode(source), os.fsencode(target), None, _MS_BIND, None)


def mount(
    target: str, flags: int, filesystem_type: bytes | None = None, options: bytes | None = None
) -> None:
    _call_libc("mount", filesystem_type, os.fsencode(target), filesystem_type, flags, options)


def bind_mount(source: int, target: int, *, read_only: bool, is_private: bool = False) -> None:
    """Mount descriptor `source` on descriptor `target`.

    `read_only` applies before it attaches. With `is_private`, no later mount propagates between it
    and `source`.
    """
    tree = _clone_tree(source, b"", MS_RDONLY * read_only, _MS_PRIVATE * is_private)
    try:
        attach_tree(tree, target)
    finally:
        os.close(tree)


def open_idmapped_tree(path: str, user_namespace: int) -> int:
    """Return a detached, read-only copy of the mounts at `path`, with `user_namespace`'s ids."""
    attributes = MS_RDONLY | _MOUNT_ATTR_NOSUID_NODEV | _MOUNT_ATTR_IDMAP
    # Unless the copy is private, what is mounted on it propagates to the original.
    return _clone_tree(_AT_FDCWD, os.fsencode(path), attributes, _MS_PRIVATE, user_namespace)


def open_detached_tree(path: str) -> int:
    """Return a copy of the mounts at `path` that only this descriptor reaches."""
    return _clone_tree(_AT_FDCWD, os.fsencode(path), 0, _MS_PRIVATE)


def attach_tree(tree: int, target: int) -> None:
    call_system(_SYS_MOVE_MOUNT, tree, b"", target, b"", _MOVE_MOUNT_EMPTY_PATHS)


def _clone_tree(
    directory: int, path: bytes, attributes: int, propagation: int, user_namespace: int = 0
) -> int:
    flags = _AT_EMPTY_PATH | _AT_RECURSIVE
    tree = call_system(_SYS_OPEN_TREE, directory, path, flags | _OPEN_TREE_CLONE | os.O_CLOEXEC)
    try:
        if attributes or propagation:
            settings = struct.pack("4Q", attributes, 0, propagation, user_namespace)
            call_system(_SYS_MOUNT_SETATTR, tree, b"", flags, settings, len(settings))
    except OSError:
        os.close(tree)
        raise
    return tree


def read_mount_id(descriptor: int) -> bytes:
    with open(f"/proc/self/fdinfo/{descriptor}", "rb") as fdinfo:
        return next(line for line in fdinfo if line.startswith(b"mnt_id:"))


def enable_loopback() -> None:
    with socket.socket() as control_socket:
        fcntl.ioctl(control_socket, _SIOCSIFFLAGS, struct.pack("16sH22x", b"lo", _IFF_UP))


def keep_only_capability(capability: int) -> None:
    """Drop every other capability. This empties the inheritable and ambient sets too."""
    header = (ctypes.c_uint32 * 2)(_CAPABILITY_VERSION_3)
    effective_and_permitted = (ctypes.c_uint32 * 6)(1 << capability, 1 << capability)
    _call_libc("capset", header, effective_and_permitted)


class RemoteMemory:
    """A range of another process's memory. The arguments of a write are built in advance."""

    def __init__(self, pid: int, address: int, size: int) -> None:
        self._buffer = ctypes.create_string_buffer(size)
        local, remote = _IoVector(ctypes.addressof(self._buffer), size), _IoVector(address, size)
        count, flags = ctypes.c_long(1), ctypes.c_long(0)
        self._write = partial(_libc.process_vm_writev, pid, local, count, remote, count, flags)

    def try_write(self, data: bytes) -> None:
        """Write `data`, padded with zeros to the size of the range. Errors are ignored."""
        self._buffer.raw = data
        self._write()


class ExtendedStatus(NamedTuple):
    mount_id: int
    birth_time_ns: int
    """0 if the filesystem does not record it."""


def get_extended_status(path: str) -> ExtendedStatus:
    buffer = ctypes.create_string_buffer(256)
    _call_libc("statx", _AT_FDCWD, os.fsencode(path), 0, _STATX_BTIME_AND_MNT_ID, buffer)
    seconds, nanoseconds = struct.unpack_from("qI", buffer, _STATX_BTIME_OFFSET)
    (mount_id,) = struct.unpack_from("Q", buffer, _STATX_MNT_ID_OFFSET)
    return ExtendedStatus(mount_id, seconds * 10**9 + nanoseconds)


def get_file_clock_ns() -> int:
    """Return the time as files are stamped with it, which is up to one tick behind."""
    return time.clock_gettime_ns(_CLOCK_REALTIME_COARSE)


def is_on_tmpfs(path: str) -> bool:
    buffer = (ctypes.c_ulong * 32)()  # Larger than struct statfs, which starts with f_type.
    _call_libc("statfs", os.fsencode(path), buffer)
    return bool(buffer[0] == _TMPFS_MAGIC)


def remove_segment(segment_id: int) -> None:
    """Free a System V shared memory segment once no process has it mapped."""
    _call_libc("shmctl", segment_id, _IPC_RMID, None)


def open_inotify() -> int:
    return _call_libc("inotify_init1", os.O_CLOEXEC | os.O_NONBLOCK)


def watch_new_entries(inotify: int, directory: str) -> None:
    _call_libc("inotify_add_watch", inotify, os.fsencode(directory), _IN_MOVED_TO_OR_CREATE)
