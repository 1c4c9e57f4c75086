"""Describes which host paths a sandbox mounts, and with which access.

A view is built whenever a sandbox starts, after earlier commands may have changed the workspace.
Nothing that a command could have written may extend it: no symlink in a command-writable directory
is followed, and the zygote verifies that each mounted directory is the one that was examined.
"""

import errno
import os
import stat
from collections.abc import Iterable, Iterator
from contextlib import suppress
from enum import IntEnum
from functools import lru_cache
from pathlib import Path

from workbridge.worker.path_policy import PathPolicy
from workbridge.worker.sandbox.inside.linux import open_real_path
from workbridge.worker.sandbox.inside.wire import ProtectiveMountType

SYSTEM_DIRECTORIES = (
    *("/usr", "/bin", "/sbin", "/lib", "/lib32", "/lib64", "/libx32", "/etc", "/opt"),
    *("/nix/store", "/gnu/store", "/snap", "/var/cache/fontconfig", "/var/lib/dpkg"),
    *("/sys/devices/system/cpu", "/sys/devices/system/node", "/sys/kernel/mm"),
)
_CONFIG_DIRECTORIES = ("/etc", "/usr/local/etc")


class MountAccess(IntEnum):
    """If one path is added with several values, the greatest applies."""

    READ = 1
    WRITE = 2
    HIDDEN = 3


class FileView:
    """A path has the access of the nearest rule at or above it, and is hidden if there is none."""

    def __init__(self, hidden_paths: Iterable[Path], tainted_paths: Iterable[Path]) -> None:
        """`tainted_paths` are the trees that a command, in any sandbox, may have written."""
        self.rules = dict.fromkeys(hidden_paths, MountAccess.HIDDEN)
        self.links: dict[Path, str] = {}
        """The target of each symlink, such as /bin, that leads to a mounted path."""
        self.identities: dict[str, tuple[int, int]] = {}
        """The device and inode of each mounted directory that a command could replace."""
        self.source_identities: dict[str, tuple[int, int]] = {}
        """Likewise for the tainted paths of `add_paths`. Replacing one does not end a sandbox."""
        self.merged_directories: set[Path] = set()
        """Directories in HOME whose entries are mounted singly, so that commands can add others."""
        self.toolchain_directories: set[Path] = set()
        """The mounted directories that may contain the owner's credentials."""
        self.path_states: dict[tuple[str, bool], object] = {}
        """The results of `read_path_state`, by its arguments. A change requires a new view."""
        self._tainted_paths = set(tainted_paths)

    def get_access(self, path: Path) -> MountAccess:
        """Return the access that commands have to the absolute `path`."""
        for ancestor in list_lineage(path):
            if ancestor in self.rules:
                return self.rules[ancestor]
        return MountAccess.HIDDEN

    def watch_path(self, path: Path, *, includes_entries: bool = False) -> None:
        """Make the view outdated once `path` is created, replaced or deleted.

        With `includes_entries`, the same applies to each entry of the directory `path`.
        """
        if (key := (str(path), includes_entries)) not in self.path_states:
            self.path_states[key] = read_path_state(*key)

    def is_tainted(self, path: Path) -> bool:
        """Whether a command, in this sandbox or another, may have written `path`."""
        return not self._tainted_paths.isdisjoint(list_lineage(path))

    def add_paths(self, paths: Iterable[Path], access: MountAccess = MountAccess.READ) -> None:
        """Add the `paths` that exist, with their symlinks. Skip any that has a tainted symlink."""
        for path in filter(os.path.exists, paths):
            links = dict(find_symlinks(path))
            if not any(map(self.is_tainted, links)):
                # A symlink that has appeared since then is not followed.
                real_path = _apply_symlinks(path, links)
                if self.is_tainted(real_path) and not self._record_source_identity(real_path):
                    continue
                self.links |= links
                self.rules[real_path] = max(access, self.rules.get(real_path, access))

    def _record_source_identity(self, path: Path) -> bool:
        """Return False if `path` is gone or has a symlink."""
        with suppress(FileNotFoundError, NotADirectoryError), open_real_path(str(path)) as source:
            self.source_identities[str(path)] = get_file_identity(os.fstat(source))
            return True
        return False

    def list_mount_identities(self) -> dict[str, tuple[int, int]]:
        """Return the recorded identities of the paths that get a mount of their own."""
        return {
            name: identity
            for name, identity in (self.source_identities | self.identities).items()
            if self.rules[Path(name)]
            not in (MountAccess.HIDDEN, self.get_access(Path(name).parent))
        }

    def add_real_directory(self, directory: Path, access: MountAccess) -> None:
        """Add `directory` and record its identity. Raise `OSError` if its path has a symlink."""
        descriptor = open_real_directory(directory)
        try:
            self.identities[str(directory)] = get_file_identity(os.fstat(descriptor))
        finally:
            os.close(descriptor)
        self.rules[directory] = access

    def get_protective_mounts(self, path: Path, mount_type: int) -> Iterator[tuple[Path, int]]:
        """Yield the protective mounts for `path`.

        Besides `path` itself, these fix each writable ancestor. A command could otherwise rename
        the ancestor, and create an unprotected file at `path`.
        """
        for ancestor in path.parents:
            if self.get_access(ancestor) is self.get_access(ancestor.parent) is MountAccess.WRITE:
                yield ancestor, ProtectiveMountType.FIXED
        yield path, mount_type

    def get_policy_mounts(self, policy: PathPolicy) -> Iterator[tuple[Path, int]]:
        """Yield the protective mounts that enforce the hidden and read-only paths of `policy`."""
        for path in policy.hidden_paths:
            if self.get_access(path.parent) is not MountAccess.HIDDEN:
                # Bubblewrap itself hides a directory, since it may have to mount a path under it.
                yield from self.get_protective_mounts(
                    path, ProtectiveMountType.FIXED if path.is_dir() else ProtectiveMountType.HIDDEN
                )
        for path in policy.read_only_paths:
            if self.get_access(path) is MountAccess.WRITE:
                yield from self.get_protective_mounts(path, ProtectiveMountType.READ_ONLY)


@lru_cache(maxsize=4096)
def list_lineage(path: Path) -> tuple[Path, ...]:
    """Return `path` and its ancestors. Creating `Path` objects is most of the cost of a view."""
    parent = path.parent
    return (path,) if parent == path else (path, *list_lineage(parent))


def read_path_state(path: str, includes_entries: bool) -> object:
    """Return a value that differs after a change that `FileView.watch_path` describes."""
    try:
        status = os.stat(path)
    except OSError:
        return None
    return get_file_identity(status), status.st_mtime_ns if includes_entries else None


def get_file_identity(file_stat: os.stat_result) -> tuple[int, int]:
    """Return the device and inode numbers, which identify a file whatever its path is."""
    return file_stat.st_dev, file_stat.st_ino


def open_real_directory(directory: Path) -> int:
    """Return a descriptor of `directory`. Raise `ELOOP` if any component is a symlink."""
    descriptor = os.open(directory, os.O_RDONLY | os.O_DIRECTORY)
    try:
        if os.readlink(f"/proc/self/fd/{descriptor}") != str(directory):
            raise OSError(errno.ELOOP, "a directory was replaced by a symlink", str(directory))
    except OSError:
        os.close(descriptor)
        raise
    return descriptor


def find_host_secrets(directories: Iterable[str] = _CONFIG_DIRECTORIES) -> Iterator[Path]:
    """Yield the paths under `directories` that this user can read but other users cannot.

    For root, these include /etc/shadow and private keys.
    """
    for directory in directories:
        if not os.access(directory, os.R_OK | os.X_OK):
            continue
        for entry in list(os.scandir(directory)):
            try:
                if entry.is_symlink():
                    continue
                mode = entry.stat().st_mode
            except FileNotFoundError:
                continue
            if not mode & stat.S_IROTH:
                if os.access(entry.path, os.R_OK):
                    yield Path(entry.path)
            elif stat.S_ISDIR(mode):
                yield from find_host_secrets([entry.path])


def _apply_symlinks(path: Path, links: dict[Path, str]) -> Path:
    """Resolve `path` through `links` alone, which is the result of `find_symlinks`."""
    if not links and ".." not in path.parts:
        return path
    resolved = Path("/")
    for name in path.parts[1:]:
        resolved = resolved.parent if name == ".." else resolved / name
        if resolved in links:
            resolved = _apply_symlinks(resolved.parent / links[resolved], links)
    return resolved


def find_symlinks(path: Path) -> Iterator[tuple[Path, str]]:
    """Yield the path and target of each symlink that resolving `path` follows."""
    for prefix in reversed(list_lineage(path)):
        if prefix.is_symlink():
            link = prefix.parent.resolve() / prefix.name
            target = os.readlink(link)
            yield link, target
            yield from find_symlinks(link.parent / target)
