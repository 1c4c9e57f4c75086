"""Keeps one checkout's manifest current, and attributes each change to an operation."""

import os
import sqlite3
import threading
import time
from collections.abc import Collection
from contextlib import suppress
from functools import partial
from pathlib import Path

import msgspec

from workbridge import clock
from workbridge.worker.history.checkout.ignore import IgnoreRules, RuleContext
from workbridge.worker.history.checkout.states import (
    LANES_DIRECTORY,
    Change,
    State,
    combine_changes,
)
from workbridge.worker.history.checkout.tree import Tree, get_git_directories, get_roots
from workbridge.worker.history.models import (
    ChangeSummary,
    Checkout,
    EngineSettings,
    EntryExpiredError,
    StorageError,
)
from workbridge.worker.history.patch import format_warning, summarize_changes
from workbridge.worker.history.recording.attribution import (
    Recording,
    load_interrupted_recordings,
    log_changes,
)
from workbridge.worker.history.recording.backlog import Backlog, Interval
from workbridge.worker.history.recording.scanner import (
    ChangeWriter,
    ReadOnlyScanner,
    Scanner,
    count_lane_paths,
    read_rule_files,
)
from workbridge.worker.history.recording.tracker import ChangeTracker, WatchBudget
from workbridge.worker.history.store.contents import ContentStore, ContentWriter
from workbridge.worker.history.store.entries import (
    ChangeLog,
    Entry,
    RecordedOperation,
)
from workbridge.worker.history.undo.restore import Restorer

STORAGE_ERRORS = (OSError, sqlite3.Error, StorageError)
_NO_CHANGES = ChangeSummary()


def describe_error(error: Exception) -> str:
    text = str(error)
    is_disk_full = "disk is full" in text or "No space left" in text or "quota exceeded" in text
    return "disk full" if is_disk_full else text


class Recorder:
    """The caller holds `lock` for every method."""

    def __init__(
        self,
        checkout: Checkout,
        settings: EngineSettings,
        store: ContentStore,
        budget: WatchBudget,
        marker_directory: Path,
        repository_recordings: set[Recording],
    ) -> None:
        [(self.checkout_id, self.has_snapshot)] = store.database.query(
            "INSERT INTO checkouts (key, root, last_seen_at) VALUES (?, ?, ?)"
            " ON CONFLICT DO UPDATE SET last_seen_at = excluded.last_seen_at"
            " RETURNING id, has_snapshot",
            checkout.key,
            bytes(checkout.root),
            clock.get_time(),
        )
        self.lock = threading.Lock()
        self.checkout = checkout
        self.store = store
        self.log = ChangeLog(store.database, self.checkout_id)
        self.active: dict[str, Recording] = {}
        self.last_used_at = time.monotonic()
        self.is_closed = False
        self.is_closing = False
        """Set without the lock, to abort a scan."""
        self.has_interrupted_undo = True
        self._settings = settings
        self._repository_recordings = repository_recordings
        self._rules: IgnoreRules | None = None
        self._applied_rules: frozenset[IgnoreRules] = frozenset()
        self._owns_rules = False
        self._excludes_lanes = False
        self._unstored_sizes: dict[bytes, int] = {}
        marker_path = marker_directory / str(self.checkout_id)
        self._marker_descriptor = os.open(marker_path, os.O_CREAT | os.O_RDWR, 0o600)
        # Operations that have ended, but whose last changes are not recorded yet.
        self._ended = load_interrupted_recordings(self.log, marker_path)
        self._backlog = Backlog[Recording]()
        self.tracker = ChangeTracker(get_roots(checkout), budget)

    def open_tree(self) -> Tree:
        return Tree(self.checkout, self._settings)

    def try_begin(self, operation: RecordedOperation) -> bool:
        if self._unstored_sizes or self._rules not in self._applied_rules or not self._is_current():
            return False
        self._add_recording(Recording(operation, self._rules))
        return True

    def begin(self, operation: RecordedOperation) -> None:
        recording = Recording(operation)
        try:
            self.synchronize()
        except STORAGE_ERRORS as error:
            self._extend_backlog()
            if self._backlog.has_missed_scan:
                recording.warnings.append(f"not recorded: {describe_error(error)}")
        recording.rules = self._rules
        self._add_recording(recording)

    def try_finish(self, operation_id: str) -> ChangeSummary | None:
        recording = self.active.get(operation_id)
        if recording is None:
            return _NO_CHANGES
        if recording.entry_id or recording.warnings or not self._is_current():
            return None
        remaining_rules = {other.rules for other in self.active.values() if other is not recording}
        if self._applied_rules != remaining_rules | {self._rules}:
            return None
        self._remove_recording(recording)
        return _NO_CHANGES

    def finish(self, operation_id: str) -> ChangeSummary:
        recording = self.active.get(operation_id)
        if recording is None:
            return _NO_CHANGES
        try:
            self._record_changes(())
            summary = self._finish_recording(recording)
        except STORAGE_ERRORS as error:
            warning = f"not recorded: {describe_error(error)}"
            summary = ChangeSummary(warnings=(warning,))
            if not self.is_closing:  # Otherwise a restart records it as interrupted.
                self._extend_backlog()
                recording.is_writer = False
            if recording.is_writer or recording.entry_id or recording.has_backlog:
                self._ended.append(recording)
        self._remove_recording(recording)
        with suppress(*STORAGE_ERRORS):  # The next scan retries.
            self._apply_rules()
        return summary

    def synchronize(self, recorded_paths: Collection[bytes] = ()) -> None:
        """Record all changes so far, except those to `recorded_paths`, which an undo has logged."""
        self._record_changes(recorded_paths)
        self._apply_rules()

    def finish_entry(
        self, entry_id: int, status: str, *, overlapped: bool, warnings: list[str]
    ) -> ChangeSummary:
        entry = self.log.get_entry(entry_id)
        summary = self.summarize_entry(entry, overlapped=overlapped, warnings=warnings)
        self.log.finish_entry(entry, status, summary)
        return summary

    def summarize_entry(
        self, entry: Entry, *, overlapped: bool, warnings: list[str]
    ) -> ChangeSummary:
        """This needs no lock."""
        changes = combine_changes(self.log.iterate_changes(entry))
        return summarize_changes(self.store, changes, overlapped=overlapped, warnings=warnings)

    def close(self) -> None:
        if not self.is_closed:
            self.is_closed = True
            self._repository_recordings.difference_update(self.active.values())
            self.active.clear()
            self.tracker.close()
            os.close(self._marker_descriptor)

    def touch_marker(self) -> None:
        """Let a restart know that the active operations were running. This needs no lock."""
        if self.active:
            with suppress(OSError):
                os.utime(self._marker_descriptor)

    def check_open(self) -> None:
        if self.is_closing:
            raise StorageError("the checkout's history was closed")

    def is_ignored(self, directory: bytes) -> bool:
        """A directory is recorded if the current rules or a running operation's include it."""
        if self._excludes_lanes and directory == LANES_DIRECTORY:
            return True
        return all(rules.is_ignored(directory) for rules in self._get_effective_rules())

    def set_rule_file(
        self, path: bytes, state: State, tracked_directories: set[bytes] | None
    ) -> None:
        rules = self._get_rules()
        if not self._owns_rules:  # Running operations keep the rules that they began with.
            rules = self._rules = rules.copy()
            self._owns_rules = True
        rules.set_file(path, state, tracked_directories)

    def _get_rules(self) -> IgnoreRules:
        if self._rules is None:
            context = RuleContext(
                self._read_rule_file,
                self._settings.global_ignore_rules,
                frozenset(map(os.fsencode, self.checkout.excluded_directories)),
                bytes(self.checkout.root),
                *get_git_directories(self.checkout),
            )
            self._rules = IgnoreRules(context, read_rule_files(self.store, self.checkout_id))
        return self._rules

    def _read_rule_file(self, digest: bytes) -> bytes:
        try:
            return self.store.read_bytes(digest)
        except EntryExpiredError:
            return b""  # A job can outlive the retention of the rules that it began with.

    def _get_effective_rules(self) -> frozenset[IgnoreRules]:
        recordings = (*self._ended, *self.active.values())
        for recording in recordings:
            recording.rules = recording.rules or self._get_rules()
        return frozenset({self._get_rules(), *(item.rules for item in recordings if item.rules)})

    def _is_current(self) -> bool:
        return not self._ended and not self.has_interrupted_undo and self.tracker.is_clean()

    def _add_recording(self, recording: Recording) -> None:
        for other in self.active.values():
            other.overlapped = recording.overlapped = True
        recording.root = self.checkout.root
        self._repository_recordings.add(recording)
        for other in self._repository_recordings.copy() - {recording, *self.active.values()}:
            other.concurrent_roots.add(recording.root)
            recording.concurrent_roots.add(other.root)
        self.active[recording.operation.operation_id] = recording
        self._write_marker()

    def _remove_recording(self, recording: Recording) -> None:
        del self.active[recording.operation.operation_id]
        self._repository_recordings.discard(recording)
        self._write_marker()

    def _finish_recording(self, recording: Recording) -> ChangeSummary:
        if recording.entry_id is None:
            return ChangeSummary(warnings=tuple(recording.warnings))
        return self.finish_entry(
            recording.entry_id,
            recording.final_status,
            overlapped=recording.overlapped,
            warnings=recording.warnings,
        )

    def _write_marker(self) -> None:
        """Save the unfinished operations for a restart, with one `write` and no `fsync`."""
        self.last_used_at = time.monotonic()
        # A restart loses the backlog, and must not attribute its changes to the last operation.
        writers = self._list_writers() if self._backlog.is_empty else []
        operations = [item.operation for item in writers]
        # Without the marker, a restart records the operation's changes as external.
        with suppress(OSError):
            os.pwrite(self._marker_descriptor, msgspec.json.encode(operations) + b"\n", 0)

    def _resume_undo(self) -> None:
        for entry in self.log.list_unfinished_entries():
            if entry.status == "undoing":
                steps = list(self.log.iterate_changes(entry))
                with self.open_tree() as tree:
                    tree.open_directory(b"")
                    restorer = Restorer(tree, ContentWriter(self.store), entry.id)
                    failed_paths = restorer.resume_steps(steps)
                self.log.delete_changes(entry.first_sequence, failed_paths)
                self._scan({step.path for step in steps} - failed_paths)
                status = "interrupted" if failed_paths else "finished"
                self.finish_entry(entry.id, status, overlapped=False, warnings=[])
        self.has_interrupted_undo = False

    def _record_changes(self, recorded_paths: Collection[bytes]) -> None:
        self.check_open()
        if self.has_interrupted_undo:
            self._resume_undo()
        self._scan(recorded_paths)
        while self._ended:
            self._finish_recording(self._ended[0])
            del self._ended[0]
            self._write_marker()

    def _list_writers(self) -> list[Recording]:
        return [item for item in (*self._ended, *self.active.values()) if item.is_writer]

    def _select_writer(self) -> Recording | None:
        """Where operations overlap, a change is most likely the work of the one that began last."""
        writers = self._list_writers()
        return writers[-1] if writers and not self._backlog.has_missed_scan else None

    def _extend_backlog(self) -> None:
        """After a failed scan, attribute the changes since the previous scan in memory."""
        recording, changes = self._select_writer(), None
        self.tracker.release_watches()
        if self.has_snapshot:
            with suppress(*STORAGE_ERRORS), self.open_tree() as tree:
                scanner = ReadOnlyScanner(self.checkout_id, tree, self.store, self.tracker, self)
                changes = scanner.find_changes(self._backlog.paths)
        if changes is None:
            self._backlog.has_missed_scan = True
        else:
            interval = Interval(self.store.database.allocate_sequence(), recording)
            if self._backlog.add_interval(interval, changes) and recording:
                recording.has_backlog = True
        for ended in self._ended:
            ended.is_writer = False

    def _clear_backlog(self, scanner: Scanner, write_changes: ChangeWriter) -> None:
        """Log the paths that `scanner` did not report, since they have their old state again."""
        states = scanner.read_states(self._backlog.paths)
        changes = [
            Change(path, state, state)
            for path, state in states.items()
            if state == self._backlog.paths[path].manifest_state
        ]
        with self.store.database.open_transaction() as connection:
            write_changes(connection, changes)
        self._backlog = Backlog()
        self._write_marker()

    def _scan(self, recorded_paths: Collection[bytes]) -> None:
        recording = self._select_writer()
        self._get_effective_rules()
        self._owns_rules = False
        try:
            with self.open_tree() as tree:
                writer = partial(self._write_changes, tree, recording, recorded_paths)
                scanner = Scanner(self.checkout_id, tree, self.store, self.tracker, self, writer)
                dirty_paths = self._take_storable_paths() | self.tracker.collect_dirty_paths()
                scanner.scan_paths(dirty_paths, is_baseline=not self.has_snapshot)
                self._unstored_sizes |= scanner.unstored_sizes
                if not self._backlog.is_empty:
                    self._clear_backlog(scanner, writer)
            if not self.has_snapshot:
                statement = "UPDATE checkouts SET has_snapshot = 1 WHERE id = ?"
                self.store.database.query(statement, self.checkout_id)
                self.has_snapshot = True
        except BaseException:
            self._discard_scan_state()
            raise
        if recording and scanner.unreadable_directories:
            recording.warnings.append(format_warning("unreadable", scanner.unreadable_directories))

    def _take_storable_paths(self) -> dict[bytes, bool]:
        """Return, as dirty paths, the files without a copy for which the disk has space again."""
        free_bytes = self.store.get_free_bytes() if self._unstored_sizes else 0
        paths = {path: False for path, size in self._unstored_sizes.items() if size <= free_bytes}
        for path in paths:
            del self._unstored_sizes[path]
        return paths

    def _apply_rules(self) -> None:
        """Start or stop recording the directories that changed ignore rules affect."""
        # A directory that is no longer ignored can hold more rule files.
        while self.has_snapshot and (rules := self._get_effective_rules()) != self._applied_rules:
            self._owns_rules = False
            try:
                with self.open_tree() as tree:
                    writer = partial(self._write_changes, tree, None, ())
                    scan = Scanner(self.checkout_id, tree, self.store, self.tracker, self, writer)
                    scan.reclassify_directories()
                    self._unstored_sizes |= scan.unstored_sizes
            except BaseException:
                self._discard_scan_state()
                raise
            self._applied_rules = rules
        if self.tracker.full_scan_reason and not self._excludes_lanes:
            path_count = count_lane_paths(self.store, self.checkout_id)
            if path_count > self._settings.max_unwatched_lane_paths:
                self._excludes_lanes, self._applied_rules = True, frozenset()
                self.tracker.reset()  # The watches may suffice for the rest.
                self._apply_rules()

    def _discard_scan_state(self) -> None:
        """Forget what a failed scan read from inotify or wrote in a rolled-back transaction."""
        self.tracker.release_watches()
        self._rules = None
        self._applied_rules = frozenset()
        with suppress(sqlite3.Error):
            entry_ids = {
                entry.operation_id: entry.id for entry in self.log.list_unfinished_entries()
            }
            for recording in (*self._ended, *self.active.values()):
                recording.entry_id = entry_ids.get(recording.operation.operation_id)

    def _write_changes(
        self,
        tree: Tree,
        recording: Recording | None,
        recorded_paths: Collection[bytes],
        connection: sqlite3.Connection,
        changes: list[Change],
    ) -> None:
        current = Interval(self.store.database.allocate_sequence(), recording)
        changes = [change for change in changes if change.path not in recorded_paths]
        for interval, steps in self._backlog.split_changes(current, changes):
            log_changes(self.log, connection, tree, self.checkout, interval, steps)
