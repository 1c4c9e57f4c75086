"""The SQLite database that holds the history of all checkouts."""

import os
import sqlite3
import threading
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from itertools import batched, chain
from pathlib import Path
from typing import Any

from workbridge.worker.history.models import StorageError

FORMAT_VERSION = 1
_ROWS_PER_STATEMENT = 100

_SCHEMA = f"""
BEGIN;
CREATE TABLE checkouts (
    id INTEGER PRIMARY KEY AUTOINCREMENT,
    key TEXT NOT NULL, root BLOB NOT NULL,
    last_seen_at REAL NOT NULL,
    has_snapshot INTEGER NOT NULL DEFAULT 0,
    UNIQUE (key, root)
);
CREATE TABLE contents (
    digest BLOB NOT NULL UNIQUE,
    stored_bytes INTEGER NOT NULL,
    data BLOB
);
CREATE TABLE manifest (
    checkout_id INTEGER, directory BLOB, name BLOB,
    kind INTEGER, mode INTEGER, size INTEGER, digest BLOB,
    signature BLOB,
    PRIMARY KEY (checkout_id, directory, name)
) WITHOUT ROWID;
CREATE INDEX manifest_directories ON manifest (checkout_id, kind) WHERE kind IN (3, 5);
CREATE TABLE entries (
    id INTEGER PRIMARY KEY AUTOINCREMENT,
    checkout_id INTEGER NOT NULL,
    operation_id TEXT NOT NULL, principal TEXT NOT NULL, kind TEXT NOT NULL, summary TEXT NOT NULL,
    started_at REAL NOT NULL, finished_at REAL,
    status TEXT NOT NULL,
    first_sequence INTEGER NOT NULL, last_sequence INTEGER NOT NULL,
    reverts_first_id INTEGER, reverts_last_id INTEGER,
    changes BLOB,
    is_expired INTEGER NOT NULL DEFAULT 0
);
CREATE INDEX entries_by_operation ON entries (checkout_id, operation_id);
CREATE INDEX entries_by_sequence ON entries (checkout_id, last_sequence);
CREATE TABLE changes (
    checkout_id INTEGER, sequence INTEGER, path BLOB,
    entry_id INTEGER, recorded_at REAL,
    before_kind INTEGER, before_mode INTEGER, before_size INTEGER, before_digest BLOB,
    after_kind INTEGER, after_mode INTEGER, after_size INTEGER, after_digest BLOB,
    PRIMARY KEY (checkout_id, sequence, path)
) WITHOUT ROWID;
PRAGMA user_version = {FORMAT_VERSION};
COMMIT;
"""


def insert_rows(
    connection: sqlite3.Connection, statement: str, rows: Iterable[Sequence[object]]
) -> None:
    """Run `statement VALUES rows`. `executemany` would compete for the GIL again for each row."""
    for batch in batched(rows, _ROWS_PER_STATEMENT, strict=False):
        placeholders = ",".join([f"({','.join('?' * len(batch[0]))})"] * len(batch))
        connection.execute(f"{statement} VALUES {placeholders}", [*chain.from_iterable(batch)])


class HistoryDatabase:
    """One connection, shared by all threads. Callers keep their transactions short."""

    def __init__(self, path: Path) -> None:
        # SQLite gives the WAL the mode of the database file.
        os.close(os.open(path, os.O_CREAT | os.O_RDWR, 0o600))
        self._lock = threading.RLock()
        self._connection = sqlite3.connect(path, autocommit=True, check_same_thread=False)
        try:
            self._initialize(path)
        except BaseException:
            self._connection.close()
            raise

    def _initialize(self, path: Path) -> None:
        self.query("PRAGMA locking_mode = EXCLUSIVE")
        [(version,)] = self.query("PRAGMA user_version")
        if version > FORMAT_VERSION:
            raise StorageError(
                f"{path} was written by a newer Workbridge (format {version}; this one reads up "
                f"to {FORMAT_VERSION}) and was left untouched. Upgrade Workbridge."
            )
        self._connection.executescript(
            "PRAGMA auto_vacuum = INCREMENTAL; PRAGMA journal_mode = WAL;"
            "PRAGMA synchronous = NORMAL; PRAGMA cache_size = -8192;"
            "PRAGMA journal_size_limit = 16777216; PRAGMA temp_store = MEMORY;"
            "PRAGMA wal_autocheckpoint = 4000;"
        )
        if version == 0:
            self._connection.executescript(_SCHEMA)
        [(self._sequence,)] = self.query(
            "SELECT max((SELECT coalesce(max(sequence), 0) FROM changes),"
            " (SELECT coalesce(max(last_sequence), 0) FROM entries))"
        )

    def query(self, statement: str, *parameters: object) -> list[Any]:
        with self._lock:
            return self._connection.execute(statement, parameters).fetchall()

    def allocate_sequence(self) -> int:
        """Return a number that orders a batch of changes after every earlier batch."""
        with self._lock:
            self._sequence += 1
            return int(self._sequence)

    @contextmanager
    def open_transaction(self, *, sync: bool = False) -> Iterator[sqlite3.Connection]:
        """Commit on exit. With `sync`, this and all earlier commits survive a power failure."""
        with self._lock:
            if sync:
                self.query("PRAGMA synchronous = FULL")
            try:
                self._connection.execute("BEGIN")
                yield self._connection
                self._connection.execute("COMMIT")
            finally:
                if self._connection.in_transaction:
                    self._connection.execute("ROLLBACK")
                if sync:
                    self.query("PRAGMA synchronous = NORMAL")

    def release_free_pages(self) -> None:
        with self._lock:
            self._connection.executescript(
                "PRAGMA incremental_vacuum; PRAGMA wal_checkpoint(TRUNCATE);"
            )

    def close(self) -> None:
        with self._lock:
            self._connection.close()
