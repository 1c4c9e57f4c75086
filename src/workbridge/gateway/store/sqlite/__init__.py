"""SQLite, written to by the event loop without waiting for the disk.

A commit only appends to the write-ahead log (WAL), which survives a crash of the process. The two
calls that wait for the disk run on threads: `sync`, for commits that must survive a power failure,
and checkpoints. On a SQLite version with the WAL-reset bug, a checkpoint must not overlap a write,
so the event loop runs it while holding the write lock.
"""

import asyncio
import logging
import os
import sqlite3
from collections.abc import Callable, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import closing, suppress
from functools import cache
from pathlib import Path

from workbridge import disk, logs
from workbridge.gateway.store.database import (
    CORRUPT,
    DISK_FULL,
    DOWN,
    OUTPUT_RESERVE_FRACTION,
    Row,
    StoreError,
)
from workbridge.gateway.store.schema import MIGRATIONS
from workbridge.gateway.store.sqlite.secret_erasure import SECRET_PADDING, SecretTracker
from workbridge.gateway.store.sqlite.space import STATEMENT_OVERHEAD_BYTES, DatabaseSpace
from workbridge.gateway.store.text_search import translate_text
from workbridge.state import SetupError, is_state_directory_lost, make_private_directory

WRITES_PER_CHECKPOINT = 400
# Roughly what a small write adds to the WAL. A large write counts as several.
BYTES_PER_WRITE = 8192
# SQLite's own checkpoint threshold. Reached only if writes never pause for the WAL to reset.
AUTOCHECKPOINT_PAGES = 16_384
# How many maintenance runs in a row may leave the WAL untruncated because of concurrent writes.
MAX_TRUNCATE_DEFERRALS = 30
# A larger database would delay the start. Its corruption is found when a statement reaches it.
MAX_CHECKED_BYTES = 256 * 2**20

_FULL_CODES = (sqlite3.SQLITE_FULL, sqlite3.SQLITE_IOERR_SHMSIZE)
_CORRUPT_CODES = (sqlite3.SQLITE_CORRUPT, sqlite3.SQLITE_NOTADB)


@cache
def _convert_placeholders(sql: str) -> str:
    """Convert `$1` to `?1`."""
    return sql.replace("$", "?")


def has_wal_reset_bug(version: tuple[int, int, int]) -> bool:
    """Whether a checkpoint that overlaps another connection's write can corrupt the database.

    See https://sqlite.org/wal.html#walresetbug.
    """
    has_backport = (3, 44, 6) <= version < (3, 45) or (3, 50, 7) <= version < (3, 51)
    return version < (3, 51, 3) and not has_backport


def _start_executor(thread_name: str) -> ThreadPoolExecutor:
    """Start the thread eagerly, so that no later `submit` can fail at RLIMIT_NPROC."""
    executor = ThreadPoolExecutor(1, thread_name)
    executor.submit(lambda: None).result()
    return executor


class SqliteDatabase:
    """A `Database` in the file `path`. With `serving`, it holds a lock against other gateways."""

    is_shared = False

    def __init__(self, path: Path, serving: bool) -> None:
        in_use_message = (
            f"Another gateway is using {path}. Stop it, set WORKBRIDGE_STATE_DIR to another "
            "directory, or give both a PostgreSQL --database-url."
        )
        self._path = path.resolve()
        self._corruption: str | None = None
        self._has_wal_reset_bug = has_wal_reset_bug(sqlite3.sqlite_version_info)
        try:
            self._checkpoint_executor = _start_executor("checkpoint")
            self._sync_executor = _start_executor("sync")
        except RuntimeError as error:
            raise SetupError(f"Cannot open {path}: {error}. Check the process limit.") from None
        try:
            lock_path = Path(f"{path.resolve()}.lock")
            self._lock = disk.lock_exclusively(lock_path, in_use_message) if serving else None
            if not path.exists():
                path.touch(mode=0o600)
            self._connection = sqlite3.connect(path, isolation_level=None, cached_statements=256)
            self._connection.create_function("translate", 3, translate_text, deterministic=True)
            self._configure_and_migrate(path)
            self._checkpoint_connection = sqlite3.connect(path, timeout=0, check_same_thread=False)
            self._wal_descriptor = os.open(f"{path.resolve()}-wal", os.O_RDONLY)
            self._secrets = SecretTracker(self._connection)
            self._space = DatabaseSpace(self._path, self._connection) if serving else None
            if self._space:
                self._space.refill()
                self._check_integrity()
        except (sqlite3.Error, OSError) as error:
            raise SetupError(f"Cannot open {path}: {error}") from None
        self._change_count = self._connection.total_changes
        self._synced_change_count = -1
        self._deferral_count = 0
        self._next_checkpoint = WRITES_PER_CHECKPOINT
        self._sync_future: asyncio.Future[int] | None = None

    def _configure_and_migrate(self, path: Path) -> None:
        (version,) = self._connection.execute("PRAGMA user_version").fetchone()
        disk.check_format_version(path, version, len(MIGRATIONS))
        # An automatic checkpoint runs without the write lock. The one on closing is safe: SQLite
        # runs it only for the last connection, under an exclusive lock on the database file.
        autocheckpoint_pages = 0 if self._has_wal_reset_bug else AUTOCHECKPOINT_PAGES
        self._connection.executescript(f"""
            PRAGMA journal_mode = WAL;
            PRAGMA synchronous = NORMAL;
            PRAGMA secure_delete = FAST;
            PRAGMA wal_autocheckpoint = {autocheckpoint_pages};
            SELECT count(*) FROM sqlite_master;
        """)
        if pending := MIGRATIONS[version:]:
            self._connection.executescript(
                f"BEGIN IMMEDIATE; {''.join(pending)} "
                f"PRAGMA user_version = {len(MIGRATIONS)}; COMMIT;"
            )

    def _check_integrity(self) -> None:
        try:
            if self._path.stat().st_size <= MAX_CHECKED_BYTES:
                [(finding,)] = self._connection.execute("PRAGMA quick_check(1)").fetchall()
                if finding != "ok":
                    self._record_corruption(finding)
            self._secrets.load_unfinished()
        except sqlite3.DatabaseError as error:
            if (store_error := self._convert_error(error)).reason != CORRUPT:
                raise error from store_error

    def _record_corruption(self, finding: object) -> None:
        if not self._corruption:
            self._corruption = (
                f"{self._path} is corrupt ({' '.join(str(finding).split())}). Stop the gateway, "
                "and restore a backup or move the file away."
            )
            logs.log_event("store_corrupt", logging.ERROR, cause=self._corruption)

    def _convert_error(self, error: sqlite3.DatabaseError) -> StoreError:
        """Return the `StoreError` for `error`, or raise `error` if it is a bug of the caller."""
        code = getattr(error, "sqlite_errorcode", 0)
        if code & 0xFF in _CORRUPT_CODES:
            self._record_corruption(error)
            return StoreError(self._corruption, reason=CORRUPT)
        if not isinstance(error, sqlite3.OperationalError):
            raise error
        return StoreError(error, reason=DISK_FULL if code in _FULL_CODES else DOWN)

    async def fetch(self, sql: str, *arguments: object) -> Sequence[Row]:
        return self._execute_statement(sql, arguments)

    async def execute(self, sql: str, *arguments: object) -> int:
        previous_count = self._change_count
        # RETURNING would build a temporary table for the same count.
        self._execute_statement(sql, arguments)
        return self._change_count - previous_count

    def _execute_statement(self, sql: str, arguments: Sequence[object]) -> Sequence[Row]:
        try:
            if self._secrets.operation_ids:
                self._secrets.prepare_statement(sql)
            try:
                rows = self._connection.execute(_convert_placeholders(sql), arguments).fetchall()
            except sqlite3.OperationalError as error:
                if error.sqlite_errorcode == sqlite3.SQLITE_BUSY:
                    raise
                # On a full disk, a checkpoint lets the WAL reuse the space that it already has.
                self._checkpoint_for(arguments)
                if error.sqlite_errorcode not in _FULL_CODES:
                    raise
                rows = self._connection.execute(_convert_placeholders(sql), arguments).fetchall()
        except sqlite3.DatabaseError as error:
            raise self._convert_error(error) from error
        self._change_count = self._connection.total_changes
        for argument in arguments:
            if type(argument) is bytes:
                self._next_checkpoint -= len(argument) // BYTES_PER_WRITE
        if self._change_count >= self._next_checkpoint:
            self._next_checkpoint = self._change_count + WRITES_PER_CHECKPOINT
            self._request_checkpoint()
        return rows

    def _checkpoint_for(self, arguments: Sequence[object]) -> None:
        """Empty the WAL, and make space for a statement with `arguments`."""
        if self._space:
            self._space.allocate_for_checkpoint()
        if checkpoint := self._request_checkpoint():
            checkpoint.result()
        if self._space:
            byte_count = sum(len(value) for value in arguments if isinstance(value, bytes | str))
            self._space.allocate_for_statement(byte_count + STATEMENT_OVERHEAD_BYTES)

    def check_free_space(self, byte_count: int = 0, reserve_fraction: float = 0.0) -> None:
        # Accepted work may still finish in a corrupt database: only new work is rejected.
        if self._corruption and reserve_fraction != OUTPUT_RESERVE_FRACTION:
            raise StoreError(self._corruption, reason=CORRUPT)
        if self.is_disk_full(byte_count, reserve_fraction):
            raise StoreError(f"the disk of {self._path} is full", reason=DISK_FULL)

    def is_disk_full(self, byte_count: int, reserve_fraction: float) -> bool:
        space = self._space
        return bool(space and space.is_tight and not space.has_space(byte_count, reserve_fraction))

    def get_disk_bytes(self) -> int | None:
        filesystem = os.statvfs(self._wal_descriptor)
        return filesystem.f_blocks * filesystem.f_frsize or None

    def protect_secret(self, operation_id: str, work: bytes) -> bytes:
        self._secrets.operation_ids.add(operation_id)
        return SECRET_PADDING + work

    async def run_maintenance(self) -> None:
        if not (space := self._space):
            return
        try:
            self._secrets.remove_ended()
            space.refill()
            should_vacuum = (
                space.is_tight
                and not (self._secrets.operation_ids or self._corruption)
                and space.should_vacuum()
            )
            if should_vacuum:
                self._vacuum()
            # Truncating releases the WAL's blocks, which a full disk might not give back.
            should_erase = self._secrets.is_wal_dirty and space.has_space(0, 0.0)
            if should_vacuum or should_erase or (space.is_tight and space.is_wal_oversized()):
                await self._truncate_wal(space)
        except sqlite3.DatabaseError as error:
            raise self._convert_error(error) from error

    def _vacuum(self) -> None:
        self._connection.execute("PRAGMA temp_store = MEMORY")  # The disk may have no space.
        try:
            self._execute_statement("VACUUM", ())
        finally:
            self._connection.execute("PRAGMA temp_store = DEFAULT")

    async def _truncate_wal(self, space: DatabaseSpace) -> None:
        """Truncate the WAL, unless writes continue and the attempt can be deferred.

        Truncating blocks the event loop. It waits for the disk only if there are commits to copy.
        """
        change_count = self._change_count
        space.allocate_for_checkpoint()
        if checkpoint := self._request_checkpoint():
            await asyncio.wrap_future(checkpoint)
        if self._change_count != change_count and self._deferral_count < MAX_TRUNCATE_DEFERRALS:
            self._deferral_count += 1
            return
        self._deferral_count = 0
        if self._checkpoint_executor.submit(self._run_checkpoint, "TRUNCATE").result():
            self._secrets.is_wal_dirty = False
        space.refill()

    def get_free_bytes(self) -> int | None:
        return disk.get_free_bytes(self._wal_descriptor)

    def _request_checkpoint(self) -> Future[bool] | None:
        """Return the checkpoint's future, or None if it has already run."""
        if not self._has_wal_reset_bug:
            return self._checkpoint_executor.submit(self._run_checkpoint)
        # An empty write transaction excludes the writers of every process. A FULL checkpoint
        # would not: it continues as PASSIVE if it cannot acquire the write lock.
        with suppress(sqlite3.Error), self._connection:
            self._connection.execute("BEGIN IMMEDIATE")
            self._run_checkpoint()
        return None

    def _run_checkpoint(self, mode: str = "PASSIVE") -> bool:
        with suppress(sqlite3.DatabaseError):  # the next checkpoint retries
            cursor = self._checkpoint_connection.execute(f"PRAGMA wal_checkpoint({mode})")
            [(is_busy, _, _)] = cursor.fetchall()
            return not is_busy
        return False

    async def sync(self) -> None:
        """Flush the WAL to disk. Concurrent callers share one `fsync`."""
        required_count = self._change_count
        while self._synced_change_count < required_count:
            if self._sync_future is None or self._sync_future.done():
                loop = asyncio.get_running_loop()
                self._sync_future = loop.run_in_executor(
                    self._sync_executor, self._flush_wal, self._change_count
                )
            self._synced_change_count = max(
                self._synced_change_count, await asyncio.shield(self._sync_future)
            )

    def _flush_wal(self, change_count: int) -> int:
        try:
            os.fsync(self._wal_descriptor)
        except OSError as error:
            raise StoreError(error, maybe_applied=True) from error
        return change_count

    def publish_notice(self, notice: str, may_delay: bool) -> None:
        """Do nothing: no other gateway uses this database."""

    def subscribe_to_notices(
        self, on_notice: Callable[[str], None], on_gap: Callable[[], None]
    ) -> None:
        """Do nothing: no other gateway uses this database."""

    async def close(self) -> None:
        self._checkpoint_executor.shutdown()
        self._sync_executor.shutdown()
        os.close(self._wal_descriptor)
        self._checkpoint_connection.close()
        if self._space and is_state_directory_lost() and not self._path.exists():
            self._restore_file()
        self._connection.close()
        if self._space:
            self._space.close()
        if self._lock:
            self._lock.close()

    def _restore_file(self) -> None:
        """Copy the open database to its path, so that no idempotency key or token is lost."""
        try:
            temporary_path = make_private_directory(self._path.parent) / f".{self._path.name}.new"
            temporary_path.touch(mode=0o600)
            with closing(sqlite3.connect(temporary_path)) as copy:
                self._connection.backup(copy)
            temporary_path.rename(self._path)
        except (sqlite3.Error, OSError) as error:
            logs.log_event("store_failed", logging.ERROR, cause=error)
