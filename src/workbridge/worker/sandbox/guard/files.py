"""Reads and replaces files in directories that commands control. No symlink is followed.

A command may also have removed the owner's permissions to obstruct this, so they are restored.
"""

import errno
import hashlib
import os
import secrets
import stat
import time
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path
from typing import NamedTuple

MAX_FILE_BYTES = 16 << 20
REJECTED_SUFFIX = ".rejected"

# The modes of git's trees, and one for a file that is too large, or a FIFO or a socket.
REGULAR, EXECUTABLE, SYMLINK, OPAQUE = 0o100644, 0o100755, 0o120000, 0

_DIRECTORY_FLAGS = getattr(os, "O_PATH", os.O_RDONLY) | os.O_DIRECTORY | os.O_NOFOLLOW
_ABSENT_ERRNOS = (errno.ENOENT, errno.ENOTDIR, errno.ELOOP, errno.ENAMETOOLONG, errno.EACCES)


class FileContent(NamedTuple):
    mode: int
    data: bytes
    """The bytes of a file, the target of a symlink, or the `stat` fields of an `OPAQUE` file."""

    @property
    def digest(self) -> str:
        return hashlib.sha256(b"%o %b" % self).hexdigest()


@contextmanager
def ignore_absent_path() -> Iterator[None]:
    """Suppress the errors of a path that does not exist, or that only other users can access."""
    try:
        yield
    except OSError as error:
        if error.errno not in _ABSENT_ERRNOS:
            raise


@contextmanager
def open_directory(directory: Path, *, create: bool = False) -> Iterator[int]:
    descriptor = os.open("/", _DIRECTORY_FLAGS)
    try:
        for name in directory.parts[1:]:
            if create and not os.access(name, os.F_OK, dir_fd=descriptor, follow_symlinks=False):
                os.mkdir(name, dir_fd=descriptor)
                _inherit_owner(descriptor, name)
            parent, descriptor = descriptor, os.open(name, _DIRECTORY_FLAGS, dir_fd=descriptor)
            os.close(parent)
        yield descriptor
    finally:
        os.close(descriptor)


def add_owner_permissions(parent: int | None, name: str, permissions: int) -> None:
    with suppress(OSError, NotImplementedError, ValueError):  # the last two: it is a symlink
        mode = stat.S_IMODE(os.lstat(name, dir_fd=parent).st_mode)
        if mode & permissions != permissions:
            os.chmod(name, mode | permissions, dir_fd=parent, follow_symlinks=False)


def get_tree_mode(status: os.stat_result) -> int:
    return EXECUTABLE if status.st_mode & stat.S_IXUSR else REGULAR


def read_file(
    path: Path, before_read: Callable[[int, str], None] = lambda parent, name: None
) -> FileContent | None:
    """Return the content of `path`, or None if it is absent or a directory."""
    with ignore_absent_path(), open_directory(path.parent) as parent:
        status = os.lstat(path.name, dir_fd=parent)
        if stat.S_ISDIR(status.st_mode):
            return None
        if stat.S_ISREG(status.st_mode) and not status.st_mode & stat.S_IRUSR:
            add_owner_permissions(parent, path.name, stat.S_IRUSR)
        before_read(parent, path.name)
        if stat.S_ISLNK(status.st_mode):
            return FileContent(SYMLINK, os.readlink(os.fsencode(path.name), dir_fd=parent))
        if stat.S_ISREG(status.st_mode):
            flags = os.O_RDONLY | os.O_NOFOLLOW | os.O_NONBLOCK
            with open(os.open(path.name, flags, dir_fd=parent), "rb") as file:
                status = os.fstat(file.fileno())
                if stat.S_ISREG(status.st_mode) and status.st_size <= MAX_FILE_BYTES:
                    return FileContent(get_tree_mode(status), file.read(status.st_size))
        return FileContent(OPAQUE, b"%d %d" % (status.st_ino, status.st_ctime_ns))
    return None


def list_names(directory: Path) -> list[str]:
    """Return the entries of `directory`, or none if it is absent or no real directory."""
    with ignore_absent_path(), open_directory(directory) as parent:
        descriptor = os.open(".", os.O_RDONLY, dir_fd=parent)
        try:
            return sorted(os.listdir(descriptor))
        finally:
            os.close(descriptor)
    return []


def replace_file(path: Path, content: FileContent | None) -> None:
    """Give `path` a new inode with `content`, which cuts off hard links, or delete it if None."""
    with open_directory(path.parent, create=content is not None) as parent:
        add_owner_permissions(None, str(path.parent), stat.S_IRWXU)
        if content is None:
            with suppress(FileNotFoundError):
                os.unlink(path.name, dir_fd=parent)
            return
        name = f".{secrets.token_hex(8)}{REJECTED_SUFFIX}"
        try:
            if content.mode == SYMLINK:
                os.symlink(content.data, name, dir_fd=parent)
            else:
                mode = 0o777 if content.mode == EXECUTABLE else 0o666
                with suppress(FileNotFoundError):  # a private file stays private
                    mode &= os.lstat(path.name, dir_fd=parent).st_mode & 0o066 | 0o711
                flags = os.O_WRONLY | os.O_CREAT | os.O_EXCL
                with open(os.open(name, flags, mode, dir_fd=parent), "wb") as file:
                    file.write(content.data)
            _inherit_owner(parent, name)
            os.rename(name, path.name, src_dir_fd=parent, dst_dir_fd=parent)
        except OSError:
            with suppress(OSError):
                os.unlink(name, dir_fd=parent)
            raise


def overwrite_file(path: Path, data: bytes) -> None:
    """Write the config file `path` in place. A rename would detach the mounts that cover it."""
    with open_directory(path.parent) as parent:
        descriptor = os.open(path.name, os.O_WRONLY | os.O_NOFOLLOW | os.O_NONBLOCK, dir_fd=parent)
    with open(descriptor, "wb") as file:
        # One padded write, so that the file is valid before it is truncated too.
        file.write(data.ljust(os.fstat(descriptor).st_size, b"\n"))
        file.truncate(len(data))


def rename_aside(path: Path) -> str:
    """Give `path` a name that no program loads, and return that name."""
    name = f"{path.name}.{secrets.token_hex(3)}{REJECTED_SUFFIX}"
    with open_directory(path.parent) as parent:
        add_owner_permissions(None, str(path.parent), stat.S_IRWXU)
        os.rename(path.name, name, src_dir_fd=parent, dst_dir_fd=parent)
    return name


@contextmanager
def lock_config(path: Path) -> Iterator[None]:
    """Hold git's lock on the config file `path`. Raise `FileExistsError` if git holds it."""
    name = f"{path.name}.lock"
    with open_directory(path.parent) as parent:
        os.close(os.open(name, os.O_WRONLY | os.O_CREAT | os.O_EXCL, 0o600, dir_fd=parent))
        try:
            yield
        finally:
            with suppress(FileNotFoundError):
                os.unlink(name, dir_fd=parent)


@contextmanager
def wait_for_config_lock(path: Path) -> Iterator[None]:
    """As `lock_config`, but proceed without the lock after a second: a command may hold it."""
    with ExitStack() as stack:
        for _ in range(100):
            with suppress(FileExistsError, PermissionError):
                stack.enter_context(lock_config(path))
                break
            time.sleep(0.01)
        yield


def _inherit_owner(parent: int, name: str) -> None:
    if os.geteuid() == 0:
        status = os.fstat(parent)
        os.chown(name, status.st_uid, status.st_gid, dir_fd=parent, follow_symlinks=False)
