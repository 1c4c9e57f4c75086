"""Opens paths under a workspace's root while commands may be renaming and replacing them.

A check of a path by name can be invalid by the time the path is opened. So every path is opened
one component at a time, relative to a directory descriptor and with `O_NOFOLLOW`. Where symlinks
are allowed, resolving them only produces another path, which is then opened in the same way.
"""

import errno
import os
import stat
from collections.abc import Iterable
from io import FileIO
from pathlib import Path

from workbridge.protocol.errors import Failure
from workbridge.worker.path_policy import get_path_policy
from workbridge.worker.workdir import Workdir

# With O_PATH, traversing a directory needs no read permission on it.
_DIRECTORY_FLAGS = getattr(os, "O_PATH", os.O_RDONLY) | os.O_DIRECTORY | os.O_NOFOLLOW
# Without O_NONBLOCK, opening a FIFO waits for a writer.
_READ_FLAGS = os.O_RDONLY | os.O_NOFOLLOW | os.O_NONBLOCK | os.O_NOCTTY


class FileTypeError(Failure):
    """An entry is not a regular file, or not a directory, where one is required."""

    def __init__(self, message: str) -> None:
        super().__init__("INVALID_PATH", message)


class SymlinkError(FileTypeError):
    def __init__(self, name: str, directory_descriptor: int) -> None:
        try:
            target_text = f" to `{os.readlink(name, dir_fd=directory_descriptor)}`"
        except OSError:
            target_text = ""
        super().__init__(f"`{name}` is a symbolic link{target_text}; give the real path")


# A file from a directory walk may have been deleted or replaced since, or may be unreadable.
INACCESSIBLE_FILE_ERRORS = (FileNotFoundError, NotADirectoryError, PermissionError, FileTypeError)


class Directory:
    """Owns a directory descriptor, which `__exit__` closes. No method follows a symlink."""

    def __init__(self, descriptor: int) -> None:
        self.descriptor = descriptor

    @classmethod
    def open_root(cls, root: Path) -> Directory:
        """Open the absolute path `root`. Raise `REGISTRATION_INVALID` if it is no directory."""
        # A lane's root is inside a checkout that commands write, so its path is untrusted too.
        try:
            return cls._descend_from(os.open("/", _DIRECTORY_FLAGS), root.parts[1:])
        except FileNotFoundError, NotADirectoryError, SymlinkError:
            message = "The workspace's directory is gone or was replaced"
            raise Failure("REGISTRATION_INVALID", message) from None

    @classmethod
    def _descend_from(cls, descriptor: int, names: Iterable[str]) -> Directory:
        """Take ownership of `descriptor`, and descend through `names`."""
        directory = cls(descriptor)
        try:
            for name in names:
                directory.descend_into(name)
        except BaseException:
            directory.close()
            raise
        return directory

    def __enter__(self) -> Directory:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def close(self) -> None:
        os.close(self.descriptor)

    def open_subdirectory(self, names: Iterable[str]) -> Directory:
        """Open the descendant with the path components `names`, or a duplicate if it is empty."""
        return self._descend_from(os.dup(self.descriptor), names)

    def descend_into(self, name: str) -> None:
        """Replace `descriptor` with that of the subdirectory `name`."""
        try:
            child_descriptor = os.open(name, _DIRECTORY_FLAGS, dir_fd=self.descriptor)
        except OSError as error:
            if error.errno in (errno.ENOTDIR, errno.ELOOP) and stat.S_ISLNK(self.get_mode(name)):
                raise SymlinkError(name, self.descriptor) from None
            raise
        os.close(self.descriptor)
        self.descriptor = child_descriptor

    def get_mode(self, name: str) -> int:
        """Return the `lstat` mode of the entry `name`, or 0 if it does not exist."""
        try:
            return os.lstat(name, dir_fd=self.descriptor).st_mode
        except FileNotFoundError:
            return 0

    def open_file(self, name: str) -> FileIO:
        """Open the entry `name` for reading. Raise `FileTypeError` unless it is a regular file."""
        # Opening a FIFO or a device has side effects, so check the type before as well as after.
        self.check_regular_file(name, os.lstat(name, dir_fd=self.descriptor).st_mode)
        try:
            descriptor = os.open(name, _READ_FLAGS, dir_fd=self.descriptor)
        except OSError as error:
            if error.errno == errno.ELOOP:
                raise SymlinkError(name, self.descriptor) from None
            raise
        try:
            self.check_regular_file(name, os.fstat(descriptor).st_mode)
        except BaseException:
            os.close(descriptor)
            raise
        return FileIO(descriptor)

    def open_path(self, path: str) -> FileIO:
        """As `open_file`, for a relative `path` with any number of components."""
        *parent_names, name = path.split("/")
        with self.open_subdirectory(parent_names) as parent:
            return parent.open_file(name)

    def check_regular_file(self, name: str, mode: int) -> None:
        """Raise `FileTypeError` unless `mode`, of the entry `name`, is that of a regular file."""
        if stat.S_ISLNK(mode):
            raise SymlinkError(name, self.descriptor)
        if not stat.S_ISREG(mode):
            file_type = "a directory" if stat.S_ISDIR(mode) else "a FIFO, socket or device"
            raise FileTypeError(f"`{name}` is {file_type}, not a regular file")


def resolve_path(workdir: Workdir, path: str) -> str:
    """Return the symlink-free relative path to which `path` currently resolves; "" is the root.

    Raise `INVALID_PATH` if that is outside the root or hidden.
    """
    real_path = Path(os.path.realpath(workdir.root / path))
    if not real_path.is_relative_to(workdir.root):
        raise Failure("INVALID_PATH", f"`{path}` leads out of the workspace by a symbolic link")
    relative_path = "/".join(real_path.relative_to(workdir.root).parts)
    get_path_policy(workdir).check_readable(relative_path)
    if relative_path != path and not os.path.lexists(real_path):
        raise _build_missing_target_error(path)
    return relative_path


def open_for_reading(workdir: Workdir, path: str) -> FileIO:
    """Open the regular file at `path`, whose parents may be symlinks within the workspace."""
    policy = get_path_policy(workdir)
    policy.check_readable(path)
    with Directory.open_root(workdir.root) as root:
        try:
            return root.open_path(path)
        except SymlinkError:
            parent_path, _, name = path.rpartition("/")
        real_path = os.path.join(resolve_path(workdir, parent_path), name)
        policy.check_readable(real_path)
        try:
            return root.open_path(real_path)
        except FileNotFoundError:
            raise _build_missing_target_error(path) from None


def _build_missing_target_error(path: str) -> Failure:
    return Failure("INVALID_PATH", f"`{path}` contains a symbolic link, and does not exist")
