"""Narrows a scan to the paths that inotify reported.

Files are watched as well as directories: a write through a hard link is reported only to the
inode and to the directory of that link, which may be ignored or outside the checkout.
"""

import errno
import os
from pathlib import Path

from workbridge.worker.history.checkout.git_files import parse_git_path
from workbridge.worker.history.checkout.states import join_path
from workbridge.worker.watcher import Mask, Watcher, has_reliable_events

_FILE_EVENTS = Mask.MODIFY | Mask.ATTRIB | Mask.CLOSE_WRITE  # An mmap write shows only at close.
_DIRECTORY_EVENTS = _FILE_EVENTS | Mask.CREATE | Mask.DELETE | Mask.MOVED_FROM | Mask.MOVED_TO
_LOST_EVENTS = Mask.Q_OVERFLOW | Mask.UNMOUNT
# `is_clean` runs on the event loop, and leaves a longer queue of events to a scan.
_MAX_INLINE_EVENT_BYTES = 512
_TOO_FEW_WATCHES = "too few inotify watches (raise fs.inotify.max_user_watches)"


class WatchBudget:
    """The number of watches that the trackers of all checkouts may hold together."""

    def __init__(self, limit: int) -> None:
        self.limit = limit
        self.trackers: list[ChangeTracker] = []

    def get_allowance(self, tracker: ChangeTracker) -> int:
        others = (other for other in self.trackers.copy() if other is not tracker)
        return max(0, self.limit - sum(other.watch_count for other in others))


class ChangeTracker:
    """The watches of one checkout. Not thread-safe."""

    def __init__(self, roots: dict[bytes, Path], budget: WatchBudget) -> None:
        self.full_scan_reason: str | None = None
        self._roots = {prefix: bytes(path) for prefix, path in roots.items()}
        self._budget = budget
        self._allowance = 0
        self._failed_allowance = -1
        self._watcher: Watcher | None = None
        self._paths: dict[int, bytes] = {}
        self._link_paths: dict[int, set[bytes]] = {}
        self._devices: set[int] = set()
        self._dirty_paths: dict[bytes, bool] = {}
        self._has_lost_events = False
        self._root_inodes: list[tuple[int, int] | None] = []
        budget.trackers.append(self)

    @property
    def watch_count(self) -> int:
        return len(self._paths)

    def is_clean(self) -> bool:
        """Whether it is certain that nothing has changed since `collect_dirty_paths`."""
        if self._watcher is None:
            return False
        if self._watcher.has_events():
            if self._dirty_paths or self._watcher.get_queued_bytes() > _MAX_INLINE_EVENT_BYTES:
                return False
            self._read_events()
        is_dirty = self._dirty_paths or self._has_lost_events
        return not is_dirty and self._get_root_inodes() == self._root_inodes

    def collect_dirty_paths(self) -> dict[bytes, bool]:
        """Map each path to scan, recursively, to whether its content may have been written.

        If events may have been lost, the result includes the roots, and all watches are dropped
        for that scan to add them again.
        """
        root_inodes = self._get_root_inodes()
        self._read_events()
        is_watched = self._watcher is not None and root_inodes == self._root_inodes
        is_complete = is_watched and not self._has_lost_events
        dirty_paths, self._dirty_paths, self._has_lost_events = self._dirty_paths, {}, False
        self._allowance = self._budget.get_allowance(self)
        if not is_complete:
            self._root_inodes = root_inodes
            dirty_paths.update(dict.fromkeys(self._roots, False))
            self._restart_watcher()
        return dirty_paths

    def watch_directory(self, descriptor: int, device: int, path: bytes) -> None:
        if self._watcher and device not in self._devices:
            self._devices.add(device)
            if not has_reliable_events(descriptor):
                self._disable("the filesystem does not report changes")
        if watch_id := self._add_watch(descriptor, b".", _DIRECTORY_EVENTS):
            self._paths[watch_id] = path

    def watch_file(self, directory_descriptor: int, name: bytes, path: bytes) -> None:
        watch_id = self._add_watch(directory_descriptor, name, _FILE_EVENTS | Mask.MASK_ADD)
        if watch_id and (first_path := self._paths.setdefault(watch_id, path)) != path:
            self._link_paths.setdefault(watch_id, {first_path}).add(path)

    def unwatch_directories(self, directories: set[bytes]) -> None:
        prefixes = tuple(directory + b"/" for directory in directories)
        for watch_id, path in list(self._paths.items()):
            is_inside = path in directories or path.startswith(prefixes)
            if self._watcher and is_inside and watch_id not in self._link_paths:
                self._watcher.remove_watch(watch_id)
                del self._paths[watch_id]

    def release_watches(self) -> None:
        """Drop all watches, so that the next scan is a full one."""
        if self._watcher:
            self._watcher.close()
        self._watcher = None
        self._paths = {}
        self._link_paths = {}
        self._devices = set()

    def reset(self) -> None:
        """Drop all watches, and let the next scan try inotify even if it has failed before."""
        self.release_watches()
        self._failed_allowance = -1

    def close(self) -> None:
        self.release_watches()
        self._budget.trackers.remove(self)

    def _read_events(self) -> None:
        dirty_paths = self._dirty_paths
        for watch_id, mask, name in self._watcher.read_events() if self._watcher else ():
            if mask & _LOST_EVENTS:
                self._has_lost_events = True
            elif mask & Mask.IGNORED:
                # A new root may have reused the inode number.
                self._has_lost_events |= self._paths.pop(watch_id, None) in self._roots
                self._link_paths.pop(watch_id, None)
            elif (path := self._paths.get(watch_id)) is not None:
                is_written = not mask & Mask.ATTRIB
                paths = [join_path(path, name)] if name else self._link_paths.get(watch_id, [path])
                for dirty_path in paths:
                    if mask & Mask.ISDIR or not _is_temporary_git_file(dirty_path):
                        dirty_paths[dirty_path] = is_written or dirty_paths.get(dirty_path, False)

    def _add_watch(self, directory_descriptor: int, name: bytes, mask: int) -> int | None:
        if self._watcher is None:
            return None
        if len(self._paths) >= self._allowance:
            self._disable(_TOO_FEW_WATCHES)
            return None
        try:
            return self._watcher.add_watch(directory_descriptor, name, mask)
        except OSError as error:
            # The parent directory's watch reports a deleted or unreadable entry.
            is_missing = error.errno == errno.ENOENT and name != b"."
            if not is_missing and error.errno != errno.EACCES:
                is_exhausted = error.errno == errno.ENOSPC
                self._disable(_TOO_FEW_WATCHES if is_exhausted else f"inotify failed: {error}")
            return None

    def _restart_watcher(self) -> None:
        self.release_watches()
        if self._allowance > self._failed_allowance:  # Another checkout may have released some.
            try:
                self._watcher = Watcher()
                self.full_scan_reason = None
            except OSError as error:
                self._disable(f"inotify is unavailable: {error}")

    def _disable(self, reason: str) -> None:
        self.release_watches()
        self.full_scan_reason = reason
        self._failed_allowance = self._allowance

    def _get_root_inodes(self) -> list[tuple[int, int] | None]:
        # No event reports that a directory above a root was renamed or mounted over.
        inodes: list[tuple[int, int] | None] = []
        for path in self._roots.values():
            try:
                status = os.lstat(path)
                inodes.append((status.st_dev, status.st_ino))
            except OSError:
                inodes.append(None)
        return inodes


def _is_temporary_git_file(path: bytes) -> bool:
    """No scan records these. Even `git status` creates one, `index.lock`."""
    git_path = parse_git_path(path)
    return git_path is not None and git_path.is_temporary
