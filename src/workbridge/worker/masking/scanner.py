"""Finds the files of a checkout that may be secrets, and uses inotify to find them again."""

import os
import stat
import time
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path

from workbridge.worker.masking.rules import has_secret_name
from workbridge.worker.path_policy import PathPolicy
from workbridge.worker.watcher import Mask, Watcher, has_reliable_events

# Installed packages have certificates and test keys that are no secrets, and that they need.
_PACKAGE_DIRECTORIES = frozenset(
    {".git", "node_modules", "site-packages", "__pycache__", ".pnpm-store", ".yarn", ".direnv"}
    | {".gradle", ".terraform", "gems"}
)
_PACKAGE_MARKERS = frozenset({"pyvenv.cfg", "CACHEDIR.TAG", "conda-meta"})
_DIRECTORY_EVENTS = Mask.CREATE | Mask.DELETE | Mask.MOVED_FROM | Mask.MOVED_TO
_IGNORE_FILE = ".gitignore"
# Without inotify, scans take at most this fraction of the time.
_MAX_SCAN_FRACTION = 0.1


class CandidateScanner:
    """Not thread-safe. Only `scan` blocks."""

    def __init__(self, root: Path, policy: PathPolicy) -> None:
        self.candidates: dict[Path, os.stat_result] = {}
        """Each entry with a secret name or a `--deny-read` match, and each ignore file."""
        self._root = root
        self._policy = policy
        self._skipped_names = {
            name
            for name in _PACKAGE_DIRECTORIES
            if not any(name in pattern.split("/") for pattern in policy.denied_globs)
        }
        self._hidden_paths = set(map(str, policy.hidden_paths))
        self._watcher: Watcher | None = None
        self._watched_paths: dict[int, str] = {}
        self._dirty_paths: set[str] = set()
        self._next_full_scan_time = 0.0

    def is_scan_needed(self) -> bool:
        """Whether a candidate may have changed since the last `scan`."""
        if not self._watcher:
            return time.monotonic() >= self._next_full_scan_time
        if self._watcher.has_events():
            self._read_events(self._watcher)
        return bool(self._dirty_paths) or not self._watcher

    def scan(self) -> None:
        """Update `candidates`."""
        started_at = time.monotonic()
        if not self._watcher:
            with suppress(OSError):
                self._watcher = Watcher()
            self._dirty_paths = {str(self._root)}
        dirty_paths = set(map(Path, self._dirty_paths))
        candidates = {
            path: status
            for path, status in self.candidates.items()
            if dirty_paths.isdisjoint((path, *path.parents))
        }
        for path in dirty_paths:
            if dirty_paths.isdisjoint(path.parents):
                candidates.update(self._scan_tree(str(path)))
        self.candidates, self._dirty_paths = candidates, set()
        duration = time.monotonic() - started_at
        self._next_full_scan_time = (
            0 if self._watcher else started_at + duration / _MAX_SCAN_FRACTION
        )

    def find_hard_links(self, inodes: set[int]) -> Iterator[Path]:
        """Yield every file under the root that has one of `inodes`."""
        for parent, _, names in self._root.walk():
            for name in names:
                with suppress(OSError):
                    if (parent / name).lstat().st_ino in inodes:
                        yield parent / name

    def close(self) -> None:
        """Stop watching, so that the next scan is a full one."""
        if self._watcher:
            self._watcher.close()
        self._watcher, self._watched_paths = None, {}

    def _read_events(self, watcher: Watcher) -> None:
        is_complete = True
        for watch_id, mask, encoded_name in watcher.read_events():
            path = self._watched_paths.get(watch_id)
            is_root_gone = path == str(self._root) and mask & (Mask.IGNORED | Mask.MOVE_SELF)
            if is_root_gone or mask & (Mask.Q_OVERFLOW | Mask.UNMOUNT):
                is_complete = False
            elif mask & Mask.IGNORED:
                self._watched_paths.pop(watch_id, None)
            elif path and encoded_name:
                child = os.path.join(path, name := os.fsdecode(encoded_name))
                is_scanned = mask & Mask.ISDIR and name not in self._skipped_names
                if is_scanned or self._is_candidate(child, name):
                    self._dirty_paths.add(child)
            elif path:
                self._dirty_paths.add(path)
        if not is_complete:
            self.close()

    def _is_candidate(self, path: str, name: str) -> bool:
        return name == _IGNORE_FILE or has_secret_name(name) or self._policy.is_denied(path)

    def _scan_tree(self, top: str) -> Iterator[tuple[Path, os.stat_result]]:
        # A package directory's marker may have been created after the directory's own event.
        ancestors = (parent for parent in Path(top).parents if self._root in parent.parents)
        pending = [top]
        if os.path.isdir(top) and any(
            os.path.lexists(parent / name) for parent in ancestors for name in _PACKAGE_MARKERS
        ):
            return
        while pending:
            path = pending.pop()
            with suppress(FileNotFoundError, NotADirectoryError, PermissionError):
                status = os.lstat(path)
                if stat.S_ISDIR(status.st_mode) and not self._policy.is_denied(path):
                    pending += self._list_directory(path)
                elif self._is_candidate(path, os.path.basename(path)):
                    self._add_watch(path, Mask.MODIFY | Mask.ATTRIB)
                    yield Path(path), os.lstat(path)

    def _list_directory(self, path: str) -> list[str]:
        """Return the candidates and the subdirectories to scan."""
        is_root = path == str(self._root)
        if path in self._hidden_paths or len(os.fsencode(path)) > 3800:  # near PATH_MAX
            return []
        self._add_watch(path, _DIRECTORY_EVENTS | (Mask.MOVE_SELF if is_root else 0))
        entries = list(os.scandir(path))
        is_package = not is_root and any(entry.name in _PACKAGE_MARKERS for entry in entries)
        return [
            entry.path
            for entry in entries
            if self._is_candidate(entry.path, entry.name)
            or (
                entry.is_dir(follow_symlinks=False)
                and not is_package
                and entry.name not in self._skipped_names
            )
        ]

    def _add_watch(self, path: str, mask: int) -> None:
        if not self._watcher:
            return
        parent_path, name = (path, ".") if path == str(self._root) else os.path.split(path)
        parent = os.open(parent_path, os.O_PATH)
        try:
            watch_id = self._watcher.add_watch(parent, os.fsencode(name), mask)
            self._watched_paths[watch_id] = path
            if not has_reliable_events(parent):
                self.close()
        except FileNotFoundError, PermissionError:
            pass
        except OSError:  # no watches are left
            self.close()
        finally:
            os.close(parent)
