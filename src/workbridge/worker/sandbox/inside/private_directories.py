"""Mounts the private HOME or /tmp, with the workspace and toolchains that are inside it.

Bubblewrap first builds those mounts on a tmpfs at that path. It cannot build them in the private
directory itself, where a command in another sandbox can create a symlink at any time: depending on
its version, it fails, or follows that while the host's root is still reachable. This module opens
each path one component at a time, without following any.
"""

import os
import stat
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from itertools import groupby

from . import linux
from .wire import PrivateDirectorySetup

PRIVATE_HOME = "/run/home"
"""Another path of the private HOME, at which nothing covers its contents."""
TEMPORARY_DIRECTORIES = ("/tmp", "/var/tmp", "/dev/shm")
"""They are private, unless the owner mounts the host's."""

# A copy of the owner's settings has this modification time until a command changes it.
_UNMODIFIED_TIME = 1
# An entry that was created as a mount point has this one.
_MOUNT_POINT_TIME = 2
_DISPLACED_SUFFIX = ".displaced"


def mount_private_directory(setup: PrivateDirectorySetup, user: tuple[int, int] | None) -> None:
    """Apply `setup` while mounts do not propagate. `user` owns the files that this creates."""
    with (
        _open_path(setup["path"]) as staged_root,
        _open_path(setup["source"]) as private_root,
    ):
        linux.bind_mount(private_root, staged_root, read_only=False)
        with _open_path(setup["path"]) as root:
            for path, content in setup["files"].items():
                with suppress(OSError):  # the disk is full, or a command has put something there
                    _update_file(root, path, content, user)
            for path in setup["merged_directories"]:
                with suppress(OSError):
                    _remove_unused_mount_points(root, path, set(setup["mounts"]), user)
            for parent_path, paths in groupby(setup["mounts"], os.path.dirname):
                with _open_parent(root, os.path.join(parent_path, "."), user) as (parent, _):
                    for path in paths:
                        with suppress(FileNotFoundError):  # the owner has deleted it
                            _copy_mount(staged_root, path, parent, user)
        # A directory cannot be renamed while it is a mount point at any of its paths. Mounting on
        # this path does not split HOME into filesystems between which `rename` fails.
        for path in setup["fixed_directories"]:
            with (
                _open_parent(private_root, path, user) as (parent, name),
                _open_path(name, parent) as directory,
            ):
                linux.bind_mount(directory, directory, read_only=False)


@contextmanager
def _open_path(path: str, parent: int | None = None) -> Iterator[int]:
    descriptor = os.open(path, os.O_PATH | os.O_NOFOLLOW, dir_fd=parent)
    try:
        yield descriptor
    finally:
        os.close(descriptor)


@contextmanager
def _open_parent(root: int, path: str, user: tuple[int, int] | None) -> Iterator[tuple[int, str]]:
    """Create the ancestors of `path` in `root`. Yield its parent's descriptor and its name."""
    name, _, remainder = path.partition("/")
    if not remainder:
        yield root, name
        return
    _create_entry(root, name, stat.S_IFDIR, user)
    with _open_path(name, root) as child, _open_parent(child, remainder, user) as result:
        yield result


def _get_status(parent: int, name: str) -> os.stat_result | None:
    try:
        return os.lstat(name, dir_fd=parent)
    except FileNotFoundError:
        return None


def _create_entry(parent: int, name: str, file_type: int, user: tuple[int, int] | None) -> None:
    """Make `name` a directory or a regular file. An entry of another type is renamed, not lost."""
    if status := _get_status(parent, name):
        if stat.S_IFMT(status.st_mode) == file_type:
            return
        new_name = f"{name}{_DISPLACED_SUFFIX}-{status.st_ino}"
        os.rename(name, new_name, src_dir_fd=parent, dst_dir_fd=parent)
    with suppress(FileExistsError):  # another sandbox is starting
        if file_type == stat.S_IFDIR:
            os.mkdir(name, dir_fd=parent)
        else:
            os.mknod(name, dir_fd=parent)
        os.utime(name, (_MOUNT_POINT_TIME,) * 2, dir_fd=parent, follow_symlinks=False)
        if user:
            os.chown(name, *user, dir_fd=parent, follow_symlinks=False)


def _copy_mount(staged_root: int, path: str, parent: int, user: tuple[int, int] | None) -> None:
    """Mount `path` of `staged_root`, which may be a symlink, at the same name in `parent`."""
    name = os.path.basename(path)
    with _open_path(path, staged_root) as source:
        is_directory = stat.S_ISDIR(os.fstat(source).st_mode)
        _create_entry(parent, name, stat.S_IFDIR if is_directory else stat.S_IFREG, user)
        with _open_path(name, parent) as target:
            linux.bind_mount(source, target, read_only=False)


def _remove_unused_mount_points(
    root: int, path: str, mounts: set[str], user: tuple[int, int] | None
) -> None:
    """A tool would take an empty directory in `path` for a version that is installed."""
    with _open_parent(root, f"{path}/.", user) as (directory, _):
        for name in os.listdir(f"/proc/self/fd/{directory}"):
            status = _get_status(directory, name)
            if status and status.st_mtime == _MOUNT_POINT_TIME and f"{path}/{name}" not in mounts:
                with suppress(OSError):
                    (os.rmdir if stat.S_ISDIR(status.st_mode) else os.unlink)(
                        name, dir_fd=directory
                    )


def _update_file(root: int, path: str, content: bytes | None, user: tuple[int, int] | None) -> None:
    """Write or delete `path`, unless a command has created or changed that file."""
    if content is None and not _get_status(root, path):
        return
    with _open_parent(root, path, user) as (parent, name):
        status = _get_status(parent, name)
        if status and status.st_mtime != _UNMODIFIED_TIME:
            return
        if content is None:
            os.unlink(name, dir_fd=parent)
            return
        temporary_name = f"{name}.{os.urandom(4).hex()}"
        flags = os.O_WRONLY | os.O_CREAT | os.O_EXCL
        with open(os.open(temporary_name, flags, 0o600, dir_fd=parent), "wb") as file:
            try:
                file.write(content)
                file.flush()
                os.utime(file.fileno(), (_UNMODIFIED_TIME, _UNMODIFIED_TIME))
                if user:
                    os.chown(file.fileno(), *user)
                os.rename(temporary_name, name, src_dir_fd=parent, dst_dir_fd=parent)
            except OSError:
                os.unlink(temporary_name, dir_fd=parent)
                raise
