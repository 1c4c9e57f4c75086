"""Creates or replaces a file atomically, for `write_file`, `edit_file` and `import_file`.

Every error except `OUTCOME_UNKNOWN` guarantees that nothing changed. So the content goes to a
temporary file first, and missing parent directories are created last and removed on failure. A
failure that cannot be rolled back is `OUTCOME_UNKNOWN`.
"""

import errno
import os
import stat
from contextlib import ExitStack, suppress
from functools import cached_property
from io import FileIO
from typing import Self

from workbridge.protocol.errors import Failure
from workbridge.worker.files.page_cache import is_local_filesystem
from workbridge.worker.files.safe_open import Directory
from workbridge.worker.files.staging import StagedFile, StagingDirectory
from workbridge.worker.path_policy import PathPolicy, get_path_policy
from workbridge.worker.workdir import Workdir


def build_file_exists_error() -> Failure:
    return Failure("EDIT_CONFLICT", "Workspace file already exists; set `overwrite` to replace it")


class DeferredSteps:
    """The disk waits after a rename, which the caller of `commit` overlaps with other work."""

    def __init__(self) -> None:
        self.sync = ExitStack()
        """Closing it makes the rename durable, or raises `OUTCOME_UNKNOWN`."""
        self.release = ExitStack()
        """Closing it frees the blocks of the replaced file. No result depends on that."""


class AtomicWriter:
    """Call `write` any number of times, then `commit`. Closing it earlier changes nothing."""

    def __init__(
        self, workdir: Workdir, path: str, staging: StagingDirectory, new_file_mode: int = 0o666
    ) -> None:
        """Raise `INVALID_PATH` if `path` is protected, has a symlink or is no regular file."""
        self._new_file_mode = new_file_mode
        policy = get_path_policy(workdir)
        policy.check_writable(path)
        self._staging = staging
        self._destination = workdir, path
        self._root_path = workdir.root
        self._original_stat: os.stat_result | None = None
        *self._missing_parents, self._name = path.split("/")
        with ExitStack() as on_failure:
            # The deepest ancestor of `path` that exists.
            self._ancestor = Directory.open_root(workdir.root)
            on_failure.callback(self._ancestor.close)
            self._ancestor_path = workdir.root
            with suppress(FileNotFoundError):
                while self._missing_parents:
                    policy.check_directory_entry(self._missing_parents[0], self._ancestor.get_mode)
                    self._ancestor.descend_into(self._missing_parents[0])
                    self._ancestor_path /= self._missing_parents.pop(0)
                policy.check_directory_entry(self._name, self._ancestor.get_mode)
                self._original_stat = os.lstat(self._name, dir_fd=self._ancestor.descriptor)
                self._ancestor.check_regular_file(self._name, self._original_stat.st_mode)
            self.has_original = self._original_stat is not None
            """Whether a file existed at `path` when this writer was created."""
            self._resources = on_failure.pop_all()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        with suppress(OSError):  # the content is synced or discarded, so the outcome is unaffected
            self._resources.close()

    def open_original(self) -> FileIO:
        """Open the file that `commit` would replace."""
        if not self.has_original:
            raise FileNotFoundError
        return self._ancestor.open_file(self._name)

    def get_free_bytes(self) -> int:
        usage = os.fstatvfs(self._ancestor.descriptor)
        return usage.f_bavail * usage.f_frsize

    def write(self, content: bytes) -> None:
        self._staged_file.write(content)

    def adopt(self, source: int) -> bool:
        """Use `source` as the whole content, instead of any `write`. See `StagedFile.adopt`."""
        return self._staged_file.adopt(source)

    def commit(
        self,
        *,
        overwrite: bool,
        expected_content: bytes | None = None,
        deferred: DeferredSteps | None = None,
    ) -> None:
        """Sync the written content and install it at the path, except for the `deferred` steps.

        Raise `EDIT_CONFLICT` if a file is there and `overwrite` is false, or if `expected_content`
        is given and differs from that file's content.
        """
        self.finish_staging(overwrite=overwrite)
        self.install(overwrite=overwrite, expected_content=expected_content, deferred=deferred)

    def finish_staging(self, *, overwrite: bool) -> int:
        """The first half of `commit`, which has no effect. Return the staged file's descriptor."""
        self._copy_attributes()
        if overwrite:
            self._check_replaceable()
        return self._staged_file.descriptor

    def install(
        self,
        *,
        overwrite: bool,
        expected_content: bytes | None = None,
        deferred: DeferredSteps | None = None,
        should_sync: bool = True,
    ) -> None:
        """The second half. Unless `should_sync`, the caller syncs before and after this call."""
        staged_file = self._staged_file
        if should_sync:
            os.fsync(staged_file.descriptor)
        if expected_content is not None and not self._has_content(expected_content):
            raise Failure("EDIT_CONFLICT", "Workspace file changed during the edit; read it again")
        if self._staging.check_write:
            self._staging.check_write(*self._destination, staged_file.descriptor)
        install = staged_file.install_replacing if overwrite else staged_file.install_exclusive
        if deferred and self.has_original:
            self._retain_original(deferred.release)
        with ExitStack() as last_steps, ExitStack() as rollback:
            parent = self._ancestor.open_subdirectory([])
            last_steps.callback(parent.close)
            # Entries created since `__init__` may have made a parent a git directory.
            for depth, name in enumerate(self._missing_parents):
                PathPolicy.check_directory_entry(name, parent.get_mode)
                with suppress(FileExistsError):
                    os.mkdir(name, dir_fd=parent.descriptor)
                    rollback.callback(self._remove_parent, depth)
                parent.descend_into(name)
                self._inherit_ancestor_owner(parent.descriptor)
            PathPolicy.check_directory_entry(self._name, parent.get_mode)
            try:
                install(parent, self._name)
            except FileExistsError:
                raise build_file_exists_error() from None
            rollback.pop_all()
            if should_sync:
                last_steps.callback(_sync_directory, parent)
            if deferred:
                deferred.sync.callback(last_steps.pop_all().close)

    def _retain_original(self, release: ExitStack) -> None:
        """Keep the rename from freeing the original's blocks, which can take as long as a sync."""
        # NFS would give an open file another name, and SMB would refuse to replace it.
        if is_local_filesystem(self._ancestor_path):
            with suppress(OSError):
                flags = os.O_PATH | os.O_NOFOLLOW
                descriptor = os.open(self._name, flags, dir_fd=self._ancestor.descriptor)
                release.callback(os.close, descriptor)

    @cached_property
    def _staged_file(self) -> StagedFile:
        # The original may be private. A new file's mode follows the umask.
        mode = 0o600 if self.has_original else self._new_file_mode
        staged_file = StagedFile(self._staging, self._ancestor, self._ancestor_path, mode)
        self._resources.callback(staged_file.close)
        return staged_file

    def _check_replaceable(self) -> None:
        """Raise `INVALID_PATH` unless the original is writable and would keep its owner.

        A rename needs only the directory's permission, so the kernel checks neither.
        """
        if not (original := self._original_stat):
            return
        # If the worker is root, its commands run as the owner of the workspace.
        is_denied = os.geteuid() == 0 and not (
            original.st_uid == self._root_path.stat().st_uid or original.st_mode & stat.S_IWOTH
        )
        if is_denied or original.st_uid != os.fstat(self._staged_file.descriptor).st_uid:
            raise Failure(
                "INVALID_PATH",
                f"`{self._name}` belongs to another user (uid {original.st_uid}), so it cannot be "
                "replaced. If its permissions allow writing, change it with a command",
            )
        if not original.st_mode & stat.S_IWUSR:
            raise Failure(
                "INVALID_PATH",
                f"`{self._name}` is read-only ({stat.filemode(original.st_mode)}). If it is meant "
                "to change, first make it writable with `chmod u+w`",
            )

    def _has_content(self, content: bytes) -> bool:
        with suppress(FileNotFoundError), self.open_original() as file:
            return file.read(len(content) + 1) == content
        return False

    def _copy_attributes(self) -> None:
        """Give the staged file the original's owner, extended attributes and permissions."""
        descriptor = self._staged_file.descriptor
        if not (original := self._original_stat):
            self._inherit_ancestor_owner(descriptor)
            return
        # Only root may change a file's owner, and some filesystems have no owners or attributes.
        with suppress(OSError):
            os.fchown(descriptor, original.st_uid if os.geteuid() == 0 else -1, original.st_gid)
        if hasattr(os, "listxattr"):
            with suppress(OSError), self.open_original() as file:
                for key in os.listxattr(file.fileno()):
                    if key.startswith(("user.", "system.posix_acl")):
                        os.setxattr(descriptor, key, os.getxattr(file.fileno(), key))
        # As after any write, the set-user-id and set-group-id bits are cleared.
        if (mode := original.st_mode & 0o777) != stat.S_IMODE(os.fstat(descriptor).st_mode):
            os.fchmod(descriptor, mode)

    def _inherit_ancestor_owner(self, descriptor: int) -> None:
        """If the worker is root, give a new file or directory the owner of its existing parent."""
        if os.geteuid() != 0:
            return
        owner = os.fstat(self._ancestor.descriptor)
        with suppress(OSError):
            if stat.S_ISDIR(os.fstat(descriptor).st_mode):  # `fchown` rejects O_PATH descriptors
                os.chown(".", owner.st_uid, owner.st_gid, dir_fd=descriptor)
            else:
                os.fchown(descriptor, owner.st_uid, owner.st_gid)

    def _remove_parent(self, depth: int) -> None:
        try:
            with self._ancestor.open_subdirectory(self._missing_parents[:depth]) as directory:
                os.rmdir(self._missing_parents[depth], dir_fd=directory.descriptor)
        except (OSError, Failure) as error:
            message = "The file was not written, but its new parent directories remain"
            raise Failure("OUTCOME_UNKNOWN", message) from error


def _sync_directory(directory: Directory) -> None:
    try:
        descriptor = os.open(".", os.O_RDONLY, dir_fd=directory.descriptor)
        try:
            os.fsync(descriptor)
        finally:
            os.close(descriptor)
    except OSError as error:
        # With these, the directory is unreadable or its filesystem cannot sync directories.
        if error.errno not in (errno.EACCES, errno.EINVAL, errno.ENOTSUP):
            message = f"The file was written, but may not have reached the disk: {error.strerror}"
            raise Failure("OUTCOME_UNKNOWN", message) from error
