"""Installs an uploaded file or tar archive in a workspace, for `write_bytes`."""

import os
import posixpath
import stat
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path
from tarfile import TarInfo
from typing import IO

from workbridge.disk import MAX_FSYNC_FILES, sync_filesystem
from workbridge.protocol.errors import Failure
from workbridge.protocol.fields import MIB
from workbridge.protocol.link.transfers import (
    CHUNK_BYTES,
    MAX_LISTED_PATHS,
    Archive,
    get_directory_mode,
)
from workbridge.protocol.results import WriteBytesResult
from workbridge.protocol.tools import WriteBytes, is_in_git_directory
from workbridge.worker.files.atomic_write import AtomicWriter, build_file_exists_error
from workbridge.worker.files.page_cache import is_local_filesystem
from workbridge.worker.files.safe_open import Directory
from workbridge.worker.files.staging import StagingDirectory
from workbridge.worker.path_policy import get_path_policy
from workbridge.worker.workdir import Workdir

# A staged file holds two descriptors, and disk space beside the file that it replaces.
_MAX_BATCH_FILES = 256
_MAX_BATCH_BYTES = 64 * MIB


@dataclass(frozen=True)
class Installer:
    workdir: Workdir
    request: WriteBytes
    staging: StagingDirectory
    allows_symlinks: bool
    """Whether commands are allowed. Otherwise a symlink would be a new capability."""

    def install(self, upload: IO[bytes]) -> WriteBytesResult:
        """Every error except `OUTCOME_UNKNOWN` guarantees that nothing changed."""
        request, path = self.request, self.request.path or ""
        if request.name and stat.S_ISDIR(self._get_mode(path)):
            path = posixpath.join(path, request.name)
        result = WriteBytesResult(
            workspace_id=request.workspace_id,
            path=path or ".",
            files=0,
            bytes_written=0,
            skipped=[],
        )
        if path:
            self._check_writable(path)
        if request.archive:
            self._install_archive(Archive(upload), path, result)
        else:
            upload.seek(0)
            with self._open_writer(path or ".", request.mode) as writer:
                self._stage_content(writer, upload)
                writer.install(overwrite=request.overwrite)
            result.files, result.bytes_written = 1, upload.tell()
        return result

    def _install_archive(self, archive: Archive, root_path: str, result: WriteBytesResult) -> None:
        entries, skipped_names = self._select_entries(archive, root_path)
        for names in sorted(skipped_names):
            _add_skipped_path(result, posixpath.join(root_path, *names))
        self._check_destination(root_path, stat.S_IFDIR)
        for path, entry in entries.items():
            file_type = stat.S_IFDIR if entry.isdir() else stat.S_IFLNK
            self._check_destination(path, stat.S_IFREG if entry.isreg() else file_type)
        with _convert_to_partial_copy(root_path, result):
            os.close(self._create_directories(_split_path(root_path), self.request.mode).descriptor)
        for batch in _split_into_batches(entries):
            with ExitStack() as open_writers:
                self._install_batch(archive, batch, open_writers, result)

    def _install_batch(
        self,
        archive: Archive,
        entries: dict[str, TarInfo],
        open_writers: ExitStack,
        result: WriteBytesResult,
    ) -> None:
        """Stage the files of `entries`, and then install all `entries` in order.

        A content is on the disk before it gets its name, and the names are when this returns.
        """
        writers: dict[str, AtomicWriter] = {}
        descriptor_by_device: dict[int, int] = {}
        for path, entry in entries.items():
            if entry.isreg():
                with _convert_to_partial_copy(path, result), _skip_if_rejected(path, result):
                    writer = open_writers.enter_context(self._open_writer(path, entry.mode))
                    descriptor = self._stage_content(writer, archive.open_content(entry))
                    descriptor_by_device[os.fstat(descriptor).st_dev] = descriptor
                    writers[path] = writer
        # `syncfs` does not reach the server of a FUSE filesystem, as `fsync` does.
        is_batched = len(writers) > MAX_FSYNC_FILES and all(
            is_local_filesystem(Path(f"/proc/self/fd/{descriptor}"))
            for descriptor in descriptor_by_device.values()
        )

        def sync_filesystems(path: str) -> None:
            with _convert_to_partial_copy(path, result):
                for descriptor in descriptor_by_device.values() if is_batched else ():
                    sync_filesystem(descriptor)

        sync_filesystems(next(iter(entries)))
        for path, entry in entries.items():
            with _convert_to_partial_copy(path, result):
                if entry.issym():
                    self._write_symlink(path, entry.linkname)
                elif entry.isdir():
                    os.close(self._create_directories(_split_path(path), entry.mode).descriptor)
                elif path in writers:
                    with _skip_if_rejected(path, result):
                        overwrite = self.request.overwrite
                        writers[path].install(overwrite=overwrite, should_sync=not is_batched)
                        result.files += 1
                        result.bytes_written += entry.size
        sync_filesystems(next(reversed(entries)))

    def _select_entries(
        self, archive: Archive, root_path: str
    ) -> tuple[dict[str, TarInfo], set[tuple[str, ...]]]:
        """Return the writable entries by destination, and the topmost others by their names."""
        entries: dict[str, TarInfo] = {}
        skipped_names: set[tuple[str, ...]] = set()
        for names, entry in sorted(archive.entries.items()):
            if any(names[:depth] in skipped_names for depth in range(1, len(names))):
                continue
            path = posixpath.join(root_path, *names)
            is_writable = get_path_policy(self.workdir).is_writable(path)
            is_permitted = self.allows_symlinks or not entry.issym()
            if is_writable and is_permitted and not is_in_git_directory(path):
                entries[path] = entry
            else:
                skipped_names.add(names)
        return entries, skipped_names

    def _check_writable(self, path: str) -> None:
        get_path_policy(self.workdir).check_writable(path)
        if is_in_git_directory(path):
            raise Failure("INVALID_PATH", "`path` must not lead into `.git`")

    def _check_destination(self, path: str, file_type: int) -> None:
        """Raise unless `path` is absent, or has `file_type` and may be replaced."""
        if not (mode := self._get_mode(path)):
            return
        if stat.S_IFMT(mode) != file_type:
            raise Failure("INVALID_PATH", f"{path!r} exists, as another type of file")
        if file_type != stat.S_IFDIR and not self.request.overwrite:
            raise build_file_exists_error()
        if file_type == stat.S_IFREG and not mode & stat.S_IWUSR:
            raise Failure("INVALID_PATH", f"{path!r} is read-only ({stat.filemode(mode)})")

    def _get_mode(self, path: str) -> int:
        """Return the `lstat` mode of `path`, or 0 if it does not exist."""
        *parent_names, name = _split_path(path) or ["."]
        with (
            Directory.open_root(self.workdir.root) as root,
            suppress(FileNotFoundError),
            root.open_subdirectory(parent_names) as parent,
        ):
            return parent.get_mode(name)
        return 0

    def _open_writer(self, path: str, mode: int) -> AtomicWriter:
        return AtomicWriter(self.workdir, path, self.staging, mode & 0o777 | 0o600)

    def _stage_content(self, writer: AtomicWriter, content: IO[bytes]) -> int:
        """Pass all of `content` to `writer`. Return the descriptor of the staged file."""
        if writer.has_original and not self.request.overwrite:
            raise build_file_exists_error()
        if not self.request.archive and writer.adopt(content.fileno()):
            content.seek(0, os.SEEK_END)
        while chunk := content.read(CHUNK_BYTES):
            writer.write(chunk)
        return writer.finish_staging(overwrite=self.request.overwrite)

    def _write_symlink(self, path: str, target: str) -> None:
        *parent_names, name = _split_path(path)
        with self._create_directories(parent_names) as parent:
            get_path_policy(self.workdir).check_directory_entry(name, parent.get_mode)
            if stat.S_ISLNK(parent.get_mode(name)):
                os.unlink(name, dir_fd=parent.descriptor)
            os.symlink(target, name, dir_fd=parent.descriptor)
            _inherit_owner(parent, name)

    def _create_directories(self, names: Sequence[str], mode: int = 0o777) -> Directory:
        """Create and open the directory with the components `names`. Only the last gets `mode`."""
        with Directory.open_root(self.workdir.root) as directory:
            for depth, name in enumerate(names, 1):
                new_mode = get_directory_mode(mode) if depth == len(names) else 0o777
                get_path_policy(self.workdir).check_directory_entry(name, directory.get_mode)
                with suppress(FileExistsError):
                    os.mkdir(name, new_mode, dir_fd=directory.descriptor)
                    _inherit_owner(directory, name)
                directory.descend_into(name)
            return directory.open_subdirectory([])


def _split_into_batches(entries: dict[str, TarInfo]) -> Iterator[dict[str, TarInfo]]:
    batch: dict[str, TarInfo] = {}
    file_count = byte_count = 0
    for path, entry in entries.items():
        batch[path] = entry
        file_count += entry.isreg()
        byte_count += entry.size
        if file_count >= _MAX_BATCH_FILES or byte_count >= _MAX_BATCH_BYTES:
            yield batch
            batch, file_count, byte_count = {}, 0, 0
    if batch:
        yield batch


@contextmanager
def _convert_to_partial_copy(path: str, result: WriteBytesResult) -> Iterator[None]:
    """Convert an error at `path` to `OUTCOME_UNKNOWN`, since earlier entries stay installed."""
    try:
        yield
    except (Failure, OSError) as error:
        cause = error.message if isinstance(error, Failure) else error.strerror
        message = f"The copy stopped at {path!r}, after {result.files} files: {cause}"
        raise Failure("OUTCOME_UNKNOWN", message) from None


@contextmanager
def _skip_if_rejected(path: str, result: WriteBytesResult) -> Iterator[None]:
    """Some paths are protected only for some contents or owners."""
    try:
        yield
    except Failure as failure:
        if failure.spec.outcome == "unknown":
            raise
        _add_skipped_path(result, path)


def _add_skipped_path(result: WriteBytesResult, path: str) -> None:
    if len(result.skipped) < MAX_LISTED_PATHS:
        result.skipped.append(os.fsencode(path).decode(errors="replace"))


def _split_path(path: str) -> list[str]:
    return path.split("/") if path else []


def _inherit_owner(parent: Directory, name: str) -> None:
    """If the worker is root, give the new entry `name` the owner of `parent`."""
    if os.geteuid() == 0:
        owner = os.fstat(parent.descriptor)
        with suppress(OSError):
            os.chown(
                name, owner.st_uid, owner.st_gid, dir_fd=parent.descriptor, follow_symlinks=False
            )
