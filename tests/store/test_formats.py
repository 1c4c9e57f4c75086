"""Opening a store or a journal: of an older release, of a newer one, or in use."""

import asyncio
import shutil

import pytest

from tests.harness.postgres import run_psql
from tests.harness.records import query_sqlite
from tests.harness.waiting import wait_until
from tests.store.make_samples import CURRENT_SAMPLE, FINISHED_CALL, SAMPLES, dump_postgres
from workbridge.gateway.store import open_database
from workbridge.gateway.store import postgres as postgres_driver
from workbridge.gateway.store import sqlite as sqlite_driver
from workbridge.gateway.store.schema import MIGRATIONS
from workbridge.state import SetupError

FOREVER_MS = 10**13
SCHEMA_QUERY = "SELECT sql FROM sqlite_master ORDER BY name"


def get_sqlite_path(url):
    return url.removeprefix("sqlite://") if url.startswith("sqlite") else None


def read_contents(url):
    if path := get_sqlite_path(url):
        with open(path, "rb") as file:
            return file.read()
    return dump_postgres(url)


async def open_and_close(url):
    await (await open_database(url, serving=True)).close()


def add_migration(monkeypatch, sql):
    for driver in (sqlite_driver, postgres_driver):
        monkeypatch.setattr(driver, "MIGRATIONS", (*MIGRATIONS, sql))


@pytest.mark.parametrize("sample", sorted(SAMPLES.glob("store-*")), ids=lambda path: path.name)
def test_the_store_and_journal_of_every_format_are_recovered(harness, sample, database_url):
    if path := get_sqlite_path(database_url):
        shutil.copy(sample / "sqlite/gateway.db", path)
    else:
        run_psql(database_url, (sample / "postgres/gateway.sql").read_text())
    gateway = harness.start_gateway("--database-url", database_url, "--retention-ms", FOREVER_MS)
    api, state = gateway.api, harness.pair(gateway)
    unreported, finished = (operation["operationId"] for operation in api.list_operations())
    replayed = api.call_command(*FINISHED_CALL)
    assert (replayed.id, replayed.expect_json()["stdout"]) == (finished, "finished\n")
    worker = sample / ("sqlite" if path else "postgres") / "worker"
    shutil.copytree(worker, state / "workers/local", dirs_exist_ok=True)
    harness.start_worker(state)
    wait_until(
        lambda: api.get_operation(unreported)["state"] == "completed", "the journal's result"
    )
    assert api.get_output(unreported) == b"before\nafter\n"
    assert api.run_for_stdout("echo new") == "new\n"


async def test_a_format_does_not_change_once_it_has_a_sample(tmp_path):
    await open_and_close(f"sqlite://{tmp_path}/gateway.db")
    hint = "add a migration, and then run `python -m tests.store.make_samples`"
    sample = CURRENT_SAMPLE / "sqlite/gateway.db"
    assert sample.exists(), hint
    assert query_sqlite(sample, SCHEMA_QUERY) == query_sqlite(
        tmp_path / sample.name, SCHEMA_QUERY
    ), hint


async def test_a_migration_runs_once_and_the_older_release_then_leaves_the_store_untouched(
    database_url, monkeypatch
):
    await open_and_close(database_url)
    add_migration(monkeypatch, "CREATE TABLE later (n INTEGER); INSERT INTO later VALUES (1);")
    await open_and_close(database_url)
    database = await open_database(database_url, serving=True)
    assert await database.fetch("SELECT n FROM later") == [(1,)]
    await database.close()
    monkeypatch.undo()
    before = read_contents(database_url)
    with pytest.raises(SetupError, match="newer Workbridge"):
        await open_and_close(database_url)
    assert read_contents(database_url) == before


async def test_a_migration_that_fails_leaves_the_old_format(database_url, monkeypatch):
    await open_and_close(database_url)
    before = read_contents(database_url)
    add_migration(monkeypatch, "CREATE TABLE later (n INTEGER); DROP TABLE no_such_table;")
    with pytest.raises(SetupError, match="no_such_table"):
        await open_and_close(database_url)
    assert read_contents(database_url) == before
    monkeypatch.undo()
    await open_and_close(database_url)


async def test_replicas_may_start_together_on_an_empty_database(postgres_url):
    await asyncio.gather(*(open_and_close(postgres_url) for _ in range(4)))
    assert run_psql(postgres_url, "SELECT version FROM format") == str(len(MIGRATIONS))


def test_a_second_gateway_on_one_sqlite_file_is_refused_by_any_path(harness):
    gateway, alias = harness.start_gateway(), harness.directory / "alias.db"
    alias.symlink_to(gateway.state / "gateway.db")
    second = harness.run_cli("serve", "--port", 0, "--database-url", f"sqlite://{alias}")
    assert second.returncode != 0
    assert "Another gateway is using" in second.stderr
    assert gateway.api.list_operations() == []
