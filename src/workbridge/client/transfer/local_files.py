"""Reads and writes the local side of a copy. What a worker sends is not trusted."""

import os
import secrets
import shutil
import stat
from collections.abc import Generator, Iterator
from contextlib import contextmanager, suppress
from functools import partial
from pathlib import Path
from typing import IO

from workbridge.protocol.errors import Failure
from workbridge.protocol.link.transfers import (
    CHUNK_BYTES,
    Archive,
    encode_entry,
    encode_trailer,
    get_directory_mode,
    is_archivable,
)


def read_chunks(file: IO[bytes]) -> Generator[bytes]:
    while chunk := file.read(CHUNK_BYTES):
        yield chunk


def encode_directory(root: Path, skipped_paths: list[str]) -> Generator[bytes]:
    """Yield `root` as a tar archive. Sockets, FIFOs and devices are added to `skipped_paths`."""
    pending_directories = [root]
    while pending_directories:
        for path in sorted(pending_directories.pop().iterdir()):
            name, status = path.relative_to(root).as_posix(), path.lstat()
            if not is_archivable(status.st_mode):
                skipped_paths.append(name)
            elif stat.S_ISREG(status.st_mode):
                with path.open("rb") as file:
                    yield from encode_entry(name, os.fstat(file.fileno()), file=file)
            elif stat.S_ISLNK(status.st_mode):
                yield from encode_entry(name, status, os.readlink(path))
            else:
                yield from encode_entry(name, status)
                pending_directories.append(path)
    yield encode_trailer()


@contextmanager
def replace_file(path: Path, mode: int) -> Iterator[IO[bytes]]:
    """Yield a file that replaces `path` if the block succeeds. A new file gets `mode`."""
    original_mode = check_file_type(path, stat.S_IFREG)
    temporary_path = path.with_name(f".workbridge-draft-{secrets.token_hex(8)}")
    mode = (original_mode or mode | 0o600) & 0o777
    try:
        with open(temporary_path, "xb", opener=partial(os.open, mode=mode)) as file:
            yield file
        if original_mode:
            temporary_path.chmod(mode)
        temporary_path.replace(path)
    finally:
        temporary_path.unlink(missing_ok=True)


def extract_archive(archive: Archive, root: Path, root_mode: int = 0o777) -> None:
    """Copy the entries of `archive` into `root`, which gets `root_mode` if it is new.

    No symlink in or at `root` is followed.
    """
    entries = sorted(archive.entries.items())
    for names, entry in entries:
        # On Windows, a name may contain a separator, a drive or a device.
        if os.name == "nt" and any(os.path.isreserved(name) or "\\" in name for name in names):  # type: ignore[attr-defined]
            raise Failure("INVALID_PATH", f"{entry.name!r} is not a valid path on this system")
        file_type = stat.S_IFDIR if entry.isdir() else stat.S_IFLNK
        check_file_type(root.joinpath(*names), stat.S_IFREG if entry.isreg() else file_type)
    _create_directories(root, (), root_mode)
    for names, entry in entries:
        # An earlier symlink may be a parent of this entry, on a filesystem that ignores case.
        _create_directories(root, names[:-1])
        path = root.joinpath(*names)
        if entry.isdir():
            _create_directories(root, names, entry.mode)
        elif entry.isreg():
            with replace_file(path, entry.mode) as file:
                shutil.copyfileobj(archive.open_content(entry), file, CHUNK_BYTES)
        elif entry.issym():
            if check_file_type(path, stat.S_IFLNK):
                path.unlink()
            path.symlink_to(entry.linkname)


def check_file_type(path: Path, file_type: int) -> int:
    """Return the `lstat` mode of `path`, or 0 if it is absent. Raise unless it has `file_type`."""
    with suppress(FileNotFoundError):
        if stat.S_IFMT(mode := path.lstat().st_mode) != file_type or path.is_junction():
            message = f"{str(path)!r} exists, as another type of file ({stat.filemode(mode)})"
            raise Failure("INVALID_PATH", message)
        return mode
    return 0


def _create_directories(root: Path, names: tuple[str, ...], mode: int = 0o777) -> None:
    """Create `root` and each component of `names` if it is missing. The last one gets `mode`."""
    for depth in range(len(names) + 1):
        if not check_file_type(path := root.joinpath(*names[:depth]), stat.S_IFDIR):
            path.mkdir(get_directory_mode(mode) if depth == len(names) else 0o777)
