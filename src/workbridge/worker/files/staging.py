"""Temporary files for atomic writes, created so that a crash leaves none in a workspace.

On Linux a temporary file has no name until it is complete (`O_TMPFILE`). But only a rename replaces
a file atomically, and a rename needs a source name. That name is created in the worker's staging
directory if it is on the same mount. Otherwise it is created in the destination's directory, after
a symlink in the staging directory has recorded where, so that the next start can delete it.
"""

import errno
import os
import secrets
import stat
import tempfile
from collections.abc import Callable
from contextlib import ExitStack, suppress
from pathlib import Path

from workbridge.worker.files.safe_open import Directory
from workbridge.worker.workdir import Workdir

_NAME_PREFIX = ".workbridge-draft-"

type WriteCheck = Callable[[Workdir, str, int], None]
"""Takes a destination and the descriptor of its staged content. Raises `Failure` to reject it."""


class StagingDirectory:
    """A private directory of one worker."""

    def __init__(self, path: Path, check_write: WriteCheck | None = None) -> None:
        """Create `path`, and delete the temporary files of a previous process."""
        self.check_write = check_write
        self.path = path
        path.mkdir(mode=0o700, parents=True, exist_ok=True)
        for stale_path in path.glob(f"{_NAME_PREFIX}*"):
            if stale_path.is_symlink():
                with suppress(OSError):
                    (stale_path.readlink() / stale_path.name).unlink()
            stale_path.unlink()


class StagedFile:
    """A temporary file. `close` deletes it, unless it was installed under a final name."""

    def __init__(
        self, staging: StagingDirectory, directory: Directory, directory_path: Path, mode: int
    ) -> None:
        """`directory`, at `directory_path`, is on the destination's mount and must stay open."""
        self._name = _NAME_PREFIX + secrets.token_hex(8)
        self._staging_path = staging.path / self._name
        self._directory_descriptor = directory.descriptor
        self._directory_path = directory_path
        self._cleanup = ExitStack()
        self._cleanup.callback(_try_unlink, self._staging_path, None)
        self._cleanup.callback(_try_unlink, self._name, directory.descriptor)
        try:
            flags = os.O_TMPFILE | os.O_RDWR
            self.descriptor = os.open(".", flags, mode, dir_fd=directory.descriptor)
            self._has_name = False
        except AttributeError, OSError:  # not Linux, or a filesystem such as NFS
            with self._cleanup as on_failure:
                self._staging_path.symlink_to(directory_path)
                flags = os.O_CREAT | os.O_EXCL | os.O_RDWR
                self.descriptor = os.open(self._name, flags, mode, dir_fd=directory.descriptor)
                self._cleanup = on_failure.pop_all()
            self._has_name = True
        self._cleanup.callback(os.close, self.descriptor)

    def close(self) -> None:
        self._cleanup.close()

    def write(self, content: bytes) -> None:
        unwritten = memoryview(content)
        while unwritten:
            unwritten = unwritten[os.write(self.descriptor, unwritten) :]

    def adopt(self, source: int) -> bool:
        """Become `source`, an unnamed file of the staging directory, in place of an empty file.

        Return False if the result would differ from a copy of `source`, or could not be installed.
        """
        try:
            if self._has_name or _read_attributes(source) != _read_attributes(self.descriptor):
                return False
            self._check_linkable()
        except OSError:
            return False
        os.fchmod(source, stat.S_IMODE(os.fstat(self.descriptor).st_mode))
        os.utime(source)  # A build tool must not take it for older than what was built since.
        os.dup2(source, self.descriptor, inheritable=False)
        return True

    def install_exclusive(self, parent: Directory, name: str) -> None:
        """Become the entry `name` of `parent`. Raise `FileExistsError` if there is one."""
        try:
            self._create_link(name, parent.descriptor)
        except OSError as error:
            if error.errno not in (errno.EPERM, errno.ENOTSUP):
                raise
            # The filesystem has no hard links, as exFAT.
            if parent.get_mode(name):
                raise FileExistsError from None
            self.install_replacing(parent, name)

    def install_replacing(self, parent: Directory, name: str) -> None:
        """Become the entry `name` of `parent`, atomically replacing any existing one."""
        source = self._name
        if not self._has_name:
            try:
                self._create_link(str(self._staging_path), self._directory_descriptor)
                source = str(self._staging_path)
            except OSError:  # the staging directory is on another mount
                self._staging_path.symlink_to(self._directory_path)
                self._create_link(source, self._directory_descriptor)
        os.rename(source, name, src_dir_fd=self._directory_descriptor, dst_dir_fd=parent.descriptor)

    def _check_linkable(self) -> None:
        """Raise `OSError` if a mount, a project quota or encryption separates the directories."""
        with tempfile.TemporaryFile(dir=self._staging_path.parent) as probe, ExitStack() as cleanup:
            self._staging_path.symlink_to(self._directory_path)
            cleanup.callback(self._staging_path.unlink)
            os.link(
                f"/proc/self/fd/{probe.fileno()}",
                self._name,
                dst_dir_fd=self._directory_descriptor,
                follow_symlinks=True,
            )
            os.unlink(self._name, dir_fd=self._directory_descriptor)

    def _create_link(self, name: str, parent_descriptor: int) -> None:
        os.link(
            self._name if self._has_name else f"/proc/self/fd/{self.descriptor}",
            name,
            src_dir_fd=self._directory_descriptor,
            dst_dir_fd=parent_descriptor,
            follow_symlinks=not self._has_name,
        )


def _read_attributes(descriptor: int) -> tuple[object, ...]:
    """Return what a new file inherits from its directory: its device, group, ACL and label."""
    status = os.fstat(descriptor)
    extended = {key: os.getxattr(descriptor, key) for key in os.listxattr(descriptor)}
    return status.st_dev, status.st_gid, extended


def _try_unlink(path: Path | str, directory_descriptor: int | None) -> None:
    with suppress(OSError):
        os.unlink(path, dir_fd=directory_descriptor)
