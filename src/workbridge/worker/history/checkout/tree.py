"""Access to a checkout through directory descriptors, so that no symlink is ever followed."""

import ctypes
import errno
import hashlib
import os
import re
import resource
import stat
import struct
import sys
import time
from collections.abc import Iterable
from contextlib import suppress
from pathlib import Path
from typing import Self

from workbridge.worker.history.checkout.git_files import parse_git_path, parse_index
from workbridge.worker.history.checkout.states import (
    ABSENT,
    EXTERNAL_GIT,
    ROOT_PARENT,
    Kind,
    State,
    is_within,
    join_path,
    split_path,
)
from workbridge.worker.history.models import Checkout, EngineSettings
from workbridge.worker.history.store.contents import CHUNK_BYTES, ContentWriter

_PATH_FLAGS = getattr(os, "O_PATH", os.O_RDONLY) | os.O_NOFOLLOW
# O_NONBLOCK: a FIFO can replace the file between `lstat` and `open`.
_READ_FLAGS = os.O_RDONLY | os.O_NOFOLLOW | os.O_NONBLOCK | os.O_NOCTTY
_SIGNATURE = struct.Struct("<QQQQ")
_libc = ctypes.CDLL(None)
MISSING_ERRORS = frozenset({errno.ENOENT, errno.ENOTDIR, errno.ELOOP})


def get_roots(checkout: Checkout) -> dict[bytes, Path]:
    """Map the internal path of each top-level directory to its location."""
    common_directory = checkout.common_directory or checkout.git_directory
    if common_directory is None or common_directory.is_relative_to(checkout.root):
        return {b"": checkout.root}
    return {b"": checkout.root, EXTERNAL_GIT: common_directory}


def get_git_directories(checkout: Checkout) -> tuple[bytes, bytes]:
    """Return the internal paths of the checkout's own and common git directories."""
    if checkout.git_directory is None:
        return b".git", b".git"
    prefix, root = max(get_roots(checkout).items())
    own, common = (
        join_path(prefix, bytes(directory.relative_to(root))).removesuffix(b"/.")
        for directory in (
            checkout.git_directory,
            checkout.common_directory or checkout.git_directory,
        )
    )
    return own, common


def get_signature(status: os.stat_result) -> bytes:
    """Return a value that changes with the file. It includes ctime, which no command can set."""
    return _SIGNATURE.pack(
        status.st_ino, status.st_size, status.st_mtime_ns % 2**64, status.st_ctime_ns % 2**64
    )


def get_stamp(status: os.stat_result | None) -> bytes:
    """Like `get_signature`, without ctime, which undo changes by `chmod` or by replacing a link."""
    return get_signature(status)[:-8] if status else b""


def is_recently_changed(status: os.stat_result) -> bool:
    """Whether another write could still get the same timestamps, and so the same signature."""
    has_coarse_timestamps = status.st_ctime_ns % 10**7 == 0
    return time.time_ns() - status.st_ctime_ns < (3 * 10**9 if has_coarse_timestamps else 2 * 10**7)


def change_mode(descriptor: int, mode: int) -> None:
    """Like `fchmod`, which Linux refuses for an O_PATH descriptor."""
    os.chmod(f"/proc/self/fd/{descriptor}" if hasattr(os, "O_PATH") else descriptor, mode)


def _count_read_blocks() -> int:
    return resource.getrusage(resource.RUSAGE_SELF).ru_inblock


class Tree:
    """A checkout, opened for one scan or undo. Not thread-safe.

    `original_modes` holds the modes that directories get when the tree is closed.
    """

    def __init__(self, checkout: Checkout, settings: EngineSettings) -> None:
        self.roots = get_roots(checkout)
        self.original_modes: dict[bytes, int] = {}
        self.index_directories: dict[bytes, set[bytes]] = {}
        """`Index.directories` of each index that was stored, by its state's digest."""
        self._key = checkout.key
        self._settings = settings
        self._granted_mode = 0
        self._read_block_count = 0
        self._root_descriptors: dict[bytes, int] = {}
        self._cached: tuple[bytes, int] | None = None

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        for path, mode in sorted(self.original_modes.items(), reverse=True):
            with suppress(OSError):  # The directory has been deleted or replaced.
                descriptor = self.open_directory(path)
                if stat.S_IMODE(os.fstat(descriptor).st_mode) != mode:
                    change_mode(descriptor, mode)
        self.clear_cache()
        for descriptor in self._root_descriptors.values():
            os.close(descriptor)

    def grant_access(self, *, writable: bool) -> None:
        """From now until the tree is closed, give the owner access to each directory it opens."""
        self._granted_mode = stat.S_IRWXU if writable else stat.S_IRUSR | stat.S_IXUSR
        self.clear_cache()
        for prefix, descriptor in self._root_descriptors.items():
            self._grant_directory_access(prefix, descriptor)

    def clear_cache(self) -> None:
        if self._cached:
            os.close(self._cached[1])
            self._cached = None

    def open_directory(self, path: bytes) -> int:
        """Return a descriptor for `dir_fd` arguments, valid until the next call on this tree."""
        if self._cached and path == self._cached[0]:
            return self._cached[1]
        start = EXTERNAL_GIT if path.startswith(EXTERNAL_GIT) else b""
        if path == start:
            return self._open_root(start)
        if self._cached and is_within(path, self._cached[0]):
            start, descriptor = self._cached
        else:
            descriptor = self._open_root(start)
        for name in path[len(start) :].lstrip(b"/").split(b"/"):
            descriptor = os.open(name, _PATH_FLAGS | os.O_DIRECTORY, dir_fd=descriptor)
            start = join_path(start, name)
            self.clear_cache()
            self._cached = (start, descriptor)
            self._grant_directory_access(start, descriptor)
        return descriptor

    def _open_root(self, prefix: bytes) -> int:
        if prefix not in self._root_descriptors:
            descriptor = os.open("/", _PATH_FLAGS)
            for name in self.roots[prefix].parts[1:]:
                parent_descriptor = descriptor
                try:
                    descriptor = os.open(name, _PATH_FLAGS | os.O_DIRECTORY, dir_fd=descriptor)
                finally:
                    os.close(parent_descriptor)
            self._root_descriptors[prefix] = descriptor
            self._grant_directory_access(prefix, descriptor)
        return self._root_descriptors[prefix]

    def _grant_directory_access(self, path: bytes, descriptor: int) -> None:
        if self._granted_mode:
            status = os.fstat(descriptor)
            if ~status.st_mode & stat.S_IRWXU and status.st_uid == os.geteuid():
                self.original_modes.setdefault(path, stat.S_IMODE(status.st_mode))
                if ~status.st_mode & self._granted_mode:
                    change_mode(descriptor, stat.S_IMODE(status.st_mode) | self._granted_mode)

    def list_directory(self, path: bytes) -> list[bytes]:
        descriptor = os.open(".", os.O_RDONLY, dir_fd=self.open_directory(path))
        try:
            return [os.fsencode(name) for name in os.listdir(descriptor)]
        finally:
            os.close(descriptor)

    def read_ahead(self, path: bytes, names: Iterable[bytes]) -> None:
        """If reads have missed the page cache since the last call, start reading these files."""
        last_count, self._read_block_count = self._read_block_count, _count_read_blocks()
        if sys.platform != "linux" or last_count == self._read_block_count:
            return
        for name in names:
            with suppress(OSError):
                directory_descriptor = self.open_directory(path)
                if stat.S_ISREG(os.lstat(name, dir_fd=directory_descriptor).st_mode):
                    descriptor = os.open(name, _READ_FLAGS, dir_fd=directory_descriptor)
                    try:
                        os.posix_fadvise(descriptor, 0, CHUNK_BYTES, os.POSIX_FADV_WILLNEED)
                    finally:
                        os.close(descriptor)

    def get_status(self, path: bytes) -> os.stat_result | None:
        """Return the `lstat` of `path`, or None if it or a parent directory is missing."""
        directory, name = split_path(path)
        try:
            if directory == ROOT_PARENT:
                return os.fstat(self.open_directory(path))
            return os.lstat(name, dir_fd=self.open_directory(directory))
        except OSError as error:
            if error.errno in MISSING_ERRORS:
                return None
            raise

    def get_identity(self, path: bytes) -> bytes:
        """Return a value that stays the same if the directory `path` is renamed."""
        status = self.get_status(path)
        if status is None:
            return b""
        # Unlike an inode number, a file handle is not reused. It stays empty if unsupported.
        handle = ctypes.create_string_buffer(struct.pack("I", 128), 136)
        if sys.platform == "linux":
            directory, name = split_path(path)
            mount_id = ctypes.byref(ctypes.c_int())
            _libc.name_to_handle_at(self.open_directory(directory), name, handle, mount_id, 0)
        return status.st_ino.to_bytes(8) + handle.raw[8:].rstrip(b"\0")

    def read_small_file(self, path: bytes) -> bytes:
        """Return the first 4 KiB of `path`, or nothing if it cannot be read."""
        directory, name = split_path(path)
        with suppress(OSError):
            descriptor = os.open(name, _READ_FLAGS, dir_fd=self.open_directory(directory))
            try:
                return os.pread(descriptor, 4096, 0)
            finally:
                os.close(descriptor)
        return b""

    def capture_state(
        self, path: bytes, status: os.stat_result | None, writer: ContentWriter
    ) -> State:
        """Return the state of `path`, whose `lstat` is `status`, and store its content."""
        if status is None:
            return ABSENT
        if stat.S_ISDIR(status.st_mode):
            mode = self.original_modes.get(path, stat.S_IMODE(status.st_mode))
            return State(Kind.DIRECTORY, mode)
        # Undo creates files as the worker's user, so it must not give them setuid or setgid.
        mode = status.st_mode & 0o1777
        try:
            if stat.S_ISREG(status.st_mode):
                return self._capture_file(path, status, mode, writer)
            if stat.S_ISLNK(status.st_mode):
                directory, name = split_path(path)
                target = os.readlink(name, dir_fd=self.open_directory(directory))
                return State(Kind.SYMLINK, 0, len(target), writer.add_bytes(target))
        except OSError as error:
            if error.errno in (errno.ENOSPC, errno.EDQUOT):
                return State(Kind.UNSTORED_FILE, mode, status.st_size, get_signature(status))
            if isinstance(error, PermissionError):
                return State(Kind.UNREADABLE_FILE, mode, status.st_size, get_stamp(status))
            if error.errno in MISSING_ERRORS or error.errno in (errno.EINVAL, errno.ENXIO):
                return ABSENT  # Replaced since `lstat`. The next scan records the replacement.
            raise
        return State(Kind.FIFO if stat.S_ISFIFO(status.st_mode) else Kind.SPECIAL_FILE, mode)

    def _capture_file(
        self, path: bytes, status: os.stat_result, mode: int, writer: ContentWriter
    ) -> State:
        git_path = parse_git_path(path)
        is_object = git_path is not None and git_path.is_object
        limit = self._settings.max_git_object_bytes if is_object else self._settings.max_file_bytes
        if status.st_size > limit:
            return State(Kind.TOO_LARGE_FILE, mode, status.st_size, get_signature(status))
        descriptor = self._open_file(path, status)
        try:
            if not stat.S_ISREG(os.fstat(descriptor).st_mode):
                return ABSENT
            if git_path and git_path.is_index:
                data = os.pread(descriptor, status.st_size, 0)
                return self.store_content(path, data, mode, writer)
            digest = writer.add_file(descriptor, status.st_size)
            return State(Kind.FILE, mode, status.st_size, digest)
        finally:
            os.close(descriptor)

    def store_content(self, path: bytes, data: bytes, mode: int, writer: ContentWriter) -> State:
        """Store `data`. A git index gets a digest of its entries, so a refresh is not a change."""
        git_path = parse_git_path(path)
        index = parse_index(data) if git_path and git_path.is_index else None
        if index is None:
            return State(Kind.FILE, mode, len(data), writer.add_bytes(data))
        # The length differs from that of a SHA-256, so no ordinary file can have this digest.
        digest = b"i" + hashlib.sha256(index.digest + self._key.encode()).digest()
        self.index_directories[digest] = index.directories
        return State(Kind.FILE, mode, 0, writer.add_bytes(index.remove_caches(), digest))

    def _open_file(self, path: bytes, status: os.stat_result) -> int:
        directory, name = split_path(path)
        directory_descriptor = self.open_directory(directory)
        if not self._granted_mode or status.st_mode & stat.S_IRUSR or status.st_nlink > 1:
            return os.open(name, _READ_FLAGS, dir_fd=directory_descriptor)
        handle = os.open(name, _PATH_FLAGS, dir_fd=directory_descriptor)
        try:
            if not os.path.samestat(os.fstat(handle), status):
                raise FileNotFoundError(errno.ENOENT, os.strerror(errno.ENOENT))
            change_mode(handle, stat.S_IMODE(status.st_mode) | stat.S_IRUSR)
            try:
                return os.open(name, _READ_FLAGS, dir_fd=directory_descriptor)
            finally:
                change_mode(handle, stat.S_IMODE(status.st_mode))
        finally:
            os.close(handle)


def get_hash_name(tree: Tree, checkout: Checkout) -> str:
    """Return the hash function of the checkout's object ids, which a binary patch must contain."""
    config = tree.read_small_file(get_git_directories(checkout)[1] + b"/config")
    return "sha256" if re.search(rb"(?im)^\s*objectformat\s*=\s*sha256", config) else "sha1"
