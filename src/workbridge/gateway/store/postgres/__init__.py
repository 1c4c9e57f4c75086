"""PostgreSQL, for several gateways. Every commit is durable, so `sync` has nothing to do."""

import asyncio
import logging
import secrets
from collections.abc import Callable, Sequence
from contextlib import suppress
from itertools import islice

import asyncpg

from workbridge import logs
from workbridge.disk import check_format_version
from workbridge.gateway.store.database import CORRUPT, DISK_FULL, DOWN, READ_ONLY, Row, StoreError
from workbridge.gateway.store.postgres.url import ConnectionOptions, translate_url
from workbridge.gateway.store.schema import MIGRATIONS
from workbridge.state import SetupError
from workbridge.tasks import BackgroundTasks, wait_for_event

CHANNEL = "workbridge"
MIGRATION_LOCK = 0x776F726B
TIMEOUT_SECONDS = 10.0
RETRY_DELAY_SECONDS = 0.25
CLOSE_TIMEOUT_SECONDS = 2.0
NOTICE_DELAY_SECONDS = 0.1
# A notification's payload must stay under 8,000 bytes.
NOTICES_PER_PAYLOAD = 40
# TOAST compression would dominate the time of a call with large output, which is kept only a day.
_DISABLE_COMPRESSION_SQL = """
    ALTER TABLE output ALTER data SET STORAGE EXTERNAL;
    ALTER TABLE operations ALTER result SET STORAGE EXTERNAL, ALTER work SET STORAGE EXTERNAL;
"""

_CONNECTION_ERRORS = (
    OSError,
    asyncpg.InterfaceError,
    asyncpg.InternalClientError,
    asyncpg.PostgresConnectionError,
    asyncpg.OperatorInterventionError,
)
_TRANSIENT_SERVER_ERRORS = (
    asyncpg.PostgresSystemError,
    asyncpg.InsufficientResourcesError,
    asyncpg.TransactionRollbackError,
    asyncpg.ReadOnlySQLTransactionError,
    asyncpg.DataCorruptedError,
    asyncpg.IndexCorruptedError,
)
_REASONS: dict[type[Exception], str] = {
    asyncpg.DataCorruptedError: CORRUPT,
    asyncpg.IndexCorruptedError: CORRUPT,
    asyncpg.DiskFullError: DISK_FULL,
    asyncpg.ReadOnlySQLTransactionError: READ_ONLY,
    asyncpg.TargetServerAttributeNotMatched: READ_ONLY,
}


async def _skip_connection_reset(connection: object) -> None:
    """Statements leave no session state, so the pool need not spend a round trip on it."""


class PostgresDatabase:
    is_shared = True

    def __init__(self, options: ConnectionOptions, pool: asyncpg.Pool[asyncpg.Record]) -> None:
        self._options = options
        self._should_reopen_listener = asyncio.Event()
        self._pool = pool
        self._sender_id = secrets.token_hex(8)  # lets this gateway ignore its own notices
        self._unsent_notices: dict[str, None] = {}  # an ordered set
        self._notice_queued = asyncio.Event()
        self._tasks = BackgroundTasks()
        self._tasks.spawn(self._run_notice_sender())

    @classmethod
    async def open(cls, url: str) -> PostgresDatabase:
        try:
            options = translate_url(url, TIMEOUT_SECONDS)
            await _migrate_schema(options)
            pool = await asyncpg.create_pool(
                options.dsn,
                min_size=0,  # otherwise the pool logs a traceback for each retry in an outage
                max_size=10,
                timeout=options.timeout,
                command_timeout=TIMEOUT_SECONDS,
                reset=_skip_connection_reset,
            )
        except ValueError:  # its text may quote the password
            raise SetupError("--database-url is not a valid PostgreSQL URL") from None
        except (asyncpg.PostgresError, *_CONNECTION_ERRORS) as error:
            raise SetupError(f"Cannot open the PostgreSQL database: {error!r}") from None
        return cls(options, pool)

    async def fetch(self, sql: str, *arguments: object) -> Sequence[Row]:
        is_sent = False
        try:
            async with self._pool.acquire(timeout=TIMEOUT_SECONDS) as connection:
                is_sent = True
                try:
                    return [tuple(row) for row in await connection.fetch(sql, *arguments)]
                except TimeoutError:
                    connection.terminate()  # otherwise its release waits for a second timeout
                    raise
        except _TRANSIENT_SERVER_ERRORS as error:
            # An ERROR rolls the statement back; a PANIC may come while its commit is being written.
            rolled_back = getattr(error, "severity_en", None) == "ERROR"
            if isinstance(error, asyncpg.ReadOnlySQLTransactionError):
                # After a failover, only a new connection finds the new primary.
                await self._pool.expire_connections()
                self._should_reopen_listener.set()
            reason = _REASONS.get(type(error), DOWN)
            raise StoreError(error, is_sent and not rolled_back, reason) from error
        except _CONNECTION_ERRORS as error:
            raise StoreError(error, is_sent, _REASONS.get(type(error), DOWN)) from error
        except asyncpg.PostgresError as error:
            if is_sent:
                raise
            raise StoreError(error) from error  # the server rejected the connection

    async def execute(self, sql: str, *arguments: object) -> int:
        return len(await self.fetch(f"{sql} RETURNING 1", *arguments))

    def check_free_space(self, byte_count: int = 0, reserve_fraction: float = 0.0) -> None:
        """Do nothing: a client cannot read the server's free space."""

    def is_disk_full(self, byte_count: int, reserve_fraction: float) -> bool:
        return False

    def get_disk_bytes(self) -> int | None:
        return None

    def protect_secret(self, operation_id: str, work: bytes) -> bytes:
        return work

    async def run_maintenance(self) -> None:
        """Do nothing: the server vacuums itself."""

    def get_free_bytes(self) -> int | None:
        return None

    async def sync(self) -> None:
        """Do nothing: every commit is already durable."""

    def publish_notice(self, notice: str, may_delay: bool) -> None:
        if not may_delay:
            self._notice_queued.set()
        elif not self._unsent_notices:  # Otherwise a send is already due.
            asyncio.get_running_loop().call_later(NOTICE_DELAY_SECONDS, self._notice_queued.set)
        self._unsent_notices[notice] = None

    async def _run_notice_sender(self) -> None:
        while await self._notice_queued.wait():
            self._notice_queued.clear()
            try:
                await self._send_notices()
            except StoreError:
                await asyncio.sleep(RETRY_DELAY_SECONDS)
                self._notice_queued.set()

    async def _send_notices(self) -> None:
        while batch := dict.fromkeys(islice(self._unsent_notices, NOTICES_PER_PAYLOAD)):
            for notice in batch:
                del self._unsent_notices[notice]
            try:
                await self.fetch(
                    "SELECT pg_notify($1, $2)", CHANNEL, "\n".join([self._sender_id, *batch])
                )
            except BaseException:
                self._unsent_notices |= batch
                raise

    def subscribe_to_notices(
        self, on_notice: Callable[[str], None], on_gap: Callable[[], None]
    ) -> None:
        def handle_notification(
            _connection: object, _pid: int, _channel: str, payload: object
        ) -> None:
            sender_id, *notices = str(payload).split("\n")
            if sender_id != self._sender_id:
                for notice in notices:
                    on_notice(notice)

        async def listen_until_closed() -> None:
            terminated = self._should_reopen_listener = asyncio.Event()
            connection = await asyncpg.connect(
                self._options.dsn, timeout=self._options.timeout, command_timeout=TIMEOUT_SECONDS
            )
            try:
                connection.add_termination_listener(lambda _: terminated.set())
                await connection.add_listener(CHANNEL, handle_notification)
                on_gap()
                while not await wait_for_event(terminated, TIMEOUT_SECONDS):
                    await connection.execute("SELECT 1")  # detects a half-open connection
            finally:
                connection.terminate()

        async def listen_with_reconnect() -> None:
            while True:
                try:
                    await listen_until_closed()
                except (asyncpg.PostgresError, *_CONNECTION_ERRORS) as error:
                    logs.log_event("listen_failed", logging.DEBUG, cause=error)
                await asyncio.sleep(RETRY_DELAY_SECONDS)

        self._tasks.spawn(listen_with_reconnect())

    async def close(self) -> None:
        await self._tasks.close()
        with suppress(StoreError, TimeoutError):
            async with asyncio.timeout(CLOSE_TIMEOUT_SECONDS):
                await self._send_notices()
        self._pool.terminate()


async def _migrate_schema(options: ConnectionOptions) -> None:
    connection = await asyncpg.connect(options.dsn, timeout=options.timeout)
    try:
        async with connection.transaction():
            await connection.execute("SELECT pg_advisory_xact_lock($1)", MIGRATION_LOCK)
            await connection.execute("CREATE TABLE IF NOT EXISTS format (version INTEGER NOT NULL)")
            version = await connection.fetchval("SELECT coalesce(max(version), 0) FROM format")
            check_format_version("The database", version, len(MIGRATIONS))
            if pending := MIGRATIONS[version:]:
                await connection.execute("".join(pending) + _DISABLE_COMPRESSION_SQL)
                await connection.execute("INSERT INTO format VALUES ($1)", len(MIGRATIONS))
    finally:
        await connection.close()
