"""One checkout's log of changes, and the entries that attribute them to operations.

A *change* is one path's state before and after. Changes are logged in batches, each with a
*sequence* number that is higher than all earlier ones. An *entry* is one operation's record, with
the range of sequence numbers that contains its changes.
"""

import sqlite3
import time
from collections.abc import Iterable, Iterator
from typing import NamedTuple

import msgspec

from workbridge import clock
from workbridge.worker.history.checkout.states import Change, State, is_within, to_public_path
from workbridge.worker.history.models import (
    ChangeSummary,
    EntryExpiredError,
    EntryNotFoundError,
    ForbiddenError,
    Requester,
)
from workbridge.worker.history.store.database import HistoryDatabase

# The entry id of the changes that no operation made.
EXTERNAL_ENTRY_ID = 0
_PAGE_ROWS = 2000


class RecordedOperation(msgspec.Struct):
    """An operation that has begun. It gets an entry with its first change."""

    operation_id: str
    principal: str
    kind: str
    summary: str
    started_at: float


class Entry(NamedTuple):
    id: int
    operation_id: str
    principal: str
    kind: str
    summary: str
    started_at: float
    finished_at: float | None
    status: str
    """`running`, `undoing`, `finished` or `interrupted`."""
    first_sequence: int
    last_sequence: int
    reverts_first_id: int | None
    """None unless this is an undo. An undo of only some paths reverts the empty range 0 to 0."""
    reverts_last_id: int | None
    changes: bytes | None
    """A `ChangeSummary`, as JSON. None until the entry is finished."""
    is_expired: int

    @property
    def change_summary(self) -> ChangeSummary | None:
        return msgspec.json.decode(self.changes, type=ChangeSummary) if self.changes else None


_SELECT_ENTRIES = f"SELECT {', '.join(Entry._fields)} FROM entries WHERE checkout_id = ?"


def is_selected(path: bytes, selected_paths: list[bytes] | None) -> bool:
    return selected_paths is None or any(
        is_within(to_public_path(path), selected) for selected in selected_paths
    )


class ChangeLog:
    def __init__(self, database: HistoryDatabase, checkout_id: int) -> None:
        self._database = database
        self._checkout_id = checkout_id

    def insert_entry(self, operation: RecordedOperation, status: str, sequence: int) -> int:
        [(entry_id,)] = self._database.query(
            "INSERT INTO entries (checkout_id, operation_id, principal, kind, summary, started_at,"
            " status, first_sequence, last_sequence) VALUES (?, ?, ?, ?, ?, ?, ?, ?, ?)"
            " RETURNING id",
            self._checkout_id,
            *msgspec.structs.astuple(operation),
            status,
            sequence,
            sequence,
        )
        return int(entry_id)

    def update_entry(self, entry_id: int, **columns: object) -> None:
        assignments = ", ".join(f"{name} = ?" for name in columns)
        statement = f"UPDATE entries SET {assignments} WHERE id = ?"
        self._database.query(statement, *columns.values(), entry_id)

    def extend_entry(self, entry_id: int, sequence: int) -> None:
        """Make the entry's range of sequence numbers include `sequence`."""
        self._database.query(
            "UPDATE entries SET first_sequence = min(first_sequence, ?),"
            " last_sequence = max(last_sequence, ?) WHERE id = ?",
            sequence,
            sequence,
            entry_id,
        )

    def finish_entry(self, entry: Entry, status: str, summary: ChangeSummary) -> None:
        changes = msgspec.json.encode(summary)
        self.update_entry(entry.id, status=status, finished_at=time.time(), changes=changes)

    def delete_entry(self, entry: Entry) -> None:
        """Delete an undo that was rolled back, with its changes."""
        with self._database.open_transaction() as connection:
            connection.execute("DELETE FROM entries WHERE id = ?", (entry.id,))
            connection.execute(
                "DELETE FROM changes WHERE checkout_id = ? AND sequence = ?",
                (self._checkout_id, entry.first_sequence),
            )

    def insert_changes(
        self, connection: sqlite3.Connection, entry_id: int, sequence: int, changes: list[Change]
    ) -> None:
        now = clock.get_time()
        connection.executemany(
            "INSERT INTO changes VALUES (?, ?, ?, ?, ?, ?, ?, ?, ?, ?, ?, ?, ?)",
            (
                (self._checkout_id, sequence, path, entry_id, now, *before, *after)
                for path, before, after in changes
            ),
        )

    def delete_changes(self, sequence: int, paths: Iterable[bytes]) -> None:
        with self._database.open_transaction() as connection:
            connection.executemany(
                "DELETE FROM changes WHERE checkout_id = ? AND sequence = ? AND path = ?",
                ((self._checkout_id, sequence, path) for path in paths),
            )

    def iterate_log(self, first_sequence: int, last_sequence: int) -> Iterator[tuple[int, Change]]:
        """Yield each change in a range of sequence numbers with its entry id, oldest first."""
        # The last (sequence, path) read. SQLite sorts the number 0 before every path, a BLOB.
        position: tuple[object, ...] = (first_sequence, 0)
        while True:
            rows = self._database.query(
                "SELECT * FROM changes WHERE checkout_id = ? AND (sequence, path) > (?, ?)"
                " AND sequence <= ? ORDER BY sequence, path LIMIT ?",
                self._checkout_id,
                *position,
                last_sequence,
                _PAGE_ROWS,
            )
            # Columns: checkout_id, sequence, path, entry_id, recorded_at, and the two states.
            for row in rows:
                yield row[3], Change(row[2], State(*row[5:9]), State(*row[9:]))
            if len(rows) < _PAGE_ROWS:
                return
            position = rows[-1][1:3]

    def iterate_log_since(self, entry: Entry) -> Iterator[tuple[int, Change]]:
        return self.iterate_log(entry.first_sequence, 2**62)

    def iterate_changes(self, entry: Entry) -> Iterator[Change]:
        log = self.iterate_log(entry.first_sequence, entry.last_sequence)
        return (change for entry_id, change in log if entry_id == entry.id)

    def was_written_by_operation(self, path: bytes, state: State) -> bool:
        """Whether the latest change that gave `path` the content of `state` is an operation's."""
        rows = self._list_changes_of(path)
        entry_ids = [entry_id for entry_id, _, digest in rows if digest == state.digest]
        return bool(entry_ids) and entry_ids[-1] != EXTERNAL_ENTRY_ID

    def has_outlasted_operations(self, path: bytes, state: State) -> bool:
        """Whether it is certain that `path` had the content of `state` while no operation ran."""
        rows = self._list_changes_of(path)
        if rows and rows[0][1] == state.digest:  # It is older than the log.
            return rows[0][0] == EXTERNAL_ENTRY_ID or not self.get_entry(rows[0][0]).is_expired
        last_digests = {entry_id: digest for entry_id, _, digest in rows}
        for entry_id, _, digest in rows:
            if digest != state.digest:
                continue
            if entry_id == EXTERNAL_ENTRY_ID:
                return True
            summary = self.get_entry(entry_id).change_summary
            if summary and not summary.overlapped and last_digests[entry_id] == digest:
                return True
        return False

    def _list_changes_of(self, path: bytes) -> list[tuple[int, bytes, bytes]]:
        """Return the entry id and both digests of each change of `path`, oldest first."""
        return self._database.query(
            "SELECT entry_id, before_digest, after_digest FROM changes"
            " WHERE checkout_id = ? AND path = ? ORDER BY sequence",
            self._checkout_id,
            path,
        )

    def get_entry(self, entry_id: int) -> Entry:
        return self._select_entries("AND id = ?", entry_id)[0]

    def list_unfinished_entries(self) -> list[Entry]:
        return self._select_entries("AND finished_at IS NULL")

    def has_entry(self, operation: RecordedOperation) -> bool:
        condition = "AND operation_id = ? AND started_at = ?"
        return bool(self._select_entries(condition, operation.operation_id, operation.started_at))

    def iterate_entries(self, caller: Requester) -> Iterator[tuple[Entry, bool]]:
        """Yield the entries that `caller` sees, latest change first, and whether each is undone."""
        reverted_ranges: list[range] = []
        position = 2**62
        while entries := self._select_entries(
            "AND last_sequence < ? AND NOT is_expired ORDER BY last_sequence DESC LIMIT 100",
            position,
        ):
            for entry in entries:
                is_undone = any(entry.id in ids for ids in reverted_ranges)
                if entry.reverts_first_id and entry.reverts_last_id and not is_undone:
                    reverted_ranges.append(range(entry.reverts_first_id, entry.reverts_last_id + 1))
                summary = entry.change_summary
                is_visible = caller.is_owner or entry.principal == caller.principal
                if is_visible and (summary is None or summary.has_changes):
                    yield entry, is_undone
            position = entries[-1].last_sequence

    def select_entry(
        self,
        caller: Requester,
        operation_id: str | None,
        paths: list[bytes] | None,
        *,
        since: bool,
        for_undo: bool,
    ) -> Entry:
        """Return the entry that a `diff` or an `undo` refers to, if `caller` may use it."""
        if operation_id is None:
            entry = self._find_latest_entry(caller, paths, for_undo)
        else:
            entry = self._find_entry(caller, operation_id)
        condition = "AND last_sequence >= ? AND principal != ? LIMIT 1"
        if (
            since
            and not caller.is_owner
            and self._select_entries(condition, entry.first_sequence, caller.principal)
        ):
            raise ForbiddenError(
                f"Another principal changed this checkout after operation {entry.operation_id}, "
                "so only the worker's owner may use `since`."
            )
        return entry

    def _find_entry(self, caller: Requester, operation_id: str) -> Entry:
        entries = self._select_entries(
            "AND operation_id = ? AND (? OR principal = ?) ORDER BY id DESC LIMIT 1",
            operation_id,
            caller.is_owner,
            caller.principal,
        )
        if not entries:
            raise EntryNotFoundError(
                f"History has no changes of operation {operation_id} in this checkout."
            )
        if entries[0].is_expired:
            raise EntryExpiredError(f"The changes of operation {operation_id} have expired.")
        return entries[0]

    def _find_latest_entry(
        self, caller: Requester, paths: list[bytes] | None, for_undo: bool
    ) -> Entry:
        for entry, is_undone in self.iterate_entries(caller):
            is_undo = entry.reverts_first_id is not None
            if entry.finished_at is None or (for_undo and (is_undone or is_undo)):
                continue
            changes = self.iterate_changes(entry)
            if paths is None or any(is_selected(change.path, paths) for change in changes):
                return entry
        scope = "this checkout" if paths is None else "these paths"
        action = "undo" if for_undo else "show"
        raise EntryNotFoundError(f"History has no operation to {action} in {scope}.")

    def _select_entries(self, condition: str, *parameters: object) -> list[Entry]:
        statement = f"{_SELECT_ENTRIES} {condition}"
        rows = self._database.query(statement, self._checkout_id, *parameters)
        return [Entry(*row) for row in rows]
