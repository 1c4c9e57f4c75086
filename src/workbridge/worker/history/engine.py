"""The `History` class, which is the whole public API."""

import dataclasses
import itertools
import os
import threading
import time
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from pathlib import Path
from weakref import WeakValueDictionary

from workbridge import clock
from workbridge.worker.history.checkout.states import combine_changes
from workbridge.worker.history.checkout.tree import get_hash_name
from workbridge.worker.history.models import (
    ChangeSummary,
    Checkout,
    CheckoutBusyError,
    CheckoutStatus,
    Diff,
    EngineSettings,
    EntryNotFoundError,
    HistoryEntry,
    ReadPredicate,
    Requester,
    StorageError,
    UndoOutcome,
    UndoPolicy,
)
from workbridge.worker.history.patch import build_diff
from workbridge.worker.history.recording.attribution import Recording
from workbridge.worker.history.recording.recorder import (
    STORAGE_ERRORS,
    Recorder,
    describe_error,
)
from workbridge.worker.history.recording.tracker import WatchBudget
from workbridge.worker.history.store import retention
from workbridge.worker.history.store.contents import ContentStore
from workbridge.worker.history.store.database import HistoryDatabase
from workbridge.worker.history.store.entries import Entry, RecordedOperation, is_selected
from workbridge.worker.history.undo.transaction import run_undo
from workbridge.worker.watcher import get_watch_limit

_MAX_SUMMARY_LENGTH = 1000
_MAINTENANCE_LOCK_TIMEOUT = 0.5


@contextmanager
def _translate_errors(action: str) -> Iterator[None]:
    try:
        yield
    except StorageError:
        raise
    except STORAGE_ERRORS as error:
        raise StorageError(f"History could not {action}: {describe_error(error)}") from error


def _build_operation(
    operation_id: str, principal: str, kind: str, summary: str
) -> RecordedOperation:
    summary = summary[:_MAX_SUMMARY_LENGTH].encode(errors="replace").decode()
    return RecordedOperation(operation_id, principal, kind, summary, time.time())


def _encode_paths(paths: Sequence[str] | None) -> list[bytes] | None:
    if not paths:
        return None
    encoded_paths = [os.fsencode(os.path.normpath(path)) for path in paths]
    for path, encoded in zip(paths, encoded_paths, strict=True):
        if encoded.split(b"/")[0] in (b"", b".."):
            raise ValueError(f"paths must be relative and inside the checkout, but got {path!r}")
    return None if b"." in encoded_paths else encoded_paths


class History:
    """The history of all checkouts of one worker, stored in `state_directory / "history"`.

    Every method is thread-safe. `try_begin`, `try_finish` and `get_status` never wait for a lock
    or the database. All other methods block. `key` is that of a checkout given to `add_checkout`.
    """

    def __init__(self, state_directory: Path, settings: EngineSettings | None = None) -> None:
        """Open or create the store. Raises `StorageError`, for example for a newer format."""
        self._settings = settings or EngineSettings()
        directory = state_directory / "history"
        self._marker_directory = directory / "active"
        with _translate_errors(f"open {directory}"):
            for path in (state_directory, directory, directory / "contents", directory / "active"):
                path.mkdir(0o700, parents=True, exist_ok=True)
            database = HistoryDatabase(directory / "history.db")
        self._store = ContentStore(database, directory / "contents", self._settings.min_free_bytes)
        max_watches = self._settings.max_watches
        self._budget = WatchBudget(
            get_watch_limit() * 2 // 3 if max_watches is None else max_watches
        )
        self._lock = threading.Lock()
        self._recorders: dict[str, Recorder] = {}
        self._repository_recordings = WeakValueDictionary[Path, set[Recording]]()
        self._has_garbage = True

    def add_checkout(self, checkout: Checkout) -> None:
        """Register `checkout`, without scanning it. Calling this again is harmless.

        History is stored by key and root, so a key with another root starts an empty history.
        """
        with self._lock, _translate_errors(f"add the checkout {checkout.key}"):
            if recorder := self._recorders.get(checkout.key):
                if recorder.checkout == checkout:
                    return
                self._close_recorder(checkout.key)
            repository = (
                checkout.common_directory or checkout.git_directory or checkout.root / ".git"
            )
            self._recorders[checkout.key] = Recorder(
                checkout,
                self._settings,
                self._store,
                self._budget,
                self._marker_directory,
                self._repository_recordings.setdefault(repository, set()),
            )

    def prepare_checkout(self, key: str) -> None:
        """Take the first snapshot, or after a restart, finish interrupted work and rescan.

        Call it in the background after `add_checkout`. Otherwise the first `begin` does this work.
        """
        recorder = self._get_recorder(key)
        with recorder.lock, _translate_errors(f"scan the checkout {key}"):
            recorder.synchronize()

    def remove_checkout(self, key: str) -> None:
        """Delete the history of `key`, registered or not. `run_maintenance` frees its contents."""
        with self._lock, _translate_errors(f"remove the checkout {key}"):
            self._close_recorder(key)
            self._delete_checkouts("key = ?", key)

    def close_checkout(self, key: str) -> None:
        """Stop recording `key`, and keep its history."""
        with self._lock:
            self._close_recorder(key)

    def get_status(self, key: str) -> CheckoutStatus | None:
        """Return the state of recording, or None if `key` is not registered."""
        if recorder := self._recorders.get(key):
            return CheckoutStatus(bool(recorder.has_snapshot), recorder.tracker.full_scan_reason)
        return None

    def try_begin(
        self, key: str, operation_id: str, principal: str, kind: str, summary: str
    ) -> bool:
        """Do `begin` if that needs no scan. Return False if the caller must call `begin`."""
        recorder = self._recorders.get(key)
        if recorder is None or not recorder.lock.acquire(blocking=False):
            return False
        try:
            return recorder.try_begin(_build_operation(operation_id, principal, kind, summary))
        finally:
            recorder.lock.release()

    def begin(self, key: str, operation_id: str, principal: str, kind: str, summary: str) -> None:
        """Record external changes and fix the ignore rules, before a mutating operation starts.

        `kind` and `summary` are shown by `list_changes`. A failure to record is not raised: it is
        a warning in the result of `finish`.
        """
        recorder = self._get_recorder(key)
        with recorder.lock:
            if not recorder.is_closed:
                recorder.begin(_build_operation(operation_id, principal, kind, summary))

    def try_finish(self, key: str, operation_id: str) -> ChangeSummary | None:
        """Do `finish` if nothing changed. Return None if the caller must call `finish`."""
        recorder = self._recorders.get(key)
        if recorder is None or not recorder.lock.acquire(blocking=False):
            return None
        try:
            return recorder.try_finish(operation_id)
        finally:
            recorder.lock.release()

    def finish(self, key: str, operation_id: str) -> ChangeSummary:
        """Record the operation's changes, after its last process is gone.

        A failure to record is a warning in the result. An unknown operation has no changes.
        """
        recorder = self._recorders.get(key)
        if recorder is None:
            return ChangeSummary()
        with recorder.lock:
            return recorder.finish(operation_id)

    def list_changes(
        self, key: str, caller: Requester, *, limit: int = 50, can_read: ReadPredicate | None = None
    ) -> list[HistoryEntry]:
        """Return the operations that changed something and that `caller` may see, latest first."""
        recorder = self._get_recorder(key)
        with _translate_errors("list changes"):
            entries = itertools.islice(recorder.log.iterate_entries(caller), limit)
            return [_describe_entry(recorder, *item, can_read) for item in entries]

    def diff(
        self,
        key: str,
        caller: Requester,
        operation_id: str | None = None,
        *,
        since: bool = False,
        paths: Sequence[str] | None = None,
        stat_only: bool = False,
        cursor: int = 0,
        max_files: int = 10_000,
        max_bytes: int = 4 * 2**20,
        can_read: ReadPredicate | None = None,
    ) -> Diff:
        """Return what an operation changed, by default the latest one that `caller` may see.

        `since` extends the diff to the present. `paths` are files or directories; one outside the
        checkout raises `ValueError`. A page starts at `cursor`, and is within `max_files` and
        `max_bytes`. A file that is larger than that, or that `can_read` rejects, is omitted.

        Raises `EntryNotFoundError`, `EntryExpiredError`, `ForbiddenError` or `StorageError`.
        """
        recorder = self._get_recorder(key)
        selected_paths = _encode_paths(paths)
        log = recorder.log
        with _translate_errors("build the diff"), ExitStack() as stack:
            if since:
                stack.enter_context(recorder.lock)
                recorder.synchronize()
            entry = log.select_entry(
                caller, operation_id, selected_paths, since=since, for_undo=False
            )
            source = (
                (change for _, change in log.iterate_log_since(entry))
                if since
                else log.iterate_changes(entry)
            )
            changes = combine_changes(
                change for change in source if is_selected(change.path, selected_paths)
            )
            stack.close()
            # Retention may have run since the entry was selected.
            log.select_entry(caller, entry.operation_id, None, since=False, for_undo=False)
            with recorder.open_tree() as tree:
                hash_name = get_hash_name(tree, recorder.checkout)
            summary = entry.change_summary
            return build_diff(
                self._store,
                entry.operation_id,
                changes,
                can_read=can_read,
                stat_only=stat_only,
                cursor=cursor,
                max_files=max_files,
                max_bytes=max_bytes,
                overlapped=summary is None or summary.overlapped,
                hash_name=hash_name,
            )

    def undo(
        self,
        key: str,
        caller: Requester,
        operation_id: str | None = None,
        *,
        undo_operation_id: str,
        since: bool = False,
        paths: Sequence[str] | None = None,
        dry_run: bool = False,
        parent_operation_id: str | None = None,
        policy: UndoPolicy | None = None,
    ) -> UndoOutcome:
        """Revert an operation, by default the latest one that is neither undone nor an undo.

        The undo records itself as `undo_operation_id`: do not call `begin` or `finish` for it.
        `since` also reverts everything that followed. `parent_operation_id` is the running command
        that asked for the undo, if any. Paths that `policy` rejects are reported as protected.

        Raises the errors of `diff`, `UndoConflictError` or `CheckoutBusyError`.
        """
        recorder = self._get_recorder(key)
        selected_paths = _encode_paths(paths)
        with recorder.lock, _translate_errors("undo"):
            recorder.synchronize()
            entry = recorder.log.select_entry(
                caller, operation_id, selected_paths, since=since, for_undo=True
            )
            if entry.finished_at is None:
                raise CheckoutBusyError(f"Operation {entry.operation_id} is still running.")
            if since and recorder.active.keys() - {parent_operation_id}:
                raise CheckoutBusyError("`since` cannot be used while a job runs in this checkout.")
            summary = f"undo {'since ' if since else ''}{entry.operation_id}"
            return run_undo(
                recorder,
                _build_operation(undo_operation_id, caller.principal, "undo", summary),
                entry,
                since=since,
                paths=selected_paths,
                dry_run=dry_run,
                policy=policy,
            )

    def run_maintenance(self) -> None:
        """Apply retention and release idle watches. Call it about once a minute."""
        with self._lock, _translate_errors("apply retention"):
            for recorder in self._recorders.values():
                recorder.touch_marker()  # First, since the queries fail on a full disk.
            now = clock.get_time()
            for recorder in self._recorders.values():
                statement = "UPDATE checkouts SET last_seen_at = ? WHERE id = ?"
                self._store.database.query(statement, now, recorder.checkout_id)
                self._release_idle_watches(recorder)
            self._delete_checkouts("last_seen_at < ?", now - self._settings.max_age_seconds)
            sequence = retention.find_expired_sequence(self._store, self._settings)
            if sequence is None and not self._has_garbage:
                return
            with ExitStack() as stack:
                for recorder in self._recorders.values():
                    if not recorder.lock.acquire(timeout=_MAINTENANCE_LOCK_TIMEOUT):
                        return  # A long scan is in progress. The next call tries again.
                    stack.callback(recorder.lock.release)
                self._has_garbage = True
                if sequence is not None:
                    retention.expire_changes(self._store, sequence)
                retention.collect_garbage(self._store)
                self._has_garbage = False

    def abort_scans(self) -> None:
        """Make every running or later scan fail, so that its thread returns before `close`."""
        for recorder in list(self._recorders.values()):
            recorder.is_closing = True

    def close(self) -> None:
        """Abort scans and release everything. Unfinished operations become interrupted ones."""
        self.abort_scans()
        with self._lock:
            for key in list(self._recorders):
                self._close_recorder(key)
            self._store.database.close()

    def _get_recorder(self, key: str) -> Recorder:
        if recorder := self._recorders.get(key):
            return recorder
        raise EntryNotFoundError(f"History has no checkout with the key {key!r}.")

    def _close_recorder(self, key: str) -> None:
        if recorder := self._recorders.pop(key, None):
            recorder.is_closing = True
            with recorder.lock:
                recorder.close()

    def _delete_checkouts(self, condition: str, parameter: object) -> None:
        statement = f"SELECT id FROM checkouts WHERE {condition}"
        for (checkout_id,) in self._store.database.query(statement, parameter):
            retention.delete_checkout(self._store, self._marker_directory, checkout_id)
            self._has_garbage = True

    def _release_idle_watches(self, recorder: Recorder) -> None:
        if recorder.lock.acquire(blocking=False):
            idle_seconds = time.monotonic() - recorder.last_used_at
            if not recorder.active and idle_seconds >= self._settings.idle_seconds:
                recorder.tracker.reset()
            recorder.lock.release()


def _describe_entry(
    recorder: Recorder, entry: Entry, is_undone: bool, can_read: ReadPredicate | None
) -> HistoryEntry:
    changes = entry.change_summary or recorder.summarize_entry(entry, overlapped=True, warnings=[])
    if can_read:
        changes = dataclasses.replace(changes, paths=tuple(filter(can_read, changes.paths)))
    is_finished = entry.status == "finished"
    return HistoryEntry(
        operation_id=entry.operation_id,
        principal=entry.principal,
        kind=entry.kind,
        summary=entry.summary,
        started_at=entry.started_at,
        finished_at=entry.finished_at,
        status="finished" if is_finished else "interrupted" if entry.finished_at else "running",
        undone=is_undone,
        changes=changes,
    )
