"""Detects that the owner has replaced a path that a sandbox mounts, or would mount.

A bind mount keeps the inode that it was created with, so such a change needs a new sandbox. The
paths are compared only after an inotify event, so most commands pay for one `poll`.
"""

import os
from contextlib import suppress

from workbridge.worker.sandbox.file_view import FileView, read_path_state
from workbridge.worker.watcher import Mask, Watcher, has_reliable_events

_ENTRY_EVENTS = Mask.CREATE | Mask.DELETE | Mask.MOVED_FROM | Mask.MOVED_TO
_ANY_NAME = b""


class _EntryWatcher:
    """Counts the changes of directory entries. Views share one, since inotify instances are few."""

    def __init__(self) -> None:
        self._watcher: Watcher | None = None
        self._entries: set[tuple[int, bytes]] = set()
        self._change_count = 0

    def get_change_count(self) -> int:
        if self._watcher and self._watcher.has_events():
            for watch_id, mask, name in self._watcher.read_events():
                entries = (watch_id, name), (watch_id, _ANY_NAME)
                if mask & (Mask.Q_OVERFLOW | Mask.UNMOUNT) or not self._entries.isdisjoint(entries):
                    self._change_count += 1
                    self._entries.clear()  # Each view that is still in use watches its own again.
        return self._change_count

    def watch_entries(self, directory: str, names: set[bytes]) -> bool:
        """Count the changes of `names` in `directory`. Return False if some may be missed."""
        try:
            self._watcher = self._watcher or Watcher()
            descriptor = os.open(directory, os.O_PATH | os.O_DIRECTORY)
            try:
                watch_id = self._watcher.add_watch(descriptor, b".", _ENTRY_EVENTS)
                self._entries.update((watch_id, name) for name in names)
                return has_reliable_events(descriptor)
            finally:
                os.close(descriptor)
        except FileNotFoundError, NotADirectoryError:
            return True  # its creation is an event in an ancestor
        except OSError:
            return False


_entry_watcher = _EntryWatcher()


class ViewMonitor:
    """Use it only on the event loop's thread."""

    def __init__(self, view: FileView) -> None:
        self._states = view.path_states
        self._checked_change_count: int | None = None
        self._polled_keys: list[tuple[str, bool]] = []
        """The keys of `_states` whose changes cause no event, as on NFS."""

    def is_outdated(self) -> bool:
        """Whether a path differs from its entry in `FileView.path_states`."""
        change_count = _entry_watcher.get_change_count()
        if change_count == self._checked_change_count:
            return any(read_path_state(*key) != self._states[key] for key in self._polled_keys)
        self._watch_paths()  # first, so that no change is missed between the two steps
        if any(read_path_state(*key) != state for key, state in self._states.items()):
            return True
        self._checked_change_count = change_count
        return False

    def _watch_paths(self) -> None:
        entries_by_key = {}
        lineages: dict[str, set[tuple[str, bytes]]] = {}
        names_by_directory: dict[str, set[bytes]] = {}
        for path, includes_entries in self._states:
            entries = _list_traversed_entries(path, lineages)
            if includes_entries:
                entries = entries | {(path, _ANY_NAME)}
            entries_by_key[path, includes_entries] = entries
            for directory, name in entries:
                names_by_directory.setdefault(directory, set()).add(name)
        unwatched_directories = {
            directory
            for directory, names in names_by_directory.items()
            if not _entry_watcher.watch_entries(directory, names)
        }
        self._polled_keys = [
            key
            for key, entries in entries_by_key.items()
            if any(directory in unwatched_directories for directory, _ in entries)
        ]


def _list_traversed_entries(
    path: str, cache: dict[str, set[tuple[str, bytes]]]
) -> set[tuple[str, bytes]]:
    """Return the (directory, name) pairs that resolving `path` looks up."""
    if path not in cache:
        cache[path] = entries = set()  # stored first, which ends a symlink loop
        directory, name = os.path.split(path)
        if directory != path:
            entries |= {(directory, os.fsencode(name)), *_list_traversed_entries(directory, cache)}
            with suppress(OSError):
                target = os.readlink(path)
                target = os.path.join(os.path.realpath(directory), target)
                entries |= _list_traversed_entries(target, cache)
    return cache[path]
