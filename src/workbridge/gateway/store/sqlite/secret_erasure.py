"""Erases an operation's `env` from SQLite's files once the operation has ended.

`work` is padded so that its text lies in overflow pages, never in a B-tree page, of which SQLite
may leave stale copies. Overflow pages are zeroed when freed, and then the WAL is truncated.
"""

import sqlite3

# A B-tree page holds less than one page of a row. JSON allows leading spaces.
SECRET_PADDING = b" " * 4096


class SecretTracker:
    def __init__(self, connection: sqlite3.Connection) -> None:
        self.operation_ids: set[str] = set()
        """The operations whose row may still hold a secret."""
        self.is_wal_dirty = True
        """The WAL may hold the secret of an ended operation, as it may after a crash."""
        self._connection = connection

    def load_unfinished(self) -> None:
        rows = self._connection.execute(
            "SELECT id FROM operations WHERE finished_at IS NULL AND substr(work, 1, 1) = x'20'"
        )
        self.operation_ids.update(row[0] for row in rows)

    def prepare_statement(self, sql: str) -> None:
        """Call it before each statement while `operation_ids` is not empty."""
        # Any update moves a row's overflow pages. Zeroing deleted output would fill the WAL.
        self._set_zeroing(not sql.startswith("DELETE"))

    def remove_ended(self) -> None:
        sql = "SELECT 1 FROM operations WHERE id = ? AND finished_at IS NULL"
        for operation_id in list(self.operation_ids):
            if not self._connection.execute(sql, (operation_id,)).fetchall():
                self.operation_ids.remove(operation_id)
                self.is_wal_dirty = True
                self._set_zeroing(False)

    def _set_zeroing(self, is_enabled: bool) -> None:
        self._connection.execute(f"PRAGMA secure_delete = {'ON' if is_enabled else 'FAST'}").close()
