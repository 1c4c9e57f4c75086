"""Transfers: the contents that `read_bytes` and `write_bytes` move over a stream.

A file's content is sent as it is. A directory is a tar archive with paths relative to it.
"""

import stat
import tarfile
from collections.abc import Iterator, Sequence
from os import stat_result
from typing import IO, Literal

from workbridge.protocol.errors import Failure
from workbridge.protocol.fields import MIB
from workbridge.protocol.link.streams import StreamTarget
from workbridge.protocol.operation_types import TRANSFERS_FEATURE

CHUNK_BYTES = MIB
MAX_LISTED_PATHS = 100
# A pax header of the archive's root entry. Every tar program ignores this keyword.
SKIPPED_HEADER = "comment"

_ENTRY_TYPES = {
    stat.S_IFREG: tarfile.REGTYPE,
    stat.S_IFDIR: tarfile.DIRTYPE,
    stat.S_IFLNK: tarfile.SYMTYPE,
}

type TransferAction = Literal["download", "upload", "delete"]


class TransferTarget(StreamTarget, frozen=True):
    feature = TRANSFERS_FEATURE

    transfer_id: str
    action: TransferAction


def is_archivable(mode: int) -> bool:
    return stat.S_IFMT(mode) in _ENTRY_TYPES


def get_directory_mode(mode: int) -> int:
    """Return the permissions for the copy of a directory with `mode`, before the umask.

    Whoever may read it may also search it, because the default `mode` of a request is 0o666.
    """
    return mode & 0o777 | (mode & 0o444) >> 2 | 0o700


def encode_entry(
    path: str, status: stat_result, link_target: str = "", file: IO[bytes] | None = None
) -> Iterator[bytes]:
    """Yield the archive entry of `path`. A regular file needs `file`, a symlink `link_target`."""
    entry = tarfile.TarInfo(path)
    entry.type, entry.linkname = _ENTRY_TYPES[stat.S_IFMT(status.st_mode)], link_target
    entry.mode, entry.mtime = status.st_mode & 0o777, int(status.st_mtime)
    entry.size = remaining_bytes = status.st_size if file else 0
    yield entry.tobuf()
    while file and remaining_bytes:
        if not (chunk := file.read(min(remaining_bytes, CHUNK_BYTES))):
            raise Failure("INVALID_REQUEST", f"{path!r} was truncated while it was copied")
        remaining_bytes -= len(chunk)
        yield chunk
    yield bytes(-entry.size % tarfile.BLOCKSIZE)


def encode_trailer(skipped_paths: Sequence[str] = ()) -> bytes:
    """Return the root's entry, which lists `skipped_paths` one per line, and the end marker."""
    entry = tarfile.TarInfo(".")
    entry.type, entry.mode = tarfile.DIRTYPE, 0o755
    if skipped_paths:
        entry.pax_headers = {SKIPPED_HEADER: "\n".join(skipped_paths[:MAX_LISTED_PATHS])}
    return entry.tobuf() + bytes(2 * tarfile.BLOCKSIZE)


def join_chunks(chunks: Iterator[bytes]) -> bytes:
    """Return at least `CHUNK_BYTES` of `chunks`, or all that remain, which may be none."""
    parts, byte_count = [], 0
    for chunk in chunks:
        parts.append(chunk)
        if (byte_count := byte_count + len(chunk)) >= CHUNK_BYTES:
            break
    return b"".join(parts)


class Archive:
    """A complete tar archive, whose entries are all inside the directory that it describes."""

    def __init__(self, file: IO[bytes]) -> None:
        """Read the entries of the seekable `file`. Raises `INVALID_REQUEST`."""
        self.entries: dict[tuple[str, ...], tarfile.TarInfo] = {}
        """By the components of their paths. The root is omitted."""
        self.skipped_paths: list[str] = []
        """The paths that the sender omitted."""
        file.seek(0)
        try:
            self._tar = tarfile.TarFile(fileobj=file)
            for entry in self._tar:
                self._add_entry(entry)
            # `tarfile` takes an invalid header for the end of the archive.
            file.seek(self._tar.offset)
            if file.read(tarfile.BLOCKSIZE) != bytes(tarfile.BLOCKSIZE):
                raise ValueError("it has no end marker")
            for names, entry in self.entries.items():
                parents = (self.entries.get(names[:depth]) for depth in range(1, len(names)))
                if any(parent and not parent.isdir() for parent in parents):
                    raise ValueError(f"a parent of {entry.name!r} is not a directory")
        except (tarfile.TarError, ValueError) as error:
            raise Failure("INVALID_REQUEST", f"The tar archive is invalid: {error}") from None

    def open_content(self, entry: tarfile.TarInfo) -> IO[bytes]:
        content = self._tar.extractfile(entry)
        assert content
        return content

    def _add_entry(self, entry: tarfile.TarInfo) -> None:
        names = tuple(name for name in entry.name.split("/") if name not in ("", "."))
        if entry.name.startswith("/") or ".." in names or "\0" in entry.name + entry.linkname:
            raise ValueError(f"{entry.name!r} is not a path inside the directory")
        if entry.issparse() or not (entry.isreg() or entry.isdir() or entry.issym()):
            raise ValueError(f"{entry.name!r} is not a file, a directory or a symbolic link")
        if names:
            self.entries[names] = entry
        else:
            self.skipped_paths = entry.pax_headers.get(SKIPPED_HEADER, "").splitlines()
