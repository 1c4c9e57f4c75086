"""PostgreSQL: libpq's URL keys, and a failover that leaves the former primary read-only."""

import asyncio

import pytest

from tests.harness.postgres import Postgres, run_psql
from workbridge.gateway.store import open_database
from workbridge.gateway.store.database import StoreError
from workbridge.state import SetupError

INSERT_SQL = "INSERT INTO gateways (id, seen_at) VALUES (md5(random()::text), 0)"
LISTENER_COUNT_SQL = """SELECT count(*) FROM pg_stat_activity
    WHERE datname = current_database() AND query LIKE 'LISTEN%'"""


@pytest.mark.parametrize(
    "query",
    [
        "connect_timeout=5&channel_binding=prefer&gssencmode=disable&sslmode=prefer",
        "connect_timeout=0&keepalives=1&keepalives_idle=30&keepalives_interval=5&keepalives_count=3",
        "tcp_user_timeout=9000&sslcompression=0&sslsni=1&fallback_application_name=other",
        "hostaddr=127.0.0.1",
    ],
)
async def test_libpq_keys_are_accepted_and_server_settings_are_kept(postgres_url, query):
    if "hostaddr" in query:
        postgres_url = postgres_url.replace("127.0.0.1", "database.invalid")
    settings = "application_name=a+b&options=-c%20work_mem%3D5MB"
    database = await open_database(f"{postgres_url}?{query}&{settings}", serving=True)
    sql = "SELECT current_setting('application_name'), current_setting('work_mem')"
    assert await database.fetch(sql) == [("a+b", "5MB")]
    await database.close()


@pytest.mark.parametrize(
    "requirement", ["channel_binding=require", "gssencmode=require", "require_auth=scram-sha-256"]
)
async def test_a_requirement_that_cannot_be_enforced_is_named(postgres, requirement):
    with pytest.raises(SetupError, match=f"{requirement}, which .* cannot enforce"):
        await open_database(f"{postgres.build_url('postgres')}?{requirement}", serving=True)


async def test_writes_and_notices_move_to_the_new_primary(postgres):
    async def wait_for_listener(url):
        async with asyncio.timeout(20):
            while await asyncio.to_thread(run_psql, url, LISTENER_COUNT_SQL) != "1":
                await asyncio.sleep(0.05)

    with Postgres() as old_primary:
        old_url, new_url = old_primary.build_url("postgres"), postgres.create_database()
        name = new_url.rpartition("/")[2]
        run_psql(old_url, f"CREATE DATABASE {name}")
        old_url = old_primary.build_url(name)
        await (await open_database(new_url, serving=True)).close()
        url = new_url.replace("@", f"@127.0.0.1:{old_primary.port},")
        database = await open_database(url, serving=True)
        database.subscribe_to_notices(lambda notice: None, lambda: None)
        await wait_for_listener(old_url)
        await database.execute(INSERT_SQL)
        run_psql(
            old_url, "ALTER SYSTEM SET default_transaction_read_only = on; SELECT pg_reload_conf()"
        )
        with pytest.raises(StoreError, match="read-only") as raised:
            while True:  # The server applies the setting asynchronously.
                await database.execute(INSERT_SQL)
        assert not raised.value.maybe_applied
        await database.execute(INSERT_SQL)
        assert run_psql(new_url, "SELECT count(*) FROM gateways") == "1"
        await wait_for_listener(new_url)
        await database.close()
