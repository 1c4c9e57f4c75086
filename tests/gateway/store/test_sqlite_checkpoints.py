"""SQLite checkpoints: exclusion of writers on affected versions, and thread exhaustion."""

import asyncio
import multiprocessing
import os
import resource
import sqlite3
import subprocess
import sys
import tempfile
import threading
from concurrent.futures import ProcessPoolExecutor
from contextlib import asynccontextmanager
from pathlib import Path
from unittest import mock

import pytest

from workbridge.gateway.store import sqlite as sqlite_driver
from workbridge.state import SetupError

AFFECTED_VERSION = (3, 40, 1)
FIXED_VERSION = (3, 51, 3)
NOBODY_UID = 65534
BEGIN_WRITE_SCRIPT = """
import sqlite3, sys
try:
    sqlite3.connect(sys.argv[1], timeout=0).execute("BEGIN IMMEDIATE")
    print("SQLITE_OK")
except sqlite3.OperationalError as error:
    print(error.sqlite_errorname)
"""


@asynccontextmanager
async def open_sqlite(path, version, serving=True):
    with mock.patch.object(sqlite3, "sqlite_version_info", version):
        database = sqlite_driver.SqliteDatabase(path, serving)
    try:
        yield database
    finally:
        await database.close()


async def insert_rows(database, row_count):
    for _ in range(row_count):
        sql = "INSERT INTO gateways (id, seen_at) VALUES (hex(randomblob(16)), 0)"
        assert await database.execute(sql) == 1


@pytest.fixture
def path(tmp_path):
    return tmp_path / "gateway.db"


@pytest.fixture
def concurrent_write_results(path, monkeypatch):
    """For each checkpoint, the result code of a write that another process begins during it."""
    results, connect = [], sqlite3.connect

    def trace_statement(sql):
        if "wal_checkpoint" in sql:
            command = [sys.executable, "-c", BEGIN_WRITE_SCRIPT, path]
            results.append(subprocess.check_output(command, text=True).strip())

    def connect_with_trace(*arguments, **options):
        connection = connect(*arguments, **options)
        connection.set_trace_callback(trace_statement)
        return connection

    monkeypatch.setattr(sqlite3, "connect", connect_with_trace)
    return results


@pytest.mark.parametrize(
    ("version", "expected"),
    [
        ((3, 7, 0), True),
        ((3, 40, 1), True),
        ((3, 43, 9), True),
        ((3, 44, 5), True),
        ((3, 44, 6), False),
        ((3, 44, 7), False),
        ((3, 45, 0), True),
        ((3, 49, 9), True),
        ((3, 50, 6), True),
        ((3, 50, 7), False),
        ((3, 50, 8), False),
        ((3, 51, 0), True),
        ((3, 51, 2), True),
        ((3, 51, 3), False),
        ((3, 52, 0), False),
        ((4, 0, 0), False),
    ],
    ids=str,
)
def test_versions_with_the_wal_reset_bug(version, expected):
    assert sqlite_driver.has_wal_reset_bug(version) is expected


@pytest.mark.parametrize("serving", [True, False])
@pytest.mark.parametrize(
    ("version", "expected"), [(AFFECTED_VERSION, "SQLITE_BUSY"), (FIXED_VERSION, "SQLITE_OK")]
)
async def test_a_checkpoint_excludes_other_writers_only_on_an_affected_version(
    path, concurrent_write_results, version, expected, serving
):
    async with open_sqlite(path, version, serving) as database:
        await insert_rows(database, sqlite_driver.WRITES_PER_CHECKPOINT)
    assert concurrent_write_results == [expected]


async def test_the_checkpoint_after_a_full_disk_excludes_other_writers(
    path, concurrent_write_results
):
    async with open_sqlite(path, AFFECTED_VERSION) as database:
        await database.fetch("PRAGMA max_page_count = 100")
        await database.execute("INSERT INTO deliveries VALUES ('id', zeroblob(1000000))")
    assert concurrent_write_results == ["SQLITE_BUSY"]


@pytest.mark.parametrize(
    ("version", "expect_checkpoint"), [(AFFECTED_VERSION, False), (FIXED_VERSION, True)]
)
async def test_automatic_checkpoints_are_disabled_on_an_affected_version(
    path, monkeypatch, version, expect_checkpoint
):
    monkeypatch.setattr(sqlite_driver, "AUTOCHECKPOINT_PAGES", 1)
    async with open_sqlite(path, version) as database:
        initial_size = path.stat().st_size
        await database.execute("INSERT INTO deliveries VALUES ('id', zeroblob(100000))")
        assert (path.stat().st_size > initial_size) is expect_checkpoint


async def test_the_wal_is_reused_without_automatic_checkpoints(path):
    payload = bytes(4 * 2**20)
    async with open_sqlite(path, AFFECTED_VERSION) as database:
        for index in range(5):
            await database.execute("INSERT INTO deliveries VALUES ($2, $1)", payload, str(index))
        assert Path(f"{path}-wal").stat().st_size < 2 * len(payload)


async def test_closing_in_another_process_does_not_checkpoint_an_open_database(harness, path):
    async with open_sqlite(path, AFFECTED_VERSION) as database:
        await insert_rows(database, 1)
        initial_size = path.stat().st_size
        created = harness.run_cli("token", "create", "--database-url", f"sqlite://{path}")
        assert created.returncode == 0, created.stderr
        assert await database.fetch("SELECT count(*) FROM tokens") == [(1,)]
        assert path.stat().st_size == initial_size
    assert path.stat().st_size > initial_size


async def test_truncating_the_wal_waits_for_a_pause_in_writes(path, monkeypatch):
    monkeypatch.setattr(sqlite_driver, "MAX_TRUNCATE_DEFERRALS", 2)
    wal_path = Path(f"{path}-wal")
    async with open_sqlite(path, FIXED_VERSION) as database:
        is_truncated = []
        for _ in range(3):  # The write occurs during the first checkpoint.
            await asyncio.gather(database.run_maintenance(), insert_rows(database, 1))
            is_truncated.append(wal_path.stat().st_size == 0)
        assert is_truncated == [False, False, True]
    async with open_sqlite(path, FIXED_VERSION) as database:
        await insert_rows(database, 1)
        await database.run_maintenance()
        assert wal_path.stat().st_size == 0


def exhaust_process_limit():
    resource.setrlimit(resource.RLIMIT_NPROC, (0, 0))
    with pytest.raises(RuntimeError, match="can't start new thread"):
        threading.Thread(target=int).start()


async def write_at_process_limit(path):
    async with open_sqlite(path, FIXED_VERSION) as database:
        # While this connection is open, only an explicit checkpoint extends the database file.
        reader = sqlite3.connect(path)
        reader.execute("SELECT count(*) FROM gateways").fetchall()
        initial_size = path.stat().st_size
        exhaust_process_limit()
        await insert_rows(database, sqlite_driver.WRITES_PER_CHECKPOINT)
        with mock.patch.object(os, "fsync", wraps=os.fsync) as fsync:
            await database.sync()
        assert fsync.call_count == 1
    assert path.stat().st_size > initial_size
    reader.close()


async def open_at_process_limit(path):
    exhaust_process_limit()
    with pytest.raises(SetupError, match="can't start new thread"):
        sqlite_driver.SqliteDatabase(path, serving=True)


def run_unprivileged(scenario):
    with asyncio.Runner() as runner:
        if os.getuid() == 0:  # RLIMIT_NPROC does not apply to root
            os.setuid(NOBODY_UID)
        with tempfile.TemporaryDirectory(dir="/tmp") as directory:
            runner.run(scenario(Path(directory) / "gateway.db"))


@pytest.mark.parametrize("scenario", [write_at_process_limit, open_at_process_limit])
def test_an_exhausted_process_limit_can_fail_only_the_opening(scenario):
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as executor:
        executor.submit(run_unprivileged, scenario).result()
