"""Compares paths on disk with the manifest, updates the manifest and reports the differences."""

import os
import sqlite3
import stat
from collections.abc import Callable, Iterable
from contextlib import suppress
from typing import NamedTuple, Protocol

from workbridge.worker.history.checkout.git_files import parse_git_path
from workbridge.worker.history.checkout.ignore import RULE_FILE_NAMES, is_rule_file
from workbridge.worker.history.checkout.states import (
    ABSENT,
    EXTERNAL_GIT,
    LANES_DIRECTORY,
    ROOT_PARENT,
    Change,
    Kind,
    State,
    iterate_ancestors,
    join_path,
    split_path,
)
from workbridge.worker.history.checkout.tree import (
    MISSING_ERRORS,
    Tree,
    get_signature,
    is_recently_changed,
)
from workbridge.worker.history.recording.tracker import ChangeTracker
from workbridge.worker.history.store.contents import ContentHasher, ContentStore, ContentWriter
from workbridge.worker.history.store.database import insert_rows

_MAX_PATH_BYTES = 4096
_BATCH_ROWS = 2000
_SELECT_ROWS = (
    "SELECT name, kind, mode, size, digest, signature FROM manifest"
    " WHERE checkout_id = ? AND directory = ?"
)


class _Row(NamedTuple):
    state: State
    signature: bytes | None = None
    """None if the next scan must read the file whatever `stat` says."""


_NO_ROW = _Row(ABSENT)


class ScanOwner(Protocol):
    def check_open(self) -> None: ...
    def is_ignored(self, directory: bytes) -> bool: ...
    def set_rule_file(
        self, path: bytes, state: State, tracked_directories: set[bytes] | None
    ) -> None: ...


type ChangeWriter = Callable[[sqlite3.Connection, list[Change]], None]


def read_rule_files(store: ContentStore, checkout_id: int) -> dict[bytes, State]:
    rows = store.database.query(
        "SELECT directory, name, kind, mode, size, digest FROM manifest"
        " WHERE checkout_id = ? AND name IN (?, ?, ?, ?)",
        checkout_id,
        *RULE_FILE_NAMES,
    )
    files = {join_path(directory, name): State(*state) for directory, name, *state in rows}
    return {path: state for path, state in files.items() if is_rule_file(path)}


def count_lane_paths(store: ContentStore, checkout_id: int) -> int:
    [(path_count,)] = store.database.query(
        "SELECT count(*) FROM manifest WHERE checkout_id = ? AND directory > ? AND directory < ?",
        checkout_id,
        LANES_DIRECTORY + b"/",
        LANES_DIRECTORY + b"0",  # The character after the slash.
    )
    return int(path_count)


class Scanner:
    """One scan. Each batch of manifest rows is committed together with its changes.

    A *baseline* scan adds files to the manifest without reporting them as created. It is used for
    the first snapshot, and below a directory that was ignored or unreadable.
    """

    def __init__(
        self,
        checkout_id: int,
        tree: Tree,
        store: ContentStore,
        tracker: ChangeTracker,
        owner: ScanOwner,
        write_changes: ChangeWriter,
    ) -> None:
        self.unreadable_directories: list[bytes] = []
        """The recorded directories whose mode changed and whose entries could not be compared."""
        self.unstored_sizes: dict[bytes, int] = {}
        """The size of each file that has no copy because the disk is full."""
        self._checkout_id = checkout_id
        self._tree = tree
        self._database = store.database
        self._writer = ContentWriter(store)
        self._tracker = tracker
        self._owner = owner
        self._write_changes = write_changes
        self._dirty_paths: dict[bytes, bool] = {}
        self._pending_directories: list[tuple[bytes, _Row, os.stat_result, bool]] = []
        self._baselined_directories: list[tuple[bytes, State, State]] = []
        self._updated_rows: list[tuple[object, ...]] = []
        self._deleted_rows: list[tuple[object, ...]] = []
        self._changes: list[Change] = []

    def scan_paths(self, dirty_paths: dict[bytes, bool], *, is_baseline: bool) -> None:
        """Scan the result of `ChangeTracker.collect_dirty_paths`."""
        self._dirty_paths = dirty_paths
        listed_directories = {ROOT_PARENT: True}
        # The ignore rules of a directory are read before its subdirectories are classified.
        for path in sorted(dirty_paths, key=_get_scan_order):
            if any(ancestor in dirty_paths for ancestor in iterate_ancestors(path)):
                continue
            directory = split_path(path)[0]
            if directory not in listed_directories:
                parent_kind = self._read_row(directory).state.kind
                listed_directories[directory] = parent_kind == Kind.DIRECTORY
            if listed_directories[directory]:
                self._visit_path(path, self._read_row(path), is_baseline)
                while self._pending_directories:
                    self._visit_directory(*self._pending_directories.pop())
        # Last, so that an interrupted baseline resumes as a baseline.
        for path, before, after in self._baselined_directories:
            self._store_row(path, _Row(after), before._replace(kind=after.kind, digest=b""), False)
        self._baselined_directories.clear()
        self._flush_batch()

    def read_states(self, paths: Iterable[bytes]) -> dict[bytes, State]:
        """Return the manifest's state of each of `paths`."""
        return {path: self._read_row(path).state for path in paths}

    def reclassify_directories(self) -> None:
        """Apply changed ignore rules. This reports no changes."""
        rows = self._database.query(
            "SELECT directory, name, kind FROM manifest INDEXED BY manifest_directories"
            " WHERE checkout_id = ? AND kind IN (3, 5) AND directory != ?",
            self._checkout_id,
            ROOT_PARENT,
        )
        included: dict[bytes, bool] = {}
        ignored: set[bytes] = set()
        for path, kind in sorted((join_path(row[0], row[1]), row[2]) for row in rows):
            if ignored and not ignored.isdisjoint(iterate_ancestors(path)):
                continue
            if not self._owner.is_ignored(path):
                if kind == Kind.IGNORED_DIRECTORY:
                    included[path] = False
            elif kind == Kind.DIRECTORY:
                with suppress(PermissionError):  # Below an unreadable directory, it stays recorded.
                    if status := self._tree.get_status(path):
                        state = self._describe_ignored_directory(path, status)
                        self._store_row(path, _Row(state), ABSENT, True)
                        self._remove_children(path, True)
                        ignored.add(path)
        self._flush_batch()
        if ignored:
            self._tracker.unwatch_directories(ignored)
        self.scan_paths(included, is_baseline=True)

    def _visit_path(self, path: bytes, row: _Row, is_baseline: bool) -> None:
        try:
            status = self._tree.get_status(path)
        except PermissionError:
            return  # The scan of the parent directory reports this.
        if status is None and path in (b"", EXTERNAL_GIT):
            # Recording an unmounted root as a deletion of everything would be wrong.
            raise FileNotFoundError(f"{self._tree.roots[path]} is missing or behind a symlink")
        if status and stat.S_ISDIR(status.st_mode):
            self._pending_directories.append((path, row, status, is_baseline))
            return
        if row.state.is_directory:
            self._remove_children(path, is_baseline or row.state.kind != Kind.DIRECTORY)
        git_path = parse_git_path(path)
        if status is None or (git_path and git_path.is_temporary):
            if row is not _NO_ROW:
                self._store_row(path, _NO_ROW, row.state, is_baseline)
            return
        is_object = git_path is not None and git_path.is_object
        if not is_object and stat.S_ISREG(status.st_mode):
            directory, name = split_path(path)
            self._tracker.watch_file(self._tree.open_directory(directory), name, path)
        signature = get_signature(status)
        is_written = self._dirty_paths.get(path)
        if signature == row.signature and not is_written:
            return
        must_reread = is_recently_changed(status)
        is_touched_object = is_object and is_written is False and row.state.kind == Kind.FILE
        if is_touched_object and status.st_size == row.state.size:
            # Git updates the mtime of a pack whenever it would write an object that is in it.
            state = row.state._replace(mode=status.st_mode & 0o1777)
        else:
            state = self._tree.capture_state(path, status, self._writer)
        if state.kind == Kind.UNSTORED_FILE:
            must_reread, self.unstored_sizes[path] = True, state.size
        is_unchanged = row.state.kind in (Kind.UNSTORED_FILE, Kind.TOO_LARGE_FILE) and (
            row.state.digest == signature
        )
        new_row = _Row(state, None if must_reread else signature)
        if new_row != row:
            self._store_row(path, new_row, row.state, is_baseline or is_unchanged)

    def _visit_directory(
        self, path: bytes, row: _Row, status: os.stat_result, is_baseline: bool
    ) -> None:
        self._owner.check_open()
        before = row.state
        was_listed = before.kind == Kind.DIRECTORY
        state = State(Kind.DIRECTORY, stat.S_IMODE(status.st_mode))
        names = None
        if not was_listed and self._owner.is_ignored(path):
            state = self._describe_ignored_directory(path, status)
        elif (names := self._list_directory(path, status)) is None:
            if not was_listed:
                state = state._replace(kind=Kind.UNREADABLE_DIRECTORY)
            elif state != before:
                self.unreadable_directories.append(path)
        if names is not None and before.is_directory and not was_listed:
            self._baselined_directories.append((path, before, state))
            is_baseline = True
        elif state != before:
            self._store_row(path, _Row(state), before, is_baseline)
        if names is None:
            return
        rows = self._read_children(path) if before.is_directory or is_baseline else {}
        if is_baseline and not rows:
            self._tree.read_ahead(path, names)
        names = [*(rows.keys() - names), *names]
        if b".git" in names:  # Popped first, since it holds the index and more rules.
            names.append(names.pop(names.index(b".git")))
        for name in names:
            self._visit_path(join_path(path, name), rows.get(name, _NO_ROW), is_baseline)

    def _describe_ignored_directory(self, path: bytes, status: os.stat_result) -> State:
        mode = stat.S_IMODE(status.st_mode)
        return State(Kind.IGNORED_DIRECTORY, mode, 0, self._tree.get_identity(path))

    def _list_directory(self, path: bytes, status: os.stat_result) -> list[bytes] | None:
        if len(path) > _MAX_PATH_BYTES:
            return None
        try:
            self._tracker.watch_directory(self._tree.open_directory(path), status.st_dev, path)
            return self._tree.list_directory(path)
        except OSError as error:
            if error.errno in MISSING_ERRORS:
                return []  # Replaced since `lstat`. The next scan records the replacement.
            if isinstance(error, PermissionError):
                return None
            raise

    def _remove_children(self, path: bytes, is_baseline: bool) -> None:
        directories = [path]
        removed_directories = []
        while directories:
            directory = directories.pop()
            for name, row in self._read_children(directory).items():
                child = join_path(directory, name)
                if row.state.is_directory:
                    removed_directories.append((child, row.state))
                    if row.state.kind == Kind.DIRECTORY:
                        directories.append(child)
                else:
                    self._store_row(child, _NO_ROW, row.state, is_baseline)
        # Children first, so that a crash between batches leaves no row without a parent.
        for child, state in reversed(removed_directories):
            self._store_row(child, _NO_ROW, state, is_baseline)

    def _read_row(self, path: bytes) -> _Row:
        statement = _SELECT_ROWS + " AND name = ?"
        rows = self._database.query(statement, self._checkout_id, *split_path(path))
        return _Row(State(*rows[0][1:5]), rows[0][5]) if rows else _NO_ROW

    def _read_children(self, path: bytes) -> dict[bytes, _Row]:
        rows = self._database.query(_SELECT_ROWS, self._checkout_id, path)
        return {row[0]: _Row(State(*row[1:5]), row[5]) for row in rows}

    def _store_row(self, path: bytes, row: _Row, before: State, is_baseline: bool) -> None:
        directory, name = split_path(path)
        if row.state.kind == Kind.ABSENT:
            self._deleted_rows.append((self._checkout_id, directory, name))
        else:
            self._updated_rows.append(
                (self._checkout_id, directory, name, *row.state, row.signature)
            )
        if row.state != before:
            if not is_baseline:
                self._changes.append(Change(path, before, row.state))
            if name in RULE_FILE_NAMES and is_rule_file(path):
                self._writer.flush()
                tracked_directories = self._tree.index_directories.get(row.state.digest)
                self._owner.set_rule_file(path, row.state, tracked_directories)
        row_count = len(self._updated_rows) + len(self._deleted_rows)
        if row_count >= _BATCH_ROWS:
            self._flush_batch()

    def _flush_batch(self) -> None:
        if not self._updated_rows and not self._deleted_rows:
            return
        with self._writer.open_transaction() as connection:
            insert_rows(connection, "REPLACE INTO manifest", self._updated_rows)
            connection.executemany(
                "DELETE FROM manifest WHERE checkout_id = ? AND directory = ? AND name = ?",
                self._deleted_rows,
            )
            if self._changes:
                self._write_changes(connection, self._changes)
        self._updated_rows, self._deleted_rows, self._changes = [], [], []


class ReadOnlyScanner(Scanner):
    """Compares the whole checkout with the manifest, which needs no free disk space."""

    def __init__(
        self,
        checkout_id: int,
        tree: Tree,
        store: ContentStore,
        tracker: ChangeTracker,
        owner: ScanOwner,
    ) -> None:
        super().__init__(checkout_id, tree, store, tracker, owner, lambda *_: None)
        self._writer = ContentHasher(store)

    def find_changes(self, extra_paths: Iterable[bytes]) -> list[Change]:
        """Return the differences from the manifest, and each of `extra_paths` even if unchanged."""
        self.scan_paths(dict.fromkeys(self._tree.roots, False), is_baseline=False)
        states = self.read_states({*extra_paths} - {change.path for change in self._changes})
        return self._changes + [Change(path, state, state) for path, state in states.items()]

    def _store_row(self, path: bytes, row: _Row, before: State, is_baseline: bool) -> None:
        if row.state != before and not is_baseline:
            self._changes.append(Change(path, before, row.state))


def _get_scan_order(path: bytes) -> tuple[bool, int, bool, bytes]:
    is_git = parse_git_path(path) is not None
    return not is_git, path.count(b"/"), not path.endswith(b".gitignore"), path
