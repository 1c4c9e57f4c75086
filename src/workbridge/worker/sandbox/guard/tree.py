"""Finds the directories that hold auto-run files or a repository, and watches them for changes.

Ignored directories are included, because a command controls the ignore rules. A directory that
cannot be watched is scanned again at every review, which is slower but misses nothing.
"""

import os
import re
import stat
import time
from collections.abc import Iterable
from contextlib import suppress
from pathlib import Path

from workbridge.worker.sandbox.guard import files
from workbridge.worker.sandbox.guard.rules import AUTO_RUN_NAMES
from workbridge.worker.watcher import Mask, Watcher, has_reliable_events

_MARKER_NAMES = AUTO_RUN_NAMES | {".git", "head"}
_DIRECTORY_MASK = Mask.CREATE | Mask.MOVED_TO | Mask.ATTRIB | Mask.MASK_ADD
_FILE_MASK = Mask.MODIFY | Mask.CLOSE_WRITE | Mask.ATTRIB | Mask.MOVE_SELF | Mask.MASK_ADD
# Git accepts no submodule under `.git`, so these large directories can hold nothing that it runs.
_SKIPPED_DIRECTORY = re.compile(r"/\.git/(logs|lfs|objects/(?!info\Z)[^/]+)\Z")
_REF_COMPONENT = re.compile(r"/(?=refs/|reftable/|packed-refs$)")
_RACE_SECONDS = 5.0


class TreeIndex:
    """Not thread-safe. `read_events` does not block; `scan` does."""

    def __init__(self, hidden_paths: Iterable[Path]) -> None:
        self.roots: list[Path] = []
        self.candidates: set[str] = set()
        """The directories that have had an entry with a marker name."""
        self.relevant_paths: set[str] = set()
        """An event for one of these paths calls for a review."""
        self.relevant_directories: set[str] = set()
        """So does an event for any entry of one of these."""
        self.git_directories: set[str] = set()
        self.changed_ref_directories: set[str] = set()
        """The `git_directories` in which a ref may have changed."""
        self.has_changes = True
        self.has_remote_writers = False
        """Whether the owner can change files without an event, as on NFS or a Windows drive."""
        self._hidden_paths = set(map(str, hidden_paths))
        self._directories: dict[int, str] = {}
        self._file_watch_ids: set[int] = set()
        self._unscanned: set[str] = set()
        self._unwatched: set[str] = set()
        self._has_unwatched_file = False
        self._config_path = ""
        self._config_written_at = -_RACE_SECONDS
        self._is_config_contested = False
        self.watcher: Watcher | None = None
        with suppress(OSError):
            self.watcher = Watcher()

    @property
    def is_fully_watched(self) -> bool:
        return not (self._unwatched or self._has_unwatched_file)

    @property
    def needs_review(self) -> bool:
        is_pending = self.has_changes or bool(self.changed_ref_directories or self._unscanned)
        return is_pending or self.has_remote_writers or not self.is_fully_watched

    def add_root(self, root: Path) -> None:
        if root not in self.roots:
            self.roots.append(root)
            self._unscanned.add(str(root))
            if self.watcher:
                with files.ignore_absent_path(), files.open_directory(root) as descriptor:
                    self.has_remote_writers |= not has_reliable_events(descriptor)

    def is_covered(self, path: Path) -> bool:
        """Whether a scan reaches `path`, which has no symlink."""
        for ancestor in path, *path.parents:
            if ancestor in self.roots:
                return True
            if self._is_skipped(str(ancestor)):
                break
        return False

    def read_events(self) -> None:
        if not (self.watcher and self.watcher.has_events()):
            return
        for watch_id, mask, raw_name in self.watcher.read_events():
            if mask & Mask.Q_OVERFLOW:
                self._unscanned.update(map(str, self.roots))
                self._assume_changes()
            elif watch_id in self._file_watch_ids:
                self.has_changes = True
                if mask & Mask.IGNORED:
                    self._file_watch_ids.remove(watch_id)
            elif mask & Mask.IGNORED:
                self.has_changes |= self._directories.pop(watch_id, "") in self.relevant_directories
            elif raw_name and (directory := self._directories.get(watch_id)):
                self._handle_entry_event(directory, os.fsdecode(raw_name), mask)

    def scan(self) -> None:
        """Scan the directories that are new or unwatched, with all that is beneath them."""
        if not self.is_fully_watched or self.has_remote_writers:
            self._assume_changes()
        self._unscanned |= self._unwatched
        self._unwatched, self._has_unwatched_file = set(), False
        scanned = set()
        pending = list(self._unscanned)
        while pending:
            if (directory := pending.pop()) not in scanned and not self._is_skipped(directory):
                scanned.add(directory)
                with files.ignore_absent_path():
                    pending += self._scan_directory(directory)
        self._unscanned.clear()

    def watch_file(self, parent: int, name: str) -> None:
        """Watch the inode itself, which a command could also write through a hard link."""
        try:
            if self.watcher:
                watch_id = self.watcher.add_watch(parent, os.fsencode(name), _FILE_MASK)
                if watch_id not in self._directories:
                    self._file_watch_ids.add(watch_id)
        except FileNotFoundError, PermissionError:
            pass
        except OSError:
            self._has_unwatched_file = True

    def count_config_writes(self, path: Path) -> None:
        """Make `is_config_contested` refer to the config file `path`."""
        self._config_path = str(path)
        with suppress(OSError), files.open_directory(path.parent) as descriptor:
            if self.watcher:
                self.watcher.add_watch(descriptor, b".", _DIRECTORY_MASK | Mask.MODIFY)

    def is_config_contested(self) -> bool:
        """Whether an unreviewed write of the config file has closely followed another."""
        self.read_events()
        return not self.watcher or self._is_config_contested

    def mark_reviewed(self) -> None:
        """Call this after a complete review."""
        self._is_config_contested &= self.has_changes

    def close(self) -> None:
        if self.watcher:
            self.watcher.close()

    def _assume_changes(self) -> None:
        self.has_changes = True
        self.changed_ref_directories |= self.git_directories

    def _note_ref_change(self, path: str) -> None:
        for match in _REF_COMPONENT.finditer(path):
            if (directory := path[: match.start()]) in self.git_directories:
                self.changed_ref_directories.add(directory)

    def _is_skipped(self, directory: str) -> bool:
        is_skipped = directory in self._hidden_paths or bool(_SKIPPED_DIRECTORY.search(directory))
        return is_skipped and Path(directory) not in self.roots

    def _handle_entry_event(self, directory: str, name: str, mask: int) -> None:
        path = f"{directory}/{name}"
        if mask & Mask.ISDIR and not self._is_skipped(path):
            self._unscanned.add(path)
        if name.casefold() in _MARKER_NAMES and not (
            name == "HEAD" and directory in self.git_directories
        ):
            self.candidates.add(directory)
            self.has_changes = True
        if path in self.relevant_paths or directory in self.relevant_directories:
            self.has_changes = True
        if not name.endswith(".lock"):
            self._note_ref_change(path)
        if path == self._config_path and mask & (Mask.MOVED_TO | Mask.MODIFY):
            now = time.monotonic()
            self._is_config_contested |= now - self._config_written_at < _RACE_SECONDS
            self._config_written_at = now

    def _scan_directory(self, directory: str) -> list[str]:
        """Watch and list `directory`, and return its subdirectories."""
        flags = os.O_RDONLY | os.O_DIRECTORY | os.O_NOFOLLOW
        try:
            descriptor = os.open(directory, flags)
        except PermissionError:
            if os.access(directory, os.X_OK):  # git can enter it without listing it
                files.add_owner_permissions(None, directory, stat.S_IRUSR)
            descriptor = os.open(directory, flags)
        try:
            try:
                if self.watcher:
                    watch_id = self.watcher.add_watch(descriptor, b".", _DIRECTORY_MASK)
                    self._directories[watch_id] = directory
                else:
                    self._unwatched.add(directory)
            except PermissionError:
                return []  # nothing can enter it, and a change of its mode is an event
            except OSError:
                self._unwatched.add(directory)
            subdirectories = []
            with os.scandir(descriptor) as entries:
                for entry in entries:
                    if entry.name.casefold() in _MARKER_NAMES:
                        self.candidates.add(directory)
                        self.has_changes = True
                    if entry.is_dir(follow_symlinks=False):
                        subdirectories.append(f"{directory}/{entry.name}")
            self.has_changes |= directory in self.relevant_paths
            self._note_ref_change(directory)
            return subdirectories
        finally:
            os.close(descriptor)
