"""Reads a file, or a directory as a tar archive, for `read_bytes`."""

import os
import posixpath
import stat
from collections.abc import Generator, Iterator
from dataclasses import dataclass

from workbridge.protocol.errors import Failure
from workbridge.protocol.link.transfers import (
    CHUNK_BYTES,
    encode_entry,
    encode_trailer,
    is_archivable,
)
from workbridge.protocol.tools import ReadBytes
from workbridge.worker.files.safe_open import (
    INACCESSIBLE_FILE_ERRORS,
    Directory,
    open_for_reading,
    resolve_path,
)
from workbridge.worker.path_policy import get_path_policy
from workbridge.worker.workdir import Workdir


@dataclass(frozen=True)
class Export:
    """A path that `read_bytes` has accepted. It holds no descriptor."""

    workdir: Workdir
    path: str
    """It has no symlink. The root is ""."""
    status: os.stat_result
    max_bytes: int | None

    @classmethod
    def from_request(cls, workdir: Workdir, request: ReadBytes) -> Export:
        get_path_policy(workdir).check_readable(request.path or "")
        path = resolve_path(workdir, request.path or "")
        if request.recursive and (workdir.root / path).is_dir():
            with Directory.open_root(workdir.root / path) as directory:
                return cls(workdir, path, os.fstat(directory.descriptor), request.max_bytes or None)
        with open_for_reading(workdir, path or ".") as file:
            export = cls(workdir, path, os.fstat(file.fileno()), request.max_bytes or None)
        export._check_size(export.status.st_size)
        return export

    @property
    def is_directory(self) -> bool:
        return stat.S_ISDIR(self.status.st_mode)

    def read_chunks(self) -> Generator[bytes]:
        """Yield the current content. Close the generator to release its descriptors."""
        byte_count = 0
        for chunk in self._read_directory() if self.is_directory else self._read_file():
            self._check_size(byte_count := byte_count + len(chunk))
            yield chunk

    def _check_size(self, byte_count: int) -> None:
        if self.max_bytes and byte_count > self.max_bytes:
            message = f"`{self.path or '.'}` is larger than the limit of {self.max_bytes} bytes"
            raise Failure("READ_LIMIT_EXCEEDED", message)

    def _read_file(self) -> Iterator[bytes]:
        with open_for_reading(self.workdir, self.path) as file:
            while chunk := file.read(CHUNK_BYTES):
                yield chunk

    def _read_directory(self) -> Iterator[bytes]:
        policy = get_path_policy(self.workdir)
        pending_directories: list[tuple[str, ...]] = [()]
        skipped_paths = []
        with Directory.open_root(self.workdir.root / self.path) as root:
            while pending_directories:
                parent_names = pending_directories.pop()
                with root.open_subdirectory(parent_names) as directory:
                    for name in _list_names(directory):
                        path = "/".join((*parent_names, name))
                        if not policy.is_readable(posixpath.join(self.path, path)):
                            skipped_paths.append(path)
                            continue
                        # Only opening an entry raises these, which precedes its first chunk.
                        try:
                            mode = yield from _encode_child(directory, name, path)
                        except INACCESSIBLE_FILE_ERRORS:
                            mode = 0
                        if stat.S_ISDIR(mode):
                            pending_directories.append((*parent_names, name))
                        elif not is_archivable(mode):
                            skipped_paths.append(path)
        yield encode_trailer(skipped_paths)


def _list_names(directory: Directory) -> list[str]:
    descriptor = os.open(".", os.O_RDONLY, dir_fd=directory.descriptor)
    try:
        return sorted(os.listdir(descriptor))
    finally:
        os.close(descriptor)


def _encode_child(directory: Directory, name: str, path: str) -> Generator[bytes, None, int]:
    """Yield the entry `name` of `directory` as `path`, if it is archivable. Return its mode."""
    status = os.lstat(name, dir_fd=directory.descriptor)
    if stat.S_ISREG(status.st_mode):
        with directory.open_file(name) as file:
            yield from encode_entry(path, os.fstat(file.fileno()), file=file)
    elif stat.S_ISLNK(status.st_mode):
        yield from encode_entry(path, status, os.readlink(name, dir_fd=directory.descriptor))
    elif stat.S_ISDIR(status.st_mode):
        if not os.access(name, os.R_OK | os.X_OK, dir_fd=directory.descriptor):
            raise PermissionError
        yield from encode_entry(path, status)
    return status.st_mode
