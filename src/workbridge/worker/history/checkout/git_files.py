"""The layout of a git directory, and the two formats that history parses: index and packed-refs."""

import hashlib
import re
import struct
from collections.abc import Iterator
from typing import NamedTuple

from workbridge.worker.history.checkout.states import EXTERNAL_GIT

# A submodule's name can contain slashes, so its git directory ends at the first known entry.
_GIT_PATH = re.compile(
    rb"""(?P<directory> (?: \0 | (?:.*/)? \.git )
        (?: /modules/.+? (?= /(?:objects|lfs|refs|logs|reftable|info|hooks|worktrees)(?:/|\Z)
                           | /(?:index|config|packed-refs|[A-Z_]*HEAD|COMMIT_EDITMSG)\Z ) )? )
    (?: /(?P<name>.*) )?""",
    re.VERBOSE | re.DOTALL,
)
_INDEX_NAME = re.compile(rb"(worktrees/[^/]+/)?index")
_OBJECT_NAME = re.compile(rb"(objects|lfs)(/|\Z)|(worktrees/[^/]+/)?(sharedindex\.|reftable/0x)")
_TEMPORARY_NAME = re.compile(rb".*\.lock|gc\.pid|objects/(.*/)?\.?tmp[-_].*", re.DOTALL)
_AUXILIARY_NAME = re.compile(
    rb"(worktrees/[^/]+/)?(logs/(?!refs/stash\Z).*|ORIG_HEAD|FETCH_HEAD|AUTO_MERGE|COMMIT_EDITMSG)"
    rb"|info/refs",
    re.DOTALL,
)
_CACHE_EXTENSIONS = frozenset({b"TREE", b"UNTR", b"FSMN", b"EOIE", b"IEOT"})
_MAX_DIRECTORY_BYTES = 32 * 2**20  # A crafted index could otherwise exhaust memory.
_SUBMODULE_MODE = b"\0\0\xe0\0"
_STAT_BYTES = 40
_EXTENDED_FLAG = 0x40


class GitPath(NamedTuple):
    directory: bytes
    name: bytes
    """The path relative to `directory`."""

    @property
    def is_object(self) -> bool:
        """Whether this is in the object store, or is another file that git never rewrites."""
        return bool(_OBJECT_NAME.match(self.name))

    @property
    def is_index(self) -> bool:
        return bool(_INDEX_NAME.fullmatch(self.name))

    @property
    def is_temporary(self) -> bool:
        """Whether this is a lock or a partial file, which would block git if it were restored."""
        return bool(_TEMPORARY_NAME.fullmatch(self.name))

    @property
    def is_auxiliary(self) -> bool:
        """Whether this is a log or a cache, whose later changes need not prevent an undo."""
        return bool(_AUXILIARY_NAME.fullmatch(self.name))


def parse_git_path(path: bytes) -> GitPath | None:
    """Split `path` at its innermost git directory. Return None for a path of the working tree."""
    if b".git" not in path and not path.startswith(EXTERNAL_GIT):
        return None
    match = _GIT_PATH.fullmatch(path)
    return GitPath(match["directory"], match["name"] or b"") if match else None


class Index(NamedTuple):
    """An index file (gitformat-index(5))."""

    data: bytes
    hash_bytes: int
    digest: bytes
    """A hash of everything except the `stat` data and the caches, which a refresh rewrites."""
    entries_end: int
    extensions: dict[bytes, bytes]
    """The extensions that are not caches, each with its header."""
    directories: set[bytes]
    """The submodules, and every directory that has an entry below it."""

    def remove_caches(self) -> bytes:
        """Return the file without its caches, which can refer to objects that are later pruned."""
        body = self.data[: self.entries_end] + b"".join(self.extensions.values())
        return _append_checksum(body, self.hash_bytes)

    def get_latest_mtime(self, limit: float) -> int:
        """Return the latest mtime of an entry that is not after `limit`, in seconds."""
        entries = _iterate_entries(self.data, self.hash_bytes)
        mtimes = (int.from_bytes(self.data[start + 8 : start + 12]) for _, _, start, _ in entries)
        return max((mtime for mtime in mtimes if mtime <= limit), default=0)

    def iterate_entries(self) -> Iterator[tuple[bytes, bytes]]:
        """Yield each entry's path, and its mode, object id and flags."""
        return ((path, value) for path, value, _, _ in _iterate_entries(self.data, self.hash_bytes))


def _iterate_entries(data: bytes, hash_bytes: int) -> Iterator[tuple[bytes, bytes, int, int]]:
    """Like `Index.iterate_entries`, with each entry's start and end offset."""
    signature, version, entry_count = struct.unpack_from(">4sII", data)
    if signature != b"DIRC" or version not in (2, 3, 4):
        raise ValueError("unknown index signature or version")
    offset, path = 12, b""
    for _ in range(entry_count):
        start = offset
        flags_offset = offset + _STAT_BYTES + hash_bytes
        flags = data[flags_offset]
        path_offset = flags_offset + (4 if flags & _EXTENDED_FLAG else 2)
        value = data[offset + 24 : offset + 28] + data[offset + _STAT_BYTES : path_offset]
        if version == 4:
            # A varint says how many bytes to remove from the end of the previous path.
            removed_count = data[path_offset] & 0x7F
            while data[path_offset] & 0x80 and removed_count < 0xFFFF:
                path_offset += 1
                removed_count = (removed_count + 1) << 7 | data[path_offset] & 0x7F
            offset = data.index(0, path_offset + 1) + 1
            path = path[: len(path) - removed_count] + data[path_offset + 1 : offset - 1]
        else:
            path = data[path_offset : data.index(0, path_offset)]
            offset += (path_offset - offset + len(path) + 8) & ~7
        if len(path) != (flags & 0xF) << 8 | data[flags_offset + 1]:
            raise ValueError("the path length of an index entry differs from its flags")
        yield path, value, start, offset


def parse_index(data: bytes) -> Index | None:
    """Parse the index of a SHA-1 or SHA-256 repository. Return None if `data` is neither."""
    for hash_bytes in (20, 32):
        hasher, offset, extensions = hashlib.sha256(), 12, {}
        directories: set[bytes] = set()
        remaining_bytes = _MAX_DIRECTORY_BYTES
        try:
            for path, value, _, offset in _iterate_entries(data, hash_bytes):  # noqa: B007
                hasher.update(value + path)
                directory = path if value.startswith(_SUBMODULE_MODE) else path.rpartition(b"/")[0]
                while directory not in directories and directory and remaining_bytes > 0:
                    directories.add(directory)
                    remaining_bytes -= len(directory)
                    directory = directory.rpartition(b"/")[0]
            entries_end = offset
            while offset < len(data) - hash_bytes:
                name, size = struct.unpack_from(">4sI", data, offset)
                if name in extensions:
                    raise ValueError(f"the index extension {name!r} is repeated")
                if name not in _CACHE_EXTENSIONS:
                    extensions[name] = data[offset : offset + 8 + size]
                    hasher.update(extensions[name])
                offset += 8 + size
        except ValueError, IndexError, struct.error:
            continue
        if offset == len(data) - hash_bytes:
            return Index(data, hash_bytes, hasher.digest(), entries_end, extensions, directories)
    return None


def format_index(entries: list[tuple[bytes, bytes]], hash_bytes: int) -> bytes:
    """Build an index from sorted `entries`. Git fills in the zeroed `stat` data at its next use."""
    parts = [struct.pack(">4sII", b"DIRC", 3, len(entries))]
    for path, value in entries:
        entry = bytes(24) + value[:4] + bytes(12) + value[4:] + path
        parts.append(entry + bytes(8 - len(entry) % 8))
    return _append_checksum(b"".join(parts), hash_bytes)


def _append_checksum(data: bytes, hash_bytes: int) -> bytes:
    return data + hashlib.new("sha1" if hash_bytes == 20 else "sha256", data).digest()


def parse_packed_refs(data: bytes) -> dict[bytes, bytes]:
    """Map each ref's name to its object id."""
    lines = re.findall(rb"^([0-9a-f]{40,64}) (.+)$", data, re.MULTILINE)
    return {name: object_id for object_id, name in lines}


def format_packed_refs(refs: dict[bytes, bytes]) -> bytes:
    """Build a packed-refs file. Without a header, git peels tags by reading their objects."""
    return b"".join(b"%b %b\n" % (refs[name], name) for name in sorted(refs))
