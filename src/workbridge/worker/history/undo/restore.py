"""Writes the steps of an undo to a checkout.

All contents are first written to temporary files, so a full disk fails before anything changes.
Files are then replaced by `rename`, never in place: a hard link can lead out of the checkout.
"""

import errno
import os
import stat
import time
from collections.abc import Callable
from contextlib import suppress

from workbridge.disk import MAX_FSYNC_FILES, sync_filesystem
from workbridge.worker.history.checkout.git_files import parse_git_path, parse_index
from workbridge.worker.history.checkout.states import (
    ABSENT,
    Change,
    Kind,
    format_path,
    iterate_ancestors,
    split_path,
)
from workbridge.worker.history.checkout.tree import MISSING_ERRORS, Tree, change_mode, get_stamp
from workbridge.worker.history.models import UndoConflictError
from workbridge.worker.history.store.contents import ContentWriter

_TRANSIENT_ERRORS = (errno.ENOSPC, errno.EDQUOT, errno.EIO, errno.EMFILE, errno.ENFILE)


class Restorer:
    """Applies steps for the undo entry `entry_id`."""

    def __init__(self, tree: Tree, writer: ContentWriter, entry_id: int) -> None:
        self.started_paths: set[bytes] = set()
        """The paths that `apply_steps` has changed."""
        self._tree = tree
        tree.grant_access(writable=True)
        self._writer = writer
        self._prefix = b".workbridge-undo-%d-" % entry_id
        self._steps: dict[bytes, Change] = {}
        self._stamps: dict[bytes, bytes] = {}
        self._staged: dict[bytes, tuple[bytes, bytes]] = {}
        self._failed_paths: set[bytes] | None = None

    def apply_steps(self, steps: list[Change], stamps: dict[bytes, bytes]) -> None:
        """Apply `steps`, which are sorted by path.

        Raises `UndoConflictError` at the first path whose `get_stamp` differs from `stamps`.
        """
        self._steps = {step.path: step for step in steps}
        self._stamps = stamps.copy()
        self._staged = {}
        self._run_phase(self._stage_file, [step for step in steps if step.after.is_file])
        if len(steps) > MAX_FSYNC_FILES:
            self._sync_filesystems()
        self._run_phase(self._remove_path, steps[::-1])
        self._run_phase(self._create_path, [step for step in steps if step.after != ABSENT])
        if len(steps) > MAX_FSYNC_FILES:
            self._sync_filesystems()
        else:
            for directory in {split_path(step.path)[0] for step in steps} - {b"/"}:
                with suppress(FileNotFoundError, NotADirectoryError):
                    self._sync_directory(directory, os.fsync)

    def resume_steps(self, steps: list[Change]) -> set[bytes]:
        """Apply what is left of partly applied `steps`. Return the paths that were left alone.

        A path is left alone if something else has changed it, or if it cannot be written.
        """
        self.remove_temporary_files(steps)
        failed_paths = self._failed_paths = set()
        remaining_steps, stamps = [], {}
        for path, before, after in steps:
            try:
                status = self._tree.get_status(path)
                stamps[path] = get_stamp(status)
                current = self._tree.capture_state(path, status, self._writer)
            except PermissionError:
                failed_paths.add(path)
                continue
            is_type_change = before.is_directory != after.is_directory
            if current == after:
                continue
            if (
                current == before
                or (current == ABSENT and is_type_change)
                or (current.is_directory and (before.is_directory or after.is_directory))
            ):
                remaining_steps.append(Change(path, current, after))
            else:
                failed_paths.add(path)
        self._writer.flush()
        self.apply_steps(remaining_steps, stamps)
        if failed_paths:
            self.remove_temporary_files(steps)
        return failed_paths

    def remove_temporary_files(self, steps: list[Change]) -> None:
        for directory in sorted({item for step in steps for item in iterate_ancestors(step.path)}):
            with suppress(FileNotFoundError, NotADirectoryError, PermissionError):
                for name in self._tree.list_directory(directory):
                    if name.startswith(self._prefix):
                        with suppress(IsADirectoryError):
                            os.unlink(name, dir_fd=self._tree.open_directory(directory))

    def _run_phase(self, action: Callable[[Change], None], steps: list[Change]) -> None:
        for step in steps:
            if self._failed_paths and step.path in self._failed_paths:
                continue
            try:
                action(step)
            except (OSError, UndoConflictError) as error:
                error_number = error.errno if isinstance(error, OSError) else None
                if self._failed_paths is not None and error_number not in _TRANSIENT_ERRORS:
                    self._failed_paths.add(step.path)
                elif error_number in (*MISSING_ERRORS, errno.ENOTEMPTY, errno.EEXIST):
                    raise UndoConflictError((format_path(step.path),)) from error
                else:
                    if isinstance(error, OSError):
                        error.filename, error.filename2 = format_path(step.path), None
                    raise

    def _stage_file(self, step: Change) -> None:
        directory = next(
            ancestor
            for ancestor in iterate_ancestors(step.path)
            if ancestor not in self._steps or self._steps[ancestor].before.is_directory
        )
        name = self._prefix + b"%d" % len(self._staged)
        self._staged[step.path] = (directory, name)
        directory_descriptor = self._tree.open_directory(directory)
        store, target = self._writer.store, step.after
        if target.kind == Kind.SYMLINK:
            os.symlink(store.read_bytes(target.digest), name, dir_fd=directory_descriptor)
            return
        flags = os.O_WRONLY | os.O_CREAT | os.O_EXCL
        if target.kind == Kind.FIFO:
            os.mkfifo(name, 0o600, dir_fd=directory_descriptor)
            flags = os.O_RDONLY | os.O_NONBLOCK | os.O_NOFOLLOW
        with open(os.open(name, flags, 0o600, dir_fd=directory_descriptor), "wb") as file:
            os.fchmod(file.fileno(), target.mode)
            if target.kind == Kind.FILE:
                file.writelines(store.read_chunks(target.digest))
                file.flush()
                if (git_path := parse_git_path(step.path)) and git_path.is_index:
                    _backdate_index(file.fileno(), store.read_bytes(target.digest))
                if len(self._steps) <= MAX_FSYNC_FILES:
                    os.fsync(file.fileno())

    def _check_unchanged(self, path: bytes) -> None:
        if get_stamp(self._tree.get_status(path)) != self._stamps[path]:
            raise UndoConflictError((format_path(path),))

    def _remove_path(self, step: Change) -> None:
        path, before, after = step
        directory, name = split_path(path)
        if before.is_directory and not after.is_directory:
            os.rmdir(name, dir_fd=self._tree.open_directory(directory))
            self._tree.original_modes.pop(path, None)
            self._tree.clear_cache()
        elif before.is_file and not after.is_file:
            self._check_unchanged(path)
            os.unlink(name, dir_fd=self._tree.open_directory(directory))
        else:
            return
        self._stamps[path] = b""
        self.started_paths.add(path)

    def _create_path(self, step: Change) -> None:
        path, before, after = step
        directory, name = split_path(path)
        if after.is_directory:
            if not before.is_directory:
                os.mkdir(name, 0o700, dir_fd=self._tree.open_directory(directory))
                self.started_paths.add(path)
            if before != after:
                change_mode(self._tree.open_directory(path), after.mode | stat.S_IRWXU)
                self._tree.original_modes.pop(path, None)
                if ~after.mode & stat.S_IRWXU:
                    self._tree.original_modes[path] = after.mode  # Set when the tree is closed.
        else:
            staging_directory, staged_name = self._staged[path]
            source_descriptor = os.dup(self._tree.open_directory(staging_directory))
            try:
                self._check_unchanged(path)
                descriptor = self._tree.open_directory(directory)
                os.rename(staged_name, name, src_dir_fd=source_descriptor, dst_dir_fd=descriptor)
            finally:
                os.close(source_descriptor)
        self.started_paths.add(path)

    def _sync_directory(self, path: bytes, sync: Callable[[int], object]) -> None:
        descriptor = os.open(".", os.O_RDONLY, dir_fd=self._tree.open_directory(path))
        try:
            sync(descriptor)
        finally:
            os.close(descriptor)

    def _sync_filesystems(self) -> None:
        for root in self._tree.roots:
            self._sync_directory(root, sync_filesystem)


def _backdate_index(descriptor: int, data: bytes) -> None:
    """Keep git from trusting the `stat` data of entries that were racily clean (racy-git.txt)."""
    if (index := parse_index(data)) and (mtime := index.get_latest_mtime(time.time())):
        os.utime(descriptor, (mtime, mtime))
